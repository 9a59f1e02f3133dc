// CUDA's f16 for ROCm and the CPU.
#pragma once
#include <anyaccel/narrow.h>

#ifdef ANYACCEL_HIP
// hipRTC has the types and most functions. These are templates so that they yield to any that it gains.
template <class = void> __device__ inline __half atomicAdd(__half* address, __half addend) {
    return anyaccel::detail::add_atomically(address, addend);
}
template <class = void> __device__ inline __half2 atomicAdd(__half2* address, __half2 addend) {
    return anyaccel::detail::add_atomically(address, addend);
}
template <class = void> __device__ inline __half2 __hmax2(__half2 a, __half2 b) {
    return __halves2half2(__hmax(__low2half(a), __low2half(b)), __hmax(__high2half(a), __high2half(b)));
}
template <class = void> __device__ inline __half2 __hmin2(__half2 a, __half2 b) {
    return __halves2half2(__hmin(__low2half(a), __low2half(b)), __hmin(__high2half(a), __high2half(b)));
}
template <class = void> __device__ inline __half __double2half(double value) {
    return __float2half(anyaccel::detail::to_odd(value));
}
#else
namespace anyaccel::detail {
struct Half {
    static unsigned short round(float value) {
        unsigned bits = bit_cast<unsigned>(value), sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
        if (size > 0x7f800000) return 0x7fff;
        if (size >= 0x477ff000) return sign | 0x7c00;
        // Floats near a half are 2^-24 apart, as subnormal halves are, so the sum rounds in the right place.
        if (size < 0x38800000) return sign | (bit_cast<unsigned>(bit_cast<float>(size) + 0.5f) - 0x3f000000);
        return sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    }
    static float widen(unsigned short bits) {
        unsigned size = bits & 0x7fff;
        unsigned wide = size >= 0x7c00  ? size << 13 | 0x7f800000
                        : size >= 0x400 ? (size << 13) + 0x38000000
                                        : bit_cast<unsigned>(size * 0x1p-24f);
        return bit_cast<float>((bits & 0x8000u) << 16 | wide);
    }
};
}

typedef anyaccel::detail::Narrow<anyaccel::detail::Half> __half, half;
typedef anyaccel::detail::Pair<anyaccel::detail::Half> __half2, half2;
typedef anyaccel::detail::NarrowBits<anyaccel::detail::Half> __half_raw;
typedef anyaccel::detail::PairBits<anyaccel::detail::Half> __half2_raw;
ANYACCEL_CONVERSIONS(half, __half, __half2)
#endif
