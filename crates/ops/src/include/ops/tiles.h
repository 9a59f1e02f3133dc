// A function of each element, at the speed of memory. `kernels::tiles` gives the grid.
#pragma once
#include <ops/element.h>

namespace ops {
// A block takes tiles of 16 KiB of the wider type. A thread's four loads are in flight together.
constexpr int THREADS = 256, LOADS = 4;

// Sets each `target[i]` to `function(source[i])`, or with `Updates` to `function(source[i], target[i])`. The two may be one.
template <bool Updates = false, class From, class To, class Function>
__device__ inline void map(const From* source, To* target, uint64_t len, Function function) {
    constexpr int N = 16 / (sizeof(From) > sizeof(To) ? sizeof(From) : sizeof(To)), TILE = THREADS * LOADS * N;
    auto update = [&](From from, To& to) {
        if constexpr (Updates) to = function(from, to);
        else to = function(from);
    };
    bool are_aligned = is_aligned<Pack<From, N>>(source) && is_aligned<Pack<To, N>>(target);
    for (uint64_t start = (uint64_t)blockIdx.x * TILE; start < len; start += (uint64_t)gridDim.x * TILE) {
        if (!are_aligned || len - start < TILE) {
            // A thread's elements lie a block apart here, so that neighbouring threads still read neighbours.
            constexpr int AT_ONCE = LOADS * N < 16 ? LOADS * N : 16;
            int count = len - start < TILE ? (int)(len - start) : TILE;
            for (int first = threadIdx.x; first < count; first += AT_ONCE * THREADS) {
                From from[AT_ONCE];
#pragma unroll
                for (int j = 0; j < AT_ONCE; j++)
                    if (first + j * THREADS < count) from[j] = source[start + first + j * THREADS];
#pragma unroll
                for (int j = 0; j < AT_ONCE; j++)
                    if (first + j * THREADS < count) update(from[j], target[start + first + j * THREADS]);
            }
            continue;
        }
        auto sources = (const Pack<From, N>*)(source + start) + threadIdx.x;
        auto targets = (Pack<To, N>*)(target + start) + threadIdx.x;
        Pack<From, N> from[LOADS];
        Pack<To, N> to[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            from[i] = sources[i * THREADS];
            if constexpr (Updates) to[i] = targets[i * THREADS];
        }
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
#pragma unroll
            for (int j = 0; j < N; j++) update(from[i].items[j], to[i].items[j]);
            targets[i * THREADS] = to[i];
        }
    }
}
}
