// CUDA's intrinsics that round or saturate, for ROCm and the CPU. hipRTC's own give other values or types.
#pragma once

namespace anyaccel::detail {
// A NaN gives 0, or only the top bit if either type has 64 bits.
template <class Integer, class Float> __device__ inline Integer saturate(Float whole) {
    constexpr bool is_signed = Integer(-1) < 0;
    constexpr int width = 8 * sizeof(Integer);
    constexpr Integer most = ~0ULL >> (64 - width + is_signed), least = Integer(~most);
    if (whole != whole) return sizeof(Integer) == 8 || sizeof(Float) == 8 ? Integer(1ULL << (width - 1)) : 0;
    if (whole >= 2 * Float(most / 2 + 1)) return most;
    return whole <= Float(least) ? least : Integer(whole);
}

// Replaces a value of 16 or 32 bits by what `update` makes of it, through the word that holds it.
template <class Value, class Update> __device__ inline Value update_atomically(Value* address, Update update) {
    unsigned offset = (size_t)address & 2, *word = (unsigned*)((char*)address - offset);
    unsigned shift = 8 * offset, mask = ~0u >> (32 - 8 * sizeof(Value)) << shift;
    for (unsigned seen = *(volatile unsigned*)word;;) {
        Value old = bit_cast<Value>(seen >> shift), next = update(old);
        unsigned bits = 0;
        __builtin_memcpy(&bits, &next, sizeof next);
        unsigned found = atomicCAS(word, seen, (seen & ~mask) | bits << shift);
        if (found == seen) return old;
        seen = found;
    }
}
}

#define ANYACCEL_TO_INTEGER(name, Integer, From, Float) \
    __device__ inline Integer name##_rn(From x) { return anyaccel::detail::saturate<Integer>(rint((Float)x)); } \
    __device__ inline Integer name##_rz(From x) { return anyaccel::detail::saturate<Integer>((Float)x); } \
    __device__ inline Integer name##_rd(From x) { return anyaccel::detail::saturate<Integer>(floor((Float)x)); } \
    __device__ inline Integer name##_ru(From x) { return anyaccel::detail::saturate<Integer>(ceil((Float)x)); }
