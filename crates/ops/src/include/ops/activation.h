// The functions that `Activation` names, and the gradients through them.
#pragma once

struct Identity {
    static __device__ float apply(float x) { return x; }
};

struct Relu {
    static __device__ float apply(float x) { return x < 0 ? 0 : x; }
    static __device__ float backward(float x, float gradient) { return x <= 0 ? 0 : gradient; }
};

// (1 + tanh(u)) / 2 is the logistic function of 2u, which is x · (A + B · x²).
struct Gelu {
    static constexpr float A = 1.5957691216f, B = A * 0.044715f;
    static __device__ float gate(float x) { return __fdividef(1, 1 + __expf(-x * (A + B * x * x))); }
    static __device__ float apply(float x) { return x * gate(x); }
    static __device__ float backward(float x, float gradient) {
        float open = gate(x);
        return gradient * (open + x * open * (1 - open) * (A + 3 * B * x * x));
    }
};

struct GeluErf {
    static __device__ float gate(float x) { return 0.5f + 0.5f * erff(0.7071067812f * x); }
    static __device__ float apply(float x) { return x * gate(x); }
    static __device__ float backward(float x, float gradient) {
        return gradient * (gate(x) + x * 0.3989422804f * __expf(-0.5f * x * x));
    }
};
