// The rarer part of CUDA's maths and C library. Each is a template, which costs little unless it is used, and a float's
// result is a double's, rounded.
#pragma once

extern "C" void* malloc(size_t);
extern "C" void free(void*);
inline void* operator new(size_t, void* place) noexcept { return place; }
inline void* operator new[](size_t, void* place) noexcept { return place; }
typedef long clock_t;
template <int = 0> inline clock_t clock() { return clock64(); }

namespace anyaccel::special {
extern "C" double j0(double), j1(double), y0(double), y1(double);
constexpr double pi = 3.14159265358979323846, root_of_pi = 1.77245385090551602730, root_of_two = 1.41421356237309504880;

// The sine of pi times `x + shift`, with an exact remainder.
template <class Real> Real sine(Real x, Real shift) {
    Real rest = __builtin_remainder(x, 2);
    if (shift != 0) return __builtin_sin(pi * (shift - __builtin_fabs(rest)));
    if (__builtin_fabs(rest) > 0.5) rest = __builtin_copysign(1, rest) - rest;
    return rest == 0 ? 0 * x : __builtin_sin(pi * rest);
}

// exp(x²) erfc(x). Where erfc gets too small, by its continued fraction.
template <class Real> Real scaled_erfc(Real x) {
    if (!(x > 5)) return x < -27 ? __builtin_inf() : __builtin_exp(x * x) * (1 + __builtin_fma(x, x, -(x * x))) * __builtin_erfc(x);
    Real fraction = x;
    for (int term = 30; term > 0; --term) fraction = x + term * 0.5 / fraction;
    return 1 / root_of_pi / fraction;
}

// Newton's method, on erf near 0 and on the logarithm of erfc in the tails. `rest` is 1 - |y|, with all its digits.
template <class Real> Real inverse_erf(Real y, Real rest) {
    if (!(rest > 0)) return rest == 0 ? y * __builtin_inf() : __builtin_nan("");
    if (y == 0) return y;
    Real x = rest > 0.5 ? y : __builtin_sqrt(-__builtin_log(rest));
    for (int step = 0; step < 7; ++step) {
        if (rest > 0.5) {
            x -= (__builtin_erf(x) - y) * (root_of_pi / 2) * __builtin_exp(x * x);
        } else {
            Real scaled = scaled_erfc(x);
            x += (__builtin_log(scaled) - x * x - __builtin_log(rest)) * (root_of_pi / 2) * scaled;
        }
    }
    return __builtin_copysign(x, y);
}
template <class Real> Real inverse_erfc(Real y) { return inverse_erf(1 - y, y < 1 ? y : 2 - y); }

// The modified Bessel function of order 0 or 1, by its series, whose terms have one sign.
template <class Real> Real bessel_i(int order, Real x) {
    Real term = order ? x / 2 : 1, sum = term;
    for (int k = 1; __builtin_fabs(term) > 0x1p-60 * __builtin_fabs(sum); ++k) sum += term *= x / (2 * k) * x / (2 * (k + order));
    return order || x == x ? sum : x;
}
}

