// NVIDIA's instructions for 16-bit matrices, from Ampere on. Each also has a plain version, for a simulated card.
//
// A warp holds an 8 × 8 matrix in one word of each lane: row `lane / 4`, and the columns `lane % 4 · 2 + {0, 1}`.
#pragma once
#include "attention.h"

typedef ops::Pack<unsigned, PACK / 2> Words;
typedef ops::Pack<Real, 2> Pair;

template <class To, class From> __device__ inline To same_bits(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

__device__ inline unsigned round_pair(float first, float second) {
    if constexpr (std::is_same_v<Real, half>) return same_bits<unsigned>(__floats2half2_rn(first, second));
    else return same_bits<unsigned>(__floats2bfloat162_rn(first, second));
}

// Adds a 16 × 16 matrix times a 16 × 8 one. `a` has the upper and lower left quarters and then the right ones, `b0` and `b1`
// are the transposes of the upper and lower halves, and `sums` has two numbers of the upper half and two of the lower.
__device__ inline void multiply(float (&sums)[4], const Words& a, unsigned b0, unsigned b1) {
#ifdef ANYACCEL_CUDA
#define MMA(type) \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
        : "r"(a.items[0]), "r"(a.items[1]), "r"(a.items[2]), "r"(a.items[3]), "r"(b0), "r"(b1))
    if constexpr (std::is_same_v<Real, half>) MMA("f16");
    else MMA("bf16");
#else
    __shared__ struct { float a[16][16], b[8][16]; } of_warps[4];
    auto& whole = of_warps[threadIdx.x / 32];
    int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    EACH(i, 2) {
        EACH(n, 4) whole.a[row + n % 2 * 8][column + n / 2 * 8 + i] = float(same_bits<Pair>(a.items[n]).items[i]);
        EACH(n, 2) whole.b[row][column + n * 8 + i] = float(same_bits<Pair>(n ? b1 : b0).items[i]);
    }
    __syncwarp();
    for (int i = 0; i < 4; ++i)
        for (int term = 0; term < 16; ++term) sums[i] += whole.a[row + i / 2 * 8][term] * whole.b[column + i % 2][term];
    __syncwarp();
#endif
}

// Loads four 8 × 8 matrices from shared memory. `row_of(n, row)` says where a row of the nth is.
template <bool TRANSPOSES, class RowOf> __device__ inline Words load_matrices(RowOf row_of) {
    int lane = threadIdx.x % 32;
    Words words;
#ifdef ANYACCEL_CUDA
#define LDMATRIX(how) \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
        : "=r"(words.items[0]), "=r"(words.items[1]), "=r"(words.items[2]), "=r"(words.items[3]) \
        : "r"((unsigned)__cvta_generic_to_shared(row_of(lane / 8, lane % 8))) : "memory")
    if constexpr (TRANSPOSES) LDMATRIX(".trans");
    else LDMATRIX("");
#else
    for (int n = 0; n < 4; ++n) {
        Pair pair;
        EACH(i, 2) pair.items[i] = TRANSPOSES ? row_of(n, lane % 4 * 2 + i)[lane / 4] : row_of(n, lane / 4)[lane % 4 * 2 + i];
        words.items[n] = same_bits<unsigned>(pair);
    }
#endif
    return words;
}

// Starts to copy a pack into shared memory. If it does not count, nothing is read, and zeros are written.
__device__ inline void start_copy(Real* to, const Real* from, bool counts) {
#ifdef ANYACCEL_CUDA
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
        :: "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(counts ? 16 : 0) : "memory");
#else
    *(Words*)to = counts ? *(const Words*)from : Words{};
#endif
}

// Waits for all that this warp has started to copy.
__device__ inline void finish_copies() {
#ifdef ANYACCEL_CUDA
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncwarp();
}
