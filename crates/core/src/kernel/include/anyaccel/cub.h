// CUB's reductions, scans, loads and stores for a warp and a block, for ROCm, the CPU, and toolkits whose own
// NVRTC cannot compile.
//
// A warp has 32 lanes here, whatever the device's. Values are combined in the threads' order, so an operation need not
// be commutative. The choice of an algorithm changes nothing.
#pragma once
#ifdef ANYACCEL_CUDA
#include <anyaccel/std.h>
#else
#include <anyaccel/cuda_std.h>
#define CUB_VERSION 200302
#endif

namespace cub {
using Sum = ::std::plus<>;
struct Max {
    template <class Left, class Right> __device__ auto operator()(const Left& a, const Right& b) const { return a < b ? b : a; }
};
struct Min {
    template <class Left, class Right> __device__ auto operator()(const Left& a, const Right& b) const { return b < a ? b : a; }
};

template <class KeyType, class ValueType> struct KeyValuePair {
    typedef KeyType Key;
    typedef ValueType Value;
    Key key;
    Value value;
    KeyValuePair() = default;
    __device__ KeyValuePair(const Key& key, const Value& value) : key(key), value(value) {}
};
// Of equal values, the lower key wins.
struct ArgMax {
    template <class Pair> __device__ Pair operator()(const Pair& a, const Pair& b) const {
        return b.value > a.value || (a.value == b.value && b.key < a.key) ? b : a;
    }
};
struct ArgMin {
    template <class Pair> __device__ Pair operator()(const Pair& a, const Pair& b) const {
        return b.value < a.value || (a.value == b.value && b.key < a.key) ? b : a;
    }
};

enum BlockReduceAlgorithm { BLOCK_REDUCE_RAKING_COMMUTATIVE_ONLY, BLOCK_REDUCE_RAKING, BLOCK_REDUCE_WARP_REDUCTIONS };
enum BlockScanAlgorithm { BLOCK_SCAN_RAKING, BLOCK_SCAN_RAKING_MEMOIZE, BLOCK_SCAN_WARP_SCANS };
enum BlockLoadAlgorithm {
    BLOCK_LOAD_DIRECT, BLOCK_LOAD_STRIPED, BLOCK_LOAD_VECTORIZE, BLOCK_LOAD_TRANSPOSE, BLOCK_LOAD_WARP_TRANSPOSE, BLOCK_LOAD_WARP_TRANSPOSE_TIMESLICED
};
enum BlockStoreAlgorithm {
    BLOCK_STORE_DIRECT, BLOCK_STORE_STRIPED, BLOCK_STORE_VECTORIZE, BLOCK_STORE_TRANSPOSE, BLOCK_STORE_WARP_TRANSPOSE, BLOCK_STORE_WARP_TRANSPOSE_TIMESLICED
};

namespace detail {
__device__ inline int thread() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

// The first `count` of the `Width` lanes that this thread is among.
template <int Width> struct Lanes {
    int count, rank;
    unsigned long long mask;
    __device__ explicit Lanes(int count) : count(count), rank(thread() % Width), mask(~0ULL >> (64 - count) << (thread() % ANYACCEL_WARP_SIZE - rank)) {}

    template <class Value> __device__ Value from(int source, Value value) const {
        if (source < 0 || source >= count) source = rank;
#ifdef ANYACCEL_CUDA
        unsigned words[(sizeof(Value) + 3) / 4] = {};
        memcpy(words, &value, sizeof value);
        for (unsigned& word : words) word = __shfl_sync(mask, word, source, Width);
        memcpy(&value, words, sizeof value);
        return value;
#else
        return __shfl_sync(mask, value, source, Width);
#endif
    }
    // The first lane gets the result.
    template <class Value, class Op> __device__ Value reduce(Value value, Op& op, int valid) const {
        for (int step = 1; step < Width; step *= 2) {
            Value after = from(rank + step, value);
            if (rank + step < valid && rank + step < count) value = op(value, after);
        }
        return value;
    }
    template <class Value, class Op> __device__ Value scan(Value value, Op& op) const {
        for (int step = 1; step < Width; step *= 2) {
            Value before = from(rank - step, value);
            if (rank >= step) value = op(before, value);
        }
        return value;
    }
};

// A logical warp whose size is no power of two has a whole warp to itself.
template <int Size> using LogicalWarp = Lanes<(Size & (Size - 1)) == 0 ? Size : 32>;

template <int Threads> __device__ inline Lanes<32> warp_in_block() {
    return Lanes<32>(thread() / 32 < Threads / 32 ? 32 : (Threads - 1) % 32 + 1);
}

// Shared memory may not have a constructor.
template <class Value, int Count> struct Slots {
    alignas(Value) unsigned char bytes[Count * sizeof(Value)];
    __device__ Value& operator[](int at) { return reinterpret_cast<Value*>(bytes)[at]; }
};
template <class Storage> __device__ inline Storage& private_storage() {
    __shared__ Storage storage;
    return storage;
}

template <class Value, int Count, class Op> __device__ inline Value fold(const Value (&items)[Count], Op& op) {
    Value total = items[0];
    for (int at = 1; at < Count; ++at) total = op(total, items[at]);
    return total;
}

// For the algorithms that need no shared memory.
struct NoStorage {
    struct TempStorage {};
    NoStorage() = default;
    __device__ NoStorage(TempStorage&) {}
};
}

template <class Value, int Size = 32, int = 0> struct WarpReduce : detail::NoStorage {
    using NoStorage::NoStorage;
    template <class Op> __device__ Value Reduce(Value value, Op op, int valid = Size) { return detail::LogicalWarp<Size>(Size).reduce(value, op, valid); }
    __device__ Value Sum(Value value, int valid = Size) { return Reduce(value, cub::Sum(), valid); }
    __device__ Value Max(Value value, int valid = Size) { return Reduce(value, cub::Max(), valid); }
    __device__ Value Min(Value value, int valid = Size) { return Reduce(value, cub::Min(), valid); }
};

template <class Value, int Size = 32, int = 0> class WarpScan : public detail::NoStorage {
    detail::LogicalWarp<Size> lanes{Size};

  public:
    using NoStorage::NoStorage;
    __device__ Value Broadcast(Value value, unsigned source) { return lanes.from(source, value); }

    template <class Op> __device__ void InclusiveScan(Value value, Value& out, Op op) { out = lanes.scan(value, op); }
    template <class Op> __device__ void InclusiveScan(Value value, Value& out, Op op, Value& total) {
        out = lanes.scan(value, op), total = Broadcast(out, Size - 1);
    }
    template <class Op> __device__ void Scan(Value value, Value& inclusive, Value& exclusive, Op op) {
        inclusive = lanes.scan(value, op), exclusive = lanes.from(lanes.rank - 1, inclusive);
    }
    template <class Op> __device__ void Scan(Value value, Value& inclusive, Value& exclusive, Value initial, Op op) {
        Scan(lanes.rank == 0 ? op(initial, value) : value, inclusive, exclusive, op);
        if (lanes.rank == 0) exclusive = initial;
    }
    template <class Op> __device__ void ExclusiveScan(Value value, Value& out, Op op) { Scan(value, value, out, op); }
    template <class Op> __device__ void ExclusiveScan(Value value, Value& out, Op op, Value& total) {
        Scan(value, value, out, op), total = Broadcast(value, Size - 1);
    }
    template <class Op> __device__ void ExclusiveScan(Value value, Value& out, Value initial, Op op) { Scan(value, value, out, initial, op); }
    template <class Op> __device__ void ExclusiveScan(Value value, Value& out, Value initial, Op op, Value& total) {
        ExclusiveScan(value, out, op, total);
        out = lanes.rank == 0 ? initial : op(initial, out);
    }
    template <class... Total> __device__ void InclusiveSum(Value value, Value& out, Total&... total) { InclusiveScan(value, out, cub::Sum(), total...); }
    template <class... Total> __device__ void ExclusiveSum(Value value, Value& out, Total&... total) {
        ExclusiveScan(value, out, Value{}, cub::Sum(), total...);
    }
};

// The first thread gets the result.
template <class Value, int DimX, BlockReduceAlgorithm = BLOCK_REDUCE_WARP_REDUCTIONS, int DimY = 1, int DimZ = 1, int = 0> class BlockReduce {
    static constexpr int threads = DimX * DimY * DimZ;

  public:
    struct TempStorage : detail::Slots<Value, (threads + 31) / 32> {};
    __device__ BlockReduce(TempStorage& storage = detail::private_storage<TempStorage>()) : of_warp(storage) {}

    template <class Op> __device__ Value Reduce(Value value, Op op, int valid = threads) {
        int thread = detail::thread();
        value = detail::warp_in_block<threads>().reduce(value, op, valid - thread / 32 * 32);
        if (thread % 32 == 0) of_warp[thread / 32] = value;
        __syncthreads();
        if (thread == 0)
            for (int warp = 1; warp * 32 < valid && warp * 32 < threads; ++warp) value = op(value, of_warp[warp]);
        return value;
    }
    template <int Count, class Op> __device__ Value Reduce(Value (&items)[Count], Op op) { return Reduce(detail::fold(items, op), op); }
    __device__ Value Sum(Value value, int valid = threads) { return Reduce(value, cub::Sum(), valid); }
    template <int Count> __device__ Value Sum(Value (&items)[Count]) { return Reduce(items, cub::Sum()); }

  private:
    TempStorage& of_warp;
};

// Each scan takes one item or an array. Its last argument may be a variable for the block's total, or a function that
// the first warp calls with that total, and whose result in the first lane comes before all items.
template <class Value, int DimX, BlockScanAlgorithm = BLOCK_SCAN_RAKING, int DimY = 1, int DimZ = 1, int = 0> class BlockScan {
    static constexpr int threads = DimX * DimY * DimZ, warps = (threads + 31) / 32;

  public:
    struct TempStorage : detail::Slots<Value, warps + 1> {};
    __device__ BlockScan(TempStorage& storage = detail::private_storage<TempStorage>()) : slots(storage) {}

#define ANYACCEL_SCANS(parameters, in, out, Count, ...) \
    template <__VA_ARGS__ class Op, class... Last> __device__ void InclusiveScan(parameters, Op op, Last&... last) { \
        scan<true, Count>(in, out, nullptr, op, last...); \
    } \
    template <__VA_ARGS__ class Op, class... Last, class = IfOp<Op>> __device__ void ExclusiveScan(parameters, Op op, Last&... last) { \
        scan<false, Count>(in, out, nullptr, op, last...); \
    } \
    template <__VA_ARGS__ class Op, class... Total, class = IfOp<Op>> __device__ void ExclusiveScan(parameters, Value initial, Op op, Total&... total) { \
        scan<false, Count>(in, out, &initial, op, total...); \
    } \
    template <__VA_ARGS__ class... Last> __device__ void InclusiveSum(parameters, Last&... last) { \
        scan<true, Count>(in, out, nullptr, cub::Sum(), last...); \
    } \
    template <__VA_ARGS__ class... Last> __device__ void ExclusiveSum(parameters, Last&... last) { \
        Value zero{}; \
        scan<false, Count>(in, out, &zero, cub::Sum(), last...); \
    }
#define ANYACCEL_ITEM Value item, Value& result
#define ANYACCEL_ITEMS Value (&items)[Count], Value (&results)[Count]
    template <class Op> using IfOp = ::std::invoke_result_t<Op&, Value&, Value&>;
    ANYACCEL_SCANS(ANYACCEL_ITEM, &item, &result, 1, )
    ANYACCEL_SCANS(ANYACCEL_ITEMS, items, results, Count, int Count, )
#undef ANYACCEL_ITEMS
#undef ANYACCEL_ITEM
#undef ANYACCEL_SCANS

  private:
    TempStorage& slots;

    // Each gives what comes before the block's first item, if anything does.
    __device__ const Value* start(const Value* initial, Value) { return initial; }
    __device__ const Value* start(const Value* initial, Value total, Value& out) { return out = total, initial; }
    template <class Callback> __device__ const Value* start(const Value*, Value total, Callback& callback) {
        if (detail::thread() < 32) {
            Value prefix = callback(total);
            if (detail::thread() == 0) slots[warps] = prefix;
        }
        __syncthreads();
        return &slots[warps];
    }

    template <bool IsInclusive, int Count, class Op, class... Last>
    __device__ void scan(const Value* items, Value* results, const Value* initial, Op op, Last&... last) {
        auto lanes = detail::warp_in_block<threads>();
        int warp = detail::thread() / 32;
        Value in_warp = lanes.scan(detail::fold(*(const Value(*)[Count])items, op), op), before = lanes.from(lanes.rank - 1, in_warp);
        if (lanes.rank == lanes.count - 1) slots[warp] = in_warp;
        __syncthreads();
        Value total = slots[0];
        for (int next = 1; next < warps; ++next) {
            if (next == warp) before = lanes.rank == 0 ? total : Value(op(total, before));
            total = op(total, slots[next]);
        }
        bool is_first = detail::thread() == 0;
        if (const Value* prefix = start(initial, total, last...)) before = is_first ? *prefix : Value(op(*prefix, before)), is_first = false;
        for (int at = 0; at < Count; ++at) {
            Value through = is_first && at == 0 ? items[0] : Value(op(before, items[at]));
            results[at] = IsInclusive ? through : before;
            before = through;
        }
    }
};

namespace detail {
template <bool IsStriped, int Threads, int Count> __device__ inline int item(int at) { return IsStriped ? at * Threads + thread() : thread() * Count + at; }
}

template <class Value, int DimX, int Count, BlockLoadAlgorithm Algorithm = BLOCK_LOAD_DIRECT, int DimY = 1, int DimZ = 1, int = 0>
struct BlockLoad : detail::NoStorage {
    using NoStorage::NoStorage;
    template <class Iterator> __device__ void Load(Iterator first, Value (&items)[Count], int valid = DimX * DimY * DimZ * Count) {
        for (int at = 0; at < Count; ++at) {
            int index = detail::item<Algorithm == BLOCK_LOAD_STRIPED, DimX * DimY * DimZ, Count>(at);
            if (index < valid) items[at] = first[index];
        }
    }
    template <class Iterator, class Rest> __device__ void Load(Iterator first, Value (&items)[Count], int valid, Rest rest) {
        for (Value& item : items) item = rest;
        Load(first, items, valid);
    }
};

template <class Value, int DimX, int Count, BlockStoreAlgorithm Algorithm = BLOCK_STORE_DIRECT, int DimY = 1, int DimZ = 1, int = 0>
struct BlockStore : detail::NoStorage {
    using NoStorage::NoStorage;
    template <class Iterator> __device__ void Store(Iterator first, Value (&items)[Count], int valid = DimX * DimY * DimZ * Count) {
        for (int at = 0; at < Count; ++at) {
            int index = detail::item<Algorithm == BLOCK_STORE_STRIPED, DimX * DimY * DimZ, Count>(at);
            if (index < valid) first[index] = items[at];
        }
    }
};
}
