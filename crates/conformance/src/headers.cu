// Uses the subset of CUDA C++ that every backend has. A CHECK that fails reports its line.
#include <assert.h>
#include <float.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <limits>
#include <type_traits>
#include <utility>

#include <anyaccel/reduce.h>
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#include <math_constants.h>

namespace cg = cooperative_groups;

#define CHECK(...) ((__VA_ARGS__) ? (void)0 : (void)atomicMax(failed_line, __LINE__))

static_assert(sizeof(uint8_t) == 1 && sizeof(int64_t) == 8 && sizeof(uintptr_t) == sizeof(void*));
static_assert(alignof(float4) == 16 && alignof(int2) == 8 && sizeof(float3) == 12 && alignof(uchar4) == 4);
static_assert(sizeof(__half) == 2 && alignof(__half2) == 4 && sizeof(__nv_bfloat16) == 2 && alignof(__nv_bfloat162) == 4);
static_assert(std::is_same_v<std::conditional_t<std::is_floating_point_v<float>, int, void>, std::int32_t>);
static_assert(std::is_same<std::decay_t<const int&>, int>::value && std::bool_constant<true>::value);
static_assert(std::numeric_limits<int>::min() == INT_MIN && std::numeric_limits<uint16_t>::max() == UINT16_MAX);
static_assert(std::numeric_limits<float>::lowest() == -FLT_MAX && std::numeric_limits<int64_t>::max() == INT64_MAX);

struct Padded {
    char first;
    double second;
};

__device__ bool near(float found, float expected) { return fabsf(found - expected) <= 1e-5f * fabsf(expected); }

// `one` is 1, which the compiler does not know.
__global__ void maths(int* failed_line, float one) {
    assert(one == 1);
    CHECK(offsetof(Padded, second) == 8);
    CHECK(near(expf(one), M_E) && near(__expf(one), M_E) && near(std::log(2 * one), M_LN2) && near(rsqrtf(2 * one), M_SQRT1_2));
    CHECK(near(tanhf(one), 0.76159416f) && near(erff(one), 0.84270079f) && near(4 * atanf(one), CUDART_PI_F));
    CHECK(near(powf(2 * one, 10), 1024) && near(pow(2.0 * one, 0.5), M_SQRT2) && near(__fdividef(one, 4), 0.25f));
    CHECK(fmaxf(NAN * one, 2) == 2 && fminf(2, NAN * one) == 2 && fmaxf(-INFINITY, -one) == -1);
    CHECK(isnan(NAN * one) && isinf(std::numeric_limits<float>::infinity() * one) && isfinite(FLT_MAX * one));
    CHECK(one + FLT_EPSILON > 1 && __fadd_rn(one, FLT_EPSILON / 2) == 1 && __saturatef(3 * one) == 1);
    CHECK(__float2int_rn(2.5f * one) == 2 && __float2int_rd(-0.5f * one) == -1 && __float_as_uint(one) == 0x3f800000);
    int n = one, m = 7;
    CHECK(__popc(0xf1 * n) == 5 && __clz(n) == 31 && __ffs(8 * n) == 4 && __brev(n) == 1u << 31 && __umulhi(n << 30, 8) == 2);
    CHECK(__byte_perm(0x03020100 * n, 0x07060504, 0x0347) == 0x00030407 && min(n, m) == 1 && max(n, m) == 7 && abs(-n) == 1);
    std::swap(n, m);
    CHECK(std::min(n, m) == 1 && std::clamp(n, 2, 5) == 5);
    CHECK(near(erfinvf(0.25f * one), 0.22531206f) && near(erfcinvf(1e-20f * one), 6.6015806f) && near(normcdfinvf(0.975f * one), 1.9599644f));
    CHECK(near(erfcxf(8 * one), 0.069985166f) && near(cyl_bessel_i0f(3 * one), 4.8807926f) && near(cyl_bessel_i1f(-3 * one), -3.9533702f));
    CHECK(near(sinpif(2.25f * one), M_SQRT1_2) && near(cospif(-0.75f * one), -M_SQRT1_2) && near(norm3df(one, 4, 8), 9));
#ifndef ANYACCEL_OPENCL
    CHECK(near(j0f(one), 0.76519769f));
#endif
    float4 vector = make_float4(one, 2, 3, 4);
    float copy[4];
    memcpy(copy, &vector, sizeof copy);
    CHECK(copy[0] == 1 && copy[3] == 4);
}

template <class Narrow> __global__ void round_to(Narrow* narrow, float* wide, const float* values, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= len) return;
    __stcs(narrow + i, (Narrow)__ldcs(values + i));
    wide[i] = (float)narrow[i];
}

