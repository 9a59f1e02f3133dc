// One row times a matrix of `inputs × outputs`, with a bias and an activation. `outputs` is whole packs, which are aligned.
//
// compile: -D Real=nv_bfloat16 -D Activation=Gelu
// compile: -D Real=float -D Activation=Identity
#include <anyaccel/reduce.h>
#include <ops/activation.h>
#include <ops/element.h>

constexpr int N = 16 / sizeof(Real), LOADS = 6, MOST_ACROSS = 8, MOST_THREADS = 1024;

// A block, of whole warps, has `across` packs of every row of the matrix. That is a power of two.
extern "C" __global__ void __launch_bounds__(MOST_THREADS, 1)
one_row(const Real* __restrict__ x, const Real* __restrict__ weights, const Real* __restrict__ bias,
        Real* before, Real* y, unsigned inputs, unsigned outputs, unsigned across) {
    unsigned first = blockIdx.x * across * N, column = first + threadIdx.x % across * N;
    unsigned output = first + threadIdx.x;
    bool has_output = threadIdx.x < across * N && output < outputs;
    float total = has_output && bias ? (float)bias[output] : 0, sums[N] = {};
    unsigned down = blockDim.x / across;
    for (unsigned top = threadIdx.x / across; column < outputs && top < inputs; top += LOADS * down) {
        ops::Pack<Real, N> packs[LOADS];
        Real factors[LOADS];
#pragma unroll
        for (int n = 0; n < LOADS; n++) {
            unsigned row = min(top + n * down, inputs - 1);
            packs[n] = *(const ops::Pack<Real, N>*)(weights + row * outputs + column), factors[n] = x[row];
        }
#pragma unroll
        for (int n = 0; n < LOADS; n++) {
#pragma unroll
            for (int i = 0; i < N; i++) sums[i] += top + n * down < inputs ? (float)factors[n] * (float)packs[n].items[i] : 0;
        }
    }
    for (unsigned apart = across; apart < anyaccel::warp_size; apart *= 2) {
#pragma unroll
        for (int i = 0; i < N; i++) sums[i] += __shfl_xor_sync(anyaccel::all_lanes, sums[i], apart);
    }
    __shared__ float of_warp[MOST_THREADS / anyaccel::warp_size][MOST_ACROSS * N];
    if (unsigned lane = threadIdx.x % anyaccel::warp_size; lane < across) {
#pragma unroll
        for (int i = 0; i < N; i++) of_warp[threadIdx.x / anyaccel::warp_size][lane * N + i] = sums[i];
    }
    __syncthreads();
    if (!has_output) return;
#pragma unroll 8
    for (unsigned warp = 0; warp < blockDim.x / anyaccel::warp_size; warp++) total += of_warp[warp][threadIdx.x];
    if (before) before[output] = (Real)total;
    y[output] = (Real)Activation::apply(total);
}
