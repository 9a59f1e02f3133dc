// Kernels whose threads part ways around barriers and warp functions. Each writes one word for each thread.
#include <anyaccel/reduce.h>

__device__ unsigned threads() { return blockDim.x * blockDim.y * blockDim.z; }
__device__ unsigned thread() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
__device__ unsigned& mine(unsigned* out) { return out[blockIdx.x * threads() + thread()]; }
// The lanes of this warp that are among the block's first `count` threads.
__device__ unsigned lanes_below(unsigned count) {
    unsigned lanes = count - thread() / 32 * 32;
    return lanes >= 32 ? ~0u : (1u << lanes) - 1;
}

// In each step, more threads have returned.
extern "C" __global__ void tree(unsigned* out, unsigned seed) {
    __shared__ unsigned sums[256];
    sums[thread()] = mine(out) = thread() * seed + blockIdx.x;
    for (unsigned left = threads(); left > 1; left = (left + 1) / 2) {
        __syncthreads();
        if (thread() >= left / 2 + left % 2) return;
        if (thread() < left / 2) mine(out) = sums[thread()] += sums[left - 1 - thread()];
    }
}

// Thread 0 is among those that leave, and the others keep an array and a pointer across the barriers.
extern "C" __global__ void survivors(unsigned* out, unsigned seed) {
    extern __shared__ unsigned passed[];
    passed[thread()] = seed;
    __syncthreads();
    if (thread() % 3 == 0) return;
    unsigned kept[4] = {1, 2, 3, 4}, *next = passed + (thread() + 1) % threads();
    for (unsigned round = 0; round < seed % 4 + 2; ++round) {
        unsigned seen = *next;
        kept[(round + thread()) % 4] += __syncthreads_count(seen % 2);
        passed[thread()] = seen * 3 + kept[round % 4];
        if (round % 2 == seed % 2) __syncthreads();
        __syncthreads();
    }
    mine(out) = *next + kept[0] + kept[3];
}

// Each warp goes round its own number of times, and one leaves, before all the others meet.
extern "C" __global__ void warps_apart(unsigned* out, unsigned seed) {
    unsigned value = threadIdx.x + 7 * threadIdx.y + 31 * threadIdx.z + seed, warp = thread() / 32;
    if (warp == 1) return;
    for (unsigned round = 0; round <= warp % 3; ++round) value += anyaccel::warp_sum(value ^ round);
    mine(out) = value + __syncthreads_count(value % 2);
}

// The even and the odd lanes of a warp are at different warp functions.
extern "C" __global__ void lanes_apart(unsigned* out, unsigned seed) {
    unsigned lanes = lanes_below(threads()), value = thread() * seed;
    if (thread() % 2 == 0) value = __shfl_sync(lanes & 0x55555555, value + 1, 0) + __ballot_sync(lanes & 0x55555555, value % 3);
    else value += __ballot_sync(lanes & 0xaaaaaaaa, thread() % 4 == 1);
    __syncwarp(lanes);
    mine(out) = value + __shfl_sync(lanes, value, thread() % 32 / 2);
}

// A value that is loaded before a barrier is used after its place has been overwritten.
extern "C" __global__ void overwritten(unsigned* out, unsigned seed) {
    __shared__ unsigned passed[256];
    passed[threadIdx.x] = threadIdx.x * seed;
    __syncthreads();
    unsigned seen = passed[threadIdx.x / 2];
    __syncthreads();
    passed[threadIdx.x] = threadIdx.x + 1;
    __syncthreads();
    mine(out) = seen + passed[0];
}

// Each thread keeps an array in memory across a barrier.
__device__ void scatter(unsigned* words, unsigned seed) {
    for (unsigned at = 0; at < 5; ++at) words[(at + seed) % 5] = at * thread();
}
extern "C" __global__ void own_array(unsigned* out, unsigned seed) {
    unsigned words[5], *kept = words + (thread() + seed) % 5;
    scatter(words, seed);
    __syncthreads();
    mine(out) = *kept;
}

// Each thread changes its own copy of a struct.
struct Bytes { unsigned char each[4]; };
extern "C" __global__ void own_struct(unsigned* out, Bytes seed) {
    seed.each[thread() % 4] += thread();
    __syncthreads();
    mine(out) = seed.each[thread() / 2 % 4];
}

// All threads stay together, so this needs no rounds.
extern "C" __global__ void together(unsigned* out, unsigned seed) {
    unsigned lanes = lanes_below(threads()), value = thread() * seed + blockDim.z + blockIdx.x;
    for (unsigned round = 0; round < seed % 3 + 1; ++round)
        value += __shfl_sync(lanes, value, thread() % 32 / 2) + __ballot_sync(lanes, value % 2);
    mine(out) = value;
}

// Here an optimizer would like integers of 2, 24 and 65 bits, which SPIR-V lacks, and calls of `memset`.
struct __attribute__((packed)) Fields { int low : 5; unsigned middle : 11; int high : 8; };
extern "C" __global__ void odd_widths(unsigned* out, unsigned seed) {
    __shared__ Fields fields[256];
    __shared__ unsigned char bytes[256][4];
    fields[thread()] = {int(thread() * seed), thread() * 977, -int(thread())};
    memset(bytes[thread()], 1, 4);
    memset(bytes[thread()], seed, thread() % 4);
    __syncthreads();
    Fields other = fields[threads() - 1 - thread()];
    other.middle += 2000, other.high *= 3;
    unsigned long long sum = __brev(seed) + bytes[thread()][1];
    for (unsigned long long i = 0; i < thread(); ++i) sum += i * i;
    switch (thread() * seed & 3) {
    case 0: sum += other.low; break;
    case 1: sum *= other.middle / 3; break;
    case 2: sum ^= other.high >> 1; break;
    default: sum -= other.high < other.low;
    }
    mine(out) = sum;
}
