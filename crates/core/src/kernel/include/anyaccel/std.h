// Stands in for <type_traits>, <limits>, <utility> and <algorithm>.
//
// NVRTC and hipRTC each declare a few of these names themselves. `std` takes ours through a using-directive,
// which yields to theirs.
#pragma once
#include <anyaccel/libc.h>

namespace std {}
namespace anyaccel::standard {
template <class Type, Type Value> struct integral_constant {
    static constexpr Type value = Value;
    typedef Type value_type;
    typedef integral_constant type;
    __device__ constexpr operator Type() const { return Value; }
    __device__ constexpr Type operator()() const { return Value; }
};
}
namespace std { using namespace ::anyaccel::standard; }

namespace anyaccel::standard {
template <bool Value> using bool_constant = std::integral_constant<bool, Value>;
typedef bool_constant<true> true_type;
typedef bool_constant<false> false_type;
typedef decltype(nullptr) nullptr_t;
template <class...> using void_t = void;

template <bool, class Type = void> struct enable_if {};
template <class Type> struct enable_if<true, Type> { typedef Type type; };
template <bool When, class Type = void> using enable_if_t = typename enable_if<When, Type>::type;
template <bool, class Yes, class No> struct conditional { typedef Yes type; };
template <class Yes, class No> struct conditional<false, Yes, No> { typedef No type; };
template <bool When, class Yes, class No> using conditional_t = typename conditional<When, Yes, No>::type;

#define ANYACCEL_REMOVE(name, pattern) \
    template <class Type> struct name { typedef Type type; }; \
    template <class Type> struct name<pattern> { typedef Type type; }; \
    template <class Type> using name##_t = typename name<Type>::type;
ANYACCEL_REMOVE(remove_const, const Type)
ANYACCEL_REMOVE(remove_volatile, volatile Type)
ANYACCEL_REMOVE(remove_pointer, Type*)
ANYACCEL_REMOVE(remove_reference, Type&)
#undef ANYACCEL_REMOVE
template <class Type> struct remove_pointer<Type* const> { typedef Type type; };
template <class Type> struct remove_reference<Type&&> { typedef Type type; };
template <class Type> struct remove_cv : remove_const<remove_volatile_t<Type>> {};
template <class Type> using remove_cv_t = typename remove_cv<Type>::type;
template <class Type> __device__ Type&& declval();
template <class Type> __device__ Type by_value(Type);
template <class Type> struct decay { typedef decltype(standard::by_value(standard::declval<Type>())) type; };
template <class Type> using decay_t = typename decay<Type>::type;

template <class, class> inline constexpr bool is_same_v = false;
template <class Type> inline constexpr bool is_same_v<Type, Type> = true;
template <class Left, class Right> struct is_same : bool_constant<is_same_v<Left, Right>> {};
template <class Type, class... Among> inline constexpr bool is_among = (is_same_v<remove_cv_t<Type>, Among> || ...);

#define ANYACCEL_TRAIT(name, ...) \
    template <class Type> inline constexpr bool name##_v = __VA_ARGS__; \
    template <class Type> struct name : bool_constant<name##_v<Type>> {};
ANYACCEL_TRAIT(is_void, is_among<Type, void>)
ANYACCEL_TRAIT(is_floating_point, is_among<Type, float, double>)
ANYACCEL_TRAIT(is_unsigned, is_among<Type, bool, uint8_t, uint16_t, uint32_t, unsigned long, uint64_t> ||
                                (is_among<Type, char> && (char)-1 > 0))
ANYACCEL_TRAIT(is_integral, is_unsigned_v<Type> || is_among<Type, char, int8_t, int16_t, int32_t, long, int64_t>)
ANYACCEL_TRAIT(is_arithmetic, is_integral_v<Type> || is_floating_point_v<Type>)
ANYACCEL_TRAIT(is_signed, is_arithmetic_v<Type> && !is_unsigned_v<Type>)
ANYACCEL_TRAIT(is_const, !is_same_v<Type, remove_const_t<Type>>)
ANYACCEL_TRAIT(is_pointer, !is_same_v<remove_cv_t<Type>, remove_pointer_t<remove_cv_t<Type>>>)
ANYACCEL_TRAIT(is_trivially_copyable, __is_trivially_copyable(Type))
#undef ANYACCEL_TRAIT

template <class Type> __device__ constexpr remove_reference_t<Type>&& move(Type&& value) {
    return static_cast<remove_reference_t<Type>&&>(value);
}
template <class Type> __device__ constexpr Type&& forward(remove_reference_t<Type>& value) {
    return static_cast<Type&&>(value);
}
template <class Type> __device__ constexpr void swap(Type& left, Type& right) {
    Type held = standard::move(left);
    left = standard::move(right);
    right = standard::move(held);
}
template <class First, class Second> struct pair {
    First first;
    Second second;
};
template <class First, class Second> __device__ constexpr pair<First, Second> make_pair(First first, Second second) {
    return {first, second};
}
template <class Type> __device__ constexpr const Type& min(const Type& a, const Type& b) { return b < a ? b : a; }
template <class Type> __device__ constexpr const Type& max(const Type& a, const Type& b) { return a < b ? b : a; }
template <class Type> __device__ constexpr const Type& clamp(const Type& value, const Type& low, const Type& high) {
    return value < low ? low : high < value ? high : value;
}
}

// hipRTC has a template of this name, with no members.
#ifdef ANYACCEL_HIP
#define numeric_limits anyaccel_numeric_limits
#endif
namespace std {
template <class Type> struct numeric_limits {
    static_assert(is_arithmetic_v<Type>, "numeric_limits is known for the built-in numbers only");
    static constexpr bool is_specialized = true, is_signed = is_signed_v<Type>, is_integer = is_integral_v<Type>;
    static constexpr bool has_infinity = !is_integer, has_quiet_NaN = !is_integer;
    static constexpr int digits = is_same_v<Type, bool> ? 1
                                  : is_integer          ? 8 * (int)sizeof(Type) - is_signed
                                  : sizeof(Type) == 4   ? FLT_MANT_DIG
                                                        : DBL_MANT_DIG;
    __device__ static constexpr Type max() {
        if constexpr (is_integer) return Type(~0ULL >> (64 - digits));
        else return pick(FLT_MAX, DBL_MAX);
    }
    __device__ static constexpr Type lowest() {
        if constexpr (is_signed) return Type(-max() - is_integer);
        else return 0;
    }
    __device__ static constexpr Type min() { return is_integer ? lowest() : pick(FLT_MIN, DBL_MIN); }
    __device__ static constexpr Type epsilon() { return pick(FLT_EPSILON, DBL_EPSILON); }
    __device__ static constexpr Type infinity() { return pick(INFINITY, INFINITY); }
    __device__ static constexpr Type quiet_NaN() { return pick(NAN, NAN); }

  private:
    __device__ static constexpr Type pick(float narrow, double wide) {
        if constexpr (is_integer) return 0;
        else if constexpr (sizeof(Type) == 4) return narrow;
        else return wide;
    }
};
}
