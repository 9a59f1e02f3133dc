extern "C" __global__ void add(const float* a, const float* b, float* sum) {
    sum[threadIdx.x] = a[threadIdx.x] + b[threadIdx.x];
}

// Every block lasts for `cycles`.
extern "C" __global__ void spin(const unsigned char* input, float* output, long long cycles) {
    long long start = clock64();
    while (clock64() - start < cycles) {}
    if (blockIdx.x == 0 && threadIdx.x == 0) output[0] = input[0];
}
