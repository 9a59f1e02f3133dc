// Floats of 16 bits and pairs of them, for ROCm and the CPU. `Format` converts between the bits and a float.
// Each operation is done in a wider type and rounded once, to the nearest.
#pragma once

namespace anyaccel::detail {
// Rounds `near + rest` to odd, after which rounding to fewer bits gives what rounding the exact sum would.
template <class Rest> __device__ inline float to_odd(float near, Rest rest) {
    if (!(rest < 0 || rest > 0)) return near;
    unsigned bits = bit_cast<unsigned>(near);
    return bit_cast<float>((bits - ((rest < 0) != (bits >> 31))) | 1);
}
__device__ inline float to_odd(double wide) { return to_odd((float)wide, wide - (float)wide); }

// The product of two narrow floats is exact in a float, and Knuth's two-sum gives what the addition lost.
__device__ inline float fma_to_odd(float a, float b, float c) {
    float product = a * b, sum = __builtin_fmaf(a, b, c), of_c = sum - product;
    return to_odd(sum, (product - (sum - of_c)) + (c - of_c));
}

template <class Integer> __device__ inline float whole_to_odd(Integer value) {
    if constexpr (sizeof value < 4) return value;
    unsigned long long size = value < 0 ? 0ULL - value : value;
    int dropped = 40 - __builtin_clzll(size | 1 << 23);
    float rounded = float(unsigned(size >> dropped) | (size >> dropped << dropped != size)) * bit_cast<float>((127 + dropped) << 23);
    return value < 0 ? -rounded : rounded;
}

// For the integers but `bool`. Clang asks this hundreds of times for each operator, so it is a plain look-up.
template <class Type> struct Whole {};
#define ANYACCEL_EACH(Integer) template <> struct Whole<Integer> { typedef void type; };
#define ANYACCEL_SIGNS(Integer) ANYACCEL_EACH(signed Integer) ANYACCEL_EACH(unsigned Integer)
ANYACCEL_EACH(char) ANYACCEL_SIGNS(char) ANYACCEL_SIGNS(short) ANYACCEL_SIGNS(int) ANYACCEL_SIGNS(long) ANYACCEL_SIGNS(long long)
#undef ANYACCEL_SIGNS
#undef ANYACCEL_EACH
template <class Type> using IfWhole = typename Whole<Type>::type;

template <class Format> struct NarrowBits { unsigned short x; };
template <class Format> struct alignas(4) PairBits { unsigned short x, y; };

#define ANYACCEL_ARITHMETIC(each) each(+, add) each(-, sub) each(*, mul) each(/, div)
// Each with what it gives for numbers, and the comparison that is its opposite for them.
#define ANYACCEL_COMPARISONS(each) \
    each(eq, x == y, ne) each(ne, x < y || x > y, eq) each(lt, x < y, ge) each(le, x <= y, gt) each(gt, x > y, le) each(ge, x >= y, lt)
#define ANYACCEL_RELATIONS(each) each(==, eq) each(!=, neu) each(<, lt) each(<=, le) each(>, gt) each(>=, ge)

template <class Format> struct Narrow {
    typedef NarrowBits<Format> Bits;
    unsigned short bits;

    Narrow() = default;
    __device__ constexpr Narrow(NarrowBits<Format> raw) : bits(raw.x) {}
    __device__ Narrow(float value) : bits(Format::round(value)) {}
    __device__ Narrow(double value) : Narrow(to_odd(value)) {}
    template <class Integer, class = decltype((char*)0 + Integer())>
    __device__ Narrow(Integer value) : Narrow(whole_to_odd(value)) {}
    template <class Other> __device__ explicit Narrow(Narrow<Other> other) : Narrow((float)other) {}
    __device__ operator float() const { return Format::widen(bits); }
    __device__ explicit operator bool() const { return bits & 0x7fff; }
    template <class Integer, class = IfWhole<Integer>>
    __device__ operator Integer() const { return saturate<Integer>(Format::widen(bits)); }
    __device__ operator NarrowBits<Format>() const { return {bits}; }
    // As templates, these leave the type trivial to copy.
    template <int = 0> __device__ Narrow(const volatile Narrow& other) : bits(other.bits) {}
    template <int = 0> __device__ void operator=(Narrow other) volatile { bits = other.bits; }

#define ANYACCEL_EACH(op, name) \
    friend __device__ Narrow operator op(Narrow a, Narrow b) { return (float)a op (float)b; } \
    friend __device__ Narrow& operator op##=(Narrow& a, Narrow b) { return a = a op b; } \
    friend __device__ Narrow __h##name(Narrow a, Narrow b) { return a op b; } \
    friend __device__ Narrow __h##name##_rn(Narrow a, Narrow b) { return __f##name##_rn(a, b); } \
    friend __device__ Narrow __h##name##_sat(Narrow a, Narrow b) { return __saturatef(a op b); }
    ANYACCEL_ARITHMETIC(ANYACCEL_EACH)
#undef ANYACCEL_EACH
#define ANYACCEL_EACH(name, result, opposite) \
    friend __device__ bool __h##name(Narrow a, Narrow b) { float x = a, y = b; return result; } \
    friend __device__ bool __h##name##u(Narrow a, Narrow b) { return !__h##opposite(a, b); }
    ANYACCEL_COMPARISONS(ANYACCEL_EACH)
#undef ANYACCEL_EACH
#define ANYACCEL_EACH(op, name) friend __device__ bool operator op(Narrow a, Narrow b) { return __h##name(a, b); }
    ANYACCEL_RELATIONS(ANYACCEL_EACH)
#undef ANYACCEL_EACH
    friend __device__ Narrow& operator++(Narrow& a) { return a += Narrow(1.0f); }
    friend __device__ Narrow& operator--(Narrow& a) { return a -= Narrow(1.0f); }
    friend __device__ Narrow operator++(Narrow& a, int) { Narrow old = a; return ++a, old; }
    friend __device__ Narrow operator--(Narrow& a, int) { Narrow old = a; return --a, old; }
    friend __device__ Narrow operator+(Narrow a) { return a; }
    friend __device__ Narrow operator-(Narrow a) { return NarrowBits<Format>{(unsigned short)(a.bits ^ 0x8000)}; }
    friend __device__ Narrow __hneg(Narrow a) { return -a; }
    friend __device__ Narrow __hfma(Narrow a, Narrow b, Narrow c) { return Format::fma(a, b, c); }
    friend __device__ Narrow __hfma_relu(Narrow a, Narrow b, Narrow c) {
        Narrow result = __hfma(a, b, c);
        return (float)result <= 0 ? Narrow(0.0f) : result;
    }
    friend __device__ Narrow __hfma_sat(Narrow a, Narrow b, Narrow c) { return __saturatef(__hfma(a, b, c)); }
};

template <class Format> struct alignas(4) Pair {
    typedef Narrow<Format> One;
    One x, y;

    Pair() = default;
    __device__ constexpr Pair(One x, One y) : x(x), y(y) {}
    __device__ constexpr Pair(PairBits<Format> raw) : x(NarrowBits<Format>{raw.x}), y(NarrowBits<Format>{raw.y}) {}
    __device__ operator PairBits<Format>() const { return {x.bits, y.bits}; }

#define ANYACCEL_EACH(op, name) \
    friend __device__ Pair operator op(Pair a, Pair b) { \
        if constexpr (Format::is_packed) return bit_cast<Pair>(Format::lanes(a) op Format::lanes(b)); \
        else return {a.x op b.x, a.y op b.y}; \
    } \
    friend __device__ Pair& operator op##=(Pair& a, Pair b) { return a = a op b; } \
    friend __device__ Pair __h##name##2(Pair a, Pair b) { return a op b; } \
    friend __device__ Pair __h##name##2_rn(Pair a, Pair b) { return {__h##name##_rn(a.x, b.x), __h##name##_rn(a.y, b.y)}; } \
    friend __device__ Pair __h##name##2_sat(Pair a, Pair b) { return {__h##name##_sat(a.x, b.x), __h##name##_sat(a.y, b.y)}; }
    ANYACCEL_ARITHMETIC(ANYACCEL_EACH)
#undef ANYACCEL_EACH
#define ANYACCEL_BOTH(name) \
    friend __device__ bool __hb##name##2(Pair a, Pair b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); } \
    friend __device__ unsigned __h##name##2_mask(Pair a, Pair b) { return __h##name(a.x, b.x) * 0xffffu | __h##name(a.y, b.y) * 0xffff0000u; } \
    friend __device__ Pair __h##name##2(Pair a, Pair b) { return {(float)__h##name(a.x, b.x), (float)__h##name(a.y, b.y)}; }
#define ANYACCEL_EACH(name, result, opposite) ANYACCEL_BOTH(name) ANYACCEL_BOTH(name##u)
    ANYACCEL_COMPARISONS(ANYACCEL_EACH)
#undef ANYACCEL_EACH
#undef ANYACCEL_BOTH
#define ANYACCEL_EACH(op, name) friend __device__ bool operator op(Pair a, Pair b) { return __hb##name##2(a, b); }
    ANYACCEL_RELATIONS(ANYACCEL_EACH)
#undef ANYACCEL_EACH
    friend __device__ Pair operator+(Pair a) { return a; }
    friend __device__ Pair operator-(Pair a) { return {-a.x, -a.y}; }
    friend __device__ Pair __hneg2(Pair a) { return -a; }
    friend __device__ Pair __h2div(Pair a, Pair b) { return a / b; }
    friend __device__ Pair __hfma2(Pair a, Pair b, Pair c) {
        if constexpr (Format::is_packed) return Format::fma_lanes(a, b, c);
        else return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
    }
    friend __device__ Pair __hfma2_sat(Pair a, Pair b, Pair c) { return {__hfma_sat(a.x, b.x, c.x), __hfma_sat(a.y, b.y, c.y)}; }
    friend __device__ Pair __hfma2_relu(Pair a, Pair b, Pair c) { return {__hfma_relu(a.x, b.x, c.x), __hfma_relu(a.y, b.y, c.y)}; }
    friend __device__ Pair __hisnan2(Pair a) { return __hneu2(a, a); }
    friend __device__ float __low2float(Pair a) { return a.x; }
    friend __device__ float __high2float(Pair a) { return a.y; }
    friend __device__ Pair __lowhigh2highlow(Pair a) { return {a.y, a.x}; }
};

// Source that was ported to ROCm may define this itself, so it is a template.
#define ANYACCEL_EACH(Type) \
    template <class Format> __device__ inline Type<Format> atomicAdd(Type<Format>* address, typename Same<Type<Format>>::type addend) { \
        return update_atomically(address, [=](Type<Format> old) { return old + addend; }); \
    }
ANYACCEL_EACH(Narrow) ANYACCEL_EACH(Pair)
#undef ANYACCEL_EACH
#undef ANYACCEL_RELATIONS
#undef ANYACCEL_ARITHMETIC
#undef ANYACCEL_COMPARISONS
}

