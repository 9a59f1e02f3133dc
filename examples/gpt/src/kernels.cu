// Everything that is not a matrix product. The host defines:
//   Real       the type of weights and activations; all arithmetic is in float
//   WIDTH      the length of a token's vector
//   CONTEXT    the longest sequence, rounded up to whole packs
//   PACK       how many neighbouring elements a thread moves at once; it divides the length of every row
//   ACTIVATION the function between a block's last two products
//   BAND       how many queries share one product with the keys
#include <anyaccel/reduce.h>
#include <cuda_bf16.h>

using anyaccel::block_max, anyaccel::block_sum, anyaccel::warp_max, anyaccel::warp_size, anyaccel::warp_sum;

// Loops of a fixed length, which keep their arrays in registers.
#define EACH(i) _Pragma("unroll") for (int i = 0; i < PACK; ++i)
// A warp covers a row in passes. In pass `n`, this lane has the pack at `column`.
#define PASSES(length) ((length + warp_size * PACK - 1) / (warp_size * PACK))
#define EACH_PASS(n, column, length, end) \
    _Pragma("unroll") for (int n = 0, column = threadIdx.x * PACK; n < PASSES(length); ++n, column += warp_size * PACK) \
        if (column < (end))

template <class Element> struct alignas(sizeof(Element) * PACK) Pack {
    Element elements[PACK];
    __device__ Element& operator[](int i) { return elements[i]; }
};
typedef Pack<float> Floats;

template <class Element> __device__ Floats load(const Element* from) {
    Pack<Element> pack = *(const Pack<Element>*)from;
    Floats values;
    EACH(i) values[i] = float(pack[i]);
    return values;
}

template <class Element> __device__ void store(Element* to, Floats values) {
    Pack<Element> pack;
    EACH(i) pack[i] = Element(values[i]);
    *(Pack<Element>*)to = pack;
}

// Where this thread's pack starts, when each has one.
__device__ size_t own_pack() { return (size_t(blockIdx.x) * blockDim.x + threadIdx.x) * PACK; }
// This warp's row, when each has one.
__device__ size_t own_row() { return size_t(blockIdx.x) * blockDim.y + threadIdx.y; }

// ---- Embeddings. Row `t * batch + b` belongs to position `t` of sequence `b`.

__global__ void embed(const unsigned* ids, const Real* tokens, const Real* positions, float* of_position, Real* of_token,
                      unsigned batch, size_t len) {
    size_t at = own_pack(), row = at / WIDTH, column = at % WIDTH;
    if (at >= len) return;
    store(of_position + at, load(positions + row / batch * WIDTH + column));
    store(of_token + at, load(tokens + size_t(ids[row]) * WIDTH + column));
}

// A thread for each element of `len`. The table of positions follows that of tokens, at `positions`.
__global__ void embed_backward(const unsigned* ids, const float* d_output, float* d_tables, size_t positions,
                               unsigned batch, size_t len) {
    size_t at = own_pack() / PACK, row = at / WIDTH, column = at % WIDTH;
    if (at >= len) return;
    atomicAdd(d_tables + size_t(ids[row]) * WIDTH + column, d_output[at]);
    atomicAdd(d_tables + positions + row / batch * WIDTH + column, d_output[at]);
}

// ---- Layer normalization, a warp to a row. `affine` holds the gains and then the biases.

struct Moments { float mean, inverse_deviation; };

// Adds a branch to the residual stream, and normalizes the sum.
__global__ void add_norm(const float* residual, const Real* branch, const float* affine, float* sum, Real* output,
                         Moments* moments, float epsilon, size_t rows) {
    size_t row = own_row(), start = row * WIDTH;
    if (row >= rows) return;
    Floats x[PASSES(WIDTH)];
    float total = 0, squares = 0;
    EACH_PASS(n, column, WIDTH, WIDTH) {
        Floats old = load(residual + start + column), added = load(branch + start + column);
        EACH(i) total += x[n][i] = old[i] + added[i];
    }
    float mean = warp_sum(total) / WIDTH;
    EACH_PASS(n, column, WIDTH, WIDTH) EACH(i) squares += (x[n][i] - mean) * (x[n][i] - mean);
    float scale = rsqrtf(warp_sum(squares) / WIDTH + epsilon);
    EACH_PASS(n, column, WIDTH, WIDTH) {
        Floats gain = load(affine + column), y = load(affine + WIDTH + column);
        EACH(i) y[i] += (x[n][i] - mean) * scale * gain[i];
        store(sum + start + column, x[n]);
        store(output + start + column, y);
    }
    if (threadIdx.x == 0) moments[row] = {mean, scale};
}

