// CUDA's f16 for ROCm and the CPU.
#pragma once
#include <anyaccel/narrow.h>

// hipRTC's own f16 is not used: it truncates where it should round, and orders NaNs.
namespace anyaccel::detail {
struct Half {
    static constexpr int places = 10;
#ifdef ANYACCEL_HIP
    // The compiler turns an operation between these two into the card's own for f16.
    __device__ static unsigned short round(float value) { return bit_cast<unsigned short>((_Float16)value); }
    __device__ static float widen(unsigned short bits) { return bit_cast<_Float16>(bits); }
    __device__ static float fma(float a, float b, float c) { return __builtin_fmaf16(a, b, c); }
    // One instruction serves both of a pair.
    static constexpr bool is_packed = true;
    typedef _Float16 Lanes __attribute__((ext_vector_type(2)));
    template <class Two> __device__ static Lanes lanes(Two pair) { return bit_cast<Lanes>(pair); }
    template <class Two> __device__ static Two fma_lanes(Two a, Two b, Two c) {
        return bit_cast<Two>(__ocml_fma_2f16(lanes(a), lanes(b), lanes(c)));
    }
#else
    static constexpr bool is_packed = false;
    __device__ static unsigned short round(float value) {
        unsigned bits = bit_cast<unsigned>(value), sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
        if (size > 0x7f800000) return 0x7fff;
        if (size >= 0x477ff000) return sign | 0x7c00;
        // Floats near a half are 2^-24 apart, as subnormal halves are, so the sum rounds in the right place.
        if (size < 0x38800000) return sign | (bit_cast<unsigned>(bit_cast<float>(size) + 0.5f) - 0x3f000000);
        return sign | (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    }
    __device__ static float widen(unsigned short bits) {
        unsigned size = bits & 0x7fff;
        unsigned wide = size >= 0x7c00  ? size << 13 | 0x7f800000
                        : size >= 0x400 ? (size << 13) + 0x38000000
                                        : bit_cast<unsigned>(size * 0x1p-24f);
        return bit_cast<float>((bits & 0x8000u) << 16 | wide);
    }
    __device__ static float fma(float a, float b, float c) { return fma_to_odd(a, b, c); }
#endif
};
}

typedef anyaccel::detail::Narrow<anyaccel::detail::Half> __half, half, __nv_half, nv_half;
typedef anyaccel::detail::Pair<anyaccel::detail::Half> __half2, half2, __nv_half2, nv_half2;
typedef anyaccel::detail::NarrowBits<anyaccel::detail::Half> __half_raw;
typedef anyaccel::detail::PairBits<anyaccel::detail::Half> __half2_raw;
ANYACCEL_CONVERSIONS(half, __half, __half2)
ANYACCEL_MATHS(__half, __half2)

#define __CUDA_FP16_TYPES_EXIST__
#define CUDART_ZERO_FP16 __ushort_as_half(0)
#define CUDART_NEG_ZERO_FP16 __ushort_as_half(0x8000)
#define CUDART_MIN_DENORM_FP16 __ushort_as_half(1)
#define CUDART_ONE_FP16 __ushort_as_half(0x3c00)
#define CUDART_MAX_NORMAL_FP16 __ushort_as_half(0x7bff)
#define CUDART_INF_FP16 __ushort_as_half(0x7c00)
#define CUDART_NAN_FP16 __ushort_as_half(0x7fff)
