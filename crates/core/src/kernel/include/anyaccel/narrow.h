// Floats of 16 bits and pairs of them, for ROCm and the CPU. `Format` converts between the bits and a float.
// Each operation is done in a wider type and rounded once, to the nearest.
#pragma once

namespace anyaccel::detail {
// Rounds to odd, after which rounding to fewer bits gives what rounding `wide` itself would.
__device__ inline float to_odd(double wide) {
    float near = (float)wide;
    unsigned bits = bit_cast<unsigned>(near);
    if (near == wide || wide != wide) return near;
    return bit_cast<float>((bits - (__builtin_fabs(near) > __builtin_fabs(wide))) | 1);
}

template <class Format> struct NarrowBits { unsigned short x; };
template <class Format> struct alignas(4) PairBits { unsigned short x, y; };

// Replaces a value of 16 or 32 bits by its sum with `addend`, through the word that holds it.
template <class Value> __device__ inline Value add_atomically(Value* address, Value addend) {
    unsigned offset = (size_t)address & 2, *word = (unsigned*)((char*)address - offset);
    for (unsigned seen = *(volatile unsigned*)word;;) {
        Value old;
        unsigned next = seen;
        __builtin_memcpy(&old, (char*)&seen + offset, sizeof old);
        Value sum = old + addend;
        __builtin_memcpy((char*)&next + offset, &sum, sizeof sum);
        unsigned found = atomicCAS(word, seen, next);
        if (found == seen) return old;
        seen = found;
    }
}

#define ANYACCEL_ARITHMETIC(each) each(+, add) each(-, sub) each(*, mul) each(/, div)
#define ANYACCEL_COMPARISONS(each) each(==, eq) each(<, lt) each(<=, le) each(>, gt) each(>=, ge)
#define ANYACCEL_MATHS(each) \
    each(exp, expf(x)) each(exp2, exp2f(x)) each(log, logf(x)) each(log2, log2f(x)) each(sqrt, sqrtf(x)) \
    each(rsqrt, rsqrtf(x)) each(rcp, 1 / x) each(sin, sinf(x)) each(cos, cosf(x)) each(tanh, tanhf(x)) \
    each(floor, floorf(x)) each(ceil, ceilf(x)) each(trunc, truncf(x)) each(rint, rintf(x))

template <class Format> struct Narrow {
    unsigned short bits;

    Narrow() = default;
    __device__ constexpr Narrow(NarrowBits<Format> raw) : bits(raw.x) {}
    __device__ Narrow(float value) : bits(Format::round(value)) {}
    __device__ Narrow(double value) : Narrow(to_odd(value)) {}
    template <class Integer, class = decltype((char*)0 + Integer())>
    __device__ Narrow(Integer value) : Narrow((double)value) {}
    template <class Other> __device__ explicit Narrow(Narrow<Other> other) : Narrow((float)other) {}
    __device__ operator float() const { return Format::widen(bits); }
    __device__ operator NarrowBits<Format>() const { return {bits}; }

#define ANYACCEL_EACH(op, name) \
    friend __device__ Narrow operator op(Narrow a, Narrow b) { return (float)a op (float)b; } \
    friend __device__ Narrow& operator op##=(Narrow& a, Narrow b) { return a = a op b; } \
    friend __device__ Narrow __h##name(Narrow a, Narrow b) { return a op b; }
    ANYACCEL_ARITHMETIC(ANYACCEL_EACH)
#undef ANYACCEL_EACH
#define ANYACCEL_EACH(op, name) \
    friend __device__ bool operator op(Narrow a, Narrow b) { return (float)a op (float)b; } \
    friend __device__ bool __h##name(Narrow a, Narrow b) { return a op b; }
    ANYACCEL_COMPARISONS(ANYACCEL_EACH)
#undef ANYACCEL_EACH
#define ANYACCEL_EACH(name, result) \
    friend __device__ Narrow h##name(Narrow a) { float x = a; return result; }
    ANYACCEL_MATHS(ANYACCEL_EACH)
#undef ANYACCEL_EACH
    friend __device__ bool operator!=(Narrow a, Narrow b) { return !(a == b); }
    friend __device__ bool __hne(Narrow a, Narrow b) { return a < b || a > b; }
    friend __device__ Narrow operator+(Narrow a) { return a; }
    friend __device__ Narrow operator-(Narrow a) { return NarrowBits<Format>{(unsigned short)(a.bits ^ 0x8000)}; }
    friend __device__ Narrow __hneg(Narrow a) { return -a; }
    friend __device__ Narrow __habs(Narrow a) { return NarrowBits<Format>{(unsigned short)(a.bits & 0x7fff)}; }
    friend __device__ Narrow __hfma(Narrow a, Narrow b, Narrow c) { return (double)a * (double)b + (double)c; }
    friend __device__ Narrow __hmax(Narrow a, Narrow b) { return fmaxf(a, b); }
    friend __device__ Narrow __hmin(Narrow a, Narrow b) { return fminf(a, b); }
    friend __device__ bool __hisnan(Narrow a) { return a != a; }
    friend __device__ int __hisinf(Narrow a) { return ((float)a == __builtin_inff()) - ((float)a == -__builtin_inff()); }
    friend __device__ Narrow atomicAdd(Narrow* address, Narrow addend) { return add_atomically(address, addend); }
};

template <class Format> struct alignas(4) Pair {
    typedef Narrow<Format> One;
    One x, y;

    Pair() = default;
    __device__ constexpr Pair(One x, One y) : x(x), y(y) {}
    __device__ constexpr Pair(PairBits<Format> raw) : x(NarrowBits<Format>{raw.x}), y(NarrowBits<Format>{raw.y}) {}
    __device__ operator PairBits<Format>() const { return {x.bits, y.bits}; }

#define ANYACCEL_EACH(op, name) \
    friend __device__ Pair operator op(Pair a, Pair b) { return {a.x op b.x, a.y op b.y}; } \
    friend __device__ Pair& operator op##=(Pair& a, Pair b) { return a = a op b; } \
    friend __device__ Pair __h##name##2(Pair a, Pair b) { return a op b; }
    ANYACCEL_ARITHMETIC(ANYACCEL_EACH)
#undef ANYACCEL_EACH
#define ANYACCEL_EACH(op, name) \
    friend __device__ bool __hb##name##2(Pair a, Pair b) { return a.x op b.x && a.y op b.y; } \
    friend __device__ bool operator op(Pair a, Pair b) { return __hb##name##2(a, b); } \
    friend __device__ Pair __h##name##2(Pair a, Pair b) { return {(float)(a.x op b.x), (float)(a.y op b.y)}; }
    ANYACCEL_COMPARISONS(ANYACCEL_EACH)
#undef ANYACCEL_EACH
#define ANYACCEL_EACH(name, result) \
    friend __device__ Pair h2##name(Pair a) { return {h##name(a.x), h##name(a.y)}; }
    ANYACCEL_MATHS(ANYACCEL_EACH)
#undef ANYACCEL_EACH
    friend __device__ Pair operator-(Pair a) { return {-a.x, -a.y}; }
    friend __device__ Pair __hneg2(Pair a) { return -a; }
    friend __device__ Pair __habs2(Pair a) { return {__habs(a.x), __habs(a.y)}; }
    friend __device__ Pair __h2div(Pair a, Pair b) { return a / b; }
    friend __device__ Pair __hfma2(Pair a, Pair b, Pair c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
    friend __device__ Pair __hmax2(Pair a, Pair b) { return {__hmax(a.x, b.x), __hmax(a.y, b.y)}; }
    friend __device__ Pair __hmin2(Pair a, Pair b) { return {__hmin(a.x, b.x), __hmin(a.y, b.y)}; }
    friend __device__ float __low2float(Pair a) { return a.x; }
    friend __device__ float __high2float(Pair a) { return a.y; }
    friend __device__ Pair __lowhigh2highlow(Pair a) { return {a.y, a.x}; }
    friend __device__ Pair atomicAdd(Pair* address, Pair addend) { return add_atomically(address, addend); }
};
#undef ANYACCEL_ARITHMETIC
#undef ANYACCEL_COMPARISONS
#undef ANYACCEL_MATHS
}

// The conversions, whose names hold the type's: `half` or `bfloat16`.
#define ANYACCEL_CONVERSIONS(name, One, Two) \
    __device__ inline One __float2##name(float value) { return value; } \
    __device__ inline One __float2##name##_rn(float value) { return value; } \
    __device__ inline One __double2##name(double value) { return value; } \
    __device__ inline One __int2##name##_rn(int value) { return value; } \
    __device__ inline One __uint2##name##_rn(unsigned value) { return value; } \
    __device__ inline One __float2##name##_rz(float value) { \
        One near = value; \
        near.bits -= fabsf(near) > fabsf(value); \
        return near; \
    } \
    __device__ inline float __##name##2float(One value) { return value; } \
    __device__ inline int __##name##2int_rn(One value) { return __float2int_rn(value); } \
    __device__ inline int __##name##2int_rz(One value) { return __float2int_rz(value); } \
    __device__ inline One __ushort_as_##name(unsigned short bits) { return anyaccel::detail::bit_cast<One>(bits); } \
    __device__ inline One __short_as_##name(short bits) { return anyaccel::detail::bit_cast<One>(bits); } \
    __device__ inline unsigned short __##name##_as_ushort(One value) { return value.bits; } \
    __device__ inline short __##name##_as_short(One value) { return value.bits; } \
    __device__ inline Two make_##name##2(One x, One y) { return {x, y}; } \
    __device__ inline Two __halves2##name##2(One x, One y) { return {x, y}; } \
    __device__ inline Two __##name##2##name##2(One both) { return {both, both}; } \
    __device__ inline Two __float2##name##2_rn(float both) { return {both, both}; } \
    __device__ inline Two __floats2##name##2_rn(float x, float y) { return {x, y}; } \
    __device__ inline Two __float22##name##2_rn(float2 value) { return {value.x, value.y}; } \
    __device__ inline float2 __##name##22float2(Two value) { return make_float2(value.x, value.y); } \
    __device__ inline One __low2##name(Two value) { return value.x; } \
    __device__ inline One __high2##name(Two value) { return value.y; } \
    __device__ inline Two __low2##name##2(Two value) { return {value.x, value.x}; } \
    __device__ inline Two __high2##name##2(Two value) { return {value.y, value.y}; }