template <class One, class Two> __device__ void compute(int* failed_line, Two pair) {
    One a = pair.x, b = pair.y;
    CHECK((float)(a + b) == 4.5f && (float)(a * b) == 4.5f && (float)__hdiv(b, a) == 2 && (float)__hsub(a, b) == -1.5f);
    CHECK(a < b && __hgt(b, a) && (float)__hmax(a, b) == 3 && (float)__habs(-a) == 1.5f && (float)__hfma(a, b, a) == 6);
    CHECK((float)hsqrt(a * a) == 1.5f && !__hisnan(a));
    Two result = __hfma2(pair, pair, __hadd2(pair, pair));
    CHECK(__low2float(result) == 5.25f && __high2float(result) == 15);
    volatile One shared;
    shared = b, result = {};
    One copy = shared;
    CHECK((float)++copy == 4 && (float)result.y == 0 && (float)::hfloor(a) == 1);
    a += b;
    CHECK((float)__shfl_xor_sync(0xffffffff, threadIdx.x & 1 ? a : b, 1) == (threadIdx.x & 1 ? 3 : 4.5f));
}

__global__ void narrow_floats(int* failed_line, float one) {
    compute<half>(failed_line, __floats2half2_rn(1.5f * one, 3));
    compute<nv_bfloat16>(failed_line, __halves2bfloat162(__float2bfloat16(1.5f * one), __float2bfloat16_rn(3)));
    CHECK(__half_as_ushort(__float2half(one)) == 0x3c00 && __bfloat162float(__ushort_as_bfloat16(0x4000)) == 2);
    // Rounding through a float would land on a tie, and go down.
    CHECK(__bfloat16_as_ushort(__double2bfloat16(one + 0x1p-8 + 0x1p-40)) == 0x3f81);
    CHECK(__half_as_ushort(__double2half(one + 0x1p-11 + 0x1p-40)) == 0x3c01);
}

// Each thread takes part once in each.
__global__ void atomics(unsigned* words, float* sum, half* halves, nv_bfloat162* pair) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    __shared__ unsigned of_block;
    if (threadIdx.x == 0) of_block = 0;
    __syncthreads();
    atomicAdd_block(&of_block, i);
    __syncthreads();
    if (threadIdx.x == 0) atomicAdd(words, of_block);
    atomicMax(words + 1, i);
    atomicOr(words + 2, 1u << i % 20);
    atomicInc(words + 3, 999);
    for (unsigned seen = 0, found; (found = atomicCAS(words + 4, seen, seen + 2)) != seen;) seen = found;
    atomicAdd(sum, 0.5f);
    atomicAdd(halves + i % 3, __float2half(1));
    if (i % 2) atomicCAS((unsigned short*)halves + 3, (unsigned short)0, (unsigned short)0x3c00);
    if (i % 16 == 0) atomicAdd(pair, __floats2bfloat162_rn(1, -1));
}

// For a block of whole warps.
__global__ void warps(int* failed_line, float) {
    using anyaccel::all_lanes;
    int thread = threadIdx.x, lane = thread % warpSize, first = thread - lane;
    CHECK(warpSize == anyaccel::warp_size);
    CHECK(__shfl_sync(0xffffffff, thread, 3) == first + 3);
    CHECK(__shfl_sync(all_lanes, thread, 11, 8) == thread / 8 * 8 + 3);
    CHECK(__shfl_down_sync(all_lanes, thread, 5) == (lane + 5 < warpSize ? thread + 5 : thread));
    CHECK(__shfl_up_sync(all_lanes, 1e10 + thread, 2, 16) == 1e10 + (lane % 16 >= 2 ? thread - 2 : thread));
    CHECK(__shfl_xor_sync(all_lanes, thread, warpSize / 2) == (thread ^ warpSize / 2));
    CHECK(__ballot_sync(all_lanes, lane % 2) == (0xaaaaaaaaaaaaaaaa & all_lanes));
    CHECK(__any_sync(all_lanes, lane == warpSize - 1) != 0);
    CHECK(!__all_sync(all_lanes, lane > 0));
    if (lane < 4) CHECK(__ballot_sync(anyaccel::lane_mask(15), lane != 1) == 13);
    CHECK(__reduce_add_sync(0xffffffff, thread) == thread / 32 * 1024 + 496);
    CHECK(__reduce_min_sync(all_lanes, -thread) == 1 - first - warpSize);
    CHECK(__reduce_max_sync(all_lanes, unsigned(1 - lane)) == ~0u);
    if (lane % 32 == 1 || lane % 32 == 4 || lane % 32 == 6) CHECK(__reduce_xor_sync(0x52, lane % 32) == 3);
    CHECK(__match_any_sync(all_lanes, lane % 4 * 0.5f) == (0x1111111111111111ULL << lane % 4 & all_lanes));
    int all_match;
    CHECK(__match_all_sync(all_lanes, first, &all_match) == all_lanes && all_match);
    CHECK(__match_all_sync(all_lanes, lane == 9, &all_match) == 0 && !all_match);
    __shared__ int passed[1024];
    passed[thread] = -thread;
    __syncwarp();
    CHECK(passed[thread ^ 1] == -(thread ^ 1));
    // The other threads of a wider warp go on to the barrier.
    if (thread < 32) CHECK(__shfl_xor_sync(0xffffffff, thread, 16) == (thread ^ 16));
    CHECK(__syncthreads_count(thread % 4 == 0) == blockDim.x / 4);
    CHECK(__syncthreads_or(thread == 70) != 0);
    CHECK(!__syncthreads_and(thread != 70));
}