// What programs define for themselves where a toolkit lacks it, or call with `::`. Each is a template, which gives way
// to a program's own. Its body depends on `Float`, so that only those that are used cost time.
#define ANYACCEL_UNARY(One, Two, name, result) \
    template <class Float = float> __device__ inline One h##name(One a) { Float x = a; return result; } \
    template <class Float = float> __device__ inline Two h2##name(Two a) { return {h##name<Float>(a.x), h##name<Float>(a.y)}; }
#define ANYACCEL_BOUND(One, Two, name) \
    template <class Float = float> __device__ inline One __h##name(One a, One b) { return f##name##f(Float(a), Float(b)); } \
    template <class Float = float> __device__ inline One __h##name##_nan(One a, One b) { \
        Float x = a, y = b; \
        return x != x || y != y ? x + y : f##name##f(x, y); \
    } \
    template <class Float = float> __device__ inline Two __h##name##2(Two a, Two b) { \
        return {__h##name<Float>(a.x, b.x), __h##name<Float>(a.y, b.y)}; \
    } \
    template <class Float = float> __device__ inline Two __h##name##2_nan(Two a, Two b) { \
        return {__h##name##_nan<Float>(a.x, b.x), __h##name##_nan<Float>(a.y, b.y)}; \
    }
#define ANYACCEL_MATHS(One, Two) \
    ANYACCEL_UNARY(One, Two, exp, expf(x)) ANYACCEL_UNARY(One, Two, exp2, exp2f(x)) ANYACCEL_UNARY(One, Two, exp10, exp10f(x)) \
    ANYACCEL_UNARY(One, Two, log, logf(x)) ANYACCEL_UNARY(One, Two, log2, log2f(x)) ANYACCEL_UNARY(One, Two, log10, log10f(x)) \
    ANYACCEL_UNARY(One, Two, sqrt, sqrtf(x)) ANYACCEL_UNARY(One, Two, rsqrt, rsqrtf(x)) ANYACCEL_UNARY(One, Two, rcp, 1 / x) \
    ANYACCEL_UNARY(One, Two, sin, sinf(x)) ANYACCEL_UNARY(One, Two, cos, cosf(x)) ANYACCEL_UNARY(One, Two, tanh, tanhf(x)) \
    ANYACCEL_UNARY(One, Two, floor, floorf(x)) ANYACCEL_UNARY(One, Two, ceil, ceilf(x)) \
    ANYACCEL_UNARY(One, Two, trunc, truncf(x)) ANYACCEL_UNARY(One, Two, rint, rintf(x)) \
    ANYACCEL_BOUND(One, Two, max) ANYACCEL_BOUND(One, Two, min) \
    template <int = 0> __device__ inline One __habs(One a) { return a.bits &= 0x7fff, a; } \
    template <int = 0> __device__ inline Two __habs2(Two a) { return {__habs(a.x), __habs(a.y)}; } \
    template <int = 0> __device__ inline bool __hisnan(One a) { return (float)a != (float)a; } \
    template <int = 0> __device__ inline int __hisinf(One a) { return ((float)a == INFINITY) - ((float)a == -INFINITY); }

