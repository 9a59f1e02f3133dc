// Everything that is neither a linear layer nor attention. The host defines:
//   Real       the type of weights and activations; all arithmetic is in float
//   WIDTH      the length of a token's vector
//   PACK       how many neighbouring elements a thread moves at once; it divides the length of every row
//   THREADS    how many threads share a token's vector in a norm
#include <anyaccel/reduce.h>
#include <cuda_bf16.h>
#include <type_traits>

using anyaccel::block_max, anyaccel::block_reduce, anyaccel::block_sum;

// Loops of a fixed length, which keep their arrays in registers.
#define EACH_OF(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)
#define EACH(i) EACH_OF(i, PACK)
// A block covers a vector in passes. In pass `n`, this thread has the pack at `column`.
constexpr int PASSES = (WIDTH + THREADS * PACK - 1) / (THREADS * PACK);
#define EACH_PASS(n, column) \
    _Pragma("unroll 4") for (int n = 0, column = threadIdx.x * PACK; n < PASSES; ++n, column += THREADS * PACK) \
        if (WIDTH % (THREADS * PACK) == 0 || column < WIDTH)

template <class Element, int N = PACK> struct alignas(sizeof(Element) * N) Pack {
    Element elements[N];
    __device__ Element& operator[](int i) { return elements[i]; }
    __device__ Pack operator+(Pack other) const {
        EACH_OF(i, N) other[i] += elements[i];
        return other;
    }
};
typedef Pack<float> Floats;

template <int N = PACK, class Element> __device__ Pack<float, N> load(const Element* from) {
    auto pack = *(const Pack<Element, N>*)from;
    Pack<float, N> values;
    EACH_OF(i, N) values[i] = float(pack[i]);
    return values;
}

template <class Element, int N> __device__ void store(Element* to, Pack<float, N> values) {
    Pack<Element, N> pack;
    EACH_OF(i, N) pack[i] = Element(values[i]);
    *(Pack<Element, N>*)to = pack;
}

__device__ float total(Floats values) {
    float sum = 0;
    EACH(i) sum += values[i];
    return sum;
}

// Where this thread's pack starts, when each has one.
__device__ size_t own_pack() { return (size_t(blockIdx.x) * blockDim.x + threadIdx.x) * PACK; }

// ---- Embeddings. The rows are sequences of `length` tokens.

// With a cache, they are the last tokens of a text of `*end`.
__global__ void embed(const unsigned* ids, const Real* tokens, const Real* positions, const unsigned* end,
                      float* of_position, Real* of_token, unsigned length, size_t len) {
    size_t at = own_pack(), row = at / WIDTH, column = at % WIDTH;
    if (at >= len) return;
    size_t position = unsigned(row) % length + (end ? *end - length : 0);
    store(of_position + at, load(positions + position * WIDTH + column));
    store(of_token + at, load(tokens + size_t(ids[row]) * WIDTH + column));
}

// A thread for each of the `len` elements of a sequence, in all sequences, which have `end` together.
__global__ void embed_backward(const unsigned* ids, const float* d_output, float* d_tokens, float* d_positions, size_t len, size_t end) {
    size_t own = own_pack() / PACK;
    if (own >= len) return;
    float sum = 0;
    for (size_t at = own; at < end; at += len) {
        atomicAdd(d_tokens + size_t(ids[at / WIDTH]) * WIDTH + at % WIDTH, d_output[at]);
        sum += d_output[at];
    }
    d_positions[own] = sum;
}

// Puts the queries, keys and values of the last tokens of a text of `*end` into the cache.
__global__ void remember(const Real* qkv, const unsigned* end, Real* cache, size_t len) {
    size_t at = own_pack();
    if (at < len) store(cache + size_t(*end) * 3 * WIDTH - len + at, load(qkv + at));
}

// Adds the last `len` of `columns` columns to `sums`. A thread has one column of a band of 32 rows.
__global__ void add_rows(const float* matrix, float* sums, size_t rows, size_t columns, size_t len) {
    size_t column = own_pack() / PACK, first = size_t(blockIdx.y) * 32, end = min(first + 32, rows);
    if (column >= len) return;
    float total = 0;
#pragma unroll 8
    for (size_t row = first; row < end; ++row) total += matrix[(row + 1) * columns - len + column];
    atomicAdd(sums + column, total);
}

