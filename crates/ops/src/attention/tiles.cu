// compile: -D Real=float -D SIZE=33
// compile: -D Real=half -D SIZE=64
// compile: -D Real=nv_bfloat16 -D SIZE=256
#include "attention.h"

// The scores of `rows` rows of each matrix of queries, from `first_matrix` on, against its first `columns` keys.
struct Tile { unsigned first_matrix, first_row, rows, columns; };

// This block's row of the tile. Its threads take turns at its packs.
struct Row {
    int visible;
    unsigned log_sum;
    uint64_t start;

    __device__ Row(const Shape& shape, const unsigned* query_lengths, const unsigned* key_lengths, const Tile& tile) {
        unsigned matrix = tile.first_matrix + blockIdx.y, row = tile.first_row + blockIdx.x, group = shape.heads / shape.key_heads;
        Lengths lengths(shape, query_lengths, key_lengths, matrix / shape.key_heads);
        unsigned query = (row / group + lengths.queries) % shape.queries;
        visible = lengths.visible(query);
        log_sum = (matrix * group + row % group) * shape.queries + query;
        start = ((uint64_t)blockIdx.y * tile.rows + blockIdx.x) * tile.columns;
    }
};

// Weights are stored times this, as a long row's would be subnormal in f16. tiles.rs divides by it again.
constexpr float GAIN = 1 << 14;

#define EACH_PACK(column, end) for (int column = threadIdx.x * PACK; column < (int)(end); column += blockDim.x * PACK)

__device__ inline float total(const Floats& own) {
    float sum = 0;
    EACH(i, PACK) sum += own.items[i];
    return anyaccel::block_sum(sum);
}

// exp(score - offset) for the visible keys, and zero for the rest.
__device__ inline Floats exponentials(const float* scores, int column, int visible, float offset) {
    Floats x = load(scores + column);
    EACH(i, PACK) x.items[i] = expf(x.items[i] - offset);
    if (column + PACK > visible) EACH(i, PACK) x.items[i] = column + i < visible ? x.items[i] : 0;
    return x;
}

extern "C" __global__ void softmax(float* scores, Real* weights, float* log_sums, Shape shape,
                                   const unsigned* query_lengths, const unsigned* key_lengths, Tile tile) {
    Row row(shape, query_lengths, key_lengths, tile);
    scores += row.start, weights += row.start;
    Floats own, sums = {};
    EACH(i, PACK) own.items[i] = -INFINITY;
    EACH_PACK(column, row.visible) {
        Floats x = load(scores + column);
        EACH(i, PACK) own.items[i] = (column + i < row.visible) & (x.items[i] > own.items[i]) ? x.items[i] : own.items[i];
    }
    float most = -INFINITY;
    EACH(i, PACK) most = own.items[i] > most ? own.items[i] : most;
    most = anyaccel::block_max(most);
    EACH_PACK(column, row.visible) {
        Floats x = exponentials(scores, column, row.visible, most);
        EACH(i, PACK) sums.items[i] += x.items[i];
        store(scores + column, x);
    }
    float sum = total(sums), scale = GAIN / sum;
    EACH_PACK(column, tile.columns) {
        Floats x = {};
        if (column < row.visible) {
            x = load(scores + column);
            EACH(i, PACK) x.items[i] *= scale;
        }
        store(weights + column, x);
    }
    if (threadIdx.x == 0) log_sums[row.log_sum] = row.visible ? most + logf(sum) : 0;
}

// From the scores and the weights' gradient, gives the weights and the scores' gradient.
extern "C" __global__ void softmax_backward(float* scores, const float* d_weights, const float* log_sums, Real* weights,
                                            Real* d_scores, Shape shape, const unsigned* query_lengths,
                                            const unsigned* key_lengths, Tile tile) {
    Row row(shape, query_lengths, key_lengths, tile);
    scores += row.start, d_weights += row.start, weights += row.start, d_scores += row.start;
    float log_sum = log_sums[row.log_sum];
    Floats sums = {};
    EACH_PACK(column, row.visible) {
        Floats x = exponentials(scores, column, row.visible, log_sum), d = load(d_weights + column);
        EACH(i, PACK) sums.items[i] += x.items[i] * d.items[i];
        store(scores + column, x);
    }
    float expected = total(sums);
    EACH_PACK(column, tile.columns) {
        Floats x = {}, d = {};
        if (column < row.visible) {
            x = load(scores + column), d = load(d_weights + column);
            EACH(i, PACK) d.items[i] = x.items[i] * (d.items[i] - expected), x.items[i] *= GAIN;
        }
        store(weights + column, x), store(d_scores + column, d);
    }
}
