// The GPU's side of the kernels in model.rs. A block is a row of the batch unless a kernel says otherwise.

constexpr int CONTEXT = 4, HIDDEN = 32, BYTES = 256, WINDOW = CONTEXT + 1;
constexpr float RATE = 0.1f;

__device__ int embedding(const unsigned char* batch, int row, int place) {
    return (place * BYTES + batch[row * WINDOW + place]) * HIDDEN;
}

extern "C" __global__ void embed(const unsigned char* batch, const float* weights, float* hidden) {
    int row = blockIdx.x, unit = threadIdx.x;
    float sum = 0;
    for (int place = 0; place < CONTEXT; place++) sum += weights[embedding(batch, row, place) + unit];
    hidden[row * HIDDEN + unit] = tanhf(sum);
}

extern "C" __global__ void score(const float* hidden, const float* weights, float* odds) {
    int row = blockIdx.x, byte = threadIdx.x;
    float sum = 0;
    for (int unit = 0; unit < HIDDEN; unit++) sum += hidden[row * HIDDEN + unit] * weights[byte * HIDDEN + unit];
    odds[row * BYTES + byte] = expf(fminf(fmaxf(sum, -60.0f), 60.0f));
}

extern "C" __global__ void blame(const unsigned char* batch, const float* odds, float* errors, float* losses) {
    int row = blockIdx.x, byte = threadIdx.x;
    float total = 0, own = odds[row * BYTES + byte];
#pragma unroll 64
    for (int other = 0; other < BYTES; other++) total += odds[row * BYTES + other];
    bool next = byte == batch[row * WINDOW + CONTEXT];
    errors[row * BYTES + byte] = own / total - next;
    if (next) losses[row] += logf(total) - logf(own);
}

// A block is a byte.
extern "C" __global__ void output_gradients(const float* hidden, const float* errors, float* gradients, unsigned rows) {
    int byte = blockIdx.x, unit = threadIdx.x;
    float sum = 0;
#pragma unroll 32
    for (int row = 0; row < (int)rows; row++) sum += errors[row * BYTES + byte] * hidden[row * HIDDEN + unit];
    gradients[byte * HIDDEN + unit] += sum;
}

extern "C" __global__ void embedding_gradients(
    const unsigned char* batch, const float* hidden, const float* errors, const float* weights, float* gradients) {
    int row = blockIdx.x, unit = threadIdx.x;
    float sum = 0, h = hidden[row * HIDDEN + unit];
#pragma unroll 64
    for (int byte = 0; byte < BYTES; byte++) sum += errors[row * BYTES + byte] * weights[byte * HIDDEN + unit];
    for (int place = 0; place < CONTEXT; place++) atomicAdd(&gradients[embedding(batch, row, place) + unit], sum * (1 - h * h));
}

// A thread is a weight. Both layers fill their blocks exactly.
extern "C" __global__ void update(float* weights, float* gradients, float* squares) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float gradient = gradients[i], square = squares[i] + gradient * gradient;
    weights[i] -= RATE * gradient / sqrtf(square + 1);
    squares[i] = square;
    gradients[i] = 0;
}
