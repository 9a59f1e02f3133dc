// compile: -D Real=nv_bfloat16 -D Activation=Gelu
// compile: -D Real=float -D Activation=Relu
#include <ops/tiles.h>

struct Relu {
    static __device__ float apply(float x) { return x < 0 ? 0 : x; }
    static __device__ float backward(float x, float gradient) { return x > 0 ? gradient : 0; }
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

// Works in place if `before` is null.
extern "C" __global__ void __launch_bounds__(ops::THREADS) activate(const Real* before, Real* output, uint64_t len) {
    ops::map(before ? before : output, output, len, [](Real x) { return (Real)Activation::apply((float)x); });
}

extern "C" __global__ void __launch_bounds__(ops::THREADS) differentiate(const Real* before, Real* gradients, uint64_t len) {
    ops::map<true>(before, gradients, len, [](Real x, Real gradient) { return (Real)Activation::backward((float)x, (float)gradient); });
}
