// The common functions of floats, with no branch, table or call, so that the compiler can run them for several
// threads at once. Each keeps within the error that CUDA documents. The polynomials are minimax fits.
#pragma once

namespace anyaccel::elementary {
using detail::bit_cast;

constexpr float infinity = __builtin_inff(), not_a_number = __builtin_nanf("");
// The high part has few bits, so that its product with an exponent is exact.
constexpr float ln2_high = 0.693359375f, ln2_low = -2.12194440e-4f;
constexpr double ln2 = 0.693147180559945309417;

#if defined(__FMA__) || defined(__aarch64__)
inline float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double multiply_add(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
inline float multiply_add(float a, float b, float c) { return (double)a * b + c; }
inline double multiply_add(double a, double b, double c) { return a * b + c; }
#endif

// The constant term comes first.
template <class Number> inline Number polynomial(Number, Number only) { return only; }
template <class Number, class... Rest> inline Number polynomial(Number x, Number first, Rest... rest) {
    return multiply_add(polynomial(x, rest...), x, first);
}

// Adding this rounds a small number to a whole one, which is then in the low bits.
constexpr float rounder = 0x1.8p23f;
constexpr double wide_rounder = 0x1.8p52;

// e to the `rest`, times 2 to the whole number in `rounded`. In two factors, since that power may be no float.
inline float scaled_exp(float rest, float rounded, bool is_zero) {
    float tail = polynomial(rest, 4.9999994e-1f, 1.6666521e-1f, 4.1668266e-2f, 8.368676e-3f, 1.3820743e-3f);
    float value = 1 + multiply_add(rest * rest, tail, rest);
    int power = bit_cast<unsigned>(rounded) - bit_cast<unsigned>(rounder), half = power >> 1;
    // A product that underflows is slow on some processors.
    unsigned last = is_zero ? 0 : (unsigned)(power - half + 127) << 23;
    return value * bit_cast<float>((unsigned)(half + 127) << 23) * bit_cast<float>(last);
}

// Unlike `min` and `max`, it passes a NaN on. In bits, because a compiler would turn a choice into a branch.
inline float at_most_in_size(float x, float most) {
    unsigned bits = bit_cast<unsigned>(x), size = bits & 0x7fffffff, limit = bit_cast<unsigned>(most);
    return bit_cast<float>(bits - ((size - limit) & -(unsigned)(size - limit <= 0x7f800000 - limit)));
}

inline float exp(float x) {
    float within = at_most_in_size(x, 104), rounded = multiply_add(within, 1.44269504f, rounder), whole = rounded - rounder;
    return scaled_exp(multiply_add(whole, -ln2_low, multiply_add(whole, -ln2_high, within)), rounded, x <= -104);
}

inline float exp2(float x) {
    float within = at_most_in_size(x, 151), rounded = within + rounder;
    return scaled_exp((within - (rounded - rounder)) * (float)ln2, rounded, x <= -151);
}

// A positive `x` is 2 to the `power`, times one and `fraction`, which is between -0.293 and 0.415.
struct Parts { float power, fraction; };
inline Parts parts(float x) {
    constexpr unsigned root_of_half = 0x3f3504f3;
    bool is_subnormal = x < 0x1p-126f;
    unsigned bits = bit_cast<unsigned>(x * (is_subnormal ? 0x1p23f : 1)) - root_of_half;
    return {(float)((int)bits >> 23) - (is_subnormal ? 23.0f : 0), bit_cast<float>((bits & 0x7fffff) + root_of_half) - 1};
}

// What to add to a logarithm from `parts`: 0, unless `x` is no positive number. Then it is infinity, with a minus
// for 0, or NaN for a negative `x` or a NaN. In bits, because GCC 13 would make branches of the choices.
inline float log_of_special(float x) {
    unsigned bits = bit_cast<unsigned>(x), is_zero = bits << 1 == 0, is_nan = (bits > 0x7f800000) & ~is_zero;
    return bit_cast<float>((0x7f800000 | is_zero << 31 | is_nan << 22) & -(unsigned)(bits - 1 >= 0x7f7fffff));
}

inline float log(float x) {
    Parts split = parts(x);
    float f = split.fraction;
    float tail = polynomial(f, -4.9999988e-1f, 3.3333325e-1f, -2.5001603e-1f, 2.0002007e-1f, -1.6608667e-1f, 1.4180936e-1f,
                            -1.3245289e-1f, 1.2910962e-1f, -7.624563e-2f);
    float small = multiply_add(f * f, tail, multiply_add(split.power, ln2_low, log_of_special(x)));
    float large = multiply_add(split.power, ln2_high, f), lost = multiply_add(split.power, ln2_high, -large) + f;
    return large + (small + lost);
}

// Good to 40 bits, by the series of the inverse hyperbolic tangent.
inline double wide_log2(float x) {
    Parts split = parts(x);
    double s = split.fraction / (2.0 + split.fraction);
    double series = polynomial(s * s, 1.0, 1.0 / 3, 1.0 / 5, 1.0 / 7, 1.0 / 9, 1.0 / 11, 1.0 / 13);
    return multiply_add(s * (2 / ln2), series, (double)(split.power + log_of_special(x)));
}

// Good to 32 bits, by Taylor's series, as far as floats go.
inline double wide_exp2(double x) {
    double within = __builtin_fabs(x) > 200 ? __builtin_copysign(200, x) : x;
    double rounded = within + wide_rounder, rest = (within - (rounded - wide_rounder)) * ln2;
    double value = polynomial(rest, 1.0, 1.0, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720, 1.0 / 5040, 1.0 / 40320);
    return value * bit_cast<double>((bit_cast<unsigned long long>(rounded) + 1023) << 52);
}

inline float log2(float x) { return wide_log2(x); }
inline float log10(float x) { return wide_log2(x) * 0.301029995663981195214; }
inline float exp10(float x) { return wide_exp2(x * 3.32192809488736234787); }

inline float pow(float x, float y) {
    if (__builtin_constant_p(y) && y == 2) return x * x;
    if (__builtin_constant_p(y) && y == 3) return (double)x * x * x;
    float size = __builtin_fabsf(x), result = wide_exp2(y * wide_log2(size));
    bool is_whole = __builtin_rintf(y) == y, is_odd = is_whole & (__builtin_rintf(y / 2) != y / 2);
    result = (y == 0) | (x == 1) | ((x == -1) & is_whole) ? 1 : result;
    result = (x < 0) & (x > -infinity) & !is_whole ? not_a_number : result;
    return is_odd ? __builtin_copysignf(result, x) : result;
}

// The sine of `x` radians and `phase` turns. Each of the first parts of 1 / 2π has 29 bits, so that its product with
// a float is exact, and whole turns can be left out.
inline float sine(double x, double phase) {
    auto turns = [x](double part) { return x * part - __builtin_rint(x * part); };
    double a = turns(0x1.45f306dp-3), b = turns(0x1.9391054p-32), c = turns(0x1.4fe13abp-61), d = turns(0x1.d1f534dp-90);
    double e = turns(0x1.b81b6c5p-119), rounded = multiply_add((a + b) + (c + d) + (e + phase), 2.0, wide_rounder);
    // With the half turns taken off first, the large terms cancel before any small one is rounded.
    double rest = multiply_add(rounded - wide_rounder, -0.5, phase) + a + b + c + d + e + x * 0x1.5993c439041fep-150;
    double value = rest * polynomial(rest * rest, 6.283185307179586, -41.341702240399755, 81.60524927607504, -76.70585975306136,
                                     42.058693944897634, -15.094642576822984, 3.8199525848482803);
    return bit_cast<double>(bit_cast<unsigned long long>(value) ^ bit_cast<unsigned long long>(rounded) << 63);
}

inline float sin(float x) { return sine(__builtin_fabsf(x), 0) * __builtin_copysignf(1, x); }
inline float cos(float x) { return sine(__builtin_fabsf(x), 0.25); }

inline float tanh(float x) {
    float size = __builtin_fabsf(x), square = x * x;
    float tail = polynomial(square, -3.3333263e-1f, 1.3330898e-1f, -5.3692814e-2f, 2.0482874e-2f, -5.528199e-3f);
    float near = multiply_add(square * tail, size, size), far = 1 - 2 / (exp(2 * size) + 1);
    return __builtin_copysignf(size < 0.65f ? near : far, x);
}

inline float erf(float x) {
    float size = __builtin_fabsf(at_most_in_size(x, 4));
    float near = polynomial(size * size, 1.2837917e-1f, -3.761263e-1f, 1.1283618e-1f, -2.6855126e-2f, 5.190734e-3f,
                            -8.0307614e-4f, 7.920368e-5f);
    // The logarithm of the complement, divided by `size`, plus `size`.
    float far = polynomial(size, -1.1286972e+0f, 3.650417e-1f, -1.06549114e-1f, 2.4025526e-2f, -3.764672e-3f,
                           3.5233612e-4f, -1.4134366e-5f);
    far = 1 - exp((far - size) * size);
    return __builtin_copysignf(size < 1 ? multiply_add(near, size, size) : far, x);
}
}
