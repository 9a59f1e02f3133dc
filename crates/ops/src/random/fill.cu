// compile: -D Element=nv_bfloat16
// compile: -D Element=float
// compile: -D Element=uint32_t
#include <ops/random.h>
#include <ops/tiles.h>

using anyaccel::Draw;

// Moves on to the next draw. `taken`, unless it is null, gets the present one.
extern "C" __global__ void advance(Draw* next, Draw* taken) {
    if (taken) *taken = *next;
    next->counter++;
}

// Gives the elements from `4 * group` on what `draw(group)` does, through `shape`.
template <class Four, class Shape> __device__ inline void fill(Element* target, uint64_t len, Four draw, Shape shape) {
    using Stored = ops::Pack<Element, 4>;
    uint64_t step = (uint64_t)gridDim.x * ops::THREADS;
    for (uint64_t group = (uint64_t)blockIdx.x * ops::THREADS + threadIdx.x; 4 * group < len; group += step) {
        auto four = draw(group);
        Stored stored = {{shape(four.x), shape(four.y), shape(four.z), shape(four.w)}};
        if (ops::is_aligned<Stored>(target) && len - 4 * group >= 4) {
            ((Stored*)target)[group] = stored;
            continue;
        }
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (4 * group + i < len) target[4 * group + i] = stored.items[i];
    }
}

extern "C" __global__ void bits(const Draw* next, Element* target, uint64_t len) {
    fill(target, len, [draw = *next](uint64_t group) { return draw.bits(group); }, [](unsigned word) { return (Element)word; });
}

// `least` and `most` are the elements at the two ends of the range, past which rounding could otherwise go.
extern "C" __global__ void uniform(const Draw* next, Element* target, uint64_t len, float low, float width, float least, float most) {
    auto shape = [=](float fraction) { return (Element)fminf(fmaxf(fmaf(fraction, width, low), least), most); };
    fill(target, len, [draw = *next](uint64_t group) { return draw.uniform(group); }, shape);
}

extern "C" __global__ void normal(const Draw* next, Element* target, uint64_t len, float mean, float deviation) {
    auto shape = [=](float standard) { return (Element)fmaf(standard, deviation, mean); };
    fill(target, len, [draw = *next](uint64_t group) { return draw.normal(group); }, shape);
}
