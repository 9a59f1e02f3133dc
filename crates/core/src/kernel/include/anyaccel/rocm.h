// What CUDA source takes for granted and hipRTC lacks.
#pragma once

// hipRTC has atomics for more types than CUDA, which programs define for themselves. Ours give way to those.
#define ANYACCEL_ATOMICS(each) \
    each(atomicAdd) each(atomicSub) each(atomicExch) each(atomicMin) each(atomicMax) each(atomicAnd) each(atomicOr) \
    each(atomicXor) each(atomicInc) each(atomicDec) each(atomicCAS)
#define ANYACCEL_EACH(name) \
    template <class Value, class... Operands> \
    __device__ inline auto anyaccel_##name(Value* address, Operands... all) -> decltype(name(address, Value(all)...)) { \
        return name(address, Value(all)...); \
    } \
    template <class... Arguments> __device__ inline auto name##_block(Arguments... all) { return anyaccel_##name(all...); }
ANYACCEL_ATOMICS(ANYACCEL_EACH)
#undef ANYACCEL_EACH
#undef ANYACCEL_ATOMICS

#include <anyaccel/renamed.h>
#include <anyaccel/vectors.h>
// hipRTC's indices do not convert to a `uint3`.
template <class Index> struct anyaccel_Index : Index {
    __device__ operator uint3() const { return {this->x, this->y, this->z}; }
};
#define ANYACCEL_EACH(name) static constexpr __device__ anyaccel_Index<decltype(name)> anyaccel_##name{};
ANYACCEL_EACH(threadIdx) ANYACCEL_EACH(blockIdx)
#undef ANYACCEL_EACH
#define threadIdx anyaccel_threadIdx
#define blockIdx anyaccel_blockIdx

// Names that hipRTC takes for itself.
#undef MASK1
#undef MASK2

#if defined(__AMDGCN_WAVEFRONT_SIZE)
#define ANYACCEL_WARP_SIZE __AMDGCN_WAVEFRONT_SIZE
#elif defined(__GFX8__) || defined(__GFX9__)
#define ANYACCEL_WARP_SIZE 64
#else
#define ANYACCEL_WARP_SIZE 32
#endif

// ROCm 5.2 lacks it.
typedef __PTRDIFF_TYPE__ ptrdiff_t;

#define __grid_constant__
// These give way to a program's own, as those of warp.h do.
template <int = 0> [[noreturn]] __device__ inline void __trap() { __builtin_trap(); }
template <class... Time> __device__ inline void __nanosleep(Time...) { __builtin_amdgcn_s_sleep(2); }
template <int = 0> __device__ inline void* operator new(size_t, void* place) noexcept { return place; }
// The cycle counter of RDNA 3 has 20 bits. The wall clock counts at 100 MHz, and this at about the card's own rate.
#ifdef __GFX11__
#define clock64() (wall_clock64() * 25)
#endif
#ifndef NULL
#define NULL __null
#endif
#ifndef assert
#define assert(holds) ((holds) ? (void)0 : __builtin_trap())
#endif

// The lanes of a wavefront run in step, so none has to be waited for.
namespace anyaccel::target {
typedef unsigned Word;
__device__ inline unsigned lane() { return __lane_id(); }
__device__ inline Word read_lane(unsigned long long, bool, Word word, unsigned source) {
    return __builtin_amdgcn_ds_bpermute(source << 2, word);
}
__device__ inline unsigned long long vote(unsigned long long, bool, bool yes) { return __ballot(yes); }
__device__ inline unsigned long long active_lanes(unsigned) { return __ballot(1); }
__device__ inline void sync_lanes(unsigned long long, bool) {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}
__device__ inline void sync_grid() { __ockl_grid_sync(); }
}

#include <anyaccel/warp.h>
