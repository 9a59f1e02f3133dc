// compile: -D Source=float -D Target=nv_bfloat16
// compile: -D Source=int64_t -D Target=half
// compile: -D Source=double -D Target=nv_bfloat16
// compile: -D Source=half -D Target=uint8_t
// compile: -D Source=nv_bfloat16 -D Target=double
#include <ops/element.h>

// A block has 256 threads, and takes tiles of 16 KiB of the wider type. A thread's four loads are in flight together.
constexpr int THREADS = 256, LOADS = 4, N = 16 / (sizeof(Source) > sizeof(Target) ? sizeof(Source) : sizeof(Target));
constexpr int TILE = THREADS * LOADS * N;

extern "C" __global__ void __launch_bounds__(THREADS) convert(const Source* __restrict__ source, Target* __restrict__ target, uint64_t len) {
    using Loaded = ops::Pack<Source, N>;
    using Stored = ops::Pack<Target, N>;
    bool is_aligned = ops::is_aligned<Loaded>(source) && ops::is_aligned<Stored>(target);
    for (uint64_t start = (uint64_t)blockIdx.x * TILE; start < len; start += (uint64_t)gridDim.x * TILE) {
        if (!is_aligned || len - start < TILE) {
            int count = len - start < TILE ? (int)(len - start) : TILE;
#pragma unroll 4
            for (int i = threadIdx.x; i < count; i += THREADS) target[start + i] = ops::convert<Target>(source[start + i]);
            continue;
        }
        Loaded loaded[LOADS];
#pragma unroll
        for (int i = 0; i < LOADS; i++) loaded[i] = ((const Loaded*)(source + start))[i * THREADS + threadIdx.x];
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            Stored stored;
#pragma unroll
            for (int j = 0; j < N; j++) stored.items[j] = ops::convert<Target>(loaded[i].items[j]);
            ((Stored*)(target + start))[i * THREADS + threadIdx.x] = stored;
        }
    }
}
