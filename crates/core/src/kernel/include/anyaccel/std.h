// Stands in for <type_traits>, <limits>, <utility>, <algorithm> and <functional>.
//
// NVRTC and hipRTC each declare a few of these names themselves. `std` takes ours through a using-directive,
// which yields to theirs.
#pragma once
#include <anyaccel/libc.h>

namespace std {
// The compiler looks for it here.
#if !defined(ANYACCEL_CUDA)
template <class Type> class initializer_list {
    const Type* first;
    size_t count;
    __device__ constexpr initializer_list(const Type* first, size_t count) : first(first), count(count) {}

  public:
    __device__ constexpr initializer_list() : first(nullptr), count(0) {}
    __device__ constexpr size_t size() const { return count; }
    __device__ constexpr const Type* begin() const { return first; }
    __device__ constexpr const Type* end() const { return first + count; }
};
#endif
}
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
template <class Type> using remove_cvref_t = remove_cv_t<remove_reference_t<Type>>;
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
ANYACCEL_TRAIT(is_reference, !is_same_v<Type, remove_reference_t<Type>>)
ANYACCEL_TRAIT(is_trivially_copyable, __is_trivially_copyable(Type))
ANYACCEL_TRAIT(is_trivial, __is_trivial(Type))
ANYACCEL_TRAIT(is_standard_layout, __is_standard_layout(Type))
ANYACCEL_TRAIT(is_enum, __is_enum(Type))
ANYACCEL_TRAIT(is_class, __is_class(Type))
ANYACCEL_TRAIT(is_empty, __is_empty(Type))
ANYACCEL_TRAIT(negation, !Type::value)
#undef ANYACCEL_TRAIT
template <class Type> struct alignment_of : std::integral_constant<size_t, alignof(Type)> {};
template <class Type> inline constexpr size_t alignment_of_v = alignof(Type);
template <class Base, class Derived> inline constexpr bool is_base_of_v = __is_base_of(Base, Derived);
template <class Base, class Derived> struct is_base_of : bool_constant<is_base_of_v<Base, Derived>> {};
template <class From, class To, class = void> inline constexpr bool converts = false;
template <class From, class To>
inline constexpr bool converts<From, To, decltype(standard::declval<void (&)(To)>()(standard::declval<From>()))> = true;
template <class From, class To> inline constexpr bool is_convertible_v = converts<From, To>;
template <class From, class To> struct is_convertible : bool_constant<converts<From, To>> {};
template <class... Trait> inline constexpr bool conjunction_v = (Trait::value && ...);
template <class... Trait> inline constexpr bool disjunction_v = (Trait::value || ...);
template <class... Trait> struct conjunction : bool_constant<conjunction_v<Trait...>> {};
template <class... Trait> struct disjunction : bool_constant<disjunction_v<Trait...>> {};

template <class Type, class Byte, class Short, class Int, class Long, class Longest> using of_same_size =
    conditional_t<sizeof(Type) == 1, Byte, conditional_t<sizeof(Type) == 2, Short,
    conditional_t<is_among<Type, long, unsigned long>, Long, conditional_t<sizeof(Type) == 4, Int, Longest>>>>;
#define ANYACCEL_TYPE(name, ...) \
    template <class Type> struct name { typedef __VA_ARGS__ type; }; \
    template <class Type> using name##_t = typename name<Type>::type;
ANYACCEL_TYPE(make_signed, of_same_size<Type, int8_t, int16_t, int32_t, long, int64_t>)
ANYACCEL_TYPE(make_unsigned, of_same_size<Type, uint8_t, uint16_t, uint32_t, unsigned long, uint64_t>)
ANYACCEL_TYPE(underlying_type, __underlying_type(Type))
ANYACCEL_TYPE(add_pointer, remove_reference_t<Type>*)
ANYACCEL_TYPE(add_const, const Type)
#undef ANYACCEL_TYPE
template <class First, class... Rest> struct common_type : decay<First> {};
template <class First, class Second, class... Rest> struct common_type<First, Second, Rest...>
    : common_type<decltype(true ? standard::declval<First>() : standard::declval<Second>()), Rest...> {};
template <class... Type> using common_type_t = typename common_type<Type...>::type;
template <class Function, class... Argument>
using invoke_result_t = decltype(standard::declval<Function>()(standard::declval<Argument>()...));

template <class Type, Type... Value> struct integer_sequence {
    __device__ static constexpr size_t size() { return sizeof...(Value); }
};
template <class Type, Type... Low, Type... High>
__device__ integer_sequence<Type, Low..., Type(sizeof...(Low) + High)...> joined(integer_sequence<Type, Low...>, integer_sequence<Type, High...>);
template <class Type, size_t Count> struct counting {
    typedef decltype(standard::joined(typename counting<Type, Count / 2>::type(), typename counting<Type, Count - Count / 2>::type())) type;
};
template <class Type> struct counting<Type, 0> { typedef integer_sequence<Type> type; };
template <class Type> struct counting<Type, 1> { typedef integer_sequence<Type, 0> type; };
template <class Type, Type Count> using make_integer_sequence = typename counting<Type, Count>::type;
template <size_t... Value> using index_sequence = integer_sequence<size_t, Value...>;
template <size_t Count> using make_index_sequence = make_integer_sequence<size_t, Count>;

#define ANYACCEL_FUNCTOR(name, Result, op) \
    template <class Type = void> struct name { \
        __device__ constexpr Result operator()(const Type& a, const Type& b) const { return a op b; } \
    }; \
    template <> struct name<void> { \
        template <class Left, class Right> __device__ constexpr auto operator()(const Left& a, const Right& b) const { return a op b; } \
    };
ANYACCEL_FUNCTOR(plus, Type, +) ANYACCEL_FUNCTOR(minus, Type, -) ANYACCEL_FUNCTOR(multiplies, Type, *)
ANYACCEL_FUNCTOR(bit_and, Type, &) ANYACCEL_FUNCTOR(bit_or, Type, |) ANYACCEL_FUNCTOR(bit_xor, Type, ^)
ANYACCEL_FUNCTOR(less, bool, <) ANYACCEL_FUNCTOR(greater, bool, >) ANYACCEL_FUNCTOR(equal_to, bool, ==)
#undef ANYACCEL_FUNCTOR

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
template <class Type> __device__ constexpr Type min(std::initializer_list<Type> values) {
    Type least = *values.begin();
    for (const Type& value : values) least = standard::min(least, value);
    return least;
}
template <class Type> __device__ constexpr Type max(std::initializer_list<Type> values) {
    Type most = *values.begin();
    for (const Type& value : values) most = standard::max(most, value);
    return most;
}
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
    static constexpr int min_exponent = is_integer ? 0 : sizeof(Type) == 4 ? -125 : -1021;
    static constexpr int max_exponent = is_integer ? 0 : 3 - min_exponent;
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
    __device__ static constexpr Type denorm_min() { return pick(0x1p-149f, 0x1p-1074); }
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
