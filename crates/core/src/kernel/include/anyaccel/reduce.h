// Reductions over a warp and over a block that are right for 32 and for 64 lanes, and for a block of any size.
//
// Every thread of the warp, or of the block, must make the call, and each gets the same result.
#pragma once

namespace anyaccel {
constexpr int warp_size = ANYACCEL_WARP_SIZE;

#ifdef ANYACCEL_CUDA
typedef unsigned lane_mask;
#else
typedef unsigned long long lane_mask;
#endif
// The mask of a whole warp, for the `_sync` functions.
constexpr lane_mask all_lanes = lane_mask(~0ULL >> (64 - warp_size));

namespace detail {
__device__ inline unsigned threads() { return blockDim.x * blockDim.y * blockDim.z; }
__device__ inline unsigned thread() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

struct Symmetric {};
struct Sum : Symmetric {
    template <class Value> __device__ Value operator()(Value a, Value b) const { return a + b; }
};
// As with fmaxf and fminf, a NaN loses to a number.
struct Max : Symmetric {
    template <class Value> __device__ Value operator()(Value a, Value b) const { return a < b || a != a ? b : a; }
    __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Min : Symmetric {
    template <class Value> __device__ Value operator()(Value a, Value b) const { return b < a || a != a ? b : a; }
    __device__ float operator()(float a, float b) const { return fminf(a, b); }
};

// NVIDIA's shuffles take only numbers, so any other value goes a word at a time.
template <class Value, class Shuffle> __device__ inline Value by_words(Value value, Shuffle shuffle) {
    constexpr int count = (sizeof(Value) + 3) / 4;
    unsigned words[count] = {};
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (int at = 0; at < count; ++at) words[at] = shuffle(words[at]);
    memcpy(&value, words, sizeof value);
    return value;
}
}

// Combines the warp's values with `op`, which must be associative and commutative. A value is a number, or a struct
// that can be copied by its bytes.
template <class Value, class Op> __device__ inline Value warp_reduce(Value value, Op op) {
    unsigned lane = detail::thread() % warp_size, rest = detail::threads() - (detail::thread() - lane);
#ifdef ANYACCEL_CPU
    return cpu::reduce_warp(value, op, lane, rest < warp_size ? rest : warp_size);
#else
    if (rest >= warp_size) {
#pragma unroll
        for (int step = warp_size / 2; step > 0; step /= 2)
            value = op(value, detail::by_words(value, [=](unsigned word) { return __shfl_xor_sync(all_lanes, word, step); }));
        // Where `op` breaks a tie by the order of its arguments, the lanes have different results.
        if constexpr (__is_base_of(detail::Symmetric, Op)) return value;
        else return detail::by_words(value, [](unsigned word) { return __shfl_sync(all_lanes, word, 0); });
    }
    lane_mask mask = (lane_mask(1) << rest) - 1;
    for (int step = warp_size / 2; step > 0; step /= 2) {
        Value other = detail::by_words(value, [=](unsigned word) { return __shfl_down_sync(mask, word, step); });
        if (lane + step < rest) value = op(value, other);
    }
    return detail::by_words(value, [=](unsigned word) { return __shfl_sync(mask, word, 0); });
#endif
}

// Combines the block's values with `op`. It has barriers of its own, and may be called in a loop.
template <class Value, class Op> __device__ inline Value block_reduce(Value value, Op op) {
#ifdef ANYACCEL_CPU
    return cpu::reduce_block(value, op);
#else
    // As bytes, because a shared variable can have no constructor.
    struct alignas(Value) Bytes { char bytes[sizeof(Value)]; };
    __shared__ Bytes room[1024 / warp_size];
    Value* of_warp = (Value*)room;
    unsigned thread = detail::thread(), warps = (detail::threads() + warp_size - 1) / warp_size;
    value = warp_reduce(value, op);
    if (thread % warp_size == 0) of_warp[thread / warp_size] = value;
    __syncthreads();
    value = of_warp[0];
    for (unsigned warp = 1; warp < warps; ++warp) value = op(value, of_warp[warp]);
    __syncthreads();
    return value;
#endif
}

template <class Value> __device__ inline Value warp_sum(Value value) { return warp_reduce(value, detail::Sum()); }
template <class Value> __device__ inline Value warp_max(Value value) { return warp_reduce(value, detail::Max()); }
template <class Value> __device__ inline Value warp_min(Value value) { return warp_reduce(value, detail::Min()); }
template <class Value> __device__ inline Value block_sum(Value value) { return block_reduce(value, detail::Sum()); }
template <class Value> __device__ inline Value block_max(Value value) { return block_reduce(value, detail::Max()); }
template <class Value> __device__ inline Value block_min(Value value) { return block_reduce(value, detail::Min()); }
}
