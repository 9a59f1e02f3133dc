// compile: -D Input=float -D Output=float -D Sum=float -D WIDE=16 -D HIGH=16 -D ROWS=4 -D COLUMNS=4 -D DEPTH=16 -D A_BY_TERMS=1 -D B_BY_TERMS=0
// compile: -D Input=nv_bfloat16 -D Output=float -D Sum=float -D WIDE=16 -D HIGH=4 -D ROWS=1 -D COLUMNS=2 -D DEPTH=32 -D A_BY_TERMS=1 -D B_BY_TERMS=1
// compile: -D Input=half -D Output=half -D Sum=float -D WIDE=16 -D HIGH=16 -D ROWS=4 -D COLUMNS=4 -D DEPTH=16 -D A_BY_TERMS=0 -D B_BY_TERMS=1
// compile: -D Input=double -D Output=double -D Sum=double -D WIDE=16 -D HIGH=16 -D ROWS=4 -D COLUMNS=4 -D DEPTH=16 -D A_BY_TERMS=0 -D B_BY_TERMS=0
//
// c = alpha · a · b + beta · c + bias. Defined before: the types `Input`, `Output` and `Sum`; a block's threads, `WIDE`
// by `HIGH`; the `ROWS` and `COLUMNS` of the output that each keeps in registers; the `DEPTH` of a step in shared memory;
// and whether neighbouring terms are neighbours in memory, as `A_BY_TERMS` and `B_BY_TERMS`.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

typedef unsigned long long Size;
constexpr int tile_rows = HIGH * ROWS, tile_columns = WIDE * COLUMNS;

// Copies `DEPTH` terms of `Lines` rows of `a` or columns of `b`. Neighbouring threads read neighbouring elements.
template <int Lines, bool ByTerms>
__device__ void load(Sum (*into)[Lines + 1], const Input* from, Size step, Size lines, Size terms) {
    constexpr int inner = ByTerms ? DEPTH : Lines, outer = ByTerms ? Lines : DEPTH;
#pragma unroll
    for (int down = 0; down < outer; down += HIGH)
#pragma unroll
        for (int along = 0; along < inner; along += WIDE) {
            int y = down + threadIdx.y, x = along + threadIdx.x, line = ByTerms ? y : x, term = ByTerms ? x : y;
            if ((outer % HIGH == 0 || y < outer) && (inner % WIDE == 0 || x < inner))
                into[term][line] = line < lines && term < terms ? (Sum)from[y * step + x] : 0;
        }
}

// The steps are in elements: from one stored row to the next, and from one matrix to the next.
extern "C" __global__ void __launch_bounds__(WIDE * HIGH) product(
    const Input* a, Size a_step, Size a_stride, const Input* b, Size b_step, Size b_stride,
    Output* c, Size c_step, Size c_stride, const Output* bias, Size m, Size n, Size k, Sum alpha, Sum beta) {
    __shared__ Sum left[DEPTH][tile_rows + 1], right[DEPTH][tile_columns + 1];
    Size across = (n + tile_columns - 1) / tile_columns;
    Size top = blockIdx.x / across * tile_rows, first = blockIdx.x % across * tile_columns;
    a += blockIdx.y * a_stride + top * (A_BY_TERMS ? a_step : 1);
    b += blockIdx.y * b_stride + first * (B_BY_TERMS ? b_step : 1);
    int x = threadIdx.x, y = threadIdx.y;
    Sum sums[ROWS][COLUMNS] = {};
    for (Size done = 0; done < k; done += DEPTH) {
        load<tile_rows, A_BY_TERMS>(left, a + done * (A_BY_TERMS ? 1 : a_step), a_step, m - top, k - done);
        load<tile_columns, B_BY_TERMS>(right, b + done * (B_BY_TERMS ? 1 : b_step), b_step, n - first, k - done);
        __syncthreads();
#pragma unroll 4
        for (int term = 0; term < DEPTH; ++term)
#pragma unroll
            for (int i = 0; i < ROWS; ++i)
#pragma unroll
                for (int j = 0; j < COLUMNS; ++j) sums[i][j] += left[term][y * ROWS + i] * right[term][x + WIDE * j];
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
#pragma unroll
        for (int j = 0; j < COLUMNS; ++j) {
            Size row = top + y * ROWS + i, column = first + x + WIDE * j;
            if (row >= m || column >= n) continue;
            Output* out = c + blockIdx.y * c_stride + row * c_step + column;
            *out = alpha * sums[i][j] + (beta == 0 ? 0 : beta * (Sum)*out) + (bias ? (Sum)bias[column] : 0);
        }
}
