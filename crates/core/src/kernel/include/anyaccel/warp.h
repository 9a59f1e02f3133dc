// CUDA's warp functions and cache hints for ROCm and the CPU, over the few of `anyaccel::target`.
// Source that was ported to ROCm may define them itself. So each is a worse match than any such overload: it is a
// template, takes its numbers by a conversion, or ends in an empty pack.
#pragma once

namespace anyaccel {
namespace detail {
template <class Type> struct Same { typedef Type type; };

template <class To, class From> __device__ inline To bit_cast(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof to);
    return to;
}

struct Int {
    int value;
    template <class Number> __device__ Int(Number number) : value(int(number)) {}
};

// A mask of 32 bits stands for the same lanes in each half of a warp of 64.
struct Mask {
    unsigned long long lanes;
    bool by_halves;
    template <class Bits> __device__ Mask(Bits bits) : lanes(bits), by_halves(sizeof(Bits) <= 4) {
        if (by_halves) lanes = (lanes & 0xffffffffULL) * 0x100000001ULL;
        lanes &= ~0ULL >> (64 - ANYACCEL_WARP_SIZE);
    }
};

template <class Value> __device__ inline Value read_lane(Mask mask, Value value, unsigned source) {
    target::Word words[(sizeof(Value) - 1) / sizeof(target::Word) + 1] = {};
    __builtin_memcpy(words, &value, sizeof value);
    for (target::Word& word : words) word = target::read_lane(mask.lanes, mask.by_halves, word, source);
    __builtin_memcpy(&value, words, sizeof value);
    return value;
}

// The lane from which each shuffle reads, in a warp that is cut into parts of `width`.
#define ANYACCEL_SOURCE(name, source) \
    __device__ inline unsigned name(unsigned lane, unsigned n, unsigned width) { \
        unsigned first = lane & ~(width - 1u), end = first + width; \
        (void)end; \
        return (source) % ANYACCEL_WARP_SIZE; \
    }
ANYACCEL_SOURCE(lane_at, first + (n & (width - 1u)))
ANYACCEL_SOURCE(lane_up, n <= lane - first ? lane - n : lane)
ANYACCEL_SOURCE(lane_down, n < end - lane ? lane + n : lane)
ANYACCEL_SOURCE(lane_xor, (lane ^ n) < end ? lane ^ n : lane)
#undef ANYACCEL_SOURCE

#if ANYACCEL_WARP_SIZE == 32
typedef unsigned Ballot;
#else
typedef unsigned long long Ballot;
#endif
}
}

#define ANYACCEL_SHUFFLE(name, source) \
    template <class Value> \
    __device__ inline Value name(anyaccel::detail::Mask mask, Value value, anyaccel::detail::Int which, \
                                 anyaccel::detail::Int lanes = ANYACCEL_WARP_SIZE) { \
        return anyaccel::detail::read_lane(mask, value, anyaccel::detail::source(anyaccel::target::lane(), which.value, lanes.value)); \
    }
ANYACCEL_SHUFFLE(__shfl_sync, lane_at) ANYACCEL_SHUFFLE(__shfl_up_sync, lane_up)
ANYACCEL_SHUFFLE(__shfl_down_sync, lane_down) ANYACCEL_SHUFFLE(__shfl_xor_sync, lane_xor)
#undef ANYACCEL_SHUFFLE

__device__ inline anyaccel::detail::Ballot __ballot_sync(anyaccel::detail::Mask mask, anyaccel::detail::Int yes) {
    return anyaccel::target::vote(mask.lanes, mask.by_halves, yes.value) & mask.lanes;
}
__device__ inline int __any_sync(anyaccel::detail::Mask mask, anyaccel::detail::Int yes) {
    return __ballot_sync(mask, yes) != 0;
}
__device__ inline int __all_sync(anyaccel::detail::Mask mask, anyaccel::detail::Int yes) {
    return __ballot_sync(mask, !yes.value) == 0;
}
template <int = 0> __device__ inline void __syncwarp(anyaccel::detail::Mask mask = ~0u) {
    anyaccel::target::sync_lanes(mask.lanes, mask.by_halves);
}
template <int = 0> __device__ inline anyaccel::detail::Ballot __activemask(unsigned line = __builtin_LINE()) {
    return anyaccel::target::active_lanes(line);
}

#define ANYACCEL_LOAD(name) \
    template <class Value, class... None> __device__ inline Value name(const Value* address, None...) { return *address; }
#define ANYACCEL_STORE(name) \
    template <class Value, class... None> \
    __device__ inline void name(Value* address, typename anyaccel::detail::Same<Value>::type value, None...) { \
        *address = value; \
    }
ANYACCEL_LOAD(__ldg) ANYACCEL_LOAD(__ldca) ANYACCEL_LOAD(__ldcg) ANYACCEL_LOAD(__ldcs) ANYACCEL_LOAD(__ldlu)
ANYACCEL_STORE(__stwb) ANYACCEL_STORE(__stcg) ANYACCEL_STORE(__stcs) ANYACCEL_STORE(__stwt)
#undef ANYACCEL_LOAD
#undef ANYACCEL_STORE