// Adds to the residual stream's gradient. That is also the branch's, which replaces the output's in `d`.
__global__ void add_norm_backward(const float* sum, const Moments* moments, const float* affine, Real* d,
                                  float* d_residual, size_t rows) {
    size_t row = own_row(), start = row * WIDTH;
    if (row >= rows) return;
    Moments moment = moments[row];
    Floats x[PASSES(WIDTH)], d_x[PASSES(WIDTH)], d_sum[PASSES(WIDTH)];
    float mean = 0, along_x = 0;
    EACH_PASS(n, column, WIDTH, WIDTH) {
        Floats gain = load(affine + column);
        x[n] = load(sum + start + column), d_x[n] = load(d + start + column), d_sum[n] = load(d_residual + start + column);
        EACH(i) {
            x[n][i] = (x[n][i] - moment.mean) * moment.inverse_deviation;
            mean += d_x[n][i] *= gain[i];
            along_x += d_x[n][i] * x[n][i];
        }
    }
    mean = warp_sum(mean) / WIDTH, along_x = warp_sum(along_x) / WIDTH;
    EACH_PASS(n, column, WIDTH, WIDTH) {
        EACH(i) d_sum[n][i] += (d_x[n][i] - mean - x[n][i] * along_x) * moment.inverse_deviation;
        store(d_residual + start + column, d_sum[n]);
        store(d + start + column, d_sum[n]);
    }
}

// ---- Gradients that are sums over all rows. A block's threads are packs across and rows down.

constexpr int ACROSS = 16, DOWN = 16;

// Adds `term(row, column)` over this block's share of the rows to `sums`.
template <class Term> __device__ void add_columns(float* sums, size_t rows, unsigned columns, Term term) {
    __shared__ float partial[DOWN][ACROSS * PACK];
    unsigned first = blockIdx.x * ACROSS * PACK, column = first + threadIdx.x * PACK;
    Floats own = {};
    if (column < columns) {
#pragma unroll 4
        for (size_t row = blockIdx.y * DOWN + threadIdx.y; row < rows; row += gridDim.y * DOWN) {
            Floats values = term(row, column);
            EACH(i) own[i] += values[i];
        }
    }
    EACH(i) partial[threadIdx.y][threadIdx.x * PACK + i] = own[i];
    __syncthreads();
    unsigned thread = threadIdx.y * ACROSS + threadIdx.x;
    if (thread >= ACROSS * PACK || first + thread >= columns) return;
    float total = 0;
    for (int down = 0; down < DOWN; ++down) total += partial[down][thread];
    atomicAdd(sums + first + thread, total);
}

__global__ void bias_backward(const Real* d_output, float* d_bias, size_t rows, unsigned columns) {
    add_columns(d_bias, rows, columns, [=](size_t row, unsigned column) { return load(d_output + row * columns + column); });
}

__global__ void affine_backward(const float* sum, const Moments* moments, const Real* d_output, float* d_affine, size_t rows) {
    add_columns(d_affine, rows, 2 * WIDTH, [=](size_t row, unsigned column) {
        Floats d = load(d_output + row * WIDTH + column % WIDTH);
        if (column >= WIDTH) return d;
        Floats x = load(sum + row * WIDTH + column);
        Moments moment = moments[row];
        EACH(i) d[i] *= (x[i] - moment.mean) * moment.inverse_deviation;
        return d;
    });
}

// ---- Activations. Each gives its value and its slope.

struct Tangent { float value, slope; };

__device__ Tangent gelu_tanh(float x) {
    // (1 + tanh(u)) / 2 is the logistic function of 2u.
    const float a = 1.5957691216f, b = a * 0.044715f;
    float gate = 1 / (1 + expf(-x * (a + b * x * x)));
    return {x * gate, gate + x * gate * (1 - gate) * (a + 3 * b * x * x)};
}

__device__ Tangent gelu(float x) {
    float gate = 0.5f + 0.5f * erff(0.7071067812f * x);
    return {x * gate, gate + x * 0.3989422804f * expf(-0.5f * x * x)};
}

__device__ Tangent relu(float x) { return x <= 0 ? Tangent{0, 0} : Tangent{x, 1}; }

__global__ void activate(const Real* input, Real* output, size_t len) {
    size_t at = own_pack();
    if (at >= len) return;
    Floats x = load(input + at);
    EACH(i) x[i] = ACTIVATION(x[i]).value;
    store(output + at, x);
}

// Turns the output's gradient into the input's, in place.
__global__ void activate_backward(const Real* input, Real* d, size_t len) {
    size_t at = own_pack();
    if (at >= len) return;
    Floats x = load(input + at), d_x = load(d + at);
    EACH(i) d_x[i] *= ACTIVATION(x[i]).slope;
    store(d + at, d_x);
}

// ---- Causal softmax, in place, a warp to a query. Each head has `length` rows of `stride` scores.

// The products read a row up to the end of its band, so keys after the query get zeros up to there.
__device__ int band_end(int query, int stride) { return min((query / BAND + 1) * BAND, stride); }

