// A few queries against many keys, which are read once, where they lie. A team of `LANES` threads takes `ROWS` heads of
// queries that share a key head, and one split of the keys. `combine` then merges the splits.
//
// compile: -D Real=float -D SIZE=33 -D LANES=8 -D ROWS=1
// compile: -D Real=half -D SIZE=64 -D LANES=8 -D ROWS=4
// compile: -D Real=nv_bfloat16 -D SIZE=256 -D LANES=32 -D ROWS=4
// compile: --arch sm_90 -D Real=nv_bfloat16 -D SIZE=128 -D LANES=128 -D ROWS=8
// compile: --arch sm_90 -D Real=half -D SIZE=72 -D LANES=128 -D ROWS=8
#include "attention.h"

// One split's softmax for one query. Its weights are exp(score - most).
struct Partial { float most, sum; };
// Only the kernel for NVIDIA's matrix cores takes this many rows.
#define HAS_MATRIX_CORES (ROWS == 8)
constexpr int WARPS = LANES / 32, STEP = HAS_MATRIX_CORES ? 16 * WARPS : 4;

struct Query {
    unsigned token, head;
    // The end of the keys that it sees within the split, or -1 if there is no such query.
    int end;
    uint64_t partial;
};

// Every team of a sequence takes as many steps, so that a warp stays together.
struct Team {
    Shape shape;
    Lengths lengths;
    unsigned first_row, key_head, split, splits;
    int first, end, steps;

    __device__ Team(const Shape& shape, const unsigned* query_lengths, const unsigned* key_lengths, unsigned splits)
        : shape(shape), lengths(shape, query_lengths, key_lengths, blockIdx.y), splits(splits) {
        unsigned team = blockIdx.x * (blockDim.x / LANES) + threadIdx.x / LANES;
        unsigned tiles = (shape.queries * (shape.heads / shape.key_heads) + ROWS - 1) / ROWS;
        first_row = team % tiles * ROWS, key_head = team / tiles % shape.key_heads, split = team / tiles / shape.key_heads;
        steps = (lengths.keys + splits * STEP - 1) / (splits * STEP);
        first = min(split, splits) * steps * STEP, end = min(first + steps * STEP, lengths.keys);
    }

    __device__ Query query(int row) const {
        unsigned group = shape.heads / shape.key_heads, token = (first_row + row) / group;
        unsigned head = key_head * group + (first_row + row) % group;
        uint64_t partial = (uint64_t)((blockIdx.y * shape.heads + head) * shape.queries + token) * splits + split;
        return {token, head, token < shape.queries && split < splits ? min(lengths.visible(token), end) : -1, partial};
    }
};

#define DECODE_PARAMETERS \
    const Real *__restrict__ queries, const Real *__restrict__ keys, const Real *__restrict__ values, float *__restrict__ sums, \
    Partial *__restrict__ partials, Shape shape, const unsigned *query_lengths, const unsigned *key_lengths, \
    Strides of_queries, Strides of_keys, Strides of_values, unsigned splits

#if !HAS_MATRIX_CORES

// A lane has every `LANES`-th pack of a head.
extern "C" __global__ void __launch_bounds__(128) decode(DECODE_PARAMETERS) {
    constexpr int OWN = (PACKS + LANES - 1) / LANES;
    Team team(shape, query_lengths, key_lengths, splits);
    auto column = [](int n) { return (int)(n * LANES + threadIdx.x % LANES) * PACK; };
    Query query[ROWS];
    Floats q[ROWS][OWN] = {}, mixed[ROWS][OWN] = {};
    Partial partial[ROWS];
    EACH(r, ROWS) {
        query[r] = team.query(r), partial[r] = {LEAST, 0};
        const Real* head = queries + of_queries.at(blockIdx.y, query[r].token, query[r].head);
        if (query[r].end > 0) EACH(n, OWN) q[r][n] = load_from_head(head, column(n));
    }
    for (int key = team.first; key < team.first + team.steps * STEP; key += STEP) {
        Floats k[STEP][OWN], v[STEP][OWN];
        EACH(j, STEP) EACH(n, OWN) {
            bool counts = key + j < team.end;
            k[j][n] = counts ? load_from_head(keys + of_keys.at(blockIdx.y, key + j, team.key_head), column(n)) : Floats{};
            v[j][n] = counts ? load_from_head(values + of_values.at(blockIdx.y, key + j, team.key_head), column(n)) : Floats{};
        }
        EACH(r, ROWS) {
            float score[STEP], before = partial[r].most;
            EACH(j, STEP) {
                Floats terms = {};
                EACH(n, OWN) EACH(i, PACK) terms.items[i] += q[r][n].items[i] * k[j][n].items[i];
                float dot = 0;
                EACH(i, PACK) dot += terms.items[i];
                for (int apart = LANES / 2; apart > 0; apart /= 2) dot += __shfl_xor_sync(anyaccel::all_lanes, dot, apart);
                score[j] = key + j < query[r].end ? dot * shape.scale : -INFINITY;
                partial[r].most = score[j] > partial[r].most ? score[j] : partial[r].most;
            }
            float kept = expf(before - partial[r].most);
            partial[r].sum *= kept;
            EACH(j, STEP) partial[r].sum += score[j] = expf(score[j] - partial[r].most);
            EACH(n, OWN) EACH(i, PACK) {
                float sum = mixed[r][n].items[i] * kept;
                EACH(j, STEP) sum += score[j] * v[j][n].items[i];
                mixed[r][n].items[i] = sum;
            }
        }
    }
    EACH(r, ROWS) {
        if (query[r].end < 0) continue;
        EACH(n, OWN) if (column(n) < WIDTH) store(sums + query[r].partial * WIDTH + column(n), mixed[r][n]);
        if (threadIdx.x % LANES == 0) partials[query[r].partial] = partial[r];
    }
}

