// compile: -D Real=float -D SIZE=33
// compile: -D Real=half -D SIZE=64
// compile: -D Real=nv_bfloat16 -D SIZE=256
#include "attention.h"

// A tensor as dense matrices: `matrices` for each sequence, whose rows are `slots` times `group` heads.
// padding.rs says more.
struct Packing { unsigned matrices, slots, group, is_queries, is_flush_right, block_rows; };

// Calls `work(offset in the matrices, offset of the head, column, counts, sequence, token, head)` for this block's packs.
template <class Work>
__device__ inline void for_each_pack(const Shape& shape, const unsigned* query_lengths, const unsigned* key_lengths,
                                     const Strides& strides, const Packing& packing, Work work) {
    unsigned rows = packing.slots * packing.group, blocks = (rows + packing.block_rows - 1) / packing.block_rows;
    unsigned matrix = blockIdx.x / blocks, first = blockIdx.x % blocks * packing.block_rows;
    unsigned sequence = matrix / packing.matrices, first_head = matrix % packing.matrices * packing.group;
    Lengths lengths(shape, query_lengths, key_lengths, sequence);
    for (unsigned row = first + threadIdx.y; row < min(first + packing.block_rows, rows); row += blockDim.y) {
        unsigned token = row / packing.group, head = first_head + row % packing.group;
        if (packing.is_flush_right) token = (token + lengths.queries) % shape.queries;
        bool counts = packing.is_queries ? lengths.visible(token) > 0 : token < lengths.keys;
        uint64_t in_matrices = ((uint64_t)matrix * rows + row) * WIDTH, of_head = strides.at(sequence, token, head);
        for (int column = threadIdx.x * PACK; column < WIDTH; column += blockDim.x * PACK) {
            work(in_matrices + column, of_head, column, counts, sequence, token, head);
        }
    }
}

extern "C" __global__ void pack(const Real* tensor, Real* matrices, Shape shape, const unsigned* query_lengths,
                                const unsigned* key_lengths, Strides strides, Packing packing) {
    auto work = [=](uint64_t at, uint64_t of_head, int column, bool counts, unsigned, unsigned, unsigned) {
        store(matrices + at, counts ? load_from_head(tensor + of_head, column) : Floats{});
    };
    for_each_pack(shape, query_lengths, key_lengths, strides, packing, work);
}

// With no matrices it writes only the padding's zeros. `log_sums` may be null too.
extern "C" __global__ void unpack(const float* matrices, Real* tensor, float* log_sums, Shape shape,
                                  const unsigned* query_lengths, const unsigned* key_lengths, Strides strides, Packing packing) {
    auto work = [=](uint64_t at, uint64_t of_head, int column, bool counts, unsigned sequence, unsigned token, unsigned head) {
        if (counts && matrices) store_in_head(tensor + of_head, column, load(matrices + at));
        if (counts || token >= (packing.is_queries ? shape.queries : shape.keys)) return;
        store_in_head(tensor + of_head, column, Floats{});
        if (log_sums && column == 0) log_sums[(sequence * shape.heads + head) * shape.queries + token] = 0;
    };
    for_each_pack(shape, query_lengths, key_lengths, strides, packing, work);
}

// Each sequence's lengths, within its capacity.
extern "C" __global__ void settle(int* queries, int* keys, Shape shape, const unsigned* query_lengths, const unsigned* key_lengths) {
    unsigned sequence = blockIdx.x * blockDim.x + threadIdx.x;
    if (sequence >= shape.batch) return;
    Lengths lengths(shape, query_lengths, key_lengths, sequence);
    queries[sequence] = lengths.queries, keys[sequence] = lengths.keys;
}
