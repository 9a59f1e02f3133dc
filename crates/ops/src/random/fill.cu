// compile: -D Element=nv_bfloat16 -D IS_FLOAT=true
// compile: -D Element=float -D IS_FLOAT=true
// compile: -D Element=uint32_t -D IS_FLOAT=false
#include <ops/random.h>
#include <ops/tiles.h>

using anyaccel::Draw;

// Moves on to the next draw. `taken`, unless it is null, gets the present one.
extern "C" __global__ void advance(Draw* next, Draw* taken) {
    if (taken) *taken = *next;
    next->counter++;
}

// On the CPU one thread takes a whole tile, in a loop that the compiler can vectorize.
#ifdef ANYACCEL_CPU
constexpr int LANES = 1;
#else
constexpr int LANES = ops::THREADS;
#endif
constexpr int TILE = 4096;

// Gives the elements from `4 * group` on what `draw(group)` does, through `shape`.
template <class Four, class Shape> __device__ inline void fill(Element* target, uint64_t len, Four draw, Shape shape) {
    using Stored = ops::Pack<Element, 4>;
    auto make = [=](uint64_t group) {
        auto four = draw(group);
        return Stored{{shape(four.x), shape(four.y), shape(four.z), shape(four.w)}};
    };
    if (threadIdx.x >= LANES) return;
    for (uint64_t start = (uint64_t)blockIdx.x * TILE; start < len; start += (uint64_t)gridDim.x * TILE) {
        if (ops::is_aligned<Stored>(target) && len - start >= TILE) {
            Stored* tile = (Stored*)(target + start) + threadIdx.x;
            uint64_t first = start / 4 + threadIdx.x;
            for (int i = 0; i < TILE / 4; i += LANES) tile[i] = make(first + i);
            continue;
        }
        for (uint64_t at = start + 4 * threadIdx.x; at < len && at < start + TILE; at += 4 * LANES) {
            Stored stored = make(at / 4);
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (at + i < len) target[at + i] = stored.items[i];
        }
    }
}

#if !IS_FLOAT
extern "C" __global__ void bits(const Draw* next, Element* target, uint64_t len) {
    fill(target, len, [draw = *next](uint64_t group) { return draw.bits(group); }, [](unsigned word) { return word; });
}
#else
// `least` and `most` are the elements at the two ends of the range, past which rounding could otherwise go.
extern "C" __global__ void uniform(const Draw* next, Element* target, uint64_t len, float low, float width, float least, float most) {
    auto shape = [=](float fraction) {
        float value = fmaf(fraction, width, low);
        return (Element)(value < least ? least : value > most ? most : value);
    };
    fill(target, len, [draw = *next](uint64_t group) { return draw.uniform(group); }, shape);
}

extern "C" __global__ void normal(const Draw* next, Element* target, uint64_t len, float mean, float deviation) {
    auto shape = [=](float standard) { return (Element)fmaf(standard, deviation, mean); };
    fill(target, len, [draw = *next](uint64_t group) { return draw.normal(group); }, shape);
}
#endif