// These are in the namespace of the common ones, which keeps their names apart from the C library's.
namespace anyaccel::maths {
// `parameters` is a macro that lists them for a type, and `Wide` is double.
#define ANYACCEL_ONE(name, Result, Real, parameters, ...) \
    template <class Wide = double> inline Result name(parameters(Real)) { return __VA_ARGS__; }
#define ANYACCEL_BOTH(name, parameters, ...) \
    ANYACCEL_ONE(name##f, float, float, parameters, __VA_ARGS__) ANYACCEL_ONE(name, float, float, parameters, __VA_ARGS__) \
    ANYACCEL_ONE(name, double, double, parameters, __VA_ARGS__)
#define ANYACCEL_WHOLE(name, Result) \
    ANYACCEL_ONE(name##f, Result, float, ANYACCEL_X, __builtin_##name(Wide(x))) ANYACCEL_ONE(name, Result, double, ANYACCEL_X, __builtin_##name(Wide(x)))
#define ANYACCEL_X(Real) Real x
#define ANYACCEL_XY(Real) Real x, Real y
#define ANYACCEL_XYZ(Real) Real x, Real y, Real z
#define ANYACCEL_XYZW(Real) Real x, Real y, Real z, Real w
#define ANYACCEL_XN(Real) Real x, int n
#define ANYACCEL_XYN(Real) Real x, Real y, int* n
#define ANYACCEL_UNARY(name, ...) ANYACCEL_BOTH(name, ANYACCEL_X, __VA_ARGS__)
ANYACCEL_UNARY(sinpi, special::sine<Wide>(x, 0)) ANYACCEL_UNARY(cospi, special::sine<Wide>(x, 0.5))
ANYACCEL_UNARY(erfcx, special::scaled_erfc<Wide>(x)) ANYACCEL_UNARY(erfcinv, special::inverse_erfc<Wide>(x))
ANYACCEL_UNARY(erfinv, special::inverse_erf<Wide>(x, 1 - __builtin_fabs(x)))
ANYACCEL_UNARY(normcdfinv, 0 - special::root_of_two * special::inverse_erfc<Wide>(2.0 * x))
ANYACCEL_UNARY(cyl_bessel_i0, special::bessel_i<Wide>(0, x)) ANYACCEL_UNARY(cyl_bessel_i1, special::bessel_i<Wide>(1, x))
ANYACCEL_UNARY(j0, special::j0(Wide(x))) ANYACCEL_UNARY(j1, special::j1(Wide(x)))
ANYACCEL_UNARY(y0, special::y0(Wide(x))) ANYACCEL_UNARY(y1, special::y1(Wide(x)))
ANYACCEL_UNARY(rcbrt, 1 / __builtin_cbrt(Wide(x))) ANYACCEL_UNARY(logb, __builtin_logb(Wide(x)))
ANYACCEL_BOTH(rhypot, ANYACCEL_XY, 1 / __builtin_hypot(Wide(x), y))
ANYACCEL_BOTH(norm3d, ANYACCEL_XYZ, __builtin_hypot(__builtin_hypot(Wide(x), y), z))
ANYACCEL_BOTH(norm4d, ANYACCEL_XYZW, __builtin_hypot(__builtin_hypot(Wide(x), y), __builtin_hypot(z, w)))
ANYACCEL_BOTH(rnorm3d, ANYACCEL_XYZ, 1 / norm3d(Wide(x), Wide(y), Wide(z)))
ANYACCEL_BOTH(rnorm4d, ANYACCEL_XYZW, 1 / norm4d(Wide(x), Wide(y), Wide(z), Wide(w)))
ANYACCEL_BOTH(scalbn, ANYACCEL_XN, __builtin_scalbn(Wide(x), n)) ANYACCEL_BOTH(remquo, ANYACCEL_XYN, __builtin_remquo(Wide(x), y, n))
// C leaves it to the library what 0 and a NaN give.
ANYACCEL_ONE(ilogb, int, double, ANYACCEL_X, __builtin_fabs(x) > 0 ? __builtin_ilogb(Wide(x)) : -__INT_MAX__ - 1)
ANYACCEL_ONE(ilogbf, int, float, ANYACCEL_X, ilogb(Wide(x)))
ANYACCEL_WHOLE(lrint, long) ANYACCEL_WHOLE(lround, long) ANYACCEL_WHOLE(llrint, long long) ANYACCEL_WHOLE(llround, long long)
#undef ANYACCEL_UNARY
#undef ANYACCEL_XYN
#undef ANYACCEL_XN
#undef ANYACCEL_XYZW
#undef ANYACCEL_XYZ
#undef ANYACCEL_XY
#undef ANYACCEL_X
#undef ANYACCEL_WHOLE
#undef ANYACCEL_BOTH
#undef ANYACCEL_ONE

template <class Real> inline Real modf(double x, Real* whole) {
    double wide, rest = __builtin_modf(x, &wide);
    return *whole = wide, rest;
}
template <class Real> inline void sincospi(double x, Real* sine, Real* cosine) { *sine = sinpi(x), *cosine = cospi(x); }
template <int = 0> inline void sincospif(float x, float* sine, float* cosine) { sincospi(x, sine, cosine); }
template <int = 0> inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
template <int = 0> inline float nanf(const char*) { return __builtin_nanf(""); }
template <int = 0> inline double nan(const char*) { return __builtin_nan(""); }
template <int = 0> inline int __isnanf(float x) { return isnan(x); }
template <int = 0> inline int __isinff(float x) { return isinf(x); }
template <int = 0> inline int __finitef(float x) { return isfinite(x); }
}
