// What the portable subset gives at ties, limits, infinities and NaN, by NVIDIA's documentation of CUDA and PTX.
//
// Each operand goes through `in`, which hides it from the compiler. With FOLD defined it does not, and the source
// compiles for AMD only if hipRTC works out each SAME case itself and gets the value. A LIBRARY case may end in
// instructions that it cannot work out, and is checked where it does not.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <float.h>
#include <limits.h>
#include <math.h>

typedef unsigned long long Bits;
// The CPU backend ignores `__noinline__`, and all cases in one function take five times as long to compile.
#ifdef ANYACCEL_CPU
#define CASES __device__ __attribute__((noinline)) void
#else
#define CASES __device__ __noinline__ void
#endif

// The value as bits that tell -0 from +0, and a signed number from an unsigned one. All NaNs are alike.
__device__ __forceinline__ Bits bits(double value) { return value != value ? ~0ULL : __double_as_longlong(value); }
template <class Found, class Value> __device__ __forceinline__ Bits bits_like(Found, Value value) { return value; }
template <class Value> __device__ __forceinline__ Bits bits_like(double, Value value) { return bits(value); }
template <class Value> __device__ __forceinline__ Bits bits_like(float, Value value) { return bits(value); }
template <class Value> __device__ __forceinline__ Bits bits_like(half, Value value) { return bits((float)value); }
template <class Value> __device__ __forceinline__ Bits bits_like(nv_bfloat16, Value value) { return bits((float)value); }

#ifdef FOLD
template <class Value> __device__ __forceinline__ Value in(Value value) { return value; }
#define QUOTE(line) #line
#define REFUSE(line, text) ".if %0 != %1\n.error \"line " QUOTE(line) ": " text "\"\n.endif"
#define SAME(found, expected) \
    asm volatile(REFUSE(__LINE__, #expected) ::"n"(bits_like(found, found)), "n"(bits_like(found, expected)));
#define LIBRARY(found, expected) { \
        auto value = found; \
        if (__builtin_constant_p((double)value)) SAME(value, expected) else failures[0] += bits_like(value, value); \
    }
#else
template <class Value> __device__ __forceinline__ Value in(Value value) {
    volatile Value hidden = value;
    return hidden;
}
CASES compare(Bits* pair, Bits found, Bits expected) {
    if (found != expected) pair[0] = found, pair[1] = expected;
}
#define SAME(found, expected) { \
        auto value = found; \
        compare(failures + 2 * (__LINE__ - 1), bits_like(value, value), bits_like(value, expected)); \
    }
#define LIBRARY SAME
#endif

#define F(value) in<float>(value)
#define D(value) in<double>(value)
#define R(value) in<Real>(value)
#define INF INFINITY

// These are a program of their own, since the CPU backend compiles one that has them with other flags.
#if ZEROS
// An integer has no -0, so a trip through one is not `trunc`. The result is hidden too, or it would merge with `bits`.
#define TRIP(x) R((Real)(Integer)(x))
template <class Real, class Integer> CASES through(Bits* failures) {
    SAME(TRIP(R(-0.5)), 0) SAME(TRIP(R(-0.0)), 0) SAME(TRIP(Real(-0.5)), 0) SAME(TRIP(rint(R(-0.25))), 0)
    SAME(TRIP(R(1)), 1) SAME(TRIP(R(2.75)), 2)
}
template <class Real> CASES trips(Bits* failures) {
    through<Real, short>(failures);
    through<Real, int>(failures);
    through<Real, unsigned>(failures);
    through<Real, long long>(failures);
    SAME(R((Real)(int)R(-1)), -1) SAME(R(1 / (Real)(int)R(-0.5)), INF)
}

// Subtracting from zero is not negation, also where the other operand cannot be -0.
template <class Real> CASES differences(Bits* failures) {
    constexpr Real zero = 0;
    SAME(R(0.f - (Real)in(0)), 0) SAME(R(0 - (Real)in(0u)), 0) SAME(R(zero - in(0LL)), 0) SAME(R(-(Real)in(0) + 0.f), 0)
    SAME(R(zero - fabs(R(-0.0))), 0) SAME(R(1 / (zero - in(0))), INF) SAME(R(zero - in(3)), -3) SAME(R(-(Real)in(0)), -0.0)
}

extern "C" __global__ void values(Bits* failures) {
    trips<float>(failures);
    trips<double>(failures);
    differences<float>(failures);
    differences<double>(failures);
}
#else
CASES to_integers(Bits* failures) {
    SAME(__float2int_rn(F(2.5)), 2) SAME(__float2int_rn(F(3.5)), 4) SAME(__float2int_rn(F(-2.75)), -3)
    SAME(__float2int_rz(F(-2.75)), -2) SAME(__float2int_rd(F(-0.25)), -1) SAME(__float2int_ru(F(0.25)), 1)
    SAME(__float2int_rn(F(0x1p31)), INT_MAX) SAME(__float2int_rz(F(0x1p31 - 128)), 2147483520)
    SAME(__float2int_rd(F(-INF)), INT_MIN) SAME(__float2int_ru(F(INF)), INT_MAX) SAME(__float2int_rz(F(NAN)), 0)
    SAME(__float2uint_rn(F(0.5)), 0) SAME(__float2uint_rd(F(-0.5)), 0) SAME(__float2uint_rz(F(-7)), 0)
    SAME(__float2uint_ru(F(0x1p32)), UINT_MAX) SAME(__float2uint_rz(F(3e9)), 3000000000u) SAME(__float2uint_rn(F(NAN)), 0)
    SAME(__float2ll_rn(F(-1.5)), -2) SAME(__float2ll_rz(F(0x1p63)), LLONG_MAX) SAME(__float2ll_rd(F(-INF)), LLONG_MIN)
    SAME(__float2ull_rn(F(-1)), 0) SAME(__float2ull_ru(F(INF)), ULLONG_MAX) SAME(__float2ll_rn(F(NAN)), LLONG_MIN)
    SAME(__double2int_rn(D(2147483647.5)), INT_MAX) SAME(__double2int_rz(D(-2147483648.5)), INT_MIN)
    SAME(__double2int_rn(D(NAN)), INT_MIN) SAME(__double2uint_rd(D(4294967295.5)), UINT_MAX) SAME(__double2ll_ru(D(0.5)), 1)
}

