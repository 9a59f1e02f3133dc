// Each pass as one kernel, on NVIDIA's matrix cores. A block owns a tile of queries or keys, and the tiles of the other kind
// stream past it through shared memory. The heads are aligned, and the scale is positive.
//
// A grid is heads by sequences by tiles. The blocks with the most work go first: those of the last queries and the first keys.
//
// compile: --arch sm_80 -D Real=half -D SIZE=72
// compile: --arch sm_90 --flag cuda=-arch=sm_90a -D Real=nv_bfloat16 -D SIZE=64
#include "warps.h"

constexpr float LOG2_E = 1.4426950409f;

// The product is rounded as the one in the log sum was. Fused with the subtraction, a large score would miss that by far.
__device__ inline float weight(float score, float scale, float log_sum) { return expf(__fmul_rn(score, scale) - log_sum); }

// What the backward pass needs of each query: its softmax's denominator, and the mean gradient of its weights.
struct alignas(8) Summary { float log_sum[TILE], expected[TILE]; };

struct Shared {
    // Two tiles are worked on while the next two arrive.
    Tile streamed[2][2];
    // Each warp touches only its own rows of it.
    Tile scratch;
    Summary summaries[2];
};

__device__ inline Shared& shared() {
    extern __shared__ __align__(1024) Words bytes[];
    return *(Shared*)bytes;
}

struct Layout { Strides queries, keys, values, output; };

// This block's sequence.
struct Sequence {
    Shape shape;
    Layout layout;
    Lengths lengths;

    template <class Element> __device__ Head<Element> whole(Element* tensor, Strides strides, unsigned head, int tokens) const {
        return {tensor + strides.at(blockIdx.y, 0, head), strides.token, 0, tokens};
    }
    __device__ Head<const Real> like_keys(const Real* tensor, Strides strides, unsigned head) const {
        return whole(tensor, strides, head, lengths.keys);
    }
    __device__ Head<const Real> like_queries(const Real* tensor, Strides strides, unsigned head) const {
        return {tensor + strides.at(blockIdx.y, 0, head), strides.token, lengths.first_query, lengths.queries};
    }
    __device__ unsigned log_sum_at(unsigned head, int query) const { return (blockIdx.y * shape.heads + head) * shape.queries + query; }

    // The first query of this block's tile. It is negative if there is none.
    __device__ int own_queries() const { return ((shape.queries + TILE - 1) / TILE - 1 - blockIdx.z) * TILE; }

    // How many keys any of `count` queries sees.
    __device__ int seen_by_any(int first, int count) const {
        return first < lengths.queries ? lengths.visible(min(first + count, lengths.queries) - 1) : 0;
    }

    // The first query that sees a key. For a key that is padding, it is a number beyond every tile of queries.
    __device__ int first_to_see(int key) const {
        return key >= lengths.keys ? lengths.queries + TILE : lengths.is_causal ? max(key + lengths.queries - lengths.keys, 0) : 0;
    }
};

