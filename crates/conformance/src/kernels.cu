// Spins until the host sets the flag. The limit frees the device even if the host has died.
extern "C" __global__ void hold(volatile unsigned* flag, long long most_ticks) {
    long long start = clock64();
    while (*flag == 0 && clock64() - start < most_ticks) {}
}

extern "C" __global__ void copy_words(unsigned* out, const unsigned* in, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) out[i] = in[i];
}

extern "C" __global__ void scale_and_add(unsigned* data, unsigned scale, unsigned addend, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) data[i] = data[i] * scale + addend;
}

extern "C" __global__ void sum_values(double* out, unsigned char a, double b, short c, float d, long long e) {
    out[0] = (double)a + b + (double)c + (double)d + (double)e;
}

// Each block of a three-dimensional grid reverses its own run of elements, through shared memory.
extern "C" __global__ void reverse_runs(unsigned* data, unsigned run) {
    extern __shared__ unsigned staged[];
    unsigned block = blockIdx.x + gridDim.x * (blockIdx.y + gridDim.y * blockIdx.z);
    unsigned thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    staged[thread] = data[block * run + thread];
    __syncthreads();
    data[block * run + thread] = staged[run - 1 - thread];
}