#else

#include "matrix_cores.h"

// The heads are aligned, and whole packs.
__device__ inline Words load_words(const Real* head, int column, bool counts) {
    return counts && column < SIZE ? *(const Words*)(head + column) : Words{};
}

// As the header's, for the upper 8 rows alone.
__device__ inline void multiply(float (&sums)[2], unsigned left, unsigned right, unsigned b0, unsigned b1) {
    float all[4] = {sums[0], sums[1]};
    multiply(all, Words{left, 0, right, 0}, b0, b1);
    sums[0] = all[0], sums[1] = all[1];
}

// A team is a block, whose warps take turns at 16 keys. The order of a sum's terms and of the output's columns is free, so
// each lane loads whole packs straight into the places that `multiply` wants, and no key passes through shared memory.
extern "C" __global__ void __launch_bounds__(LANES) decode(DECODE_PARAMETERS) {
    constexpr int KEY_PACKS = (PACKS + 3) / 4, VALUE_PACKS = (PACKS + 7) / 8;
    Team team(shape, query_lengths, key_lengths, splits);
    int warp = threadIdx.x / 32, row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    Query query = team.query(row);
    // Two neighbouring packs where there are enough, so that each load asks for whole lines of the cache.
    auto key_column = [=](int n) { return (KEY_PACKS % 2 ? 4 * n + quarter : n / 2 * 8 + 2 * quarter + n % 2) * PACK; };
    Words q[KEY_PACKS];
    EACH(n, KEY_PACKS) q[n] = load_words(queries + of_queries.at(blockIdx.y, query.token, query.head), key_column(n), query.end > 0);
    float mixed[VALUE_PACKS][PACK][2] = {}, most = LEAST, sum = 0;
    for (int first = team.first + 16 * warp; first < team.end; first += STEP) {
        auto own_key = [=](int j) { return first + 2 * quarter + j % 2 + j / 2 * 8; };
        Words k[2][KEY_PACKS], v[4][VALUE_PACKS];
        EACH(h, 2) EACH(n, KEY_PACKS) {
            int key = first + 8 * h + row;
            k[h][n] = load_words(keys + of_keys.at(blockIdx.y, key, team.key_head), key_column(n), key < team.end);
        }
        EACH(j, 4) EACH(n, VALUE_PACKS) {
            v[j][n] = load_words(values + of_values.at(blockIdx.y, own_key(j), team.key_head), (8 * n + row) * PACK, own_key(j) < team.end);
        }

        float score[2][2] = {}, before = most;
        EACH(n, KEY_PACKS) EACH(h, 2) EACH(i, 2) {
            multiply(score[h], q[n].items[2 * i], q[n].items[2 * i + 1], k[h][n].items[2 * i], k[h][n].items[2 * i + 1]);
        }
        EACH(j, 4) {
            float& own = score[j / 2][j % 2];
            own = own_key(j) < query.end ? own * shape.scale : -INFINITY;
            most = fmaxf(most, own);
        }
        EACH(i, 2) most = fmaxf(most, __shfl_xor_sync(~0u, most, 1 << i));
        float kept = expf(before - most);
        sum *= kept;
        Pair weights[2];
        EACH(j, 4) {
            float weight = expf(score[j / 2][j % 2] - most);
            sum += weight, weights[j / 2].items[j % 2] = Real(weight);
        }
        EACH(n, VALUE_PACKS) EACH(i, PACK) {
            auto of_keys = [&](int j) { return __byte_perm(v[j][n].items[i / 2], v[j + 1][n].items[i / 2], i % 2 ? 0x7632 : 0x5410); };
            mixed[n][i][0] *= kept, mixed[n][i][1] *= kept;
            multiply(mixed[n][i], same_bits<unsigned>(weights[0]), same_bits<unsigned>(weights[1]), of_keys(0), of_keys(2));
        }
    }
    EACH(i, 2) sum += __shfl_xor_sync(~0u, sum, 1 << i);

    // The warps' results are brought to one scale, and added.
    __shared__ Partial of_warp[WARPS][ROWS];
    __shared__ Floats packs[WARPS][ROWS][PACKS + 1];
    if (quarter == 0) of_warp[warp][row] = {most, sum};
    __syncthreads();
    Partial whole = {LEAST, 0};
    EACH(w, WARPS) whole.most = fmaxf(whole.most, of_warp[w][row].most);
    EACH(w, WARPS) whole.sum += of_warp[w][row].sum * expf(of_warp[w][row].most - whole.most);
    float weight = expf(most - whole.most);
    EACH(n, VALUE_PACKS) EACH(side, 2) {
        Floats pack;
        EACH(i, PACK) pack.items[i] = mixed[n][i][side] * weight;
        if (int at = 8 * n + 2 * quarter + side; at < PACKS && query.end >= 0) packs[warp][row][at] = pack;
    }
    __syncthreads();
    if (query.end < 0) return;
    for (int at = 4 * warp + quarter; at < PACKS; at += 4 * WARPS) {
        Floats total = {};
        EACH(w, WARPS) EACH(i, PACK) total.items[i] += packs[w][row][at].items[i];
        store(sums + query.partial * WIDTH + at * PACK, total);
    }
    if (warp == 0 && quarter == 0) partials[query.partial] = whole;
}

