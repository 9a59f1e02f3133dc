// compile: -D Real=nv_bfloat16 -D Activation=Gelu
// compile: -D Real=float -D Activation=Relu
#include <ops/activation.h>
#include <ops/tiles.h>

// Works in place if `before` is null.
extern "C" __global__ void __launch_bounds__(ops::THREADS) activate(const Real* before, Real* output, uint64_t len) {
    ops::map(before ? before : output, output, len, [](Real x) { return (Real)Activation::apply((float)x); });
}

extern "C" __global__ void __launch_bounds__(ops::THREADS) differentiate(const Real* before, Real* gradients, uint64_t len) {
    ops::map<true>(before, gradients, len, [](Real x, Real gradient) { return (Real)Activation::backward((float)x, (float)gradient); });
}
