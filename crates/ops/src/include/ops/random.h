// Random numbers for kernels: Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
#pragma once

namespace anyaccel {
// An endless array of groups of four random numbers, which depend on nothing but the seed, the counter and the group.
struct Draw {
    unsigned long long seed, counter;

    __device__ uint4 bits(unsigned long long group) const {
        unsigned a = (unsigned)group, b = group >> 32, c = (unsigned)counter, d = counter >> 32;
        unsigned low_key = (unsigned)seed, high_key = seed >> 32;
#pragma unroll
        for (int round = 0; round < 10; round++) {
            unsigned long long first = 0xD2511F53ull * a, second = 0xCD9E8D57ull * c;
            a = (unsigned)(second >> 32) ^ b ^ low_key, b = (unsigned)second;
            c = (unsigned)(first >> 32) ^ d ^ high_key, d = (unsigned)first;
            low_key += 0x9E3779B9, high_key += 0xBB67AE85;
        }
        return make_uint4(a, b, c, d);
    }

    // Multiples of 2^-24, from 0 and below 1.
    __device__ float4 uniform(unsigned long long group) const {
        uint4 words = bits(group);
        return make_float4(fraction(words.x), fraction(words.y), fraction(words.z), fraction(words.w));
    }

    // With a mean of 0 and a deviation of 1, by Box and Muller's method. None is further out than 6.8.
    __device__ float4 normal(unsigned long long group) const {
        uint4 words = bits(group);
        float2 first = normal_pair(words.x, words.y), second = normal_pair(words.z, words.w);
        return make_float4(first.x, first.y, second.x, second.y);
    }

private:
    static __device__ float fraction(unsigned word) { return (int)(word >> 8) * 0x1p-24f; }

    template <class... Rest> static __device__ float polynomial(float x, float first, Rest... rest) {
        if constexpr (sizeof...(rest) == 0) return first;
        else return fmaf(polynomial(x, rest...), x, first);
    }

    // Polynomials, which are within 10^-7, give the same bits on every backend, and a CPU can vectorize them.
    static __device__ float2 normal_pair(unsigned distance, unsigned turn) {
        // A number in (0, 1] is 2^exponent · (1 + rest), with the second factor between the roots of 1/2 and 2.
        constexpr int ROOT_OF_HALF = 0x3f3504f3;
        int offset = __float_as_int(fmaf((float)distance, 0x1p-32f, 0x1p-33f)) - ROOT_OF_HALF;
        float exponent = offset >> 23, rest = __int_as_float((offset & 0x7fffff) + ROOT_OF_HALF) - 1;
        // The radius is the root of -2 times its logarithm.
        float slope = polynomial(rest, -1.99999995f, 0.999999928f, -0.666683866f, 0.500027044f, -0.399118667f, 0.331559858f, -0.299548026f, 0.285385164f, -0.170666261f);
        float radius = sqrtf(fmaf(rest, slope, exponent * -1.38629436f));
        // The angle is up to a quarter of a turn either way, from 0 or from half a turn.
        radius = __uint_as_float(__float_as_uint(radius) ^ ((turn + 0x40000000) & 0x80000000));
        float quarters = (int)(turn << 1) * 0x1p-31f, square = quarters * quarters;
        float sine = quarters * polynomial(square, 1.57079632f, -0.64596376f, 0.0796899183f, -0.00467414384f, 0.000151671704f);
        float cosine = polynomial(square, 0.999999953f, -1.2336982f, 0.253650674f, -0.0208105152f, 0.000858134467f);
        return make_float2(radius * cosine, radius * sine);
    }
};
}
