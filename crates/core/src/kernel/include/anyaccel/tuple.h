// Stands in for <array> and <tuple>.
#pragma once
#include <anyaccel/std.h>

// NVIDIA's library declares what structured bindings need in a way of its own, so its types serve there.
#ifdef ANYACCEL_CUDA
#include <cuda/std/array>
#include <cuda/std/tuple>
namespace std {
using ::cuda::std::array, ::cuda::std::tuple, ::cuda::std::get, ::cuda::std::make_tuple, ::cuda::std::tie;
using ::cuda::std::tuple_size_v, ::cuda::std::tuple_element_t;
}
#else
// Structured bindings look for these here.
namespace std {
template <class> struct tuple_size;
template <size_t, class> struct tuple_element;
}

namespace anyaccel::standard {
template <class Type, size_t Count> struct array {
    typedef Type value_type;
    Type elements[Count ? Count : 1];

    __device__ static constexpr size_t size() { return Count; }
    __device__ static constexpr bool empty() { return Count == 0; }
    __device__ constexpr void fill(const Type& value) { for (Type& element : *this) element = value; }
#define ANYACCEL_ACCESS(constness) \
    __device__ constexpr constness Type& operator[](size_t at) constness { return elements[at]; } \
    __device__ constexpr constness Type& front() constness { return elements[0]; } \
    __device__ constexpr constness Type& back() constness { return elements[Count - 1]; } \
    __device__ constexpr constness Type* data() constness { return elements; } \
    __device__ constexpr constness Type* begin() constness { return elements; } \
    __device__ constexpr constness Type* end() constness { return elements + Count; } \
    template <size_t At> __device__ constexpr constness Type& get() constness { return elements[At]; }
    ANYACCEL_ACCESS() ANYACCEL_ACCESS(const)
#undef ANYACCEL_ACCESS
};

template <class... Type> struct tuple {
    template <class Other> __device__ constexpr void assign(const Other&) {}
};
template <class First, class... Rest> struct tuple<First, Rest...> {
    First head;
    tuple<Rest...> tail;

    __device__ constexpr tuple() : head(), tail() {}
    __device__ constexpr tuple(const First& head, const Rest&... rest) : head(head), tail{rest...} {}
    template <class Other> __device__ constexpr void assign(const Other& other) { head = other.head, tail.assign(other.tail); }
    template <class... Other> __device__ constexpr tuple& operator=(const tuple<Other...>& other) { return assign(other), *this; }
#define ANYACCEL_ACCESS(constness) \
    template <size_t At> __device__ constexpr auto& get() constness { \
        if constexpr (At == 0) return head; \
        else return tail.template get<At - 1>(); \
    }
    ANYACCEL_ACCESS() ANYACCEL_ACCESS(const)
#undef ANYACCEL_ACCESS
};
template <class... Type> __device__ constexpr tuple<Type...> make_tuple(Type... values) { return {values...}; }
template <class... Type> __device__ constexpr tuple<Type&...> tie(Type&... variables) { return {variables...}; }
template <size_t At, class Tuple> __device__ constexpr auto get(Tuple&& values) -> decltype(values.template get<At>()) {
    return values.template get<At>();
}
}

namespace std {
template <class Type, size_t Count> struct tuple_size<array<Type, Count>> : integral_constant<size_t, Count> {};
template <class... Type> struct tuple_size<tuple<Type...>> : integral_constant<size_t, sizeof...(Type)> {};
template <class Type, size_t Count> struct tuple_size<const array<Type, Count>> : tuple_size<array<Type, Count>> {};
template <class... Type> struct tuple_size<const tuple<Type...>> : tuple_size<tuple<Type...>> {};
template <size_t At, class Type, size_t Count> struct tuple_element<At, array<Type, Count>> { typedef Type type; };
template <size_t At, class Type, size_t Count> struct tuple_element<At, const array<Type, Count>> { typedef const Type type; };
template <size_t At, class First, class... Rest> struct tuple_element<At, tuple<First, Rest...>> : tuple_element<At - 1, tuple<Rest...>> {};
template <class First, class... Rest> struct tuple_element<0, tuple<First, Rest...>> { typedef First type; };
template <size_t At, class... Type> struct tuple_element<At, const tuple<Type...>> : add_const<typename tuple_element<At, tuple<Type...>>::type> {};
template <class Tuple> inline constexpr size_t tuple_size_v = tuple_size<Tuple>::value;
template <size_t At, class Tuple> using tuple_element_t = typename tuple_element<At, Tuple>::type;
}
#endif
