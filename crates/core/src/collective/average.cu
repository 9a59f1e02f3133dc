// Divides sums by the number of ranks, for an engine that has no average. `type` counts as `DataType` does.

union Bits { unsigned word; float value; };

__device__ float from_bits(unsigned word) { Bits bits; bits.word = word; return bits.value; }
__device__ unsigned to_bits(float value) { Bits bits; bits.value = value; return bits.word; }

// Drops the lowest bits, rounding to the nearest and to even.
__device__ unsigned shorten(unsigned word, int by) { return (word + (1u << (by - 1)) - 1 + (word >> by & 1)) >> by; }

__device__ unsigned short divide_half(unsigned short half, float ranks) {
    unsigned size = half & 0x7fff;
    if (size >= 0x7c00) return half;
    float value = (size < 0x400 ? size / 16777216.0f : from_bits((size << 13) + (112u << 23))) / ranks;
    bool is_subnormal = value < 1.0f / 16384.0f;
    return (half & 0x8000) | (is_subnormal ? to_bits(value + 0.5f) - to_bits(0.5f) : shorten(to_bits(value) - (112u << 23), 13));
}

__device__ unsigned short divide_brain(unsigned short brain, float ranks) {
    return (brain & 0x7fff) >= 0x7f80 ? brain : shorten(to_bits(from_bits((unsigned)brain << 16) / ranks), 16);
}

#define ELEMENT(T) ((T*)data)[i]

extern "C" __global__ void divide(unsigned char* data, unsigned long long len, int type, int ranks) {
    unsigned long long i = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
    for (; i < len; i += (unsigned long long)gridDim.x * blockDim.x) {
        switch (type) {
            case 0: ELEMENT(signed char) /= ranks; break;
            case 1: ELEMENT(unsigned char) /= ranks; break;
            case 2: ELEMENT(short) /= ranks; break;
            case 3: ELEMENT(unsigned short) /= ranks; break;
            case 4: ELEMENT(int) /= ranks; break;
            case 5: ELEMENT(unsigned) /= ranks; break;
            case 6: ELEMENT(long long) /= ranks; break;
            case 7: ELEMENT(unsigned long long) /= ranks; break;
            case 8: ELEMENT(unsigned short) = divide_half(ELEMENT(unsigned short), ranks); break;
            case 9: ELEMENT(unsigned short) = divide_brain(ELEMENT(unsigned short), ranks); break;
            case 10: ELEMENT(float) /= ranks; break;
            default: ELEMENT(double) /= ranks;
        }
    }
}
