struct alignas(16) Wide {
    unsigned long long low, high;
};

struct Piece {
    unsigned long long address, offset, rows, row_bytes, pitch;
};

template <class T>
__device__ void copy(const Piece& piece, unsigned char* bucket) {
    T* to = (T*)(bucket + piece.offset);
    unsigned width = (unsigned)piece.row_bytes / sizeof(T);
    for (unsigned i = threadIdx.x; i < (unsigned)piece.rows * width; i += blockDim.x) {
        to[i] = ((const T*)(piece.address + i / width * piece.pitch))[i % width];
    }
}

// Each block copies one piece's rows to its offset in the bucket, with no gaps between them.
extern "C" __global__ void gather(const unsigned long long* pieces, unsigned char* bucket) {
    Piece piece = ((const Piece*)pieces)[blockIdx.x];
    unsigned long long bits = piece.address | (unsigned long long)(bucket + piece.offset) | piece.row_bytes | piece.pitch;
    if (bits % sizeof(Wide) == 0) copy<Wide>(piece, bucket);
    else if (bits % 4 == 0) copy<unsigned>(piece, bucket);
    else if (bits % 2 == 0) copy<unsigned short>(piece, bucket);
    else copy<unsigned char>(piece, bucket);
}
