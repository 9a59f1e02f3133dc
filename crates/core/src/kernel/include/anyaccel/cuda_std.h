// The common parts of NVIDIA's C++ library, for ROCm and the CPU. Most are our stand-ins for the standard headers.
#pragma once
#include <anyaccel/tuple.h>

namespace anyaccel::detail {
template <class Format> struct Narrow;
}

namespace cuda::std {
using namespace ::std;

template <class Type> struct numeric_limits : ::std::numeric_limits<Type> {};
template <class Format> struct numeric_limits<anyaccel::detail::Narrow<Format>> {
    typedef anyaccel::detail::Narrow<Format> Type;
    static constexpr bool is_specialized = true, is_signed = true, is_integer = false, has_infinity = true, has_quiet_NaN = true;
    static constexpr int digits = Format::places + 1;
    __device__ static constexpr Type infinity() { return of(infinite); }
    __device__ static constexpr Type max() { return of(infinite - 1); }
    __device__ static constexpr Type lowest() { return of(0x8000 | (infinite - 1)); }
    __device__ static constexpr Type min() { return of(unit); }
    __device__ static constexpr Type denorm_min() { return of(1); }
    __device__ static constexpr Type epsilon() { return of(0x4000 - digits * unit); }
    __device__ static constexpr Type quiet_NaN() { return of(0x7fff); }

  private:
    // The bits of an exponent of one, and of all ones.
    static constexpr int unit = 1 << Format::places, infinite = 0x8000 - unit;
    __device__ static constexpr Type of(unsigned short bits) { return typename Type::Bits{bits}; }
};

template <class To, class From> __device__ inline To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From), "bit_cast takes types of one size");
    return anyaccel::detail::bit_cast<To>(from);
}
template <class Bits> __device__ constexpr int popcount(Bits x) { return __builtin_popcountll(x); }
template <class Bits> __device__ constexpr int bit_width(Bits x) { return x ? 64 - __builtin_clzll(x) : 0; }
template <class Bits> __device__ constexpr int countl_zero(Bits x) { return 8 * sizeof x - std::bit_width(x); }
template <class Bits> __device__ constexpr int countr_zero(Bits x) { return x ? __builtin_ctzll(x) : 8 * sizeof x; }
template <class Bits> __device__ constexpr bool has_single_bit(Bits x) { return std::popcount(x) == 1; }
template <class Bits> __device__ constexpr Bits bit_ceil(Bits x) { return x > 1 ? Bits(1) << std::bit_width(x - 1) : 1; }
}

namespace cuda {
#define ANYACCEL_FUNCTOR(name, result) \
    template <class Type = void> struct name { \
        __device__ constexpr Type operator()(const Type& a, const Type& b) const { return result; } \
    }; \
    template <> struct name<void> { \
        template <class Left, class Right> __device__ constexpr auto operator()(const Left& a, const Right& b) const { return result; } \
    };
ANYACCEL_FUNCTOR(maximum, a < b ? b : a) ANYACCEL_FUNCTOR(minimum, b < a ? b : a)
#undef ANYACCEL_FUNCTOR

template <class Left, class Right> __device__ constexpr auto ceil_div(Left a, Right b) { return a / b + (a % b != 0); }
}