#endif

// Each pack of each head of the output has `lanes` threads, which take turns at its splits. That is a power of two, and at most a warp.
extern "C" __global__ void combine(const float* __restrict__ sums, const Partial* __restrict__ partials, Real* output,
                                   float* log_sums, Shape shape, Strides of_output, unsigned splits, unsigned lanes) {
    uint64_t pack = (uint64_t)blockIdx.x * (blockDim.x / lanes) + threadIdx.x / lanes;
    unsigned row = pack / PACKS, column = pack % PACKS * PACK, lane = threadIdx.x % lanes;
    bool exists = row < shape.batch * shape.heads * shape.queries;
    float own_most = LEAST, sum = 0;
    Floats mixed = {};
#pragma unroll 4
    for (unsigned split = lane; exists && split < splits; split += lanes) {
        uint64_t at = (uint64_t)row * splits + split;
        Partial partial = partials[at];
        Floats x = load(sums + at * WIDTH + column);
        float before = own_most;
        own_most = fmaxf(own_most, partial.most);
        float kept = expf(before - own_most), weight = expf(partial.most - own_most);
        sum = sum * kept + partial.sum * weight;
        EACH(i, PACK) mixed.items[i] = mixed.items[i] * kept + x.items[i] * weight;
    }
    float most = own_most;
    for (int apart = lanes / 2; apart > 0; apart /= 2) most = fmaxf(most, __shfl_xor_sync(anyaccel::all_lanes, most, apart));
    float weight = expf(own_most - most);
    sum *= weight;
    EACH(i, PACK) mixed.items[i] *= weight;
    for (int apart = lanes / 2; apart > 0; apart /= 2) {
        sum += __shfl_xor_sync(anyaccel::all_lanes, sum, apart);
        EACH(i, PACK) mixed.items[i] += __shfl_xor_sync(anyaccel::all_lanes, mixed.items[i], apart);
    }
    if (!exists || lane != 0) return;
    EACH(i, PACK) mixed.items[i] = sum == 0 ? 0 : mixed.items[i] / sum;
    unsigned head = row / shape.queries;
    store_in_head(output + of_output.at(head / shape.heads, row % shape.queries, head % shape.heads), column, mixed);
    if (column == 0) log_sums[row] = sum == 0 ? 0 : most + logf(sum);
}
