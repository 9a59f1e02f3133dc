// The GPU's side of the kernels in model.rs. A block is a row of the batch unless a kernel says otherwise.

constexpr int CONTEXT = 4, HIDDEN = 32, BYTES = 256, WINDOW = CONTEXT + 1;
constexpr int PARTS = BYTES / HIDDEN;
constexpr float RATE = 0.1f;

__device__ int embedding(const unsigned char* batch, int row, int place) {
    return (place * BYTES + batch[row * WINDOW + place]) * HIDDEN;
}

// Adds up `value` along a block's y axis, whose PARTS threads have each done a part of a long sum.
__device__ float sum_of_parts(float value) {
    __shared__ float parts[PARTS][HIDDEN];
    parts[threadIdx.y][threadIdx.x] = value;
    __syncthreads();
    float sum = 0;
    for (int part = 0; part < PARTS; part++) sum += parts[part][threadIdx.x];
    return sum;
}

extern "C" __global__ void embed(const unsigned char* batch, const float* weights, float* hidden) {
    int row = blockIdx.x, unit = threadIdx.x;
    float sum = 0;
    for (int place = 0; place < CONTEXT; place++) sum += weights[embedding(batch, row, place) + unit];
    hidden[row * HIDDEN + unit] = tanhf(sum);
}

extern "C" __global__ void score(const float4* hidden, const float4* weights, float* odds) {
    int row = blockIdx.x, byte = threadIdx.x;
    float sum = 0;
    for (int i = 0; i < HIDDEN / 4; i++) {
        float4 h = hidden[row * (HIDDEN / 4) + i], w = weights[byte * (HIDDEN / 4) + i];
        sum += h.x * w.x + h.y * w.y + h.z * w.z + h.w * w.w;
    }
    odds[row * BYTES + byte] = expf(fminf(fmaxf(sum, -60.0f), 60.0f));
}

extern "C" __global__ void blame(const unsigned char* batch, const float* odds, float* errors, float* losses) {
    __shared__ float sums[HIDDEN];
    int row = blockIdx.x, byte = threadIdx.y * HIDDEN + threadIdx.x;
    bool next = byte == batch[row * WINDOW + CONTEXT];
    float total = 0, own = odds[row * BYTES + byte], sum = sum_of_parts(own);
    if (threadIdx.y == 0) sums[threadIdx.x] = sum;
    __syncthreads();
    for (int i = 0; i < HIDDEN; i++) total += sums[i];
    errors[row * BYTES + byte] = own / total - next;
    if (next) losses[row] += logf(total) - logf(own);
}

// A block is a byte.
extern "C" __global__ void output_gradients(const float* hidden, const float* errors, float* gradients, unsigned rows) {
    int byte = blockIdx.x, unit = threadIdx.x;
    float sum = 0;
#pragma unroll 8
    for (int row = threadIdx.y; row < (int)rows; row += PARTS) sum += errors[row * BYTES + byte] * hidden[row * HIDDEN + unit];
    sum = sum_of_parts(sum);
    if (threadIdx.y == 0) atomicAdd(&gradients[byte * HIDDEN + unit], sum);
}

extern "C" __global__ void embedding_gradients(
    const unsigned char* batch, const float* hidden, const float* errors, const float* weights, float* gradients) {
    int row = blockIdx.x, unit = threadIdx.x, part = threadIdx.y;
    float sum = 0, h = hidden[row * HIDDEN + unit];
#pragma unroll
    for (int i = 0; i < BYTES / PARTS; i++) {
        int byte = i * PARTS + part;
        sum += errors[row * BYTES + byte] * weights[byte * HIDDEN + unit];
    }
    sum = sum_of_parts(sum);
    if (part < CONTEXT) atomicAdd(&gradients[embedding(batch, row, part) + unit], sum * (1 - h * h));
}

// A thread is a weight. Both layers fill their blocks exactly.
extern "C" __global__ void update(float* weights, float* gradients, float* squares) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    float gradient = gradients[i], square = squares[i] + gradient * gradient;
    weights[i] -= RATE * gradient / sqrtf(square + 1);
    squares[i] = square;
    gradients[i] = 0;
}
