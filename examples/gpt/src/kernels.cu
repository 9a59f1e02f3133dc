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

// A thread for each element.
__global__ void embed_backward(const unsigned* ids, const float* d_output, float* d_tokens, size_t len) {
    size_t at = own_pack() / PACK;
    if (at < len) atomicAdd(d_tokens + size_t(ids[at / WIDTH]) * WIDTH + at % WIDTH, d_output[at]);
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
    Floats x[PASSES], totals = {}, squares = {};
    EACH_PASS(n, column) {
        Floats old = load(residual + start + column), added = load(branch + start + column);
        EACH(i) totals[i] += x[n][i] = old[i] + added[i];
        store(sum + start + column, x[n]);
    }
    float mean = block_sum(total(totals)) / WIDTH;
    EACH_PASS(n, column) EACH(i) squares[i] += (x[n][i] - mean) * (x[n][i] - mean);
    float scale = rsqrtf(block_sum(total(squares)) / WIDTH + epsilon);
    EACH_PASS(n, column) {
        Floats gain = load(affine + column), y = load(affine + WIDTH + column);
        EACH(i) y[i] += (x[n][i] - mean) * scale * gain[i];
        store(output + start + column, y);
    }
    if (threadIdx.x == 0) moments[blockIdx.x] = {mean, scale};
}

// A block to a band of rows. Adds to the residual stream's gradient. That is also the branch's, which replaces the
// output's in `d`. The partial sums are the gradients of the branch's bias, of the gains and of the biases.
__global__ void __launch_bounds__(THREADS) add_norm_backward(const float* sum, const Moments* moments, const float* affine,
        Real* d, float* d_residual, float* partials, size_t rows, unsigned band) {
    Floats sums[3][PASSES] = {};
    for (size_t row = size_t(blockIdx.x) * band, end = min(row + band, rows); row < end; ++row) {
        size_t start = row * WIDTH;
        Moments moment = moments[row];
        Floats x[PASSES], d_x[PASSES], d_sum[PASSES], totals = {}, along_x = {};
        EACH_PASS(n, column) {
            Floats gain = load(affine + column);
            x[n] = load(sum + start + column), d_x[n] = load(d + start + column), d_sum[n] = load(d_residual + start + column);
            EACH(i) {
                x[n][i] = (x[n][i] - moment.mean) * moment.inverse_deviation;
                sums[1][n][i] += d_x[n][i] * x[n][i], sums[2][n][i] += d_x[n][i];
                totals[i] += d_x[n][i] *= gain[i];
                along_x[i] += d_x[n][i] * x[n][i];
            }
        }
        float2 means = block_reduce(make_float2(total(totals) / WIDTH, total(along_x) / WIDTH),
                                    [](float2 a, float2 b) { return make_float2(a.x + b.x, a.y + b.y); });
        EACH_PASS(n, column) {
            EACH(i) sums[0][n][i] += d_sum[n][i] += (d_x[n][i] - means.x - x[n][i] * means.y) * moment.inverse_deviation;
            store(d_residual + start + column, d_sum[n]);
            store(d + start + column, d_sum[n]);
        }
    }
#pragma unroll
    for (int kind = 0; kind < 3; ++kind) {
        EACH_PASS(n, column) store(partials + (size_t(blockIdx.x) * 3 + kind) * WIDTH + column, sums[kind][n]);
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

// One block. A draw from the softmax of `logits / temperature` is the largest of them after adding Gumbel noise.
__global__ void choose(const Real* logits, const float* uniform, unsigned* token, float temperature, unsigned len) {
    struct Choice { float score; unsigned token; } best = {-INFINITY, 0};
    auto better = [](Choice a, Choice b) { return b.score > a.score || (b.score == a.score && b.token < a.token) ? b : a; };
#pragma unroll 8
    for (unsigned at = threadIdx.x; at < len; at += blockDim.x) {
        float noise = temperature > 0 ? -temperature * logf(-log1pf(-fmaxf(uniform[at], 1e-8f))) : 0;
        best = better(best, {float(logits[at]) + noise, at});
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

__global__ void add_squares(const float* gradients, float* sum, size_t len) {
    Floats squares = {};
    for (size_t at = own_pack(); at < len; at += size_t(gridDim.x) * blockDim.x * PACK) {
        Floats x = load(gradients + at);
        EACH(i) squares[i] += x[i] * x[i];
    }
    float of_block = block_sum(total(squares));
    if (threadIdx.x == 0) atomicAdd(sum, of_block);
}

struct Adam { float beta1, beta2, epsilon, step_size, second_correction, kept, longest_gradient; };

// Clips by the gradient's squared norm, which the host never waits for. `weights` gets the rounded `exact` ones.
__global__ void adamw(const float* gradients, const float* squared_norm, float* exact, float* first, float* second,
                      Real* weights, Adam adam, size_t len) {
    // Half a pack is 16 bytes of floats, so that each of a warp's loads and stores covers whole lines of the cache.
    constexpr int N = (PACK + 1) / 2;
    size_t at = own_pack() / PACK * N;
    if (at >= len) return;
    float clip = fminf(1, adam.longest_gradient / (sqrtf(*squared_norm) + 1e-6f));
    auto g = load<N>(gradients + at), w = load<N>(exact + at), m = load<N>(first + at), v = load<N>(second + at);
    EACH_OF(i, N) {
        g[i] *= clip;
        m[i] = adam.beta1 * m[i] + (1 - adam.beta1) * g[i];
        v[i] = adam.beta2 * v[i] + (1 - adam.beta2) * g[i] * g[i];
        w[i] = adam.kept * w[i] - adam.step_size * m[i] / (sqrtf(v[i] * adam.second_correction) + adam.epsilon);
    }
    store(exact + at, w), store(first + at, m), store(second + at, v), store(weights + at, w);
}
