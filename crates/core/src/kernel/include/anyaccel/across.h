// CUDA's reductions and matches across a warp, for ROCm and the CPU. With a mask of 32 bits, each half of a warp of 64
// has a result of its own.
#pragma once

namespace anyaccel::detail {
template <class Bits> __device__ inline unsigned long long lanes_of(Bits mask) {
    if (sizeof mask <= 4) return (unsigned long long)(unsigned)mask << (target::lane() & 32);
    return mask & ~0ULL >> (64 - ANYACCEL_WARP_SIZE);
}

template <class Value, class Op> __device__ inline Value reduce_lanes(unsigned long long lanes, Value value, Op op) {
    if (lanes == ~0ULL || lanes == lanes_of(~0u)) {
        for (int step = __builtin_popcountll(lanes) / 2; step > 0; step /= 2) value = op(value, __shfl_xor_sync(lanes, value, step));
        return value;
    }
    Value total = __shfl_sync(lanes, value, __builtin_ctzll(lanes));
    for (unsigned long long rest = lanes & (lanes - 1); rest; rest &= rest - 1)
        total = op(total, __shfl_sync(lanes, value, __builtin_ctzll(rest)));
    return total;
}

// The lanes whose values have the same bits as this one's.
template <class Value> __device__ inline auto match_lanes(unsigned long long lanes, Value value) {
    unsigned long long bits = 0;
    __builtin_memcpy(&bits, &value, sizeof value);
    decltype(__ballot_sync(lanes, 0)) peers = 0;
    for (unsigned long long rest = lanes; rest;) {
        bool is_same = __shfl_sync(lanes, bits, __builtin_ctzll(rest)) == bits;
        auto group = __ballot_sync(lanes, is_same);
        if (is_same) peers = group;
        rest &= ~(unsigned long long)group;
    }
    return peers;
}
}

#define ANYACCEL_EACH(name, Value, result) \
    template <class Bits> __device__ inline Value __reduce_##name##_sync(Bits mask, Value value) { \
        return anyaccel::detail::reduce_lanes(anyaccel::detail::lanes_of(mask), value, [](Value a, Value b) -> Value { return result; }); \
    }
ANYACCEL_EACH(add, unsigned, a + b) ANYACCEL_EACH(min, unsigned, a < b ? a : b) ANYACCEL_EACH(max, unsigned, a < b ? b : a)
ANYACCEL_EACH(add, int, (unsigned)a + b) ANYACCEL_EACH(min, int, a < b ? a : b) ANYACCEL_EACH(max, int, a < b ? b : a)
ANYACCEL_EACH(and, unsigned, a & b) ANYACCEL_EACH(or, unsigned, a | b) ANYACCEL_EACH(xor, unsigned, a ^ b)
#undef ANYACCEL_EACH

template <class Bits, class Value> __device__ inline auto __match_any_sync(Bits mask, Value value) {
    return anyaccel::detail::match_lanes(anyaccel::detail::lanes_of(mask), value);
}
template <class Bits, class Value> __device__ inline auto __match_all_sync(Bits mask, Value value, int* all_match) {
    auto peers = __match_any_sync(mask, value);
    *all_match = peers == anyaccel::detail::lanes_of(mask);
    return *all_match ? peers : 0;
}