__global__ void groups(int* failed_line, float) {
    cg::thread_block block = cg::this_thread_block();
    cg::thread_block_tile<32> tile = cg::tiled_partition<32>(block);
    auto small = cg::tiled_partition<4>(tile);
    int thread = block.thread_rank(), rank = tile.thread_rank();
    CHECK(thread == threadIdx.x && rank == thread % 32 && tile.meta_group_rank() == thread / 32);
    CHECK(tile.meta_group_size() == block.size() / 32 && small.meta_group_rank() == rank / 4);
    CHECK(cg::reduce(tile, thread, cg::plus<int>()) == 32 * (thread - rank) + 496);
    CHECK(cg::reduce(small, (float)thread, cg::greater<float>()) == (thread | 3));
    CHECK(cg::inclusive_scan(tile, rank) == rank * (rank + 1) / 2);
    CHECK(cg::exclusive_scan(small, 2) == 2 * (rank % 4));
    CHECK(small.ballot(rank % 4 == 2) == 4);
    if (tile.meta_group_rank() % 2) CHECK(tile.shfl(thread, 1) == thread - rank + 1);
    cg::sync(block);
}

// It has a constructor, and a size that is no multiple of a word's.
struct Least {
    short high = 0, low = 0, count = 1;
    __device__ explicit Least(float value) : high(__float_as_int(value) >> 16), low(__float_as_int(value)) {}
    __device__ float value() const { return __int_as_float((unsigned)high << 16 | (unsigned short)low); }
};

// Each thread gives the warp's sum, and the block's sum, least and greatest.
__global__ void reductions(float4* out, const float* values) {
    unsigned i = (blockIdx.x * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    float value = values[i], sum = 0;
    for (int round = 0; round < 2; ++round) sum += anyaccel::block_sum(value) / 2;
    float of_warp = anyaccel::warp_sum(value), least = anyaccel::block_min(value);
    Least found = anyaccel::block_reduce(Least(value), [](Least a, Least b) {
        Least less = b.value() < a.value() ? b : a;
        less.count = a.count + b.count;
        return less;
    });
    if (found.value() != least || found.count != blockDim.x * blockDim.y) least = NAN;
    out[i] = make_float4(of_warp, sum, least, anyaccel::block_max(value));
}

// Reverses `len` words through dynamic shared memory. All threads but the first hundred leave before the barrier.
template <class Word> __global__ void reverse(Word* data, unsigned len) {
    extern __shared__ __align__(16) unsigned char bytes[];
    Word* staged = reinterpret_cast<Word*>(bytes);
    for (unsigned i = threadIdx.x; i < len; i += blockDim.x) staged[i] = data[i];
    __syncthreads();
    if (threadIdx.x >= 100) return;
    __syncthreads();
    for (unsigned i = threadIdx.x; i < len; i += 100) data[i] = staged[len - 1 - i];
}

// In each round, every thread takes the value of its like in the next block.
__global__ void rotate(unsigned* data, unsigned rounds) {
    cg::grid_group grid = cg::this_grid();
    for (unsigned round = 0; round < rounds; ++round) {
        unsigned next = data[(grid.thread_rank() + blockDim.x) % grid.size()];
        grid.sync();
        data[grid.thread_rank()] = next;
        grid.sync();
    }
}

extern "C" __global__ void __launch_bounds__(64) bounded(unsigned* out, size_t value) { *out = value; }
