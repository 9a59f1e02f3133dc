// CUDA's atomics. One that changes nothing may be a thread that waits for another, which must get its turn.
#pragma once

#define ANYACCEL_OPERAND typename anyaccel::detail::Same<Value>::type
#define ANYACCEL_SCOPES(name) \
    template <class Value, class... Rest> Value name##_block(Value* address, Rest... rest) { return name(address, rest...); } \
    template <class Value, class... Rest> Value name##_system(Value* address, Rest... rest) { return name(address, rest...); }
#define ANYACCEL_ATOMIC(name, result) \
    template <class Value> Value name(Value* address, ANYACCEL_OPERAND value) { \
        Value old, next; \
        __atomic_load(address, &old, __ATOMIC_RELAXED); \
        do next = result; \
        while (!__atomic_compare_exchange(address, &old, &next, true, __ATOMIC_SEQ_CST, __ATOMIC_RELAXED)); \
        if (next == old) anyaccel::cpu::poll(); \
        return old; \
    } \
    ANYACCEL_SCOPES(name)
ANYACCEL_ATOMIC(atomicAdd, old + value) ANYACCEL_ATOMIC(atomicSub, old - value) ANYACCEL_ATOMIC(atomicExch, value)
ANYACCEL_ATOMIC(atomicMin, min(old, value)) ANYACCEL_ATOMIC(atomicMax, max(old, value))
ANYACCEL_ATOMIC(atomicAnd, old & value) ANYACCEL_ATOMIC(atomicOr, old | value) ANYACCEL_ATOMIC(atomicXor, old ^ value)
ANYACCEL_ATOMIC(atomicInc, old >= value ? 0 : old + 1)
ANYACCEL_ATOMIC(atomicDec, old == 0 || old > value ? value : old - 1)

template <class Value> Value atomicCAS(Value* address, ANYACCEL_OPERAND expected, ANYACCEL_OPERAND next) {
    Value old = expected;
    if (!__atomic_compare_exchange(address, &old, &next, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST) || next == old)
        anyaccel::cpu::poll();
    return old;
}
ANYACCEL_SCOPES(atomicCAS)
#undef ANYACCEL_ATOMIC
#undef ANYACCEL_SCOPES
#undef ANYACCEL_OPERAND