CASES rounded_once(Bits* failures) {
    // Fused, each would give 2^-24 or 2^-54.
    SAME(__fadd_rn(__fmul_rn(F(1 + 0x1p-12), F(1 + 0x1p-12)), F(-1 - 0x1p-11)), 0)
    SAME(__fmul_rn(F(1 + 0x1p-12), F(1 + 0x1p-12)) - F(1 + 0x1p-11), 0)
    SAME(__fsub_rn(F(1 + 0x1p-12) * F(1 + 0x1p-12), F(1 + 0x1p-11)), 0)
    SAME(__dadd_rn(__dmul_rn(D(1 + 0x1p-27), D(1 + 0x1p-27)), D(-1 - 0x1p-26)), 0)
    SAME(__fmaf_rn(F(1 + 0x1p-12), F(1 + 0x1p-12), F(-1 - 0x1p-11)), 0x1p-24)
    SAME(fma(D(1 + 0x1p-27), D(1 + 0x1p-27), D(-1 - 0x1p-26)), 0x1p-54)
    SAME(__fadd_rn(F(1), F(0x1p-24)), 1) SAME(__fadd_rn(F(1 + 0x1p-23), F(0x1p-24)), 1 + 0x1p-22)
    SAME(__fadd_rn(F(FLT_MAX), F(0x1p103)), INF) SAME(__fsub_rn(F(INF), F(INF)), NAN) SAME(__fmul_rn(F(FLT_MIN), F(0.5)), 0x1p-127)
    SAME(__fdiv_rn(F(1), F(3)), 0x1.555556p-2) SAME(__fdiv_rn(F(1), F(0x1p127)), 0x1p-127) SAME(__ddiv_rn(D(0), D(0)), NAN)
    SAME(__frcp_rn(F(-0.0)), -INF) SAME(__fsqrt_rn(F(2)), 0x1.6a09e6p0) SAME(__fsqrt_rn(F(0x1p-148)), 0x1p-74)
    SAME(__fsqrt_rn(F(-0.0)), -0.0) SAME(__frsqrt_rn(F(2)), 0x1.6a09e6p-1) SAME(__frsqrt_rn(F(0x1p-148)), 0x1p74)
    SAME(__int2float_rn(in(16777217)), 16777216) SAME(__uint2float_rn(in(UINT_MAX)), 0x1p32)
    SAME(__double2float_rn(D(1 + 0x1p-24)), 1) SAME(__double2float_rn(D(1e39)), INF)
    SAME(__saturatef(F(NAN)), 0) SAME(__saturatef(F(-INF)), 0) SAME(__saturatef(F(INF)), 1) SAME(__saturatef(F(0.25)), 0.25)
}

CASES integers(Bits* failures) {
    SAME(__popc(in(~0u)), 32) SAME(__popc(in(1u)) - __popc(in(3u)), -1) SAME(__popcll(in(0ULL)) - __popcll(in(~0ULL)), -64)
    SAME(__clz(in(0)), 32) SAME(__clz(in(-1)) - 1, -1) SAME(__clzll(in(0LL)), 64) SAME(__brev(in(6u)), 0x60000000)
    SAME(__ffs(in(0)) - 1, -1) SAME(__ffs(in(INT_MIN)), 32) SAME(__ffsll(in(LLONG_MIN)), 64)
    SAME(__umul24(in(0x1ffffffu), in(0x100u)), 0xffffff00u) SAME(__mul24(in(0x800000), in(2)), -0x1000000)
    SAME(__mulhi(in(-1), in(1)), -1) SAME(__umulhi(in(~0u), in(~0u)), 0xfffffffeu) SAME(__umul64hi(in(~0ULL), in(~0ULL)), ~1ULL)
    SAME(__byte_perm(in(0x83828180u), in(0x87868584u), in(0xffff0347u)), 0x80838487u)
    LIBRARY(__funnelshift_l(in(0x80000000u), in(1u), in(33u)), 3) LIBRARY(__funnelshift_r(in(2u), in(1u), in(32u)), 2)
    LIBRARY(__funnelshift_lc(in(5u), in(7u), in(33u)), 5) LIBRARY(__funnelshift_rc(in(5u), in(7u), in(32u)), 7)
    LIBRARY(__funnelshift_lc(in(0x80000000u), in(1u), in(1u)), 3) LIBRARY(__funnelshift_rc(in(2u), in(1u), in(1u)), 0x80000001u)
    SAME(__hadd(in(INT_MAX), in(INT_MAX)), INT_MAX) SAME(__hadd(in(-3), in(0)), -2) SAME(__rhadd(in(-3), in(0)), -1)
    SAME(__uhadd(in(~0u), in(2u)), 0x80000000u) SAME(__urhadd(in(~0u), in(0u)), 0x80000000u) SAME(__brevll(in(6ULL)), 3ULL << 61)
    SAME(__sad(in(INT_MIN), in(1), in(1u)), 0x80000002u) SAME(__usad(in(1u), in(~0u), in(1u)), ~0u) SAME(__mul64hi(in(-2LL), in(LLONG_MAX)), -1)
    SAME(min(in(-1), in(1u)), 1) SAME(max(in(1u), in(-1)), UINT_MAX) SAME(min(in(INT_MIN), in(INT_MAX)), INT_MIN)
    SAME(max(in(LLONG_MAX - 1), in(1ULL)), LLONG_MAX - 1) SAME(min(in(~0ULL), in(~1ULL)), ~1ULL) SAME(abs(in(-INT_MAX)), INT_MAX)
}

