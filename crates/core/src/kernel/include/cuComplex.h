// CUDA's complex numbers for ROCm and the CPU.
#pragma once
#include <anyaccel/libc.h>

typedef float2 cuFloatComplex, cuComplex;
typedef double2 cuDoubleComplex;

#define ANYACCEL_COMPLEX(Complex, Real, f) \
    __device__ inline Complex make_##Complex(Real real, Real imaginary) { return {real, imaginary}; } \
    __device__ inline Real cuCreal##f(Complex a) { return a.x; } \
    __device__ inline Real cuCimag##f(Complex a) { return a.y; } \
    __device__ inline Real cuCabs##f(Complex a) { return hypot##f(a.x, a.y); } \
    __device__ inline Complex cuConj##f(Complex a) { return {a.x, -a.y}; } \
    __device__ inline Complex cuCadd##f(Complex a, Complex b) { return {a.x + b.x, a.y + b.y}; } \
    __device__ inline Complex cuCsub##f(Complex a, Complex b) { return {a.x - b.x, a.y - b.y}; } \
    __device__ inline Complex cuCmul##f(Complex a, Complex b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; } \
    __device__ inline Complex cuCfma##f(Complex a, Complex b, Complex c) { return cuCadd##f(cuCmul##f(a, b), c); } \
    /* Both are scaled first, so that the divisor's square stays in range. */ \
    __device__ inline Complex cuCdiv##f(Complex a, Complex b) { \
        Real size = fabs(b.x) + fabs(b.y); \
        a = {a.x / size, a.y / size}, b = {b.x / size, b.y / size}; \
        Complex product = cuCmul##f(a, cuConj##f(b)); \
        Real square = b.x * b.x + b.y * b.y; \
        return {product.x / square, product.y / square}; \
    }
ANYACCEL_COMPLEX(cuFloatComplex, float, f)
ANYACCEL_COMPLEX(cuDoubleComplex, double, )
#undef ANYACCEL_COMPLEX

__device__ inline cuComplex make_cuComplex(float real, float imaginary) { return {real, imaginary}; }
__device__ inline cuDoubleComplex cuComplexFloatToDouble(cuFloatComplex a) { return {a.x, a.y}; }
__device__ inline cuFloatComplex cuComplexDoubleToFloat(cuDoubleComplex a) { return {(float)a.x, (float)a.y}; }
