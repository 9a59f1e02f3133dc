// What GPU source takes for granted, for the host's compiler. Like the GPUs' compilers, it uses no system header.
#pragma once

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;

// Where code loads a vector from an aligned address and its elements from any other, GCC can merge both branches into
// the aligned instruction, which then faults. The unaligned ones are as fast.
#if defined(__x86_64__) && !defined(__clang__)
#define UNALIGNED(aligned, unaligned) asm(".macro " #aligned " operands:vararg\n" #unaligned " \\operands\n.endm");
UNALIGNED(movaps, movups) UNALIGNED(movapd, movupd) UNALIGNED(movdqa, movdqu)
UNALIGNED(vmovaps, vmovups) UNALIGNED(vmovapd, vmovupd) UNALIGNED(vmovdqa, vmovdqu)
UNALIGNED(vmovdqa32, vmovdqu32) UNALIGNED(vmovdqa64, vmovdqu64)
#undef UNALIGNED
#endif

// `__global__` and `__shared__` are left for the translation, which follows preprocessing.
#define __device__
#define __host__
#define __constant__
#define __managed__
#define __grid_constant__
#define __noinline__
#define __forceinline__ inline
#define __launch_bounds__(...) __anyaccel_bounds__(__VA_ARGS__)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Other threads write through such a pointer while this one waits at a barrier.
#define __restrict__
#define __restrict
#define NULL __null
#ifndef __clang__
#define __builtin_assume(holds) ((void)0)
#endif

#include <anyaccel/vectors.h>

static __thread uint3 threadIdx, blockIdx;
static __thread dim3 blockDim, gridDim;
static constexpr int warpSize = ANYACCEL_WARP_SIZE;

extern "C" int printf(const char*, ...);
extern "C" void* memcpy(void*, const void*, size_t);
extern "C" void* memset(void*, int, size_t);

namespace anyaccel::cpu {
typedef unsigned long long Word;

// The same as `Reason` and `Shared` in abi.rs.
enum Reason : unsigned { block_barrier, warp_barrier, half_warp_barrier, grid_barrier, polling, trap };
struct Shared {
    uint3 index, size, grid;
    unsigned first, end, last_block;
    void (*pause)(Reason, unsigned thread, Word lanes, Word word, unsigned tag);
    long long (*clock)();
    char* dynamic;
    size_t dynamic_bytes;
    Word present, count, words[64];
};

static __thread Shared* shared;
// Whether the running thread has paused, so that another fiber has taken over the threads after it.
static __thread bool has_paused;
// Whether the kernel has been split, so that one call of it runs all threads of the block.
static __thread bool runs_block;
static __thread char* dynamic_start;
#ifdef ANYACCEL_SANITIZE
// The sanitizer knows shared memory by its symbols.
alignas(64) static __thread char dynamic_shared[ANYACCEL_SHARED_BYTES];
static inline void enter(Shared& block) { shared = &block, dynamic_start = dynamic_shared; }
#else
static inline void enter(Shared& block) { shared = &block, dynamic_start = block.dynamic; }
#endif

struct DynamicShared {
    template <class Element> operator Element*() const { return (Element*)dynamic_start; }
};
// For an array outside a function, which outlasts a launch.
struct LastingDynamicShared {
    template <class Element> operator Element* const&() const { return (Element* const&)dynamic_start; }
};

// With `y` as another type, GCC cannot join the stores to a built-in variable. Joining them takes its address, after
// which any store may change it, and no loop over threads is vectorized in the rest of the program.
template <class Index> __attribute__((always_inline)) inline void set_y_and_z(Index& index, unsigned y, unsigned z) {
    *(int*)&index.y = y, index.z = z;
}

static inline unsigned thread() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

__attribute__((noinline)) static const Shared& pause(Reason reason, Word lanes = 0, Word word = 0, unsigned tag = 0) {
    if (runs_block && reason != trap) reason = trap, word = (Word) "a barrier that anyaccel has overlooked, which is a bug of ours";
    unsigned x = threadIdx.x, y = threadIdx.y, z = threadIdx.z;
    shared->pause(reason, thread(), lanes, word, tag);
    threadIdx.x = x, set_y_and_z(threadIdx, y, z);
    has_paused = true;
    return *shared;
}

[[noreturn]] static inline void fail(const char* message) {
    pause(trap, 0, (Word)message);
    __builtin_unreachable();
}

// A thread that may be polling lets the others of its block run now and then.
static inline void poll() {
    static __thread unsigned polls;
    if (!runs_block && ++polls % 1024 == 0) pause(polling);
}

// Waits for the lanes, and gives the word of each.
enum Operation : unsigned { synchronizing, shuffling, voting, reducing, counting_active };
static inline const Shared& meet(Word lanes, bool by_halves, Word word, unsigned operation) {
    return pause(by_halves ? half_warp_barrier : warp_barrier, lanes, word, operation);
}

// Room for a value of each thread. None is constructed.
template <class Value> struct PerThread {
    alignas(Value) char bytes[1024 * sizeof(Value)];
    Value& operator[](int thread) { return ((Value*)bytes)[thread]; }
};
template <class Value> static __thread PerThread<Value> offered;
template <class Value> alignas(Value) static __thread char total[sizeof(Value)];

// Combines the values of a warp by the tree that a GPU's shuffles make, and overwrites them.
template <int Step, class Value, class Op> inline void combine_halves(Value* values, Op op) {
#pragma GCC unroll 1
    for (int at = 0; at < Step; ++at) values[at] = op(values[at], values[at + Step]);
    if constexpr (Step > 1) combine_halves<Step / 2>(values, op);
}
template <class Value, class Op> inline Value combine_lanes(Value* values, int lanes, Op op) {
    // With a constant step, each level of the tree is one vector instruction.
    if (lanes == warpSize) return combine_halves<warpSize / 2>(values, op), values[0];
    for (int step = warpSize / 2; step > 0; step /= 2)
        for (int at = 0; at < step && at + step < lanes; ++at) values[at] = op(values[at], values[at + step]);
    return values[0];
}

template <class Value, class Op> inline Value combine_warps(Value* values, int threads, Op op) {
    auto of_warp = [&](int first) { return combine_lanes(values + first, threads - first < warpSize ? threads - first : warpSize, op); };
    Value all = of_warp(0);
    for (int first = warpSize; first < threads; first += warpSize) all = op(all, of_warp(first));
    return all;
}

constexpr const char* incomplete_warp = "a reduction that some threads of the warp had left before";
constexpr const char* incomplete_block = "a reduction that some threads of the block had left before";

// A reduction takes one pause. The first thread is the first to go on, and does the work.
template <class Value, class Op> inline Value reduce_warp(Value value, Op op, unsigned lane, unsigned lanes) {
    offered<Value>[thread()] = value;
    Word present = meet(~0ULL >> (64 - lanes), false, 0, reducing).present;
    if (present != ~0ULL >> (64 - lanes)) fail(incomplete_warp);
    if (lane == 0) *(Value*)total<Value> = combine_lanes(&offered<Value>[thread()], lanes, op);
    return *(Value*)total<Value>;
}

// A warp goes on as far as it can before the next does, so a block's result is kept apart from a warp's.
template <class Value, class Op> inline Value reduce_block(Value value, Op op) {
    alignas(Value) static __thread char result[sizeof(Value)];
    unsigned threads = blockDim.x * blockDim.y * blockDim.z;
    offered<Value>[thread()] = value;
    if (pause(block_barrier, 0, 1).count != threads) fail(incomplete_block);
    if (thread() == 0) *(Value*)result = combine_warps(&offered<Value>[0], threads, op);
    return *(Value*)result;
}

__attribute__((error("inline assembly is for one vendor: put it under #ifdef ANYACCEL_CUDA"))) void inline_assembly();
}

