// CUDA's atomics. SPIR-V has instructions for integers of 32 and 64 bits, and the rest compare and swap those.
#pragma once

#define ANYACCEL_OPERAND typename anyaccel::detail::Same<Value>::type
#define ANYACCEL_ORDER __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE

namespace anyaccel::opencl {
template <unsigned Size> struct Word { typedef unsigned type; };
template <> struct Word<8> { typedef unsigned long long type; };

// Replaces a value by what `change` makes of it, through the word that holds it.
template <class Value, class Change> Value update(Value* address, Change change) {
    typedef typename Word<sizeof(Value)>::type Bits;
    unsigned offset = sizeof(Value) < 4 ? (size_t)address & 3 : 0, shift = 8 * offset;
    Bits *word = (Bits*)((char*)address - offset), mask = ~Bits(0) >> 8 * (sizeof(Bits) - sizeof(Value)) << shift;
    for (Bits seen = __scoped_atomic_fetch_or(word, 0, ANYACCEL_ORDER);;) {
        Value old = detail::bit_cast<Value>(seen >> shift), next = change(old);
        Bits bits = 0;
        __builtin_memcpy(&bits, &next, sizeof next);
        bits = (seen & ~mask) | bits << shift;
        if (__scoped_atomic_compare_exchange_n(word, &seen, bits, false, __ATOMIC_RELAXED, ANYACCEL_ORDER)) return old;
    }
}
}

#define ANYACCEL_SCOPES(name) \
    template <class Value, class... Rest> Value name##_block(Value* address, Rest... rest) { return name(address, rest...); } \
    template <class Value, class... Rest> Value name##_system(Value* address, Rest... rest) { return name(address, rest...); }
#define ANYACCEL_ATOMIC(name, instruction, result) \
    template <class Value> Value name(Value* address, ANYACCEL_OPERAND value) { \
        if constexpr (__is_integral(Value) && sizeof(Value) >= 4) return __scoped_atomic_##instruction(address, value, ANYACCEL_ORDER); \
        else return anyaccel::opencl::update(address, [=](Value old) -> Value { return result; }); \
    } \
    ANYACCEL_SCOPES(name)
ANYACCEL_ATOMIC(atomicAdd, fetch_add, old + value) ANYACCEL_ATOMIC(atomicSub, fetch_sub, old - value)
ANYACCEL_ATOMIC(atomicMin, fetch_min, min(old, value)) ANYACCEL_ATOMIC(atomicMax, fetch_max, max(old, value))
ANYACCEL_ATOMIC(atomicAnd, fetch_and, old & value) ANYACCEL_ATOMIC(atomicOr, fetch_or, old | value)
ANYACCEL_ATOMIC(atomicXor, fetch_xor, old ^ value) ANYACCEL_ATOMIC(atomicExch, exchange_n, value)

template <class Value> Value atomicInc(Value* address, ANYACCEL_OPERAND most) {
    return anyaccel::opencl::update(address, [=](Value old) -> Value { return old >= most ? 0 : old + 1; });
}
template <class Value> Value atomicDec(Value* address, ANYACCEL_OPERAND most) {
    return anyaccel::opencl::update(address, [=](Value old) -> Value { return old == 0 || old > most ? most : old - 1; });
}
template <class Value> Value atomicCAS(Value* address, ANYACCEL_OPERAND expected, ANYACCEL_OPERAND next) {
    if constexpr (sizeof(Value) < 4) {
        return anyaccel::opencl::update(address, [=](Value old) { return old == expected ? next : old; });
    } else {
        __scoped_atomic_compare_exchange_n(address, &expected, next, false, __ATOMIC_RELAXED, ANYACCEL_ORDER);
        return expected;
    }
}
ANYACCEL_SCOPES(atomicInc) ANYACCEL_SCOPES(atomicDec) ANYACCEL_SCOPES(atomicCAS)
#undef ANYACCEL_ATOMIC
#undef ANYACCEL_SCOPES
#undef ANYACCEL_ORDER
#undef ANYACCEL_OPERAND
