// The function through which a kernel is run, and the record of its parameters.
#pragma once

// In sanitize/hooks.cpp.
extern "C" void anyaccel_thread_starts(void* block, unsigned thread);
extern "C" void anyaccel_thread_ends();

namespace anyaccel::cpu {
// Found in the object's bytes, so that no code has to be loaded to read it. The same as in module.rs.
template <unsigned Count> struct Record {
    char mark[16];
    unsigned entry, most_threads, count;
    struct { unsigned size, alignment, is_pointer; } parameters[Count + 1];
};
template <class Type> constexpr bool is_pointer = false;
template <class Type> constexpr bool is_pointer<Type*> = true;

template <class... Parameter>
constexpr Record<sizeof...(Parameter)> describe(void (*)(Parameter...), unsigned entry, unsigned most_threads = 1024, ...) {
    return {"\177anyaccel-entry", entry, most_threads, sizeof...(Parameter),
            {{sizeof(Parameter), alignof(Parameter), is_pointer<Parameter>}..., {}}};
}

template <class Parameter> inline Parameter next_argument(const void* const*& arguments) {
    if constexpr (is_pointer<Parameter>) {
        // GCC would copy its bytes as an integer, and then not know that it cannot point to the threads' variables.
        struct __attribute__((packed)) Unaligned { Parameter pointer; };
        return ((const Unaligned*)*arguments++)->pointer;
    } else {
        alignas(Parameter) char bytes[sizeof(Parameter)];
        __builtin_memcpy(bytes, *arguments++, sizeof bytes);
        return *(Parameter*)bytes;
    }
}

// Runs threads until one has paused. The masks change no value: they show the compiler that a thread's usual
// index cannot overflow, which lets it run several threads in one vector instruction.
template <auto Kernel, unsigned BlockMask, class... Parameter> inline void run_threads(Shared& block, Parameter... arguments) {
    uint3 size = block.size, index = block.index, at = {0, 0, 0};
    unsigned thread = block.first, end = block.end;
    enter(block), has_paused = runs_block = false;
    set_y_and_z(blockIdx, index.y, index.z), set_y_and_z(blockDim, size.y, size.z);
    gridDim.x = block.grid.x, set_y_and_z(gridDim, block.grid.y, block.grid.z);
    if (thread > 0) at = {thread % size.x, thread / size.x % size.y, thread / size.x / size.y};
    while (thread < end) {
        unsigned stop = end - thread < size.x - at.x ? at.x + (end - thread) : size.x;
        set_y_and_z(threadIdx, at.y, at.z);
        for (int x = at.x & 1023; x < (int)(stop & 2047); ++x) {
            threadIdx.x = x, blockIdx.x = index.x & BlockMask, blockDim.x = ((size.x - 1) & 1023) + 1;
#ifdef ANYACCEL_SANITIZE
            anyaccel_thread_starts(&block, thread + x - at.x);
            Kernel(arguments...);
            anyaccel_thread_ends();
#else
            Kernel(arguments...);
#endif
            if (has_paused || runs_block) return;
        }
        thread += stop - at.x, at.x = 0;
        if (++at.y == size.y) at.y = 0, ++at.z;
    }
}

// This copy of the kernel is quick to compile.
#ifdef __clang__
#define ANYACCEL_RARE minsize
#else
#define ANYACCEL_RARE optimize("O1")
#endif
template <auto Kernel, class... Parameter>
__attribute__((noinline, cold, flatten, ANYACCEL_RARE)) void run_far_threads(Shared& block, Parameter... arguments) {
    run_threads<Kernel, ~0u, Parameter...>(block, arguments...);
}

// A constructor, because braces evaluate their arguments in order.
template <auto Kernel> struct Call {
    template <class... Parameter> Call(Shared& block, Parameter... arguments) {
        constexpr unsigned near = 0xfffff;
        for (;; ++block.index.x) {
            if (block.index.x <= near) run_threads<Kernel, near, Parameter...>(block, arguments...);
            else run_far_threads<Kernel, Parameter...>(block, arguments...);
            if (has_paused || block.index.x == block.last_block) return;
        }
    }
};

template <auto Kernel, class... Parameter>
inline void run(void (*)(Parameter...), Shared* block, const void* const* arguments) {
    Call<Kernel>{*block, next_argument<Parameter>(arguments)...};
}
}
