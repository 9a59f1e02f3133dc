// A correct kernel that GCC 12 has compiled wrongly: it sums a row of packs under a condition. It runs as one thread.
struct Pack {
    float items[8];
    __device__ float& operator[](int i) { return items[i]; }
};

#define EACH(i) for (int i = 0; i < 8; ++i)
#define EACH_PACK(n) for (int n = 0, column = first; n < 17; ++n, column += 8) if (column < 136)

__device__ inline float total(Pack pack) {
    float sum = 0;
    EACH(i) sum += pack[i];
    return sum;
}

__device__ __attribute__((noinline)) float sum_of_squares(int first) {
    Pack row[17], sums = {};
    EACH_PACK(n) EACH(i) row[n][i] = column + i;
    __threadfence();
    EACH_PACK(n) EACH(i) sums[i] += row[n][i] * row[n][i];
    return total(sums);
}

extern "C" __global__ void conditional_sums(unsigned* out) { out[0] = sum_of_squares(out[0]); }
