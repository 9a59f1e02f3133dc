// Kernels as they are written for a GPU. Each reads `rows` by `width` floats. `kernels.cl` has the same in OpenCL C.
#include <anyaccel/reduce.h>
#include <cuda_bf16.h>

#define KERNEL(name) extern "C" __global__ void name(const float* x, float* y, int rows, int width)

KERNEL(tree_sum) {
    __shared__ float partial[256];
    int thread = threadIdx.x, at = blockIdx.x * blockDim.x + thread;
    partial[thread] = at < rows * width ? x[at] : 0;
    __syncthreads();
    for (int half = blockDim.x / 2; half > 0; half /= 2) {
        if (thread < half) partial[thread] += partial[thread + half];
        __syncthreads();
    }
    if (thread == 0) y[blockIdx.x] = partial[0];
}

__device__ float sum_of_lanes(float value) {
    for (int step = 16; step > 0; step /= 2) value += __shfl_down_sync(0xffffffff, value, step);
    return value;
}

KERNEL(shuffle_sum) {
    __shared__ float of_warp[32];
    int at = blockIdx.x * blockDim.x + threadIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    float sum = sum_of_lanes(at < rows * width ? x[at] : 0);
    if (lane == 0) of_warp[warp] = sum;
    __syncthreads();
    if (warp == 0) {
        sum = sum_of_lanes(lane < blockDim.x / 32 ? of_warp[lane] : 0);
        if (lane == 0) y[blockIdx.x] = sum;
    }
}

KERNEL(transpose) {
    __shared__ float tile[32][33];
    int column = blockIdx.x * 32 + threadIdx.x, row = blockIdx.y * 32 + threadIdx.y;
    for (int down = 0; down < 32; down += 8)
        if (column < width && row + down < rows) tile[threadIdx.y + down][threadIdx.x] = x[(row + down) * width + column];
    __syncthreads();
    int new_column = blockIdx.y * 32 + threadIdx.x, new_row = blockIdx.x * 32 + threadIdx.y;
    for (int down = 0; down < 32; down += 8)
        if (new_column < rows && new_row + down < width) y[(new_row + down) * rows + new_column] = tile[threadIdx.x][threadIdx.y + down];
}

KERNEL(row_sum) {
    const float* row = x + (size_t)blockIdx.x * width;
    float sum = 0;
    for (int at = threadIdx.x; at < width; at += blockDim.x) sum += row[at];
    sum = anyaccel::block_sum(sum);
    if (threadIdx.x == 0) y[blockIdx.x] = sum;
}

KERNEL(softmax) {
    size_t start = (size_t)blockIdx.x * width;
    float most = -INFINITY, sum = 0;
    for (int at = threadIdx.x; at < width; at += blockDim.x) most = fmaxf(most, x[start + at]);
    most = anyaccel::block_max(most);
    for (int at = threadIdx.x; at < width; at += blockDim.x) sum += y[start + at] = expf(x[start + at] - most);
    float scale = 1 / anyaccel::block_sum(sum);
    for (int at = threadIdx.x; at < width; at += blockDim.x) y[start + at] *= scale;
}

// A warp for each row, and 16 bytes for each lane at a time.
KERNEL(layer_norm) {
    int row = blockIdx.x * blockDim.y + threadIdx.y, packs = width / 4;
    if (row >= rows) return;
    const float4* from = (const float4*)x + (size_t)row * packs;
    float4* to = (float4*)y + (size_t)row * packs;
    float sum = 0, squares = 0;
    for (int at = threadIdx.x; at < packs; at += 32) {
        float4 v = from[at];
        sum += v.x + v.y + v.z + v.w;
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
    }
    float mean = anyaccel::warp_sum(sum) / width;
    float scale = rsqrtf(anyaccel::warp_sum(squares) / width - mean * mean + 1e-5f);
    for (int at = threadIdx.x; at < packs; at += 32) {
        float4 v = from[at];
        to[at] = make_float4((v.x - mean) * scale, (v.y - mean) * scale, (v.z - mean) * scale, (v.w - mean) * scale);
    }
}

#define ELEMENTWISE(name, result) \
    KERNEL(name) { \
        int at = blockIdx.x * blockDim.x + threadIdx.x; \
        if (at >= rows * width) return; \
        float v = x[at]; \
        y[at] = result; \
    }
ELEMENTWISE(scale, 3 * v)
ELEMENTWISE(silu, v / (1 + expf(-v)))
ELEMENTWISE(gelu, 0.5f * v * (1 + erff(0.70710678f * v)))
ELEMENTWISE(tanh_and_log, tanhf(v) + logf(5 + v))
ELEMENTWISE(sine_and_power, sinf(v) * cosf(3 * v) + powf(5 + v, v))
ELEMENTWISE(through_half, float(half(v)))

KERNEL(strided_silu) {
    for (unsigned at = blockIdx.x * blockDim.x + threadIdx.x; at < rows * width; at += gridDim.x * blockDim.x)
        y[at] = x[at] / (1 + expf(-x[at]));
}
