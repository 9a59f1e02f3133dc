// Strided copies and fills. `copies.rs` has the same constants and structs, and says why.

constexpr int THREADS = 256, MOST_AXES = 31, MOST_ELEMENT = 512;

// A copy's index is a number with one digit for each axis. Dividing it by the lengths of the axes before this one gives
// a quotient, each unit of which moves the offsets by `dst` and `src`. These may wrap around, as their sums do not.
struct Digit {
    unsigned multiplier, shift;  // They divide by the length of the axis just before.
    unsigned dst, src;
};

struct Digits {
    unsigned count;
    Digit of[MOST_AXES];
};

// One of the two axes that a transposition exchanges.
struct Side {
    unsigned len, tiles, dst_step, src_step;
};

struct Copy {
    unsigned units;
    Side across, down;  // The destination is densest across, and the source down.
    Digits digits;
};

template <int N>
__device__ __forceinline__ void locate(const Digits& digits, unsigned (&index)[N], unsigned (&to)[N], unsigned (&from)[N]) {
#pragma unroll
    for (int n = 0; n < N; n++) {
        to[n] = index[n] * digits.of[0].dst;
        from[n] = index[n] * digits.of[0].src;
    }
#pragma unroll 1
    for (unsigned axis = 1; axis < digits.count; axis++) {
        const Digit digit = digits.of[axis];
#pragma unroll
        for (int n = 0; n < N; n++) {
            index[n] = (__umulhi(index[n], digit.multiplier) + index[n]) >> digit.shift;
            to[n] += index[n] * digit.dst;
            from[n] += index[n] * digit.src;
        }
    }
}

// Each thread has N loads in flight.
template <class Unit, int N>
__device__ __forceinline__ void copy(Unit* __restrict__ dst, const Unit* __restrict__ src, const Copy& job) {
    const unsigned first = blockIdx.x * (THREADS * N) + threadIdx.x;
    unsigned index[N], to[N], from[N];
    Unit held[N];
#pragma unroll
    for (int n = 0; n < N; n++) index[n] = first + n * THREADS;
    locate(job.digits, index, to, from);
#pragma unroll
    for (int n = 0; n < N; n++)
        if (first + n * THREADS < job.units) held[n] = src[from[n]];
#pragma unroll
    for (int n = 0; n < N; n++)
        if (first + n * THREADS < job.units) dst[to[n]] = held[n];
}

// A block moves one tile. The first two digits of its index count tiles across and down.
template <class Unit, int TILE>
__device__ __forceinline__ void transpose(Unit* __restrict__ dst, const Unit* __restrict__ src, const Copy& job) {
    // The padding puts a column's units in different banks.
    __shared__ Unit tile[TILE][TILE + (sizeof(Unit) < 4 ? 4 / sizeof(Unit) : 1)];
    constexpr int LINES = THREADS / TILE, N = TILE / LINES;
    unsigned index[1] = {blockIdx.x}, to[1], from[1];
    locate(job.digits, index, to, from);
    const unsigned left_across = job.across.len - blockIdx.x % job.across.tiles * TILE;
    const unsigned left_down = job.down.len - blockIdx.x / job.across.tiles % job.down.tiles * TILE;
    const unsigned lane = threadIdx.x % TILE, line = threadIdx.x / TILE;

    Unit held[N] = {};
    const unsigned read = from[0] + lane * job.down.src_step + line * job.across.src_step;
#pragma unroll
    for (int n = 0; n < N; n++)
        if (lane < left_down && line + n * LINES < left_across) held[n] = src[read + n * LINES * job.across.src_step];
#pragma unroll
    for (int n = 0; n < N; n++) tile[line + n * LINES][lane] = held[n];
    __syncthreads();
    const unsigned write = to[0] + lane * job.across.dst_step + line * job.down.dst_step;
#pragma unroll
    for (int n = 0; n < N; n++)
        if (lane < left_across && line + n * LINES < left_down)
            dst[write + n * LINES * job.down.dst_step] = tile[lane][line + n * LINES];
}

#define KERNEL extern "C" __global__ __launch_bounds__(THREADS) void
#define MOVE(size, Unit, loads, side)                                                                    \
    KERNEL copy_##size(Unit* dst, const Unit* src, const Copy job) { copy<Unit, loads>(dst, src, job); } \
    KERNEL transpose_##size(Unit* dst, const Unit* src, const Copy job) { transpose<Unit, side>(dst, src, job); }
MOVE(1, unsigned char, 8, 64)
MOVE(2, unsigned short, 8, 64)
MOVE(4, unsigned, 4, 64)
MOVE(8, unsigned long long, 4, 32)
MOVE(16, uint4, 2, 32)

struct Fill {
    unsigned long long vectors;  // Of 16 aligned bytes.
    unsigned head, tail;         // The bytes before and after those.
    unsigned size, tail_phase;   // The element's, and which of its bytes begins the tail.
    unsigned repeated[MOST_ELEMENT / 4 + 5];
};

// The grid's vectors make a whole number of elements, so a thread stores the same one each time.
KERNEL fill(unsigned char* dst, const Fill job) {
    const unsigned first = blockIdx.x * THREADS + threadIdx.x, stride = gridDim.x * THREADS;
    const auto word_at = [&](unsigned byte) {
        const unsigned long long low = job.repeated[byte / 4], high = job.repeated[byte / 4 + 1];
        return (unsigned)((high << 32 | low) >> byte % 4 * 8);
    };
    if (first < job.head) dst[first] = word_at(first);
    if (first < job.tail) dst[job.head + 16 * job.vectors + first] = word_at(job.tail_phase + first);
    if (first >= job.vectors) return;
    const unsigned phase = (job.head + 16 * first) % job.size;
    const uint4 vector = make_uint4(word_at(phase), word_at(phase + 4), word_at(phase + 8), word_at(phase + 12));
    for (unsigned long long at = first; at < job.vectors; at += stride) ((uint4*)(dst + job.head))[at] = vector;
}