// Plain C++ in which an optimizer sees one operation, and which it then hands on as that.
#define IDIOM __device__ __forceinline__
template <class Signed, class Unsigned> struct Idioms {
    static constexpr int width = 8 * sizeof(Signed);
    static constexpr Unsigned all = Unsigned(-1), top = all / 2 + 1;
    static constexpr Signed most = all / 2, least = -most - 1;

    static IDIOM Unsigned magnitude(Signed x) { return x < 0 ? 0 - (Unsigned)x : (Unsigned)x; }
    static IDIOM Unsigned rotate_left(Unsigned x, Unsigned by) { return x << (by & (width - 1)) | x >> (-by & (width - 1)); }
    static IDIOM Unsigned rotate_right(Unsigned x, Unsigned by) { return x >> (by & (width - 1)) | x << (-by & (width - 1)); }
    static IDIOM Unsigned shift_in(Unsigned x, Unsigned low, Unsigned by) { return by ? x << by | low >> (width - by) : x; }
    static IDIOM Unsigned swap_bytes(Unsigned x) {
        Unsigned swapped = 0;
#pragma unroll
        for (int at = 0; at < width; at += 8) swapped |= (x >> at & 255) << (width - 8 - at);
        return swapped;
    }
    static IDIOM Unsigned add_clamped(Unsigned x, Unsigned y) { return Unsigned(x + y) < x ? all : x + y; }
    static IDIOM Unsigned sub_clamped(Unsigned x, Unsigned y) { return x > y ? x - y : 0; }
    static IDIOM Unsigned add_carry_back(Unsigned x, Unsigned y) { return Unsigned(x + y) + (Unsigned(x + y) < x); }
    static IDIOM bool product_overflows(Unsigned x, Unsigned y) { return y != 0 && x > all / y; }
    static IDIOM int order(Signed x, Signed y) { return (x > y) - (x < y); }
    static IDIOM float minus_one_if_less(Signed x, Signed y) { return -(x < y); }

    static CASES check(Bits* failures) {
        SAME(magnitude(in(least)) >> (width - 1), 1) SAME((float)magnitude(in(least)), top) SAME(magnitude(in<Signed>(-1)), 1)
        SAME(rotate_left(in<Unsigned>(top + 2), in<Unsigned>(1)), 5) SAME(rotate_left(in<Unsigned>(6), in<Unsigned>(width)), 6)
        SAME(rotate_right(in<Unsigned>(5), in<Unsigned>(1)), top + 2) SAME(rotate_right(in<Unsigned>(6), in<Unsigned>(0)), 6)
        SAME(shift_in(in<Unsigned>(2), in(all), in<Unsigned>(0)), 2) SAME(shift_in(in<Unsigned>(2), in(all), in<Unsigned>(2)), 11)
        SAME(swap_bytes(in<Unsigned>(0x80)), top) SAME(swap_bytes(in(top)), 0x80)
        SAME(add_clamped(in(top), in(top)), all) SAME(sub_clamped(in<Unsigned>(1), in(top)), 0) SAME(add_carry_back(in(all), in(top)), top)
        SAME(product_overflows(in(top), in<Unsigned>(2)), true) SAME(product_overflows(in(all), in<Unsigned>(1)), false)
        SAME(order(in(least), in(most)), -1) SAME(order(in(most), in(least)), 1) SAME(order(in(least), in(least)), 0)
        SAME(minus_one_if_less(in(least), in(most)), -1) SAME(minus_one_if_less(in(most), in(least)), 0)
    }
};

IDIOM int clamp_to_int(long long x) { return x < INT_MIN ? INT_MIN : x > INT_MAX ? INT_MAX : x; }
IDIOM unsigned reverse_four_bits(unsigned x) { return (x & 1) << 3 | (x & 2) << 1 | (x & 4) >> 1 | (x & 8) >> 3; }
IDIOM Bits swap_six_bytes(Bits x) {
    return (x & 255) << 40 | (x >> 8 & 255) << 32 | (x >> 16 & 255) << 24 | (x >> 24 & 255) << 16 | (x >> 32 & 255) << 8 | (x >> 40 & 255);
}
IDIOM Bits high_product(Bits x, Bits y) {
    Bits x_low = x & UINT_MAX, x_high = x >> 32, y_low = y & UINT_MAX, y_high = y >> 32;
    Bits first = x_high * y_low + (x_low * y_low >> 32), second = x_low * y_high + (first & UINT_MAX);
    return x_high * y_high + (first >> 32) + (second >> 32);
}
// Writes three bytes of `word` over those from `at` on.
IDIOM unsigned with_three_bytes(unsigned word, int at) {
    unsigned char bytes[8] = {1, 2, 3, 4, 5, 6, 7, 8};
    memcpy(bytes + at, &word, 3);
    memcpy(&word, bytes + at + 1, 3);
    return word;
}
// Moves bytes to where they overlap themselves.
IDIOM int sum_moved_up(int by) {
    unsigned char bytes[160], moved[150];
    for (int i = 0; i < 160; ++i) bytes[i] = i;
    memcpy(moved, bytes, sizeof moved);
    memcpy(bytes + by, moved, sizeof moved);
    int sum = 0;
    for (int byte : bytes) sum += byte;
    return sum;
}

