// CUDA's maths and its intrinsics for bits and conversions. A namespace keeps the names apart from the C library's.
#pragma once
#include <anyaccel/cpu_elementary.h>

namespace anyaccel::maths {
template <class Number> using IfInteger = decltype((char*)0 + Number());
template <class Number> using Arithmetic = decltype(__builtin_fabs(Number()) + (true ? Number() : 0));

#define ANYACCEL_UNARY(name, narrow, wide) \
    inline float name##f(float x) { return narrow; } \
    inline float name(float x) { return narrow; } \
    inline double name(double x) { return wide; } \
    template <class Number, class = IfInteger<Number>> double name(Number x) { return name((double)x); }
#define ANYACCEL_BUILTIN(name) ANYACCEL_UNARY(name, __builtin_##name##f(x), __builtin_##name(x))
#define ANYACCEL_OURS(name) ANYACCEL_UNARY(name, elementary::name(x), __builtin_##name(x))
ANYACCEL_OURS(exp) ANYACCEL_OURS(exp2) ANYACCEL_OURS(log) ANYACCEL_OURS(log2) ANYACCEL_OURS(log10)
ANYACCEL_OURS(sin) ANYACCEL_OURS(cos) ANYACCEL_OURS(tanh) ANYACCEL_OURS(erf)
#undef ANYACCEL_OURS
ANYACCEL_BUILTIN(expm1) ANYACCEL_BUILTIN(log1p) ANYACCEL_BUILTIN(sqrt) ANYACCEL_BUILTIN(cbrt) ANYACCEL_BUILTIN(tan)
ANYACCEL_BUILTIN(asin) ANYACCEL_BUILTIN(acos) ANYACCEL_BUILTIN(atan)
ANYACCEL_BUILTIN(sinh) ANYACCEL_BUILTIN(cosh)
ANYACCEL_BUILTIN(asinh) ANYACCEL_BUILTIN(acosh) ANYACCEL_BUILTIN(atanh)
ANYACCEL_BUILTIN(erfc) ANYACCEL_BUILTIN(lgamma) ANYACCEL_BUILTIN(tgamma)
ANYACCEL_BUILTIN(fabs) ANYACCEL_BUILTIN(floor) ANYACCEL_BUILTIN(ceil) ANYACCEL_BUILTIN(round)
ANYACCEL_BUILTIN(trunc) ANYACCEL_BUILTIN(rint) ANYACCEL_BUILTIN(nearbyint)
ANYACCEL_UNARY(rsqrt, 1 / sqrt(x), 1 / sqrt(x))
ANYACCEL_UNARY(exp10, elementary::exp10(x), __builtin_pow(10, x))
ANYACCEL_UNARY(normcdf, erfc(x * -0.70710678118654752440) / 2, erfc(x * -0.70710678118654752440) / 2)
#undef ANYACCEL_BUILTIN
#undef ANYACCEL_UNARY

#define ANYACCEL_BINARY_WITH(name, narrow) \
    inline float name##f(float x, float y) { return narrow(x, y); } \
    inline float name(float x, float y) { return narrow(x, y); } \
    template <class X, class Y, class = Arithmetic<X>, class = Arithmetic<Y>> double name(X x, Y y) { \
        return __builtin_##name(x, y); \
    }
#define ANYACCEL_BINARY(name) ANYACCEL_BINARY_WITH(name, __builtin_##name##f)
ANYACCEL_BINARY_WITH(pow, elementary::pow)
ANYACCEL_BINARY(fmod) ANYACCEL_BINARY(remainder) ANYACCEL_BINARY(atan2) ANYACCEL_BINARY(hypot)
ANYACCEL_BINARY(copysign) ANYACCEL_BINARY(fdim) ANYACCEL_BINARY(nextafter)
#undef ANYACCEL_BINARY
#undef ANYACCEL_BINARY_WITH
inline float pow(float x, int y) { return __builtin_pow(x, y); }

// A NaN loses to a number, and -0 is less than +0. The C library's are calls, which the compiler cannot inline.
template <class Number> constexpr bool anyaccel_less(Number x, Number y) { return x < y; }
constexpr bool anyaccel_less(float x, float y) { return (x < y) | ((x == y) & (__builtin_copysignf(1, x) < 0)); }
constexpr bool anyaccel_less(double x, double y) { return (x < y) | ((x == y) & (__builtin_copysign(1, x) < 0)); }
template <class X, class Y> constexpr auto min(X x, Y y) -> decltype(Arithmetic<X>(), x + y) {
    return anyaccel_less(decltype(x + y)(y), decltype(x + y)(x)) | (x != x) ? y : x;
}
template <class X, class Y> constexpr auto max(X x, Y y) -> decltype(Arithmetic<X>(), x + y) {
    return anyaccel_less(decltype(x + y)(x), decltype(x + y)(y)) | (x != x) ? y : x;
}
inline float fminf(float x, float y) { return min(x, y); }
inline float fmaxf(float x, float y) { return max(x, y); }
template <class X, class Y> auto fmin(X x, Y y) -> decltype(x + y + 0.0f) { return min(x, y); }
template <class X, class Y> auto fmax(X x, Y y) -> decltype(x + y + 0.0f) { return max(x, y); }
inline unsigned umin(unsigned x, unsigned y) { return min(x, y); }
inline unsigned umax(unsigned x, unsigned y) { return max(x, y); }
inline float abs(float x) { return fabs(x); }
inline double abs(double x) { return fabs(x); }
template <class Number, class = IfInteger<Number>> auto abs(Number x) { return x < 0 ? -x : +x; }
inline long labs(long x) { return abs(x); }
inline long long llabs(long long x) { return abs(x); }

inline float fmaf(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline float fma(float x, float y, float z) { return __builtin_fmaf(x, y, z); }
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }
inline float ldexpf(float x, int power) { return __builtin_ldexpf(x, power); }
inline float ldexp(float x, int power) { return __builtin_ldexpf(x, power); }
inline double ldexp(double x, int power) { return __builtin_ldexp(x, power); }
inline float frexpf(float x, int* power) { return __builtin_frexpf(x, power); }
inline float frexp(float x, int* power) { return __builtin_frexpf(x, power); }
inline double frexp(double x, int* power) { return __builtin_frexp(x, power); }
inline float modff(float x, float* whole) { return __builtin_modff(x, whole); }
inline long lrintf(float x) { return __builtin_lrintf(x); }
inline long lroundf(float x) { return __builtin_lroundf(x); }
inline void sincosf(float x, float* sine, float* cosine) { *sine = sin(x), *cosine = cos(x); }
inline void sincos(double x, double* sine, double* cosine) { *sine = sin(x), *cosine = cos(x); }
template <class Number> bool isnan(Number x) { return __builtin_isnan(x + 0.0f); }
template <class Number> bool isinf(Number x) { return __builtin_isinf(x + 0.0f); }
template <class Number> bool isfinite(Number x) { return __builtin_isfinite(x + 0.0f); }
template <class Number> bool signbit(Number x) { return __builtin_signbit(x * 1.0f); }
}
using namespace anyaccel::maths;

