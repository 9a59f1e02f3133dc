// CUDA's intrinsics for integers and for the bytes packed in one, for ROCm and the CPU. Where hipRTC has one of these,
// it may give another value or type. Most are templates, so that they give way to a program's own.
#pragma once

__device__ inline int __popc(unsigned x) { return __builtin_popcount(x); }
__device__ inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
__device__ inline int __ffs(int x) { return __builtin_ffs(x); }
__device__ inline int __ffsll(long long x) { return __builtin_ffsll(x); }
__device__ inline unsigned __umul24(unsigned x, unsigned y) { return (x & 0xffffff) * (y & 0xffffff); }

#define ANYACCEL_FUNCTION template <int = 0> __device__ inline
ANYACCEL_FUNCTION unsigned long long __brevll(unsigned long long x) { return (unsigned long long)__brev(x) << 32 | __brev(x >> 32); }
ANYACCEL_FUNCTION long long __mul64hi(long long x, long long y) { return __umul64hi(x, y) - (x < 0 ? y : 0) - (y < 0 ? x : 0); }
ANYACCEL_FUNCTION unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned by) { return by < 32 ? __funnelshift_l(low, high, by) : low; }
ANYACCEL_FUNCTION unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned by) { return by < 32 ? __funnelshift_r(low, high, by) : high; }
ANYACCEL_FUNCTION unsigned __sad(int x, int y, unsigned sum) { return sum + (x < y ? y - (unsigned)x : x - (unsigned)y); }
ANYACCEL_FUNCTION unsigned __usad(unsigned x, unsigned y, unsigned sum) { return sum + (x < y ? y - x : x - y); }
ANYACCEL_FUNCTION int __hadd(int x, int y) { return (x & y) + ((x ^ y) >> 1); }
ANYACCEL_FUNCTION int __rhadd(int x, int y) { return (x | y) - ((x ^ y) >> 1); }
ANYACCEL_FUNCTION unsigned __uhadd(unsigned x, unsigned y) { return (x & y) + ((x ^ y) >> 1); }
ANYACCEL_FUNCTION unsigned __urhadd(unsigned x, unsigned y) { return (x | y) - ((x ^ y) >> 1); }
#define ANYACCEL_EACH(start, Integer) \
    ANYACCEL_FUNCTION Integer start##min(Integer x, Integer y) { return x < y ? x : y; } \
    ANYACCEL_FUNCTION Integer start##max(Integer x, Integer y) { return x < y ? y : x; }
ANYACCEL_EACH(u, unsigned) ANYACCEL_EACH(ll, long long) ANYACCEL_EACH(ull, unsigned long long)
#undef ANYACCEL_EACH

namespace anyaccel::detail {
// Adds the product of each `Lane` of `a` and a `Byte` of `b`. The sum wraps.
template <class Lane, class Byte> __device__ inline unsigned dot(unsigned a, unsigned b, unsigned sum) {
#ifdef ANYACCEL_HIP
    // One instruction on most cards.
    typedef char Signed __attribute__((ext_vector_type(4)));
    typedef unsigned char Unsigned __attribute__((ext_vector_type(4)));
    if constexpr (__is_same(Lane, signed char)) return __ockl_sdot4(bit_cast<Signed>(a), bit_cast<Signed>(b), sum, false);
    if constexpr (__is_same(Lane, unsigned char)) return __ockl_udot4(bit_cast<Unsigned>(a), bit_cast<Unsigned>(b), sum, false);
#endif
    for (unsigned at = 0; at < 4 / sizeof(Lane); ++at) sum += Lane(a >> 8 * sizeof(Lane) * at) * Byte(b >> 8 * at);
    return sum;
}

// The operations on packed lanes. A comparison gives a lane of ones or a one.
enum class Packed { add, add_clamped, sub, sub_clamped, distance, distance_clamped, average, half_sum, max, min, eq, ne, lt, le, gt, ge };
template <class Lane> __device__ inline int of_lanes(Packed operation, int x, int y) {
    constexpr int most = (1 << (8 * sizeof(Lane) - (Lane(-1) < 0))) - 1, least = Lane(~most);
    int distance = x < y ? y - x : x - y;
    switch (operation) {
    case Packed::add: return x + y;
    case Packed::add_clamped: return x + y < least ? least : x + y > most ? most : x + y;
    case Packed::sub: return x - y;
    case Packed::sub_clamped: return x - y < least ? least : x - y > most ? most : x - y;
    case Packed::distance: return distance;
    case Packed::distance_clamped: return distance > most ? most : distance;
    case Packed::average: return (x + y + (x + y >= 0)) >> 1;
    case Packed::half_sum: return (x + y) >> 1;
    case Packed::max: return x < y ? y : x;
    case Packed::min: return x < y ? x : y;
    case Packed::eq: return -(x == y);
    case Packed::ne: return -(x != y);
    case Packed::lt: return -(x < y);
    case Packed::le: return -(x <= y);
    case Packed::gt: return -(x > y);
    default: return -(x >= y);
    }
}
template <class Lane> __device__ inline unsigned packed(Packed operation, unsigned a, unsigned b) {
    constexpr unsigned width = 8 * sizeof(Lane);
    unsigned all = 0;
    for (unsigned at = 0; at < 32; at += width)
        all |= (of_lanes<Lane>(operation, Lane(a >> at), Lane(b >> at)) & ((1u << width) - 1)) << at;
    return all;
}
}

