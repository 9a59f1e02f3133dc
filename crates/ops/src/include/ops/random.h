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

    static __device__ float2 normal_pair(unsigned distance, unsigned turn) {
        float radius = sqrtf(-2 * logf(distance * 0x1p-32f + 0x1p-33f)), angle = (int)turn * (3.14159265f * 0x1p-31f);
        return make_float2(radius * __cosf(angle), radius * __sinf(angle));
    }
};
}
