// CUDA's bf16 for ROCm and the CPU.
#pragma once
#include <cuda_fp16.h>

namespace anyaccel::detail {
struct Bfloat {
    static constexpr int places = 7;
    static constexpr bool is_packed = false;
    __device__ static unsigned short round(float value) {
        unsigned bits = bit_cast<unsigned>(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    __device__ static float widen(unsigned short bits) { return bit_cast<float>((unsigned)bits << 16); }
    __device__ static float fma(float a, float b, float c) { return fma_to_odd(a, b, c); }
};
}

typedef anyaccel::detail::Narrow<anyaccel::detail::Bfloat> __nv_bfloat16, nv_bfloat16;
typedef anyaccel::detail::Pair<anyaccel::detail::Bfloat> __nv_bfloat162, nv_bfloat162;
typedef anyaccel::detail::NarrowBits<anyaccel::detail::Bfloat> __nv_bfloat16_raw;
typedef anyaccel::detail::PairBits<anyaccel::detail::Bfloat> __nv_bfloat162_raw;
ANYACCEL_CONVERSIONS(bfloat16, __nv_bfloat16, __nv_bfloat162)
ANYACCEL_MATHS(__nv_bfloat16, __nv_bfloat162)

#define __CUDA_BF16_TYPES_EXIST__
#define CUDART_ZERO_BF16 __ushort_as_bfloat16(0)
#define CUDART_NEG_ZERO_BF16 __ushort_as_bfloat16(0x8000)
#define CUDART_MIN_DENORM_BF16 __ushort_as_bfloat16(1)
#define CUDART_ONE_BF16 __ushort_as_bfloat16(0x3f80)
#define CUDART_MAX_NORMAL_BF16 __ushort_as_bfloat16(0x7f7f)
#define CUDART_INF_BF16 __ushort_as_bfloat16(0x7f80)
#define CUDART_NAN_BF16 __ushort_as_bfloat16(0x7fff)