namespace anyaccel::target {
using cpu::Word;
static inline unsigned lane() { return cpu::thread() % warpSize; }
static inline Word read_lane(Word lanes, bool by_halves, Word word, unsigned source) {
    return cpu::meet(lanes, by_halves, word, cpu::shuffling).words[source];
}
static inline Word vote(Word lanes, bool by_halves, bool yes) {
    return cpu::meet(lanes, by_halves, yes, cpu::voting).count;
}
static inline Word active_lanes(unsigned line) { return cpu::meet(0, false, 0, cpu::counting_active + line).present; }
static inline void sync_lanes(Word lanes, bool by_halves) { cpu::meet(lanes, by_halves, 0, cpu::synchronizing); }
static inline void sync_grid() { cpu::pause(cpu::grid_barrier); }
}

static inline int __syncthreads_count(int yes) { return anyaccel::cpu::pause(anyaccel::cpu::block_barrier, 0, !!yes).count; }
static inline int __syncthreads_or(int yes) { return __syncthreads_count(yes) != 0; }
static inline int __syncthreads_and(int yes) { return __syncthreads_count(!yes) == 0; }
static inline void __syncthreads() { __syncthreads_count(0); }
// A fence may be in a loop that waits for another thread.
static inline void __threadfence_block() { __atomic_signal_fence(__ATOMIC_SEQ_CST), anyaccel::cpu::poll(); }
static inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST), anyaccel::cpu::poll(); }
static inline void __threadfence_system() { __threadfence(); }
static inline void __nanosleep(unsigned) { anyaccel::cpu::pause(anyaccel::cpu::polling); }
static inline long long clock64() { return anyaccel::cpu::poll(), anyaccel::cpu::shared->clock(); }
[[noreturn]] static inline void __trap() { anyaccel::cpu::fail("a trap"); }

#define ANYACCEL_QUOTE(text) #text
#define ANYACCEL_TEXT(text) ANYACCEL_QUOTE(text)
#define assert(holds) \
    ((holds) ? (void)0 : anyaccel::cpu::fail("the failed assertion `" #holds "` at " __FILE__ ":" ANYACCEL_TEXT(__LINE__)))

#include <anyaccel/warp.h>
#include <anyaccel/cpu_maths.h>
#include <anyaccel/cpu_atomics.h>
#include <anyaccel/cpu_split.h>
#include <anyaccel/cpu_entry.h>