CASES idioms(Bits* failures) {
    Idioms<signed char, unsigned char>::check(failures);
    Idioms<short, unsigned short>::check(failures);
    Idioms<int, unsigned>::check(failures);
    Idioms<long long, unsigned long long>::check(failures);
    SAME(clamp_to_int((long long)in(INT_MAX) + in(1)), INT_MAX) SAME(clamp_to_int((long long)in(INT_MIN) + in(-1)), INT_MIN)
    SAME(clamp_to_int((long long)in(0) - in(INT_MIN)), INT_MAX) SAME(clamp_to_int((long long)in(-1) - in(INT_MIN)), INT_MAX)
    SAME(reverse_four_bits(in(0xf3u)), 12) SAME(swap_six_bytes(in(0x0807060504030201ULL)), 0x010203040506)
    SAME(high_product(in(~0ULL), in(~0ULL)), ~1ULL)
    SAME(with_three_bytes(in(0xaabbccddu), in(1)), 0xaa05bbccu)
    LIBRARY(sum_moved_up(in(3)), 159 * 160 / 2 - 3 * 150)
}

CASES rounded_one_way(Bits* failures) {
    SAME(__fadd_ru(F(1), F(0x1p-100)), 1 + 0x1p-23) SAME(__fadd_rz(F(1), F(-0x1p-100)), 1 - 0x1p-24) SAME(__fadd_rd(F(1), F(0x1p-100)), 1)
    SAME(__fsub_rd(F(1), F(1)), -0.0) SAME(__fsub_rz(F(1), F(1)), 0) SAME(__fadd_rd(F(0), F(0)), 0) SAME(__fadd_ru(F(INF), F(1)), INF)
    SAME(__fmul_rz(F(FLT_MAX), F(2)), FLT_MAX) SAME(__fmul_ru(F(FLT_MAX), F(2)), INF) SAME(__fmul_ru(F(FLT_MAX), F(-2)), -FLT_MAX)
    SAME(__fmul_ru(F(FLT_MIN), F(FLT_MIN)), 0x1p-149) SAME(__fmul_rz(F(FLT_MIN), F(-FLT_MIN)), -0.0) SAME(__fmul_rd(F(NAN), F(1)), NAN)
    SAME(__fdiv_rd(F(1), F(3)), 0x1.555554p-2) SAME(__frcp_rz(F(-3)), -0x1.555554p-2) SAME(__fsqrt_ru(F(2)), 0x1.6a09e8p0)
    SAME(__fmaf_ru(F(0x1p-80), F(0x1p-80), F(1)), 1 + 0x1p-23) SAME(__fmaf_rd(F(2), F(3), F(-6)), -0.0)
    SAME(__int2float_ru(in(16777217)), 16777218) SAME(__int2float_rz(in(-16777219)), -16777218) SAME(__uint2float_rd(in(~0u)), 0x1p32 - 256)
    SAME(__ll2float_ru(in((1LL << 62) + 1)), 0x1p62 + 0x1p39) SAME(__ull2float_rz(in(~0ULL)), 0x1p64 - 0x1p40) SAME(__ll2float_rd(in(-1LL)), -1)
    SAME(__double2float_rz(D(1e300)), FLT_MAX) SAME(__double2float_rd(D(-1e-300)), -0x1p-149)
    SAME(__double2hiint(D(-1)), (int)0xbff00000) SAME(__double2loint(D(1 + 0x1p-52)), 1) SAME(__hiloint2double(in(0x3ff00000), in(-1)), 0x1.00000ffffffffp0)
}