// ---- Layer normalization. `affine` holds the gains and then the biases.

struct Moments { float mean, inverse_deviation; };

// A block to a row. Adds a branch to the residual stream, and normalizes the sum.
__global__ void add_norm(const float* residual, const Real* branch, const float* affine, float* sum, Real* output,
                         Moments* moments, float epsilon) {
    size_t start = size_t(blockIdx.x) * WIDTH;
    Floats x[PASSES], gain[PASSES], y[PASSES], totals = {}, squares = {};
    EACH_PASS(n, column) {
        Floats old = load(residual + start + column), added = load(branch + start + column);
        gain[n] = load(affine + column), y[n] = load(affine + WIDTH + column);
        EACH(i) totals[i] += x[n][i] = old[i] + added[i];
        store(sum + start + column, x[n]);
    }
    float mean = block_sum(total(totals)) / WIDTH;
    EACH_PASS(n, column) EACH(i) squares[i] += (x[n][i] - mean) * (x[n][i] - mean);
    float scale = rsqrtf(block_sum(total(squares)) / WIDTH + epsilon);
    EACH_PASS(n, column) {
        EACH(i) y[n][i] += (x[n][i] - mean) * scale * gain[n][i];
        store(output + start + column, y[n]);
    }
    if (threadIdx.x == 0) moments[blockIdx.x] = {mean, scale};
}

// A block to a band of rows. Adds to the residual stream's gradient, which is also the branch's. The partial sums are
// the gradients of the branch's bias, of the gains and of the biases, and those of the next band are `apart` further.
__global__ void __launch_bounds__(THREADS) add_norm_backward(const float* sum, const Moments* moments, const float* affine,
        const Real* d, Real* d_branch, float* d_residual, float* partials, size_t apart, size_t rows, unsigned band) {
    // Rows that are in flight together, where the registers have room.
    constexpr int ROWS = PACK > 1 && PASSES == 1 ? 2 : 1;
    Floats sums[3][PASSES] = {};
    for (size_t first = size_t(blockIdx.x) * band, end = min(first + band, rows); first < end; first += ROWS) {
        Floats x[ROWS][PASSES], d_x[ROWS][PASSES], d_sum[ROWS][PASSES];
        Moments moment[ROWS];
        Pack<float, 2 * ROWS> means;
        EACH_OF(r, ROWS) {
            size_t row = min(first + r, end - 1), start = row * WIDTH;
            Floats totals = {}, along_x = {};
            moment[r] = moments[row];
            EACH_PASS(n, column) {
                Floats gain = load(affine + column);
                x[r][n] = load(sum + start + column), d_x[r][n] = load(d + start + column);
                d_sum[r][n] = load(d_residual + start + column);
                EACH(i) {
                    float normal = x[r][n][i] = (x[r][n][i] - moment[r].mean) * moment[r].inverse_deviation;
                    float d_output = first + r < end ? d_x[r][n][i] : 0;
                    sums[1][n][i] += d_output * normal, sums[2][n][i] += d_output;
                    totals[i] += d_x[r][n][i] *= gain[i];
                    along_x[i] += d_x[r][n][i] * normal;
                }
            }
            means[r] = total(totals) / WIDTH, means[ROWS + r] = total(along_x) / WIDTH;
        }
        means = block_sum(means);
        EACH_OF(r, ROWS) if (first + r < end) EACH_PASS(n, column) {
            EACH(i) {
                d_sum[r][n][i] += (d_x[r][n][i] - means[r] - x[r][n][i] * means[ROWS + r]) * moment[r].inverse_deviation;
                sums[0][n][i] += d_sum[r][n][i];
            }
            store(d_residual + (first + r) * WIDTH + column, d_sum[r][n]);
            store(d_branch + (first + r) * WIDTH + column, d_sum[r][n]);
        }
    }
#pragma unroll
    for (int kind = 0; kind < 3; ++kind) {
        EACH_PASS(n, column) store(partials + blockIdx.x * apart + kind * WIDTH + column, sums[kind][n]);
    }
}