// Streams the keys and values past this block's queries, `CHUNK` at a time. `work` gets the two tiles and a row of them, and a
// function that hides the scores of unseen keys. `prepare` runs once earlier copies have arrived, and may read `streamed[1]`.
template <int CHUNK, class Prepare, class Work>
__device__ inline void stream_keys(const Sequence& sequence, const Real* keys, const Real* values, unsigned head, Prepare prepare, Work work) {
    unsigned key_head = head * sequence.shape.key_heads / sequence.shape.heads;
    auto fetch = [&](unsigned key) {
        auto& tiles = shared().streamed[key / TILE % 2];
        sequence.like_keys(keys, sequence.layout.keys, key_head).fetch(tiles[0], key);
        sequence.like_keys(values, sequence.layout.values, key_head).fetch(tiles[1], key);
    };
    fetch(0);
    int first = sequence.own_queries(), end = sequence.seen_by_any(first, TILE), own_end = sequence.seen_by_any(first + team_row(), TEAM), seen[2];
    EACH(h, 2) seen[h] = sequence.lengths.visible(first + warp_row() + Sums<CHUNK>::row(2 * h));
    finish_copies();
    prepare();
    for (int tile = 0; tile < end; tile += TILE) {
        share_tiles();
        if (tile + TILE < end) fetch(tile + TILE);
#pragma unroll 1
        for (int row = 0, key = tile; row < TILE && key < own_end; row += CHUNK, key += CHUNK) {
            work(shared().streamed[unsigned(tile) / TILE % 2], row, [&](Sums<CHUNK>& scores) {
                if (key + CHUNK <= min(seen[0], seen[1])) return;
                EACH_SUM(n, i, CHUNK) if (8 * n + i % 2 >= seen[i / 2] - key - scores.column(0, 0)) scores.at[n][i] = -INFINITY;
            });
        }
        finish_copies();
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) forward(const Real* queries, const Real* keys, const Real* values, Real* output,
        float* log_sums, Shape shape, const unsigned* query_lengths, const unsigned* key_lengths, Layout layout) {
    Sequence sequence = {shape, layout, Lengths(shape, query_lengths, key_lengths, blockIdx.y)};
    int head = blockIdx.x, first = sequence.own_queries();
    sequence.like_queries(queries, layout.queries, head).fetch(shared().scratch, first);

    Factor<COLUMNS> q;
    Sums<COLUMNS> mixed = {};
    float scale = shape.scale * LOG2_E, most[2] = {LEAST, LEAST}, sum[2] = {};
    auto work = [&](Tile (&tiles)[2], int row, auto hide) {
        Sums<TILE> scores;
        start_product<true>(scores, q, tiles[0], row);
        finish(scores);
        hide(scores);
        float kept[2], own_most[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY}, own_sum[4] = {};
        EACH_SUM(n, i, TILE) own_most[i] = fmaxf(own_most[i], scores.at[n][i]);
        EACH(h, 2) {
            float now = fmaxf(most[h], fmaxf(own_most[2 * h], own_most[2 * h + 1]));
            EACH(i, 2) now = fmaxf(now, __shfl_xor_sync(~0u, now, 1 << i));
            kept[h] = exp2f((most[h] - now) * scale), most[h] = now;
        }
        EACH_SUM(n, i, TILE) own_sum[i] += scores.at[n][i] = exp2f((scores.at[n][i] - most[i / 2]) * scale);
        EACH(h, 2) sum[h] = sum[h] * kept[h] + own_sum[2 * h] + own_sum[2 * h + 1];
        EACH_SUM(n, i, COLUMNS) mixed.at[n][i] *= kept[i / 2];
        start_product<false>(mixed, rounded(scores), tiles[1], row);
        finish(mixed);
    };
    stream_keys<TILE>(sequence, keys, values, head, [&] { q = own_rows(shared().scratch); }, work);

    EACH(h, 2) {
        EACH(i, 2) sum[h] += __shfl_xor_sync(~0u, sum[h], 1 << i);
        unsigned query = first + warp_row() + mixed.row(2 * h);
        float log_sum = sum[h] == 0 ? 0 : __fmul_rn(most[h], shape.scale) + logf(sum[h]);
        if (lane() % 4 == 0 && query < shape.queries) log_sums[sequence.log_sum_at(head, query)] = log_sum;
    }
    EACH_SUM(n, i, COLUMNS) mixed.at[n][i] *= sum[i / 2] == 0 ? 0 : 1 / sum[i / 2];
    sequence.whole(output, layout.output, head, shape.queries).store(mixed, shared().scratch, first);
}

// ---- The backward pass. Blocks of queries and blocks of keys each work out the weights again, so that no two add to one sum.

// How many of the streamed rows the registers have room for.
constexpr int KEY_CHUNK = COLUMNS <= 64 ? 64 : 32, QUERY_CHUNK = COLUMNS <= 64 || HAS_WARPGROUPS ? KEY_CHUNK : 16;

struct Backward : Sequence {
    const Real *queries, *keys, *values, *output, *d_output;
    const float* log_sums;

    // Starts to copy a tile of queries and their outputs' gradients into `tiles`, and their outputs into the scratch tile.
    // It gives the log sum of one of this warp's queries, which for padding makes every weight zero.
    __device__ float fetch_queries(Tile (&tiles)[2], unsigned head, int first) const {
        like_queries(queries, layout.queries, head).fetch(tiles[0], first);
        like_queries(d_output, layout.output, head).fetch(tiles[1], first);
        like_queries(output, layout.output, head).fetch(shared().scratch, first);
        int query = first + warp_row() + lane() % 16;
        return query >= lengths.first_query && query < lengths.queries ? log_sums[log_sum_at(head, query)] : INFINITY;
    }

    // Summarizes this warp's queries, once they have arrived. The mean gradient of a query's weights is the dot product
    // of its output and that output's gradient `d`, and so lies on the diagonal of their matrices' product.
    __device__ void summarize(Summary& summary, const Factor<COLUMNS>& d, float log_sum) const {
        Sums<16> products;
        warp_product<true>(products, d, shared().scratch, warp_row());
        int row = products.row(0), i = row - products.column(0, 0);
        EACH(h, 2) if (i == 0 || i == 1) summary.expected[warp_row() + 8 * h + row] = i ? products.at[h][2 * h + 1] : products.at[h][2 * h];
        if (lane() < 16) summary.log_sum[warp_row() + lane()] = log_sum;
        __syncwarp();
    }

    __device__ void query_gradients(unsigned head, Real* d_queries) const {
        float own_log_sum = fetch_queries(shared().streamed[1], head, own_queries()), log_sum[2], expected[2];
        Factor<COLUMNS> q, d;
        Sums<COLUMNS> d_q = {};
        auto prepare = [&] {
            Summary& summary = shared().summaries[0];
            q = own_rows(shared().streamed[1][0]), d = own_rows(shared().streamed[1][1]);
            summarize(summary, d, own_log_sum);
            EACH(h, 2) log_sum[h] = summary.log_sum[warp_row() + d_q.row(2 * h)], expected[h] = summary.expected[warp_row() + d_q.row(2 * h)];
        };
        auto work = [&](Tile (&tiles)[2], int row, auto hide) {
            Sums<KEY_CHUNK> scores, d_scores;
            start_product<true>(scores, q, tiles[0], row);
            start_product<true>(d_scores, d, tiles[1], row);
            finish(scores, d_scores);
            hide(scores);
            EACH_SUM(n, i, KEY_CHUNK) d_scores.at[n][i] = weight(scores.at[n][i], shape.scale, log_sum[i / 2]) * (d_scores.at[n][i] - expected[i / 2]);
            start_product<false>(d_q, rounded(d_scores), tiles[0], row);
            finish(d_q);
        };
        stream_keys<KEY_CHUNK>(*this, keys, values, head, prepare, work);
        EACH_SUM(n, i, COLUMNS) d_q.at[n][i] *= shape.scale;
        whole(d_queries, layout.queries, head, shape.queries).store(d_q, shared().scratch, own_queries());
    }

    // The queries of each head of the group stream past, from the first one that sees any of this block's keys.
    __device__ void key_gradients(unsigned key_head, Real* d_keys, Real* d_values) const {
        int first = blockIdx.z * TILE, begin = first_to_see(first), own_begin = first_to_see(first + team_row()), seeing[2];
        unsigned group = shape.heads / shape.key_heads, head = key_head * group, end = first < lengths.keys ? head + group : head;
        auto& streamed = shared().streamed;
        like_keys(keys, layout.keys, key_head).fetch(streamed[1][0], first);
        like_keys(values, layout.values, key_head).fetch(streamed[1][1], first);
        float log_sum = fetch_queries(streamed[0], head, begin);
        EACH(h, 2) seeing[h] = first_to_see(first + warp_row() + Sums<QUERY_CHUNK>::row(2 * h));
        finish_copies();

        Factor<COLUMNS> k = own_rows(streamed[1][0]), v = own_rows(streamed[1][1]);
        Sums<COLUMNS> d_k = {}, d_v = {};
        for (int next = begin, side = 0; head < end; side ^= 1) {
            Summary& summary = shared().summaries[side];
            auto& [q, d] = streamed[side];
            summarize(summary, own_rows(d), log_sum);
            share_tiles();
            int query = next;
            next += TILE;
            if (next >= lengths.queries) next = begin, ++head;
            if (head < end) log_sum = fetch_queries(streamed[side ^ 1], head, next);
#pragma unroll 1
            for (int row = 0; row < TILE && query < lengths.queries; row += QUERY_CHUNK, query += QUERY_CHUNK) {
                if (query + QUERY_CHUNK <= own_begin) continue;
                Sums<QUERY_CHUNK> weights, d_scores;
                start_product<true>(weights, k, q, row);
                start_product<true>(d_scores, v, d, row);
                finish(weights, d_scores);
                if (query < seeing[1]) {
                    EACH_SUM(n, i, QUERY_CHUNK) if (8 * n + i % 2 < seeing[i / 2] - query - weights.column(0, 0)) weights.at[n][i] = -INFINITY;
                }
                EACH_SUM(n, i, QUERY_CHUNK) {
                    int column = row + weights.column(n, i);
                    weights.at[n][i] = weight(weights.at[n][i], shape.scale, summary.log_sum[column]);
                    d_scores.at[n][i] = weights.at[n][i] * (d_scores.at[n][i] - summary.expected[column]);
                }
                start_product<false>(d_v, rounded(weights), d, row);
                start_product<false>(d_k, rounded(d_scores), q, row);
                finish(d_v, d_k);
            }
            finish_copies();
        }
        EACH_SUM(n, i, COLUMNS) d_k.at[n][i] *= shape.scale;
        whole(d_keys, layout.keys, key_head, shape.keys).store(d_k, shared().scratch, first);
        whole(d_values, layout.values, key_head, shape.keys).store(d_v, shared().scratch, first);
    }
};

// The grid has the keys' heads and then the queries'. If the gradients are packed, `d_keys` and `d_values` are null.
extern "C" __global__ void __launch_bounds__(THREADS, 2) backward(const Real* queries, const Real* keys, const Real* values,
        const Real* output, const float* log_sums, const Real* d_output, Real* d_queries, Real* d_keys, Real* d_values,
        Shape shape, const unsigned* query_lengths, const unsigned* key_lengths, Layout layout) {
    Backward pass = {{shape, layout, Lengths(shape, query_lengths, key_lengths, blockIdx.y)}, queries, keys, values, output, d_output, log_sums};
    if (blockIdx.x >= shape.key_heads) {
        if (pass.own_queries() >= 0) pass.query_gradients(blockIdx.x - shape.key_heads, d_queries);
    } else if (blockIdx.z * TILE < shape.keys) {
        pass.key_gradients(blockIdx.x, d_keys ? d_keys : d_queries, d_values ? d_values : d_queries);
    }
}