#define ANYACCEL_ROUNDED(name, from_float, One, Integer) \
    template <class Same = Integer> __device__ inline One name(Integer value) { \
        return from_float(anyaccel::detail::whole_to_odd(Same(value))); \
    }
#define ANYACCEL_FROM_INTEGER(start, end, One, Integer) \
    ANYACCEL_ROUNDED(start##end##n, __float2##end##n, One, Integer) ANYACCEL_ROUNDED(start##end##z, __float2##end##z, One, Integer) \
    ANYACCEL_ROUNDED(start##end##u, __float2##end##u, One, Integer) ANYACCEL_ROUNDED(start##end##d, __float2##end##d, One, Integer)

// The conversions, whose names hold the type's: `half` or `bfloat16`.
#define ANYACCEL_CONVERSIONS(name, One, Two) \
    __device__ inline One __float2##name(float value) { return value; } \
    __device__ inline One __float2##name##_rn(float value) { return value; } \
    __device__ inline One __double2##name(double value) { return value; } \
    __device__ inline One __float2##name##_rz(float value) { \
        One near = value; \
        near.bits -= fabsf(near) > fabsf(value); \
        return near; \
    } \
    __device__ inline One __float2##name##_ru(float value) { \
        One near = __float2##name##_rz(value); \
        near.bits += (float)near < value; \
        return near; \
    } \
    __device__ inline One __float2##name##_rd(float value) { return __hneg(__float2##name##_ru(-value)); } \
    ANYACCEL_FROM_INTEGER(__short2, name##_r, One, short) ANYACCEL_FROM_INTEGER(__ushort2, name##_r, One, unsigned short) \
    ANYACCEL_FROM_INTEGER(__int2, name##_r, One, int) ANYACCEL_FROM_INTEGER(__uint2, name##_r, One, unsigned) \
    ANYACCEL_FROM_INTEGER(__ll2, name##_r, One, long long) ANYACCEL_FROM_INTEGER(__ull2, name##_r, One, unsigned long long) \
    __device__ inline float __##name##2float(One value) { return value; } \
    ANYACCEL_TO_INTEGERS(__##name##2, One, float) \
    ANYACCEL_TO_INTEGER(__##name##2short, short, One, float) ANYACCEL_TO_INTEGER(__##name##2ushort, unsigned short, One, float) \
    __device__ inline One __ushort_as_##name(unsigned short bits) { return anyaccel::detail::bit_cast<One>(bits); } \
    __device__ inline One __short_as_##name(short bits) { return anyaccel::detail::bit_cast<One>(bits); } \
    __device__ inline unsigned short __##name##_as_ushort(One value) { return value.bits; } \
    __device__ inline short __##name##_as_short(One value) { return value.bits; } \
    template <int = 0> __device__ inline Two make_##name##2(One x, One y) { return {x, y}; } \
    __device__ inline Two __halves2##name##2(One x, One y) { return {x, y}; } \
    __device__ inline Two __##name##2##name##2(One both) { return {both, both}; } \
    __device__ inline Two __float2##name##2_rn(float both) { return {both, both}; } \
    __device__ inline Two __floats2##name##2_rn(float x, float y) { return {x, y}; } \
    __device__ inline Two __float22##name##2_rn(float2 value) { return {value.x, value.y}; } \
    __device__ inline float2 __##name##22float2(Two value) { return make_float2(value.x, value.y); } \
    __device__ inline One __low2##name(Two value) { return value.x; } \
    __device__ inline One __high2##name(Two value) { return value.y; } \
    __device__ inline Two __lows2##name##2(Two a, Two b) { return {a.x, b.x}; } \
    __device__ inline Two __highs2##name##2(Two a, Two b) { return {a.y, b.y}; } \
    __device__ inline Two __low2##name##2(Two value) { return {value.x, value.x}; } \
    __device__ inline Two __high2##name##2(Two value) { return {value.y, value.y}; }
