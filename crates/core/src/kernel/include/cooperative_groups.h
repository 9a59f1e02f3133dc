// The basic cooperative groups for ROCm and the CPU: the grid, a block, and tiles within a warp.
// A tile has the size that it asks for, whatever the warp's.
#pragma once
#include <anyaccel/reduce.h>

// hipRTC has a namespace of this name, with no reductions.
#ifdef ANYACCEL_HIP
#define cooperative_groups anyaccel_cooperative_groups
#endif

namespace cooperative_groups {
// A block, or a tile whose size is known at run time.
class thread_group {
  public:
    __device__ unsigned size() const { return tile ? tile : anyaccel::detail::threads(); }
    __device__ unsigned num_threads() const { return size(); }
    __device__ unsigned thread_rank() const { return anyaccel::detail::thread() & (tile - 1); }
    __device__ void sync() const { tile ? __syncwarp(lanes()) : __syncthreads(); }

  protected:
    // 0 for the whole block.
    unsigned tile;
    __device__ explicit thread_group(unsigned tile) : tile(tile) {}
    __device__ unsigned first_lane() const { return anyaccel::target::lane() & ~(tile - 1); }
    __device__ unsigned long long lanes() const { return ~0ULL >> (64 - tile) << first_lane(); }

    friend __device__ thread_group tiled_partition(const thread_group&, unsigned);
};

struct thread_block : thread_group {
    __device__ thread_block() : thread_group(0) {}
    __device__ static void sync() { __syncthreads(); }
    __device__ static unsigned size() { return anyaccel::detail::threads(); }
    __device__ static unsigned num_threads() { return size(); }
    __device__ static unsigned thread_rank() { return anyaccel::detail::thread(); }
    __device__ static dim3 group_index() { return dim3(blockIdx.x, blockIdx.y, blockIdx.z); }
    __device__ static dim3 thread_index() { return dim3(threadIdx.x, threadIdx.y, threadIdx.z); }
    __device__ static dim3 dim_threads() { return dim3(blockDim.x, blockDim.y, blockDim.z); }
    __device__ static dim3 group_dim() { return dim_threads(); }
};

// `sync` needs a cooperative launch.
struct grid_group {
    typedef unsigned long long Count;
    __device__ static void sync() { anyaccel::target::sync_grid(); }
    __device__ static Count num_blocks() { return (Count)gridDim.x * gridDim.y * gridDim.z; }
    __device__ static Count block_rank() { return blockIdx.x + gridDim.x * (blockIdx.y + (Count)gridDim.y * blockIdx.z); }
    __device__ static Count size() { return num_blocks() * thread_block::size(); }
    __device__ static Count num_threads() { return size(); }
    __device__ static Count thread_rank() { return block_rank() * thread_block::size() + thread_block::thread_rank(); }
    __device__ static dim3 block_index() { return thread_block::group_index(); }
    __device__ static dim3 dim_blocks() { return dim3(gridDim.x, gridDim.y, gridDim.z); }
    __device__ static dim3 group_dim() { return dim_blocks(); }
};

template <unsigned Size, class Parent = void> class thread_block_tile : public thread_group {
    static_assert(Size > 0 && (Size & (Size - 1)) == 0, "a tile's size is a power of two");
    static_assert(Size <= ANYACCEL_WARP_SIZE, "only NVIDIA has tiles that are larger than a warp");
    unsigned rank, count;

  public:
    __device__ thread_block_tile(unsigned rank, unsigned count) : thread_group(Size), rank(rank), count(count) {}
    template <class Other>
    __device__ thread_block_tile(const thread_block_tile<Size, Other>& other)
        : thread_block_tile(other.meta_group_rank(), other.meta_group_size()) {}

    __device__ static constexpr unsigned size() { return Size; }
    __device__ static constexpr unsigned num_threads() { return Size; }
    __device__ static unsigned thread_rank() { return anyaccel::detail::thread() % Size; }
    __device__ unsigned meta_group_rank() const { return rank; }
    __device__ unsigned meta_group_size() const { return count; }

    template <class Value> __device__ Value shfl(Value value, unsigned from) const {
        return __shfl_sync(lanes(), value, from, Size);
    }
    template <class Value> __device__ Value shfl_up(Value value, unsigned by) const {
        return __shfl_up_sync(lanes(), value, by, Size);
    }
    template <class Value> __device__ Value shfl_down(Value value, unsigned by) const {
        return __shfl_down_sync(lanes(), value, by, Size);
    }
    template <class Value> __device__ Value shfl_xor(Value value, unsigned bits) const {
        return __shfl_xor_sync(lanes(), value, bits, Size);
    }
    __device__ int any(int yes) const { return __any_sync(lanes(), yes); }
    __device__ int all(int yes) const { return __all_sync(lanes(), yes); }
    __device__ auto ballot(int yes) const {
        unsigned long long votes = __ballot_sync(lanes(), yes) >> first_lane();
        if constexpr (Size <= 32) return (unsigned)votes;
        else return votes;
    }
};

__device__ inline thread_block this_thread_block() { return {}; }
__device__ inline grid_group this_grid() { return {}; }
template <class Group> __device__ inline void sync(const Group& group) { group.sync(); }

template <unsigned Size, class Parent> __device__ inline thread_block_tile<Size, Parent> tiled_partition(const Parent& parent) {
    return {parent.thread_rank() / Size, (parent.size() + Size - 1) / Size};
}
__device__ inline thread_group tiled_partition(const thread_group&, unsigned size) {
    if (size == 0 || size > ANYACCEL_WARP_SIZE || (size & (size - 1)) != 0) __trap();
    return thread_group(size);
}

#define ANYACCEL_OP(name, result) \
    template <class Value> struct name { \
        __device__ Value operator()(Value a, Value b) const { return result; } \
    };
ANYACCEL_OP(plus, a + b) ANYACCEL_OP(less, b < a ? b : a) ANYACCEL_OP(greater, a < b ? b : a)
ANYACCEL_OP(bit_and, a & b) ANYACCEL_OP(bit_or, a | b) ANYACCEL_OP(bit_xor, a ^ b)
#undef ANYACCEL_OP

template <unsigned Size, class Parent, class Value, class Op>
__device__ inline auto reduce(const thread_block_tile<Size, Parent>& tile, Value value, Op op) {
    decltype(op(value, value)) total = value;
    for (unsigned step = Size / 2; step > 0; step /= 2) total = op(total, tile.shfl_xor(total, step));
    return total;
}

template <unsigned Size, class Parent, class Value, class Op = plus<Value>>
__device__ inline Value inclusive_scan(const thread_block_tile<Size, Parent>& tile, Value value, Op op = {}) {
    for (unsigned step = 1; step < Size; step *= 2) {
        Value before = tile.shfl_up(value, step);
        if (tile.thread_rank() >= step) value = op(before, value);
    }
    return value;
}

template <unsigned Size, class Parent, class Value, class Op = plus<Value>>
__device__ inline Value exclusive_scan(const thread_block_tile<Size, Parent>& tile, Value value, Op op = {}) {
    Value before = tile.shfl_up(inclusive_scan(tile, value, op), 1);
    return tile.thread_rank() == 0 ? Value{} : before;
}
}