#define ANYACCEL_TO_INTEGERS(start, From, Float) \
    ANYACCEL_TO_INTEGER(start##int, int, From, Float) ANYACCEL_TO_INTEGER(start##uint, unsigned, From, Float) \
    ANYACCEL_TO_INTEGER(start##ll, long long, From, Float) ANYACCEL_TO_INTEGER(start##ull, unsigned long long, From, Float)
ANYACCEL_TO_INTEGERS(__float2, float, float)
ANYACCEL_TO_INTEGERS(__double2, double, double)

// Rounded once: never fused with another operation, nor approximated under fast maths. That leaves alone a double's
// quotient or root, which rounds to the right float.
#ifdef ANYACCEL_HIP
#define ANYACCEL_EXACT _Pragma("clang fp contract(off)")
#else
#define ANYACCEL_EXACT volatile
#endif
#define ANYACCEL_EACH(name, op, Wide) \
    __device__ inline float __f##name##_rn(float x, float y) { ANYACCEL_EXACT Wide a = x, b = y, result = a op b; return result; } \
    __device__ inline double __d##name##_rn(double x, double y) { ANYACCEL_EXACT double a = x, b = y, result = a op b; return result; }
ANYACCEL_EACH(add, +, float) ANYACCEL_EACH(sub, -, float) ANYACCEL_EACH(mul, *, float) ANYACCEL_EACH(div, /, double)
#undef ANYACCEL_EACH
__device__ inline float __frcp_rn(float x) { return __fdiv_rn(1, x); }
__device__ inline float __fsqrt_rn(float x) { ANYACCEL_EXACT double wide = x; return __builtin_sqrt(wide); }
__device__ inline float __frsqrt_rn(float x) { ANYACCEL_EXACT double wide = x; return 1 / __builtin_sqrt(wide); }
#undef ANYACCEL_EXACT
__device__ inline float __saturatef(float x) { return x > 0 ? (x < 1 ? x : 1) : 0; }

// What follows is a template, so that it gives way to a program's own and brings in no double unless it is used.
template <int = 0> __device__ inline double __drcp_rn(double x) { return __ddiv_rn(1, x); }
template <int = 0> __device__ inline double __dsqrt_rn(double x) { return __builtin_sqrt(x); }
template <int = 0> __device__ inline double __fma_rn(double x, double y, double z) { return __builtin_fma(x, y, z); }
template <int = 0> __device__ inline float __tanhf(float x) { return tanhf(x); }

namespace anyaccel::detail {
// The number `near + rest`, to be rounded to a float in one direction.
template <class Wide> struct Exact {
    Wide near, rest = 0;
    // Whether it is a sum of opposites, which rounds down to -0.
    bool cancels = false;

    // Knuth's two-sum.
    __device__ static Exact sum(Wide x, Wide y) {
        Wide near = x + y, of_y = near - x;
        return {near, (x - (near - of_y)) + (y - of_y), near == 0 && __builtin_copysign(1, x) != __builtin_copysign(1, y)};
    }
    template <class Integer> __device__ static Exact whole(Integer x) { return sum(x - (x & 0xffff), x & 0xffff); }
    __device__ float ru() const {
        float result = near;
        if (!(result < near || (result == near && rest > 0))) return result;
        return bit_cast<float>(result == 0 ? 1 : bit_cast<int>(result) + (result > 0 ? 1 : -1));
    }
    __device__ float rd() const { return cancels ? -0.0f : -Exact{-near, -rest}.ru(); }
    __device__ float rz() const { return near > 0 ? rd() : ru(); }
};
}
#define ANYACCEL_ROUNDING(name, mode, parameters, exact) \
    template <class Wide = double> __device__ inline float name##_##mode parameters { return anyaccel::detail::Exact<Wide> exact.mode(); }
#define ANYACCEL_EACH(name, parameters, exact) \
    ANYACCEL_ROUNDING(name, rz, parameters, exact) ANYACCEL_ROUNDING(name, ru, parameters, exact) \
    ANYACCEL_ROUNDING(name, rd, parameters, exact)
ANYACCEL_EACH(__fadd, (float x, float y), ::sum(x, y)) ANYACCEL_EACH(__fsub, (float x, float y), ::sum(x, -y))
ANYACCEL_EACH(__fmul, (float x, float y), {Wide(x) * y}) ANYACCEL_EACH(__fdiv, (float x, float y), {Wide(x) / y})
ANYACCEL_EACH(__frcp, (float x), {1 / Wide(x)}) ANYACCEL_EACH(__fsqrt, (float x), {__builtin_sqrt(Wide(x))})
ANYACCEL_EACH(__fmaf, (float x, float y, float z), ::sum(Wide(x) * y, z)) ANYACCEL_EACH(__double2float, (double x), {x})
ANYACCEL_EACH(__int2float, (int x), {Wide(x)}) ANYACCEL_EACH(__uint2float, (unsigned x), {Wide(x)})
ANYACCEL_EACH(__ll2float, (long long x), ::whole(x)) ANYACCEL_EACH(__ull2float, (unsigned long long x), ::whole(x))
#undef ANYACCEL_EACH
#undef ANYACCEL_ROUNDING

#define ANYACCEL_EACH(name, To, From) template <int = 0> __device__ inline To name(From x) { return x; }
ANYACCEL_EACH(__ll2float_rn, float, long long) ANYACCEL_EACH(__ull2float_rn, float, unsigned long long)
ANYACCEL_EACH(__int2double_rn, double, int) ANYACCEL_EACH(__uint2double_rn, double, unsigned)
ANYACCEL_EACH(__ll2double_rn, double, long long) ANYACCEL_EACH(__ull2double_rn, double, unsigned long long)
#undef ANYACCEL_EACH
template <int = 0> __device__ inline int __double2hiint(double x) { return anyaccel::detail::bit_cast<long long>(x) >> 32; }
template <int = 0> __device__ inline int __double2loint(double x) { return anyaccel::detail::bit_cast<long long>(x); }
template <int = 0> __device__ inline double __hiloint2double(int high, int low) {
    return anyaccel::detail::bit_cast<double>((unsigned long long)high << 32 | (unsigned)low);
}

template <class Value, class... None> __device__ inline Value __ldcv(const Value* address, None...) {
    __threadfence_system();
    return *address;
}
// Only inline PTX has a use for it, but the helpers around that must compile.
template <int = 0> __device__ inline size_t __cvta_generic_to_shared(const void* address) { return (size_t)address; }

#ifdef ANYACCEL_HIP
template <class Expected, class Next> __device__ inline unsigned short atomicCAS(unsigned short* address, Expected expected, Next next) {
    unsigned short from = expected, to = next;
    return anyaccel::detail::update_atomically(address, [=](unsigned short old) { return old == from ? to : old; });
}
// hipRTC's turn -0 into +0.
#define ANYACCEL_EACH(name) \
    __device__ inline float name##f(float x) { return x == 0 ? x : __ocml_##name##_f32(x); } \
    __device__ inline float name(float x) { return name##f(x); } \
    template <class Number> __device__ inline double name(Number x) { return (double)x == 0 ? (double)x : __ocml_##name##_f64(x); }
ANYACCEL_EACH(expm1) ANYACCEL_EACH(log1p)
#undef ANYACCEL_EACH
// hipRTC's give the greatest `int` for a NaN.
__device__ inline int ilogbf(float x) { return __builtin_fabsf(x) > 0 ? __ocml_ilogb_f32(x) : -__INT_MAX__ - 1; }
template <class Number> __device__ inline int ilogb(Number x) { return __builtin_fabs(x) > 0 ? __ocml_ilogb_f64(x) : -__INT_MAX__ - 1; }
// hipRTC would compare a signed and an unsigned number as doubles.
#define ANYACCEL_EACH(Result, X, Y) \
    template <class = void> __device__ inline Result min(X x, Y y) { Result a = x, b = y; return a < b ? a : b; } \
    template <class = void> __device__ inline Result max(X x, Y y) { Result a = x, b = y; return a < b ? b : a; }
#define ANYACCEL_MIXED(Signed) \
    ANYACCEL_EACH(unsigned Signed, Signed, unsigned Signed) ANYACCEL_EACH(unsigned Signed, unsigned Signed, Signed) \
    ANYACCEL_EACH(unsigned Signed, unsigned Signed, unsigned Signed)
ANYACCEL_MIXED(int) ANYACCEL_MIXED(long) ANYACCEL_MIXED(long long)
#undef ANYACCEL_MIXED
#undef ANYACCEL_EACH
#endif
