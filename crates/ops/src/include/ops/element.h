// Converting elements as element.rs does on the host, and moving several at once.
#pragma once
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <stdint.h>
#include <type_traits>

namespace ops {
template <class T> constexpr bool is_narrow = std::is_same_v<T, half> || std::is_same_v<T, nv_bfloat16>;

// `N` elements that take one load or store.
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T items[N]; };

template <class Packed> __device__ inline bool is_aligned(const void* address) { return (size_t)address % sizeof(Packed) == 0; }

// A float that rounds to 16 bits as `value` does. Rounding to the nearest twice would not: an inexact one is odd.
template <class From> __device__ inline float to_odd(From value) {
    if constexpr (std::is_integral_v<From> && sizeof(From) > 2) {
        // In two's complement, dropping bits rounds down for either sign, so the same steps serve both.
        uint64_t bits = value, sign = std::is_signed_v<From> ? (int64_t)bits >> 63 : 0;
        uint64_t lost = (1ull << max(0, 40 - (int)__clzll(bits ^ sign))) - 1;
        return (float)(From)((bits | ((bits & lost) + lost)) & ~lost);
    } else if constexpr (sizeof(From) == 8) {
        float near = (float)value;
        if (near == value || value != value) return near;
        return __uint_as_float((__float_as_uint(near) - (fabs((From)near) > fabs(value))) | 1);
    } else {
        return (float)value;
    }
}

// To a float it rounds to the nearest, and a NaN has every bit set but the sign. To an integer it is Rust's `as`.
template <class To, class From> __device__ inline To convert(From value) {
    if constexpr (is_narrow<From>) {
        return convert<To>((float)value);
    } else if constexpr (std::is_same_v<To, half>) {
        return value != value ? __ushort_as_half(0x7fff) : __float2half_rn(to_odd(value));
    } else if constexpr (std::is_same_v<To, nv_bfloat16>) {
        return value != value ? __ushort_as_bfloat16(0x7fff) : __float2bfloat16_rn(to_odd(value));
    } else if constexpr (std::is_integral_v<From>) {
        return (To)value;
    } else if constexpr (std::is_integral_v<To>) {
        constexpr To most = (To)(~0ull >> (64 - 8 * sizeof(To) + std::is_signed_v<To>)), least = (To)~most;
        if (value != value) return 0;
        return value >= 2 * (From)(most / 2 + 1) ? most : value <= (From)least ? least : (To)value;
    } else if constexpr (sizeof(To) == 4) {
        return value != value ? __uint_as_float(~0u >> 1) : (To)value;
    } else {
        return value != value ? __longlong_as_double(~0ull >> 1) : (To)value;
    }
}
}
