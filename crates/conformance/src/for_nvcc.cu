// As source for nvcc is written: it leaves out the headers that nvcc includes, asks for the card and the toolkit, and
// defines what CUDA lacks. A CHECK that fails reports its line.
#include <cuda_fp16.h>

#define CHECK(...) ((__VA_ARGS__) ? (void)0 : (void)atomicMax(failed_line, __LINE__))

#if !defined(__CUDACC__) || __CUDA_ARCH__ < 600 || __CUDACC_VER_MAJOR__ < 11 || CUDART_VERSION < 11000
#error "the fallbacks for old cards and toolkits are taken"
#endif

inline void operator+=(float2& a, float2 b) { a.x += b.x, a.y += b.y; }
inline float2 operator*(float2 a, float2 b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }
__device__ float atomicMax(float* address, float value) {
    return __int_as_float(atomicMax((int*)address, __float_as_int(value)));
}
// It is never used, so no backend minds.
__device__ inline float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

__global__ void for_nvcc(int* failed_line, float one) {
    static_assert(std::is_same_v<std::make_unsigned_t<int32_t>, uint32_t> && INT_MAX == 0x7fffffff);
    float2 value = {one};
    value += float2{1, 1} * float2{0, 1};
    CHECK(value.x == 0 && value.y == 1);
    __shared__ float most;
    most = 0, atomicMax(&most, one);
    uint3 index = threadIdx;
    new (&value) float2{};
    CHECK(most == 1 && value.y == 0 && index.x == 0 && std::max({1, 3, 2}) == 3 && (float)half(one) == 1);
}
