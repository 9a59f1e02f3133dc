// Each line that must be reported ends in its kernel's name.
#include <anyaccel/reduce.h>

__global__ void write_past(int* x) {
    x[threadIdx.x] = 1; // write_past
}
__global__ void read_past(int* x) {
    if (threadIdx.x < 100) x[threadIdx.x] = x[threadIdx.x + 1]; // read_past
}
__global__ void read_before(int* x) {
    if (threadIdx.x < 100) x[threadIdx.x] = x[(int)threadIdx.x - 1]; // read_before
}
__global__ void add_past(int* x) {
    atomicAdd(x + threadIdx.x, 1); // add_past
}
__global__ void copy_past(int* x) {
    if (threadIdx.x == 7) memcpy(x + 90, x, 44 + *x); // copy_past
}
__global__ void convert(int* x) {
    *x = threadIdx.x * 1e9f; // convert
}
__global__ void shift(int* x) {
    *x = 1u << threadIdx.x; // shift
}
__global__ void read_too_early(int* x) {
    __shared__ int tile[128];
    tile[threadIdx.x] = threadIdx.x;
    *x = tile[threadIdx.x / 2]; // read_too_early
}
extern __shared__ int dynamic[];
__global__ void write_too_early(int* x) {
    dynamic[threadIdx.x] = threadIdx.x;
    __syncthreads();
    int next = dynamic[(threadIdx.x + 1) % 128];
    dynamic[threadIdx.x] = next; // write_too_early
}
__global__ void only_the_warp_waits(int* x) {
    __shared__ int tile[128];
    tile[threadIdx.x] = threadIdx.x;
    __syncwarp();
    *x = tile[threadIdx.x % 32]; // only_the_warp_waits
}
__global__ void no_wait_within_a_warp(int* x) {
    __shared__ volatile int tile[128];
    __syncwarp();
    tile[threadIdx.x] = threadIdx.x; // no_wait_within_a_warp
    *x = tile[threadIdx.x ^ 1];
    __syncwarp();
}
__global__ void different_values(int* x) {
    __shared__ int last;
    last = threadIdx.x; // different_values
    __syncthreads();
    *x = last;
}
__global__ void write_past_shared(int* x) {
    dynamic[threadIdx.x + 1] = *x; // write_past_shared
}

// Shares memory in each way that is right.
__global__ void correct(int* x) {
    __shared__ int tile[128], count, flag;
    if (threadIdx.x == 0) count = flag = 0;
    dynamic[threadIdx.x] = tile[threadIdx.x] = threadIdx.x;
    __syncwarp();
    int neighbour = tile[threadIdx.x ^ 1];
    __syncthreads();
    atomicAdd(&count, neighbour - dynamic[127 - threadIdx.x] + 1);
    if (threadIdx.x % 2) flag = 1;
    __syncthreads();
    int total = anyaccel::block_sum(count * flag);
    if (threadIdx.x < 100) x[threadIdx.x] = total;
}
