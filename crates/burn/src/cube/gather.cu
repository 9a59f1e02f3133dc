struct alignas(16) Wide {
    unsigned long long low, high;
};

// Each block copies one piece into the bucket. A piece is its address, its offset in the bucket, and its bytes.
extern "C" __global__ void gather(const unsigned long long* pieces, unsigned char* bucket) {
    const unsigned long long* piece = pieces + 3ull * blockIdx.x;
    const unsigned char* from = (const unsigned char*)piece[0];
    unsigned char* to = bucket + piece[1];
    unsigned bytes = (unsigned)piece[2];
    bool is_aligned = (piece[0] | (unsigned long long)to) % sizeof(Wide) == 0;
    unsigned wides = is_aligned ? bytes / sizeof(Wide) : 0;
    for (unsigned i = threadIdx.x; i < wides; i += blockDim.x) ((Wide*)to)[i] = ((const Wide*)from)[i];
    for (unsigned i = wides * sizeof(Wide) + threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
}
