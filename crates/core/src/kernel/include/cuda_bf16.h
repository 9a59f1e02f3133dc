// CUDA's bf16 for ROCm and the CPU.
#pragma once
#include <cuda_fp16.h>

namespace anyaccel::detail {
struct Bfloat {
    __device__ static unsigned short round(float value) {
        unsigned bits = bit_cast<unsigned>(value);
        return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    __device__ static float widen(unsigned short bits) { return bit_cast<float>((unsigned)bits << 16); }
};
}

// A hipRTC that has a bf16 of its own uses these names for it, and a return type cannot be overloaded.
#ifdef ANYACCEL_HIP
#define __float2bfloat16 anyaccel_float2bfloat16
#define __double2bfloat16 anyaccel_double2bfloat16
#define __ushort_as_bfloat16 anyaccel_ushort_as_bfloat16
#define __short_as_bfloat16 anyaccel_short_as_bfloat16
#define __float22bfloat162_rn anyaccel_float22bfloat162_rn
#endif

typedef anyaccel::detail::Narrow<anyaccel::detail::Bfloat> __nv_bfloat16, nv_bfloat16;
typedef anyaccel::detail::Pair<anyaccel::detail::Bfloat> __nv_bfloat162, nv_bfloat162;
typedef anyaccel::detail::NarrowBits<anyaccel::detail::Bfloat> __nv_bfloat16_raw;
typedef anyaccel::detail::PairBits<anyaccel::detail::Bfloat> __nv_bfloat162_raw;
ANYACCEL_CONVERSIONS(bfloat16, __nv_bfloat16, __nv_bfloat162)
