#include <cuda_bf16.h>

struct Pair { float weight; int count; };
struct Unknown;
enum Mode { off, on };

extern "C" __global__ void scale(float* x, float by) { *x *= by; }

namespace tables {
__global__ void ignore(const void* any, const char* bytes, const float4* wide, const nv_bfloat162* pairs, const Pair* structs,
                       const Unknown* unknown, const float* const* addresses, Pair pair, Mode mode) {}
}

template <class Type> __global__ void clear(Type* x) { *x = Type(0.0f); }

#define FIRST(name, Type) \
    extern "C" __global__ void first_##name(Type* out, const Type* in) { *out = *in; }
FIRST(half, half)
FIRST(word, unsigned)

// Much real code leaves out the `const`.
__global__ void increment(unsigned* words) { words[blockIdx.x * blockDim.x + threadIdx.x] += 1; }