__global__ void softmax(Real* scores, int length, int stride, size_t rows) {
    if (own_row() >= rows) return;
    int query = own_row() % length;
    Real* row = scores + own_row() * stride;
    Pack<Real> given[PASSES(CONTEXT)];
    Floats x[PASSES(CONTEXT)];
    float most = -INFINITY, total = 0;
    // Loading has a loop of its own, so that no pass waits for the one before.
    EACH_PASS(n, key, CONTEXT, query + 1) given[n] = *(const Pack<Real>*)(row + key);
    EACH_PASS(n, key, CONTEXT, query + 1) {
        EACH(i) most = fmaxf(most, x[n][i] = key + i <= query ? float(given[n][i]) : -INFINITY);
    }
    most = warp_max(most);
    EACH_PASS(n, key, CONTEXT, query + 1) EACH(i) total += x[n][i] = expf(x[n][i] - most);
    float scale = 1 / warp_sum(total);
    EACH_PASS(n, key, CONTEXT, band_end(query, stride)) {
        EACH(i) x[n][i] = key <= query ? x[n][i] * scale : 0;
        store(row + key, x[n]);
    }
}

// Turns the probabilities' gradient into the scores'.
__global__ void softmax_backward(const Real* probabilities, Real* d, int length, int stride, size_t rows) {
    if (own_row() >= rows) return;
    int query = own_row() % length;
    size_t start = own_row() * stride;
    Pack<Real> p[PASSES(CONTEXT)], d_p[PASSES(CONTEXT)];
    float expected = 0;
    EACH_PASS(n, key, CONTEXT, query + 1) {
        p[n] = *(const Pack<Real>*)(probabilities + start + key), d_p[n] = *(const Pack<Real>*)(d + start + key);
    }
    EACH_PASS(n, key, CONTEXT, query + 1) EACH(i) expected += key + i <= query ? float(p[n][i]) * float(d_p[n][i]) : 0;
    expected = warp_sum(expected);
    EACH_PASS(n, key, CONTEXT, band_end(query, stride)) {
        Floats d_score = {};
        EACH(i) if (key + i <= query) d_score[i] = float(p[n][i]) * (float(d_p[n][i]) - expected);
        store(d + start + key, d_score);
    }
}

// ---- The loss and the optimizer

struct Totals { double loss, squared_gradient; };

// A block to a row. Adds the row's loss, times `share`, to the totals, and replaces its logits by their gradient.
__global__ void cross_entropy(Real* logits, const unsigned* targets, Totals* totals, float share, int vocabulary, int stride) {
    Real* row = logits + size_t(blockIdx.x) * stride;
    int target = targets[blockIdx.x];
    float of_target = float(row[target]), own_most = -1e30f, own_total = 0;
    auto pack_at = [=](int column) {
        Floats x = load(row + column);
        EACH(i) if (column + i >= vocabulary) x[i] = -INFINITY;
        return x;
    };
#pragma unroll 4
    for (int column = threadIdx.x * PACK; column < stride; column += blockDim.x * PACK) {
        Floats x = pack_at(column);
        float before = own_most;
        EACH(i) own_most = fmaxf(own_most, x[i]);
        own_total *= expf(before - own_most);
        EACH(i) own_total += expf(x[i] - own_most);
    }
    float most = block_max(own_most), total = block_sum(own_total * expf(own_most - most));
    for (int column = threadIdx.x * PACK; column < stride; column += blockDim.x * PACK) {
        Floats x = pack_at(column);
        EACH(i) x[i] = (expf(x[i] - most) * (1 / total) - (column + i == target)) * share;
        store(row + column, x);
    }
    if (threadIdx.x == 0) atomicAdd(&totals->loss, double(most - of_target + logf(total)) * share);
}

__global__ void add_squares(const float* gradients, Totals* totals, size_t len) {
    float own = 0;
    for (size_t at = own_pack(); at < len; at += size_t(gridDim.x) * blockDim.x * PACK) {
        Floats x = load(gradients + at);
        EACH(i) own += x[i] * x[i];
    }
    own = block_sum(own);
    if (threadIdx.x == 0) atomicAdd(&totals->squared_gradient, double(own));
}

struct Adam { float beta1, beta2, epsilon, step_size, second_correction, kept, longest_gradient; };

// Clips by the norm that is in `totals`, so the host never waits for it. `weights` gets the rounded `exact` ones.
__global__ void adamw(const float* gradients, const Totals* totals, float* exact, float* first, float* second,
                      Real* weights, Adam adam, size_t len) {
    size_t at = own_pack();
    if (at >= len) return;
    float clip = fminf(1, adam.longest_gradient / (sqrtf(float(totals->squared_gradient)) + 1e-6f));
    Floats g = load(gradients + at), w = load(exact + at), m = load(first + at), v = load(second + at);
    EACH(i) {
        g[i] *= clip;
        m[i] = adam.beta1 * m[i] + (1 - adam.beta1) * g[i];
        v[i] = adam.beta2 * v[i] + (1 - adam.beta2) * g[i] * g[i];
        w[i] = adam.kept * w[i] - adam.step_size * m[i] / (sqrtf(v[i] * adam.second_correction) + adam.epsilon);
    }
    store(exact + at, w), store(first + at, m), store(second + at, v), store(weights + at, w);
}