// ---- The loss, the choice of a token, and the optimizer

#define EACH_HELD(n, column) _Pragma("unroll") for (int n = 0, column = first; n < HELD; ++n, column += apart) if (column < stride)

// A block to a row. Gives the row's loss, and replaces its logits by their gradient times `share`.
__global__ void __launch_bounds__(1024) cross_entropy(Real* logits, const unsigned* targets, float* losses, float share,
                                                      int vocabulary, int stride) {
    Real* row = logits + size_t(blockIdx.x) * stride;
    int target = targets[blockIdx.x];
    float of_target = float(row[target]), own_most = -1e30f;
    // A thread holds as many packs as fit in its registers. If that is its whole share, the row is read only once.
    constexpr int HELD = 14 / sizeof(Real);
    // As whole words, since an element of 16 bits would take a register to itself.
    typedef std::conditional_t<PACK == 1, Real, unsigned> Word;
    struct alignas(Pack<Real>) Words { Word words[sizeof(Pack<Real>) / sizeof(Word)]; } held[HELD];
    auto logits_of = [&](int n) {
        Pack<Real> pack;
        memcpy(&pack, &held[n], sizeof pack);
        return load(pack.elements);
    };
    int apart = blockDim.x * PACK, own = threadIdx.x * PACK;
    auto fetch = [&](int first) { EACH_HELD(n, column) held[n] = *(const Words*)(row + column); };
    for (int column = own + max(vocabulary - own, 0) / apart * apart; column < stride; column += apart) {
        if (column + PACK > vocabulary) EACH(i) if (column + i >= vocabulary) row[column + i] = Real(-INFINITY);
    }
    Floats sums = {};
    for (int first = own; first < stride; first += HELD * apart) {
        fetch(first);
        EACH_HELD(n, column) {
            Floats x = logits_of(n);
            float before = own_most;
            EACH(i) own_most = x[i] > own_most ? x[i] : own_most;
            float kept = own_most > before ? expf(before - own_most) : 1;
            EACH(i) sums[i] = sums[i] * kept + expf(x[i] - own_most);
        }
    }
    float most = block_max(own_most), log_sum = most + logf(block_sum(total(sums) * expf(own_most - most)));
    for (int first = own; first < stride; first += HELD * apart) {
        if (stride > HELD * apart) fetch(first);
        EACH_HELD(n, column) {
            Floats d = logits_of(n);
            EACH(i) d[i] = expf(d[i] - log_sum) * share;
            store(row + column, d);
        }
    }
    if (target / PACK % blockDim.x == threadIdx.x) row[target] = Real((expf(of_target - log_sum) - 1) * share);
    if (threadIdx.x == 0) losses[blockIdx.x] = log_sum - of_target;
}

// A draw from the softmax of `logits / temperature` is the largest of them after adding Gumbel noise. `scores` holds
// uniform numbers at first.
__global__ void add_noise(const Real* logits, float* scores, float temperature, size_t len) {
    size_t at = own_pack() / PACK;
    if (at < len) scores[at] = float(logits[at]) - temperature * logf(-log1pf(-fmaxf(scores[at], 1e-8f)));
}

// One block.
__global__ void choose(const float* scores, unsigned* token, unsigned len) {
    struct Choice { float score; unsigned token; } best = {-INFINITY, 0};
    auto better = [](Choice a, Choice b) { return b.score > a.score || (b.score == a.score && b.token < a.token) ? b : a; };
    for (unsigned first = threadIdx.x; first < len; first += 32 * blockDim.x) {
        Choice next[32];
        EACH_OF(n, 32) next[n].token = min(first + n * blockDim.x, len - 1), next[n].score = scores[next[n].token];
        EACH_OF(n, 32) best = better(best, next[n]);
    }
    best = block_reduce(best, better);
    if (threadIdx.x == 0) *token = best.token;
}

