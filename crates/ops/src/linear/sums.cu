// compile: -D Real=nv_bfloat16
// compile: -D Real=float
#include <ops/element.h>

// A block sums 128 bytes of each row in its band, 32 rows at a time.
constexpr int ACROSS = 8, DOWN = 32, N = 16 / sizeof(Real), WIDTH = ACROSS * N;
// The loads that a thread has in flight.
constexpr int LOADS = 8;

extern "C" __global__ void __launch_bounds__(ACROSS * DOWN, 4)
sum_bands(const Real* __restrict__ matrix, float* __restrict__ sums, uint64_t rows, uint64_t columns, uint64_t stride,
          unsigned bands, unsigned adds) {
    using Loaded = ops::Pack<Real, N>;
    uint64_t first = (uint64_t)blockIdx.x * WIDTH, column = first + threadIdx.x * N;
    matrix += blockIdx.z * rows * columns, sums += blockIdx.z * stride;
    uint64_t band = (rows + bands - 1) / bands, start = blockIdx.y * band, end = start + band < rows ? start + band : rows;
    float own[N] = {};
    if (columns % N == 0 && ops::is_aligned<Loaded>(matrix) && column < columns) {
        for (uint64_t row = start + threadIdx.y; row < end; row += LOADS * DOWN) {
            // As whole words, since an element of 16 bits would take a register to itself.
            ops::Pack<unsigned, 4> words[LOADS] = {};
#pragma unroll
            for (int n = 0; n < LOADS; n++)
                if (row + n * DOWN < end) words[n] = *(const ops::Pack<unsigned, 4>*)(matrix + (row + n * DOWN) * columns + column);
#pragma unroll
            for (int n = 0; n < LOADS; n++) {
                Loaded loaded;
                memcpy(&loaded, &words[n], sizeof loaded);
#pragma unroll
                for (int i = 0; i < N; i++) own[i] += (float)loaded.items[i];
            }
        }
    } else {
        for (uint64_t row = start + threadIdx.y; row < end; row += DOWN) {
#pragma unroll
            for (int i = 0; i < N; i++)
                if (column + i < columns) own[i] += (float)matrix[row * columns + column + i];
        }
    }
    __shared__ float parts[DOWN][WIDTH + 1];
#pragma unroll
    for (int i = 0; i < N; i++) parts[threadIdx.y][threadIdx.x * N + i] = own[i];
    __syncthreads();
    unsigned thread = threadIdx.y * ACROSS + threadIdx.x;
    if (thread >= WIDTH || first + thread >= columns) return;
    float *sum = sums + blockIdx.y * columns + first + thread, total = 0;
    for (int row = 0; row < DOWN; row++) total += parts[row][thread];
    *sum = adds ? *sum + total : total;
}
