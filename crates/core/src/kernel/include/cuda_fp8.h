// CUDA's floats of 8 bits for ROCm and the CPU. They only convert, to the nearest.
#pragma once
#include <cuda_bf16.h>

#define __CUDA_FP8_TYPES_EXIST__
typedef unsigned char __nv_fp8_storage_t;
typedef unsigned short __nv_fp8x2_storage_t;
typedef unsigned __nv_fp8x4_storage_t;
enum __nv_saturation_t { __NV_NOSAT, __NV_SATFINITE };
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

__device__ inline __nv_fp8_storage_t __nv_cvt_float_to_fp8(float value, __nv_saturation_t saturation, __nv_fp8_interpretation_t kind) {
    using anyaccel::detail::bit_cast;
    // The code after the greatest is E5M2's infinity, and E4M3's NaN.
    unsigned places = kind == __NV_E4M3 ? 3 : 2, bias = kind == __NV_E4M3 ? 7 : 15, greatest = kind == __NV_E4M3 ? 0x7e : 0x7b;
    unsigned bits = bit_cast<unsigned>(value), size = bits & 0x7fffffff, dropped = 23 - places, code;
    if (size > 0x7f800000) return 0x7f;
    if (size < (128 - bias) << 23) {
        // Floats near this one are as far apart as the subnormals are, so the sum rounds in the right place.
        unsigned anchor = (128 - bias + dropped) << 23;
        code = bit_cast<unsigned>(bit_cast<float>(size) + bit_cast<float>(anchor)) - anchor;
    } else {
        code = (size - ((127 - bias) << 23) + (1 << (dropped - 1)) - 1 + (size >> dropped & 1)) >> dropped;
    }
    if (code > greatest) code = greatest + (saturation == __NV_NOSAT);
    return (bits >> 24 & 0x80) | code;
}

__device__ inline __half_raw __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t bits, __nv_fp8_interpretation_t kind) {
    if ((bits & 0x7f) > (kind == __NV_E4M3 ? 0x7e : 0x7c)) return {0x7fff};
    if (kind == __NV_E5M2) return {(unsigned short)(bits << 8)};
    // With its fields in a half's places, its exponent is 8 too low.
    return __half((float)__ushort_as_half((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256);
}
__device__ inline __half2_raw __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t bits, __nv_fp8_interpretation_t kind) {
    return {__nv_cvt_fp8_to_halfraw(bits, kind).x, __nv_cvt_fp8_to_halfraw(bits >> 8, kind).x};
}

#define ANYACCEL_ONE(name, One, to_float) \
    __device__ inline __nv_fp8_storage_t __nv_cvt_##name##_to_fp8(One value, __nv_saturation_t saturation, __nv_fp8_interpretation_t kind) { \
        return __nv_cvt_float_to_fp8(to_float(value), saturation, kind); \
    }
ANYACCEL_ONE(double, double, anyaccel::detail::to_odd) ANYACCEL_ONE(halfraw, __half_raw, __half)
ANYACCEL_ONE(bfloat16raw, __nv_bfloat16_raw, __nv_bfloat16)
#undef ANYACCEL_ONE
#define ANYACCEL_TWO(name, Two) \
    __device__ inline __nv_fp8x2_storage_t __nv_cvt_##name##2_to_fp8x2(Two value, __nv_saturation_t saturation, __nv_fp8_interpretation_t kind) { \
        return __nv_cvt_##name##_to_fp8({value.x}, saturation, kind) | __nv_cvt_##name##_to_fp8({value.y}, saturation, kind) << 8; \
    }
ANYACCEL_TWO(float, float2) ANYACCEL_TWO(double, double2) ANYACCEL_TWO(halfraw, __half2_raw) ANYACCEL_TWO(bfloat16raw, __nv_bfloat162_raw)
#undef ANYACCEL_TWO

namespace anyaccel::detail {
template <__nv_fp8_interpretation_t Kind> struct Tiny {
    __nv_fp8_storage_t __x;

    Tiny() = default;
    __device__ explicit Tiny(float value) : __x(__nv_cvt_float_to_fp8(value, __NV_SATFINITE, Kind)) {}
    __device__ explicit Tiny(double value) : Tiny(to_odd(value)) {}
    template <class Format> __device__ explicit Tiny(Narrow<Format> value) : Tiny((float)value) {}
    template <class Integer, class = decltype((char*)0 + Integer())> __device__ explicit Tiny(Integer value) : Tiny((float)value) {}
    __device__ explicit operator __half() const { return __nv_cvt_fp8_to_halfraw(__x, Kind); }
    __device__ explicit operator float() const { return operator __half(); }
    __device__ explicit operator double() const { return operator float(); }
    __device__ explicit operator __nv_bfloat16() const { return operator float(); }
    __device__ explicit operator bool() const { return __x & 0x7f; }
    template <class Integer, class = IfWhole<Integer>> __device__ explicit operator Integer() const { return saturate<Integer>(operator float()); }
};

template <__nv_fp8_interpretation_t Kind> struct TinyPair {
    __nv_fp8x2_storage_t __x;

    TinyPair() = default;
    __device__ explicit TinyPair(float2 value) : __x(__nv_cvt_float2_to_fp8x2(value, __NV_SATFINITE, Kind)) {}
    __device__ explicit TinyPair(double2 value) : __x(__nv_cvt_double2_to_fp8x2(value, __NV_SATFINITE, Kind)) {}
    template <class Format> __device__ explicit TinyPair(Pair<Format> value) : TinyPair(make_float2(value.x, value.y)) {}
    __device__ explicit operator __half2() const { return __nv_cvt_fp8x2_to_halfraw2(__x, Kind); }
    __device__ explicit operator float2() const { return __half22float2(operator __half2()); }
};

template <__nv_fp8_interpretation_t Kind> struct TinyQuad {
    __nv_fp8x4_storage_t __x;

    TinyQuad() = default;
    __device__ explicit TinyQuad(float4 value) : TinyQuad(make_float2(value.x, value.y), make_float2(value.z, value.w)) {}
    __device__ explicit TinyQuad(double4 value) : TinyQuad(make_double2(value.x, value.y), make_double2(value.z, value.w)) {}
    template <class Two> __device__ explicit TinyQuad(Two low, Two high) : __x(TinyPair<Kind>(low).__x | (unsigned)TinyPair<Kind>(high).__x << 16) {}
    __device__ explicit operator float4() const {
        float2 low = float2(bit_cast<TinyPair<Kind>>(__x)), high = float2(bit_cast<TinyPair<Kind>>(__x >> 16));
        return make_float4(low.x, low.y, high.x, high.y);
    }
};
}

typedef anyaccel::detail::Tiny<__NV_E4M3> __nv_fp8_e4m3;
typedef anyaccel::detail::Tiny<__NV_E5M2> __nv_fp8_e5m2;
typedef anyaccel::detail::TinyPair<__NV_E4M3> __nv_fp8x2_e4m3;
typedef anyaccel::detail::TinyPair<__NV_E5M2> __nv_fp8x2_e5m2;
typedef anyaccel::detail::TinyQuad<__NV_E4M3> __nv_fp8x4_e4m3;
typedef anyaccel::detail::TinyQuad<__NV_E5M2> __nv_fp8x4_e5m2;