// One block. Adds the losses, times `share`, to `sum`.
__global__ void add_losses(const float* losses, float* sum, float share, size_t len) {
    float own = 0;
    for (size_t at = threadIdx.x; at < len; at += blockDim.x) own += losses[at];
    own = block_sum(own);
    if (threadIdx.x == 0) *sum += own * share;
}

// From the end, so that the start is still in the cache for `adamw`.
__global__ void add_squares(const float* gradients, float* sum, size_t len) {
    Floats squares = {};
    for (size_t at = own_pack(); at < len; at += size_t(gridDim.x) * blockDim.x * PACK) {
        Floats x = load(gradients + len - PACK - at);
        EACH(i) squares[i] += x[i] * x[i];
    }
    float of_block = block_sum(total(squares));
    if (threadIdx.x == 0) atomicAdd(sum, of_block);
}

// The optimizer's weights are floats, of which `weights` has the upper halves, rounded, and `rests` the lower ones.
// A weight that is a float itself has no rest.
constexpr bool HAS_RESTS = sizeof(Real) < sizeof(float);
// Half a pack is 16 bytes of floats, so that each of a warp's loads and stores covers whole lines of the cache.
constexpr int HALF = (PACK + 1) / 2;

__device__ Pack<float, HALF> load_exact(const Real* weights, const short* rests, size_t at) {
    auto w = load<HALF>(weights + at);
    if constexpr (HAS_RESTS) {
        auto rest = *(const Pack<short, HALF>*)(rests + at);
        EACH_OF(i, HALF) w[i] = __uint_as_float(__float_as_uint(w[i]) + rest[i]);
    }
    return w;
}

__global__ void join(const Real* weights, const short* rests, float* exact, size_t len) {
    size_t at = own_pack() / PACK * HALF;
    if (at < len) store(exact + at, load_exact(weights, rests, at));
}

constexpr float BETA1 = 0.9, BETA2 = 0.95, EPSILON = 1e-8, DECAY = 0.1, LONGEST_GRADIENT = 1;
// The learning rate rises over this many steps, and then stays.
constexpr float WARM_UP = 20;

// Works out an update's numbers, so that the host never waits for the gradient's norm. Steps count from 1.
__global__ void plan_update(const float* squared_norm, float* due, float learning_rate, float step) {
    float rate = learning_rate * fminf(step, WARM_UP) / WARM_UP;
    due[0] = fminf(1, LONGEST_GRADIENT / (sqrtf(*squared_norm) + 1e-6f));
    due[1] = rate / (1 - powf(BETA1, step)), due[2] = 1 / (1 - powf(BETA2, step)), due[3] = 1 - rate * DECAY;
}

// Does nothing if `due` is zeros. With these bounds, a full block takes most of a processor's registers, and so shares it with no product.
__global__ void __launch_bounds__(1024, 1) adamw(const float* gradients, const float* due, Real* weights, short* rests,
        float* first, float* second, size_t undecayed, size_t len) {
    float clip = due[0], step_size = due[1], second_correction = due[2], after_decay = due[3];
    if (second_correction == 0) return;
    for (size_t at = own_pack() / PACK * HALF; at < len; at += size_t(gridDim.x) * blockDim.x * HALF) {
        float kept = at < undecayed ? 1 : after_decay;
        auto g = load<HALF>(gradients + at), w = load_exact(weights, rests, at), m = load<HALF>(first + at), v = load<HALF>(second + at);
        Pack<short, HALF> rest;
        EACH_OF(i, HALF) {
            g[i] *= clip;
            m[i] = BETA1 * m[i] + (1 - BETA1) * g[i];
            v[i] = BETA2 * v[i] + (1 - BETA2) * g[i] * g[i];
            w[i] = kept * w[i] - step_size * m[i] / (sqrtf(v[i] * second_correction) + EPSILON);
            rest[i] = __float_as_uint(w[i]);
            if constexpr (HAS_RESTS) w[i] = __uint_as_float(__float_as_uint(w[i]) - rest[i]);
        }
        if constexpr (HAS_RESTS) *(Pack<short, HALF>*)(rests + at) = rest;
        store(weights + at, w), store(first + at, m), store(second + at, v);
    }
}
