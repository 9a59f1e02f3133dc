// What GPU source takes for granted, for the host's compiler. It includes no header, as the real
// compilers do not, so a kernel may have any name.

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
struct uint3 { unsigned x, y, z; };
typedef uint3 dim3;

// The same as `Block` in grid.rs.
struct sim_block {
    uint3 thread, next, index, size, grid;
    void (*pause)(int reason);
    long long (*clock)();
};
enum { sim_block_barrier, sim_warp_barrier, sim_fault };

static __thread sim_block* sim_now;
alignas(64) __thread char sim_dynamic_shared[SIM_SHARED_BYTES];

#define threadIdx (sim_now->thread)
#define blockIdx (sim_now->index)
#define blockDim (sim_now->size)
#define gridDim (sim_now->grid)
#define __shared__ thread_local
#define __global__
static const int warpSize = SIM_WARP;

static inline void sim_pause(int reason) {
    uint3 thread = threadIdx;
    sim_now->pause(reason);
    threadIdx = thread;
}
static inline void __syncthreads() { sim_pause(sim_block_barrier); }
static inline void __syncwarp(unsigned = 0) { sim_pause(sim_warp_barrier); }
static inline void __trap() { sim_pause(sim_fault); }
static inline void __threadfence_system() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
static inline void __threadfence() { __threadfence_system(); }
static inline void __threadfence_block() {}
static inline long long clock64() { return sim_now->clock(); }
static inline long long wall_clock64() { return clock64(); }
static inline void __nanosleep(unsigned) { clock64(); }
template <class T> T __ldg(const T* address) { return *address; }
extern "C" int printf(const char*, ...);
extern "C" void* memcpy(void*, const void*, size_t);
extern "C" void* memset(void*, int, size_t);

template <class T> struct sim_same { typedef T type; };
template <class To, class From> To sim_bits(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}
static inline float __int_as_float(int x) { return sim_bits<float>(x); }
static inline float __uint_as_float(unsigned x) { return sim_bits<float>(x); }
static inline int __float_as_int(float x) { return sim_bits<int>(x); }
static inline unsigned __float_as_uint(float x) { return sim_bits<unsigned>(x); }

#define SIM_VECTORS(name, T) \
    struct name##2 { T x, y; }; \
    struct name##4 { T x, y, z, w; }; \
    static inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    static inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIM_VECTORS(float, float) SIM_VECTORS(double, double) SIM_VECTORS(int, int) SIM_VECTORS(uint, unsigned)

#define SIM_UNARY(name) \
    static inline float name##f(float x) { return __builtin_##name##f(x); } \
    static inline float name(float x) { return __builtin_##name##f(x); } \
    static inline double name(double x) { return __builtin_##name(x); }
#define SIM_BINARY(name) \
    static inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
    static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    static inline double name(double x, double y) { return __builtin_##name(x, y); }
// In a namespace, so that the names do not take the place of the C library's.
namespace sim_maths {
SIM_UNARY(exp) SIM_UNARY(exp2) SIM_UNARY(expm1) SIM_UNARY(log) SIM_UNARY(log2) SIM_UNARY(log10)
SIM_UNARY(log1p) SIM_UNARY(sqrt) SIM_UNARY(sin) SIM_UNARY(cos) SIM_UNARY(tan) SIM_UNARY(tanh)
SIM_UNARY(erf) SIM_UNARY(fabs) SIM_UNARY(floor) SIM_UNARY(ceil) SIM_UNARY(round) SIM_UNARY(trunc)
SIM_BINARY(pow) SIM_BINARY(fmin) SIM_BINARY(fmax) SIM_BINARY(fmod) SIM_BINARY(atan2) SIM_BINARY(copysign)
static inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
static inline float rsqrtf(float x) { return 1 / sqrtf(x); }
static inline float __expf(float x) { return expf(x); }
static inline float __logf(float x) { return logf(x); }
static inline float __fdividef(float x, float y) { return x / y; }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> T abs(T x) { return x < 0 ? -x : x; }
template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return b < a ? b : a; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return a < b ? b : a; }
}
using namespace sim_maths;

#define SIM_ATOMIC(name, result) \
    template <class T> T name(T* address, typename sim_same<T>::type value) { \
        T old, next; \
        __atomic_load(address, &old, __ATOMIC_RELAXED); \
        do next = result; \
        while (!__atomic_compare_exchange(address, &old, &next, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)); \
        return old; \
    }
SIM_ATOMIC(atomicAdd, old + value) SIM_ATOMIC(atomicSub, old - value) SIM_ATOMIC(atomicExch, value)
SIM_ATOMIC(atomicMin, min(old, value)) SIM_ATOMIC(atomicMax, max(old, value))
SIM_ATOMIC(atomicAnd, old & value) SIM_ATOMIC(atomicOr, old | value) SIM_ATOMIC(atomicXor, old ^ value)
template <class T> T atomicCAS(T* address, typename sim_same<T>::type old, typename sim_same<T>::type next) {
    __atomic_compare_exchange(address, &old, &next, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST);
    return old;
}

static inline unsigned sim_rank() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
template <class T> T sim_shuffle(T value, unsigned lane, unsigned width) {
    static __thread T offered[1024];
    unsigned rank = sim_rank();
    offered[rank] = value;
    __syncwarp();
    if (lane < width) value = offered[rank - rank % width + lane];
    __syncwarp();
    return value;
}
#define SIM_SHUFFLE(name, lane) \
    template <class T> T name(T value, unsigned n, unsigned width = warpSize) { return sim_shuffle(value, lane, width); } \
    template <class T> T name##_sync(unsigned long long, T value, unsigned n, unsigned width = warpSize) { return name(value, n, width); }
SIM_SHUFFLE(__shfl, n % width) SIM_SHUFFLE(__shfl_xor, sim_rank() % width ^ n)
SIM_SHUFFLE(__shfl_down, sim_rank() % width + n) SIM_SHUFFLE(__shfl_up, sim_rank() % width - n)

// The same as `Parameter` in program.rs.
struct sim_parameter { unsigned size, alignment, is_pointer; };
template <class T> constexpr bool sim_is_pointer = false;
template <class T> constexpr bool sim_is_pointer<T*> = true;

template <class... P> const sim_parameter* sim_describe(void (*)(P...)) {
    static const sim_parameter list[] = {{sizeof(P), alignof(P), sim_is_pointer<P>}..., {}};
    return list;
}

template <class T> T sim_next_argument(const void* const*& arguments) {
    T value;
    __builtin_memcpy(&value, *arguments++, sizeof value);
    return value;
}

// Runs the threads of a block that have not started. A constructor, as braces evaluate in order.
template <auto kernel> struct sim_threads {
    template <class... P> sim_threads(P... arguments) {
        sim_block& block = *sim_now;
        while (block.next.z < block.size.z) {
            block.thread = block.next;
            if (++block.next.x == block.size.x) {
                block.next.x = 0;
                if (++block.next.y == block.size.y) block.next.y = 0, ++block.next.z;
            }
            kernel(arguments...);
        }
    }
};
template <auto kernel, class... P> void sim_run(void (*)(P...), const void* const* arguments) {
    sim_threads<kernel>{sim_next_argument<P>(arguments)...};
}

#define SIM_EXPORT(name) \
    extern "C" const sim_parameter* sim_parameters_##name() { return sim_describe(name); } \
    extern "C" void sim_entry_##name(sim_block* block, const void* const* arguments) { \
        sim_now = block; \
        sim_run<name>(name, arguments); \
    }