#define ANYACCEL_DOTS(Word, Short, Byte, Shorts, Bytes) \
    ANYACCEL_FUNCTION Word __dp4a(Word a, Word b, Word sum) { return anyaccel::detail::dot<Byte, Byte>(a, b, sum); } \
    ANYACCEL_FUNCTION Word __dp2a_lo(Word a, Word b, Word sum) { return anyaccel::detail::dot<Short, Byte>(a, b, sum); } \
    ANYACCEL_FUNCTION Word __dp2a_hi(Word a, Word b, Word sum) { return __dp2a_lo(a, b >> 16, sum); } \
    ANYACCEL_VECTORS(__dp4a, Word, Bytes, Bytes) ANYACCEL_VECTORS(__dp2a_lo, Word, Shorts, Bytes) \
    ANYACCEL_VECTORS(__dp2a_hi, Word, Shorts, Bytes)
#define ANYACCEL_VECTORS(name, Word, A, B) \
    ANYACCEL_FUNCTION Word name(A a, B b, Word sum) { \
        return name(anyaccel::detail::bit_cast<Word>(a), anyaccel::detail::bit_cast<Word>(b), sum); \
    }
ANYACCEL_DOTS(int, short, signed char, short2, char4)
ANYACCEL_DOTS(unsigned, unsigned short, unsigned char, ushort2, uchar4)
#undef ANYACCEL_VECTORS
#undef ANYACCEL_DOTS

// Each name ends in 2 for two lanes of 16 bits, and in 4 for four bytes.
#define ANYACCEL_ONE(name, Type, parameters, operation, a, b, kept) \
    template <class Lane = Type> __device__ inline unsigned name parameters { \
        return anyaccel::detail::packed<Lane>(anyaccel::detail::Packed::operation, a, b) & kept; \
    }
#define ANYACCEL_UNARY(name, operation) \
    ANYACCEL_ONE(name##2, short, (unsigned b), operation, 0, b, ~0u) ANYACCEL_ONE(name##4, signed char, (unsigned b), operation, 0, b, ~0u)
#define ANYACCEL_BINARY(name, sign, operation, of_two, of_four) \
    ANYACCEL_ONE(name##2, sign short, (unsigned a, unsigned b), operation, a, b, of_two) \
    ANYACCEL_ONE(name##4, sign char, (unsigned a, unsigned b), operation, a, b, of_four)
#define ANYACCEL_WHOLE(name, sign, operation) ANYACCEL_BINARY(name, sign, operation, ~0u, ~0u)
#define ANYACCEL_SIGNS(name, end, operation) ANYACCEL_WHOLE(name##s##end, signed, operation) ANYACCEL_WHOLE(name##u##end, unsigned, operation)
#define ANYACCEL_COMPARE(name, sign, operation) \
    ANYACCEL_WHOLE(__vcmp##name, sign, operation) ANYACCEL_BINARY(__vset##name, sign, operation, 0x10001u, 0x1010101u)
#define ANYACCEL_ORDER(name) ANYACCEL_COMPARE(name##s, signed, name) ANYACCEL_COMPARE(name##u, unsigned, name)
ANYACCEL_UNARY(__vabs, distance) ANYACCEL_UNARY(__vabsss, distance_clamped) ANYACCEL_UNARY(__vneg, sub) ANYACCEL_UNARY(__vnegss, sub_clamped)
ANYACCEL_WHOLE(__vadd, unsigned, add) ANYACCEL_WHOLE(__vsub, unsigned, sub) ANYACCEL_WHOLE(__vhaddu, unsigned, half_sum)
ANYACCEL_SIGNS(__vadd, s, add_clamped) ANYACCEL_SIGNS(__vsub, s, sub_clamped) ANYACCEL_SIGNS(__vabsdiff, , distance)
ANYACCEL_SIGNS(__vavg, , average) ANYACCEL_SIGNS(__vmax, , max) ANYACCEL_SIGNS(__vmin, , min)
ANYACCEL_COMPARE(eq, unsigned, eq) ANYACCEL_COMPARE(ne, unsigned, ne)
ANYACCEL_ORDER(lt) ANYACCEL_ORDER(le) ANYACCEL_ORDER(gt) ANYACCEL_ORDER(ge)
#define ANYACCEL_EACH(end, Lane) \
    ANYACCEL_FUNCTION unsigned __vsad##end(unsigned a, unsigned b) { \
        unsigned distances = __vabsdiff##end(a, b), sum = 0; \
        for (unsigned at = 0; at < 32; at += 8 * sizeof(Lane)) sum += (unsigned Lane)(distances >> at); \
        return sum; \
    }
ANYACCEL_EACH(s2, short) ANYACCEL_EACH(u2, short) ANYACCEL_EACH(s4, char) ANYACCEL_EACH(u4, char)
#undef ANYACCEL_EACH
#undef ANYACCEL_ORDER
#undef ANYACCEL_COMPARE
#undef ANYACCEL_SIGNS
#undef ANYACCEL_WHOLE
#undef ANYACCEL_BINARY
#undef ANYACCEL_UNARY
#undef ANYACCEL_ONE
#undef ANYACCEL_FUNCTION
