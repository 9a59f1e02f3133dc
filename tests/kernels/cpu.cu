#include <anyaccel/reduce.h>
#include <cooperative_groups.h>

// The commonest bug in a port to ROCm.
__global__ void sum_of_32_lanes(unsigned* out) {
    unsigned sum = threadIdx.x;
    for (int step = 16; step > 0; step /= 2) sum += __shfl_down_sync(0xffffffff, sum, step);
    if (threadIdx.x % warpSize == 0) atomicAdd(out, sum);
}

__global__ void sum_of_any_lanes(unsigned* out) {
    unsigned sum = anyaccel::warp_sum(threadIdx.x);
    if (threadIdx.x % warpSize == 0) atomicAdd(out, sum);
}

__global__ void narrow_mask(unsigned* out) {
    if (threadIdx.x % 32 >= 2) return;
    unsigned long long votes = __ballot_sync(3u, 1), active = __activemask();
    if (threadIdx.x == 0) out[0] = votes, out[1] = votes >> 32, out[2] = active == votes;
}

__global__ void deadlocks(unsigned*) {
    if (threadIdx.x < 5) __syncwarp();
    __syncthreads();
}

__global__ void meets_the_grid(unsigned*) { cooperative_groups::this_grid().sync(); }

__global__ void asserts(unsigned* out) {
    __syncthreads();
    assert(*out == 1 || threadIdx.x != 40 || blockIdx.x != 1);
}

__global__ void strays(unsigned* out) { *(volatile unsigned*)(size_t)*out = 1; }

__global__ void overflows(unsigned* out) {
    volatile unsigned large[1 << 20];
    large[*out] = 1;
    *out = large[*out];
}

// The first block faults, and the others poll for what it would have written.
__global__ void abandons(unsigned* out) {
    if (blockIdx.x == 0) __trap();
    while (atomicAdd(out, 0) == 0) {}
}

// Threads take their turns from the last to the first, which is not the order in which they start.
__global__ void takes_turns(unsigned* out) {
    unsigned turn = blockDim.x - 1 - threadIdx.x;
    while (atomicAdd(out, 0) != turn) {}
    out[1 + turn] = threadIdx.x;
    atomicAdd(out, 1);
}

// Ends only if every block is running at once.
__global__ void waits_for_all_blocks(unsigned* out) {
    atomicAdd(out, 1);
    while (atomicAdd(out, 0) < gridDim.x) {}
}

__global__ void counts_far_blocks(unsigned* out) {
    if (blockIdx.x % (1 << 19) == 7) out[blockIdx.x >> 19] = blockIdx.x;
}

extern __shared__ unsigned outside[];
extern __shared__ unsigned outside[];
__global__ void shares_one_dynamic_array(unsigned* out) {
    extern __shared__ unsigned rows[][2], inside[];
    static __shared__ unsigned fixed[12000];
    outside[threadIdx.x] = threadIdx.x + 1;
    fixed[11999 - threadIdx.x] = 10;
    __syncthreads();
    out[threadIdx.x] = rows[1][1] + inside[0] + fixed[11996 + threadIdx.x];
}

__global__ void fills_dynamic(unsigned* out) {
    outside[threadIdx.x] = 7;
    __syncthreads();
    *out = outside[0];
}

__global__ void reads_far_dynamic(unsigned* out) {
    extern __shared__ unsigned inside[];
    *out = inside[8160];
}

// The second warp sets what the first waits for.
__global__ void polls_with_a_fence(unsigned* out) {
    if (threadIdx.x == 32) *(volatile unsigned*)out = 1;
    if (threadIdx.x == 0) while (!*(volatile unsigned*)out) __threadfence();
}