#define ANYACCEL_FAST(name) static inline float __##name(float x) { return name(x); }
ANYACCEL_FAST(expf) ANYACCEL_FAST(exp10f) ANYACCEL_FAST(logf) ANYACCEL_FAST(log2f) ANYACCEL_FAST(log10f)
ANYACCEL_FAST(sinf) ANYACCEL_FAST(cosf) ANYACCEL_FAST(tanf)
#undef ANYACCEL_FAST
static inline float __powf(float x, float y) { return powf(x, y); }
static inline void __sincosf(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
static inline float __fdividef(float x, float y) { return x / y; }
static inline float fdividef(float x, float y) { return x / y; }
static inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }

#define ANYACCEL_BITS(name, To, From) static inline To name(From x) { return anyaccel::detail::bit_cast<To>(x); }
ANYACCEL_BITS(__int_as_float, float, int) ANYACCEL_BITS(__float_as_int, int, float)
ANYACCEL_BITS(__uint_as_float, float, unsigned) ANYACCEL_BITS(__float_as_uint, unsigned, float)
ANYACCEL_BITS(__longlong_as_double, double, long long) ANYACCEL_BITS(__double_as_longlong, long long, double)
#undef ANYACCEL_BITS

static inline float __int2float_rn(int x) { return x; }
static inline float __uint2float_rn(unsigned x) { return x; }
static inline float __double2float_rn(double x) { return x; }

static inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
static inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
static inline unsigned __brev(unsigned x) {
    x = (x & 0x55555555) << 1 | (x >> 1 & 0x55555555);
    x = (x & 0x33333333) << 2 | (x >> 2 & 0x33333333);
    return __builtin_bswap32((x & 0x0f0f0f0f) << 4 | (x >> 4 & 0x0f0f0f0f));
}
static inline int __mul24(int x, int y) { return (unsigned)((int)((unsigned)x << 8) >> 8) * ((int)((unsigned)y << 8) >> 8); }
static inline int __mulhi(int x, int y) { return (long long)x * y >> 32; }
static inline unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
#ifdef ANYACCEL_OPENCL
static inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) { return __spirv_ocl_u_mul_hi(x, y); }
#else
static inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) { return (unsigned __int128)x * y >> 64; }
#endif
static inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
    return ((unsigned long long)high << 32 | low) << (by & 31) >> 32;
}
static inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
    return ((unsigned long long)high << 32 | low) >> (by & 31);
}
static inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choice) {
    unsigned result = 0;
    for (int at = 0; at < 4; ++at) result |= (((unsigned long long)high << 32 | low) >> 8 * (choice >> 4 * at & 7) & 255) << 8 * at;
    return result;
}