// Four bytes, and two lanes of 16 bits: less, greater and equal, with and without a sign, and past each limit.
#define PACKED(name, of_four, of_two) \
    SAME(__v##name##4(in(0x807f9005u), in(0x7f029006u)), of_four) SAME(__v##name##2(in(0x80017ff0u), in(0x7ffe7ff0u)), of_two)
CASES packed(Bits* failures) {
    PACKED(add, 0xff81200b, 0xffffffe0) PACKED(sub, 0x017d00ff, 0x00030000) PACKED(haddu, 0x7f409005, 0x7fff7ff0)
    PACKED(addss, 0xff7f800b, 0xffff7fff) PACKED(subss, 0x807d00ff, 0x80000000) PACKED(absdiffs, 0xff7d0001, 0xfffd0000)
    PACKED(avgs, 0xff419006, 0xffff7ff0) PACKED(maxs, 0x7f7f9006, 0x7ffe7ff0) PACKED(mins, 0x80029005, 0x80017ff0)
    PACKED(addus, 0xff81ff0b, 0xffffffe0) PACKED(subus, 0x017d0000, 0x00030000) PACKED(absdiffu, 0x017d0001, 0x00030000)
    PACKED(avgu, 0x80419006, 0x80007ff0) PACKED(maxu, 0x807f9006, 0x80017ff0) PACKED(minu, 0x7f029005, 0x7ffe7ff0)
    PACKED(cmpeq, 0x0000ff00, 0x0000ffff) PACKED(cmpne, 0xffff00ff, 0xffff0000) PACKED(cmplts, 0xff0000ff, 0xffff0000)
    PACKED(cmpltu, 0x000000ff, 0x00000000) PACKED(cmples, 0xff00ffff, 0xffffffff) PACKED(cmpleu, 0x0000ffff, 0x0000ffff)
    PACKED(cmpgts, 0x00ff0000, 0x00000000) PACKED(cmpgtu, 0xffff0000, 0xffff0000) PACKED(cmpges, 0x00ffff00, 0x0000ffff)
    PACKED(cmpgeu, 0xffffff00, 0xffffffff) PACKED(seteq, 0x00000100, 0x00000001) PACKED(setne, 0x01010001, 0x00010000)
    PACKED(setlts, 0x01000001, 0x00010000) PACKED(setltu, 0x00000001, 0x00000000) PACKED(setles, 0x01000101, 0x00010001)
    PACKED(setleu, 0x00000101, 0x00000001) PACKED(setgts, 0x00010000, 0x00000000) PACKED(setgtu, 0x01010000, 0x00010000)
    PACKED(setges, 0x00010100, 0x00000001) PACKED(setgeu, 0x01010100, 0x00010001) PACKED(sads, 381, 65533)
    PACKED(sadu, 127, 3)
    SAME(__vabs4(in(0x807f9005u)), 0x807f7005) SAME(__vabsss4(in(0x807f9005u)), 0x7f7f7005) SAME(__vabs2(in(0x8000fffeu)), 0x80000002)
    SAME(__vneg4(in(0x807f9000u)), 0x80817000) SAME(__vnegss4(in(0x807f9000u)), 0x7f817000) SAME(__vnegss2(in(0x80000001u)), 0x7fffffff)
    LIBRARY(__dp4a(in((int)0x807f9005), in(0x7f029006), in(1)), -3427) LIBRARY(__dp4a(in(0x807f9005u), in(0x7f029006u), in(1u)), 37277)
    LIBRARY(__dp4a(in(1), in(1), in(INT_MAX)), INT_MIN) LIBRARY(__dp4a(make_char4(in(-1), 2, 3, 4), make_char4(5, 6, 7, -8), 0), -4)
    SAME(__dp2a_lo(in((int)0xffff0100), in(0x0403ff01), in(0)), 257) SAME(__dp2a_hi(in(0xffff0100u), in(0x0403ff01u), in(0u)), 262908)
}

// For a float and for a double.
template <class Real> __device__ __forceinline__ Real fraction(Real x) { int power; return frexp(x, &power); }
template <class Real> __device__ __forceinline__ int exponent(Real x) { int power; return frexp(x, &power), power; }
template <class Real> CASES maths(Bits* failures) {
    SAME(fmax(R(NAN), R(-1)), -1) SAME(fmin(R(1), R(NAN)), 1) SAME(fmax(R(NAN), R(NAN)), NAN)
    SAME(max(R(1), R(NAN)), 1) SAME(max(R(NAN), R(1)), 1) SAME(min(R(1), R(NAN)), 1) SAME(min(R(NAN), R(1)), 1)
    SAME(fmax(R(-0.0), R(0)), 0) SAME(fmax(R(0), R(-0.0)), 0) SAME(fmin(R(0), R(-0.0)), -0.0) SAME(fmin(R(-0.0), R(0)), -0.0)
    SAME(!signbit(R(-0.0)), false) SAME(!signbit(R(0)), true) SAME(fabs(R(-0.0)), 0) SAME(copysign(R(1), R(-0.0)), -1)
    SAME(!isinf(R(-INF)), false) SAME(!isfinite(R(NAN)), true) SAME(!isnan(R(INF)), true)
    SAME(round(R(2.5)), 3) SAME(round(R(-0.25)), -0.0) SAME(round(R(0.5 - 0x1p-25)), 0) SAME(rint(R(2.5)), 2)
    SAME(nearbyint(R(-0.5)), -0.0) SAME(ceil(R(-0.5)), -0.0) SAME(floor(R(-0.0)), -0.0) SAME(trunc(R(-INF)), -INF)
    SAME(fdim(R(1), R(2)), 0) SAME(fdim(R(NAN), R(2)), NAN) SAME(sqrt(R(-0.0)), -0.0)
    LIBRARY(sqrt(R(-1)), NAN) LIBRARY(sqrt(R(INF)), INF) LIBRARY(cbrt(R(-INF)), -INF) LIBRARY(hypot(R(NAN), R(-INF)), INF)
    LIBRARY(rsqrt(R(-0.0)), -INF) LIBRARY(rsqrt(R(INF)), 0) LIBRARY(rsqrt(R(-1)), NAN)
    LIBRARY(exp(R(-INF)), 0) LIBRARY(exp(R(1000)), INF) LIBRARY(exp(R(-0.0)), 1) LIBRARY(exp(R(NAN)), NAN)
    LIBRARY(exp2(R(-INF)), 0) LIBRARY(exp10(R(INF)), INF) LIBRARY(expm1(R(-0.0)), -0.0) LIBRARY(expm1(R(-INF)), -1)
    LIBRARY(log(R(-0.0)), -INF) LIBRARY(log(R(1)), 0) LIBRARY(log(R(-1)), NAN) LIBRARY(log2(R(INF)), INF)
    LIBRARY(log10(R(0)), -INF) LIBRARY(log1p(R(-1)), -INF) LIBRARY(log1p(R(-0.0)), -0.0) LIBRARY(log1p(R(-2)), NAN)
    LIBRARY(pow(R(NAN), R(0)), 1) LIBRARY(pow(R(1), R(NAN)), 1) LIBRARY(pow(R(-1), R(INF)), 1) LIBRARY(pow(R(-1), R(0.5)), NAN)
    LIBRARY(pow(R(-0.0), R(-3)), -INF) LIBRARY(pow(R(-INF), R(-3)), -0.0) LIBRARY(pow(R(0.5), R(-INF)), INF)
    LIBRARY(sin(R(-0.0)), -0.0) LIBRARY(cos(R(INF)), NAN) LIBRARY(tan(R(-0.0)), -0.0) LIBRARY(asin(R(2)), NAN) LIBRARY(acos(R(1)), 0)
    LIBRARY(atan(R(-0.0)), -0.0) LIBRARY(atan2(R(-0.0), R(0)), -0.0) LIBRARY(atan2(R(-1), R(INF)), -0.0)
    LIBRARY(sinh(R(-INF)), -INF) LIBRARY(cosh(R(-INF)), INF) LIBRARY(tanh(R(-INF)), -1) LIBRARY(tanh(R(-0.0)), -0.0)
    LIBRARY(asinh(R(-0.0)), -0.0) LIBRARY(acosh(R(1)), 0) LIBRARY(atanh(R(-1)), -INF)
    LIBRARY(erf(R(-INF)), -1) LIBRARY(erfc(R(-INF)), 2) LIBRARY(normcdf(R(-INF)), 0) LIBRARY(normcdf(R(INF)), 1)
    LIBRARY(lgamma(R(1)), 0) LIBRARY(lgamma(R(-2)), INF) LIBRARY(tgamma(R(-0.0)), -INF) LIBRARY(tgamma(R(-1)), NAN)
    LIBRARY(fmod(R(-4), R(2)), -0.0) LIBRARY(fmod(R(1), R(0)), NAN) LIBRARY(fmod(R(3), R(INF)), 3) LIBRARY(remainder(R(3), R(2)), -1)
    LIBRARY(ldexp(R(-0.0), in(5)), -0.0) LIBRARY(ldexp(R(1), in(5000)), INF)
    LIBRARY(fabs(sinpi(R(1001))), 0) LIBRARY(sinpi(R(-2.5)), -1) LIBRARY(cospi(R(3)), -1) LIBRARY(cospi(R(INF)), NAN) LIBRARY(rcbrt(R(-0.0)), -INF)
    LIBRARY(erfinv(R(-1)), -INF) LIBRARY(erfinv(R(2)), NAN) LIBRARY(erfcinv(R(0)), INF) LIBRARY(erfcx(R(INF)), 0) LIBRARY(normcdfinv(R(0)), -INF)
    LIBRARY(logb(R(0.3)), -2) LIBRARY(ilogb(R(9)), 3) LIBRARY(scalbn(R(3), in(2)), 12) LIBRARY(llround(R(-2.5)), -3) LIBRARY(llrint(R(2.5)), 2)
    LIBRARY(ilogb(R(0)), INT_MIN) LIBRARY(ilogb(R(NAN)), INT_MIN) LIBRARY(ilogb(R(-INF)), INT_MAX)
    LIBRARY(fraction(R(-12)), -0.75) LIBRARY(fraction(R(-0.0)), -0.0) LIBRARY(fraction(R(INF)), INF) LIBRARY(fraction(R(0x1p-149)), 0.5)
    LIBRARY(exponent(R(-12)), 4) LIBRARY(exponent(R(0)), 0) LIBRARY(exponent(R(0x1p-149)), -148)
    // CUDA's bounds on the error would allow +0 for these.
#if defined(ANYACCEL_CPU) || defined(ANYACCEL_OPENCL)
    constexpr Real least = sizeof(Real) == 4 ? 0x1p-149 : 0x1p-1074;
    SAME(log1p(R(-least)), -least) SAME(log1p(R(least)), least)
    SAME(tgamma(R(-200.5)), -0.0) SAME(tgamma(R(-201.5)), 0) SAME(tgammaf(F(-88.5)), -0.0) SAME(tgamma(R(-INF)), NAN)
    SAME(tgamma(R(-0.5)) < 0, true) SAME(tgamma(R(-1.5)) > 0, true) SAME(tgamma(R(1.5)) > 0, true) SAME(tgamma(R(INF)), INF)
#endif
}

// For both 16-bit floats, whose last place at 1 is `ulp`.
#define H(value) One(F(value))
#define P(x, y) Two(H(x), H(y))
template <class To, class From> __device__ __forceinline__ To implicitly(From value) { return value; }
template <class One, class Two, int places> CASES narrow(Bits* failures) {
    constexpr double ulp = 1.0 / (1 << places);
    SAME(H(1) + H(ulp / 2), 1) SAME(__hadd(H(1 + ulp), H(ulp / 2)), 1 + 2 * ulp) SAME(__hsub(H(INF), H(INF)), NAN)
    SAME(__hmul(H(-0.0), H(2)), -0.0) SAME(__hdiv(H(-1), H(0)), -INF) SAME(__hneg(H(0)), -0.0) SAME(__habs(H(-0.0)), 0)
    SAME(__hfma(H(1 + ulp), H(1 + ulp), H(-1 - 2 * ulp)), ulp * ulp) SAME(__hfma(H(INF), H(0), H(1)), NAN)
    // The product is a tie, and the addend decides.
    SAME(__hfma(H(1536), H(1 + ulp), H(-0x1p-24)), 1536 + 1024 * ulp) SAME(__hfma(H(INF), H(1), H(1)), INF)
    SAME((P(1, 2) - P(3, 5)).y, -3) SAME(__hfma2(P(1, 1 + ulp), P(1, 1 + ulp), P(1, -1 - 2 * ulp)).y, ulp * ulp)
    SAME(__hadd_sat(H(INF), H(-INF)), 0) SAME(__hmul_sat(H(2), H(3)), 1) SAME(__hfma_sat(H(-2), H(3), H(1)), 0)
    SAME(H(NAN) == H(NAN), false) SAME(H(NAN) != H(1), true) SAME(H(NAN) <= H(1), false) SAME(H(NAN) >= H(1), false)
    SAME(H(NAN) < H(1), false) SAME(H(1) > H(NAN), false) SAME(H(-0.0) == H(0), true) SAME(H(1) <= H(1), true)
    SAME(__hne(H(NAN), H(1)), false) SAME(__hneu(H(NAN), H(1)), true) SAME(__hequ(H(NAN), H(1)), true) SAME(__hltu(H(2), H(1)), false)
    SAME(P(1, 3) <= P(2, 2), false) SAME(P(1, 3) >= P(2, 2), false) SAME(P(1, 2) != P(1, 3), false) SAME(P(NAN, 2) != P(1, 3), true)
    SAME(__hbne2(P(NAN, 2), P(1, 3)), false) SAME(__hbequ2(P(NAN, 2), P(1, 2)), true) SAME(__hbgtu2(P(NAN, 2), P(1, 1)), true)
    SAME(__hne2(P(NAN, 2), P(1, 3)).x, 0) SAME(__hne2(P(NAN, 2), P(1, 3)).y, 1) SAME(__hisnan2(P(NAN, 2)).x, 1)
    SAME(__hisinf(H(-INF)), -1) SAME(__hisinf(H(INF)), 1) SAME(__hisinf(H(NAN)), 0) SAME(__hisnan(H(INF)), false)
    SAME(__hmax(H(NAN), H(-1)), -1) SAME(__hmin(H(1), H(NAN)), 1) SAME(__hmax(H(-0.0), H(0)), 0) SAME(__hmin(H(0), H(-0.0)), -0.0)
    SAME(__hmax_nan(H(1), H(NAN)), NAN) SAME(__hmin_nan(H(NAN), H(1)), NAN) SAME(__hmax2(P(NAN, 1), P(-1, 2)).x, -1)
    SAME(__hmax2_nan(P(NAN, 1), P(-1, 2)).x, NAN) SAME(__hmin2_nan(P(NAN, 1), P(-1, 2)).y, 1) SAME(__hmax_nan(H(-0.0), H(0)), 0)
    SAME(__hadd_rn(__hmul_rn(H(1 + ulp), H(1 + ulp)), H(-1 - 2 * ulp)), 0) SAME(__hsub2_rn(P(1, 2), P(3, 5)).y, -3)
    SAME(__hfma_relu(H(-2), H(3), H(1)), 0) SAME(__hfma_relu(H(NAN), H(3), H(1)), NAN) SAME(__hfma2_relu(P(1, 2), P(3, 4), P(1, 1)).y, 9)
    SAME(__hlt2_mask(P(1, NAN), P(2, 2)), 0xffff) SAME(__hgeu2_mask(P(1, NAN), P(2, 2)), 0xffff0000)
    SAME(implicitly<unsigned>(H(-1)), 0) SAME(implicitly<int>(H(-INF)), INT_MIN) SAME(implicitly<unsigned char>(H(300)), 255)
    SAME(hrint(H(2.5)), 2) SAME(hceil(H(-0.5)), -0.0) SAME(hfloor(H(-0.5)), -1) SAME(htrunc(H(-1.5)), -1) SAME(hrcp(H(-0.0)), -INF)
    SAME((int)H(-2.75), -2) SAME((int)H(INF), INT_MAX) SAME((unsigned)H(-1), 0) SAME((bool)H(-0.0), false) SAME((bool)H(NAN), true)
    SAME(One(D(1 + ulp / 2 + 0x1p-40)), 1 + ulp) SAME(One(D(1e300)), INF) SAME(One(D(-1e-300)), -0.0) SAME(One(D(-INF)), -INF)
    LIBRARY(hexp(H(-INF)), 0) LIBRARY(hexp2(H(INF)), INF) LIBRARY(hlog(H(0)), -INF) LIBRARY(hlog2(H(-1)), NAN)
    LIBRARY(hsqrt(H(-0.0)), -0.0) LIBRARY(hrsqrt(H(INF)), 0) LIBRARY(hcos(H(0)), 1) LIBRARY(hsin(H(INF)), NAN)
#if !defined(ANYACCEL_CUDA) || __CUDACC_VER_MAJOR__ >= 13
    LIBRARY(htanh(H(-INF)), -1)
#endif
}

CASES halves(Bits* failures) {
    typedef half One;
    SAME(__float2half(F(65519)), 65504) SAME(__float2half_rn(F(65520)), INF) SAME(__float2half(F(0x1p-25)), 0)
    SAME(__float2half_rz(F(1e9)), 65504) SAME(__float2half_rz(F(-INF)), -INF) SAME(__float2half_rz(F(NAN)), NAN)
    SAME(__float2half_ru(F(1e-20)), 0x1p-24) SAME(__float2half_ru(F(-1e9)), -65504) SAME(__float2half_rd(F(-65505)), -INF)
    SAME(__int2half_rn(in(2049)), 2048) SAME(__int2half_rn(in(INT_MIN)), -INF) SAME(__uint2half_rn(in(2051u)), 2052)
    SAME(__int2half_ru(in(2049)), 2050) SAME(__int2half_rz(in(INT_MIN)), -65504) SAME(__ushort2half_rd(in<unsigned short>(2051)), 2050)
    SAME(__half2int_rn(H(2.75)), 3) SAME(__half2int_rn(H(2.5)), 2) SAME(__half2int_rz(H(-2.75)), -2) SAME(__half2int_rd(H(-0.5)), -1)
    SAME(__half2int_ru(H(0.5)), 1) SAME(__half2int_rn(H(-INF)), INT_MIN) SAME(__half2int_rn(H(NAN)), 0) SAME(__half2uint_rd(H(-3)), 0)
    SAME(__half2short_rn(H(40000)), SHRT_MAX) SAME(__half2ushort_rz(H(INF)), USHRT_MAX) SAME(__half2ull_rn(H(NAN)), 1ULL << 63)
}

CASES bfloats(Bits* failures) {
    typedef nv_bfloat16 One;
    SAME(__float2bfloat16(F(FLT_MAX)), INF) SAME(__float2bfloat16_rz(F(FLT_MAX)), 0x1.fep127) SAME(__float2bfloat16_rn(F(0x1p-134)), 0)
    SAME(__float2bfloat16(__uint_as_float(in(0x7f800001u))), NAN) SAME(__float2bfloat16_rd(F(-1e-44)), -0x1p-133)
    SAME(__int2bfloat16_rn(in(0x1010001)), 0x1020000) SAME(__ll2bfloat16_rn(in(-0x1010000000000001LL)), -0x1.02p60)
    SAME(__ull2bfloat16_rz(in(~0ULL)), 0x1.fep63) SAME(__ll2bfloat16_ru(in((1LL << 62) + 1)), 0x1.02p62) SAME(__ll2bfloat16_rn(in(LLONG_MIN)), -0x1p63)
    SAME(__bfloat162int_rn(H(2.75)), 3) SAME(__bfloat162int_rz(H(1e30)), INT_MAX) SAME(__bfloat162int_rn(H(NAN)), 0)
    SAME(__hfma(H(1.5), H(1 + 0x1p-7), H(-0x1p-100)), 1.5 + 0x1p-7) SAME(__hfma(H(0x1p127), H(2), H(-0x1p127)), 0x1p127)
}

typedef __nv_fp8_e4m3 E4;
typedef __nv_fp8_e5m2 E5;
CASES eight_bits(Bits* failures) {
    SAME(E4(F(INF)).__x, 0x7e) SAME(E5(F(-INF)).__x, 0xfb) SAME((float)E4(F(NAN)), NAN) SAME((float)E5(F(NAN)), NAN) SAME(E4(F(-0.0)).__x, 0x80)
    SAME(__nv_cvt_float_to_fp8(F(464), __NV_NOSAT, __NV_E4M3), 0x7e) SAME(__nv_cvt_float_to_fp8(F(465), __NV_NOSAT, __NV_E4M3), 0x7f)
    SAME(__nv_cvt_float_to_fp8(F(61439), __NV_NOSAT, __NV_E5M2), 0x7b) SAME(__nv_cvt_float_to_fp8(F(-61440), __NV_NOSAT, __NV_E5M2), 0xfc)
    SAME((float)E4(D(1.0625 + 0x1p-40)), 1.125) SAME((float)E4(F(1.0625)), 1) SAME((double)E5(in(11)), 12) SAME((half)E4(half(F(0x1p-9))), 0x1p-9)
    SAME((int)E4(F(-2.75)), -2) SAME((unsigned char)E5(F(1000)), 255) SAME((unsigned)E4(F(-1)), 0) SAME((bool)E5(F(-0.0)), false)
    SAME((nv_bfloat16)E5(nv_bfloat16(F(0x1p-16))), 0x1p-16) SAME(half(__nv_cvt_fp8_to_halfraw(in(0x7c), __NV_E5M2)), INF)
    SAME(__nv_fp8x2_e4m3(make_float2(F(1), -2)).__x, 0xc038) SAME(float2(__nv_fp8x2_e5m2(half2(F(1), F(3)))).y, 3)
    SAME(__nv_fp8x4_e5m2(make_float4(F(1), 2, 4, -8)).__x, 0xc844403c) SAME(float4(__nv_fp8x4_e4m3(make_float4(1, 2, F(3), 4))).z, 3)
}

extern "C" __global__ void values(Bits* failures) {
    to_integers(failures);
    rounded_once(failures);
    rounded_one_way(failures);
    integers(failures);
    idioms(failures);
    packed(failures);
    maths<float>(failures);
    maths<double>(failures);
    narrow<half, half2, 10>(failures);
    narrow<nv_bfloat16, nv_bfloat162, 7>(failures);
    halves(failures);
    bfloats(failures);
    eight_bits(failures);
}
#endif
