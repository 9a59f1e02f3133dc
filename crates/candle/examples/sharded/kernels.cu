__device__ float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

extern "C" __global__ void gate(const float* a, const float* b, float* y, size_t len) {
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) y[i] = a[i] * sigmoid(a[i]) * b[i];
}

extern "C" __global__ void gate_backward(const float* a, const float* b, const float* dy, float* da, float* db,
                                         size_t len) {
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= len) return;
    float s = sigmoid(a[i]);
    da[i] = dy[i] * b[i] * s * (1.0f + a[i] * (1.0f - s));
    db[i] = dy[i] * a[i] * s;
}

extern "C" __global__ void adam(const float* weights, const float* gradients, float* mean, float* square,
                                float* updated, float rate, int step, size_t len) {
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    if (i >= len) return;
    mean[i] = 0.9f * mean[i] + 0.1f * gradients[i];
    square[i] = 0.999f * square[i] + 0.001f * gradients[i] * gradients[i];
    float spread = sqrtf(square[i] / (1.0f - powf(0.999f, (float)step))) + 1e-8f;
    updated[i] = weights[i] - rate * mean[i] / (1.0f - powf(0.9f, (float)step)) / spread;
}
