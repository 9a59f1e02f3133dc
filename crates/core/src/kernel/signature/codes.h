// Has any compiler spell the types of kernels' parameters, as numbers in the symbol of one empty kernel. It comes before
// the program, whose macros so cannot reach it. `parameter.rs` reads the numbers.
#ifdef ANYACCEL_CPU
#define ANYACCEL_EXPORTED __attribute__((__visibility__("default")))
#else
#define ANYACCEL_EXPORTED
#endif

namespace anyaccel_signature {
typedef unsigned long long Code;
enum : Code { is_pointer = 1, is_const = 2, number_at = 2, size_at = 8 };
// The same as `Number`.
enum : Code { none, int8, int16, int32, int64, f16, bf16, f32, f64 };

template <Code Number> struct Of { enum : Code { number = Number }; };
template <class Type> struct Integer : Of<sizeof(Type) == 8 ? int64 : sizeof(Type) == 4 ? int32 : sizeof(Type) == 2 ? int16 : int8> {};
// The number that a type is, or is a vector of.
template <class Type, bool IsEnum = __is_enum(Type)> struct anyaccel_Element : Of<none> {};
template <class Type> struct anyaccel_Element<Type, true> : Integer<Type> {};
template <class Type> struct anyaccel_Element<Type*, false> : Of<int64> {};
template <class Type, decltype(sizeof 0) Len> struct anyaccel_Element<Type[Len], false> : anyaccel_Element<Type> {};
#define ANYACCEL_EACH(Type) template <> struct anyaccel_Element<Type> : Integer<Type> {};
ANYACCEL_EACH(bool) ANYACCEL_EACH(char) ANYACCEL_EACH(signed char) ANYACCEL_EACH(unsigned char)
ANYACCEL_EACH(short) ANYACCEL_EACH(unsigned short) ANYACCEL_EACH(int) ANYACCEL_EACH(unsigned)
ANYACCEL_EACH(long) ANYACCEL_EACH(unsigned long) ANYACCEL_EACH(long long) ANYACCEL_EACH(unsigned long long)
#undef ANYACCEL_EACH
#define ANYACCEL_ONE(Type, Number) template <> struct anyaccel_Element<Type> : Of<Number> {};
#define ANYACCEL_EACH(name, Number) ANYACCEL_ONE(name##2, Number) ANYACCEL_ONE(name##3, Number) ANYACCEL_ONE(name##4, Number)
ANYACCEL_EACH(char, int8) ANYACCEL_EACH(uchar, int8) ANYACCEL_EACH(short, int16) ANYACCEL_EACH(ushort, int16)
ANYACCEL_EACH(int, int32) ANYACCEL_EACH(uint, int32) ANYACCEL_EACH(float, f32)
ANYACCEL_ONE(longlong2, int64) ANYACCEL_ONE(ulonglong2, int64) ANYACCEL_ONE(double2, f64)
ANYACCEL_ONE(float, f32) ANYACCEL_ONE(double, f64)
#undef ANYACCEL_EACH
#undef ANYACCEL_ONE

// For use after the program: the type that `convert` gives, if the program has included its header. There the program's
// macros apply, so every name has our prefix.
typedef Of<f16> anyaccel_f16;
typedef Of<bf16> anyaccel_bf16;
#define ANYACCEL_SIGNATURE_OF(convert, number) \
    namespace anyaccel_signature { \
    template <class anyaccel_Float> __device__ auto of##convert(anyaccel_Float anyaccel_x) -> decltype(convert(anyaccel_x)); \
    __device__ struct anyaccel_no##convert of##convert(...); \
    struct anyaccel_no##convert {}; \
    template <> struct anyaccel_Element<decltype(of##convert(0.0f))> : anyaccel_##number {}; \
    }

// `void` and a type that is only declared have the size zero.
template <class Type, class = char> struct Value { enum : Code { code = 0 }; };
template <class Type> struct Value<Type, decltype(char(sizeof(Type)))> {
    enum : Code { code = Code(sizeof(Type)) << size_at | Code(anyaccel_Element<Type>::number) << number_at };
};
template <class Type> struct Target { enum : Code { code = Code(Value<Type>::code) | is_pointer }; };
template <class Type> struct Target<const Type> { enum : Code { code = Code(Target<Type>::code) | is_const }; };
template <class Type> struct Target<volatile Type> : Target<Type> {};
template <class Type> struct Target<const volatile Type> : Target<const Type> {};
template <class Type> struct Parameter : Value<Type> {};
template <class Type> struct Parameter<Type*> : Target<Type> {};
template <class Type> struct Parameter<Type&> : Target<Type> {};

template <Code... Codes> struct ANYACCEL_EXPORTED anyaccel_Codes {};
template <Code Name> struct anyaccel_Named {
    template <class... Type> __device__ static anyaccel_Codes<Name, Parameter<Type>::code...> anyaccel_codes(void (*)(Type...));
#ifdef ANYACCEL_OPENCL
    // For SPIR-V, a kernel's type has a calling convention of its own.
    template <class... Type> static anyaccel_Codes<Name, Parameter<Type>::code...> anyaccel_codes(__global__ void (*)(Type...));
#endif
};
// A name with several overloads gives no codes.
#define ANYACCEL_SIGNATURE(number, name, ...) \
    template <class anyaccel_Kernel> __device__ auto anyaccel_codes##number(anyaccel_Kernel*) \
        -> decltype(anyaccel_Kernel::anyaccel_codes(&__VA_ARGS__)); \
    __device__ anyaccel_signature::anyaccel_Codes<> anyaccel_codes##number(...); \
    typedef decltype(anyaccel_codes##number((anyaccel_signature::anyaccel_Named<name>*)0)) anyaccel_Signature##number;
}

// By the time that this is instantiated, `__global__` may mean something else. On the CPU it is an exported function.
#if defined(ANYACCEL_CPU)
#define ANYACCEL_GLOBAL ANYACCEL_EXPORTED
#elif defined(ANYACCEL_CUDA)
#define ANYACCEL_GLOBAL __location__(global)
#else
#define ANYACCEL_GLOBAL __attribute__((global))
#endif
template <class...> ANYACCEL_GLOBAL void anyaccel_signatures() {}
// Where functions need no `__device__`, clang refuses to instantiate a kernel explicitly.
#ifdef __HIP__
#define ANYACCEL_SIGNATURES(...) inline void anyaccel_use() { (void)&anyaccel_signatures<__VA_ARGS__>; }
#else
#define ANYACCEL_SIGNATURES(...) template ANYACCEL_GLOBAL void anyaccel_signatures<__VA_ARGS__>();
#endif
