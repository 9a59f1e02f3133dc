// Kernels that must give the same split as on fibers. `out[0]` says which way one ran, and each thread has a word after it.
#include <anyaccel/reduce.h>
#include <cooperative_groups.h>

#ifdef FIBERS
#define START __nanosleep(0); out[0] = anyaccel::cpu::runs_block;
#else
#define START out[0] = anyaccel::cpu::runs_block;
#endif
#define SYNC_TWICE do { __syncthreads(); __syncthreads(); } while (0)

__device__ unsigned own() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }
__device__ unsigned threads() { return blockDim.x * blockDim.y * blockDim.z; }
__device__ void note(unsigned* out, unsigned value) {
    unsigned& word = out[1 + blockIdx.x * threads() + own()];
    word = word * 31 + value;
}

// ---- These are split.

namespace helpers {
constexpr unsigned most = 1024;

template <int Width = 32, class Value> __device__ Value lanes_sum(Value value) {
    for (int step = Width / 2; step > 0; step /= 2) value += __shfl_xor_sync(0xffffffff, value, step, Width);
    return value;
}

// What it gives depends on what the call before left in shared memory.
template <class Value> __device__ Value swap_with_next(Value value, bool is_first = false) {
    static __shared__ Value kept[most];
    Value old = is_first ? 0 : kept[(own() + 1) % threads()];
    __syncthreads();
    kept[own()] = value;
    __syncthreads();
    if (own() % 3 == 0) return old + 1;
    return old;
}

__device__ void add_neighbours(unsigned& sum, const unsigned& value) { sum += __shfl_up_sync(~0u, value, 1); }
__device__ void add_neighbours(uint2& sums) {
    add_neighbours(sums.x, sums.y + 1);
    sums.y += __shfl_down_sync(~0u, sums.x, 3);
}

template <class Term> __device__ unsigned sum_of(Term term) { return anyaccel::block_sum(term(own())); }
}

__global__ void calls_helpers(unsigned* out) {
    START
    unsigned value = helpers::lanes_sum<8>(own() * 3) + helpers::swap_with_next(own(), true), factor = blockIdx.x + 2;
    note(out, helpers::swap_with_next(helpers::lanes_sum(value)));
    uint2 sums = {value, own()};
    helpers::add_neighbours(sums);
    auto twice = [&] { value *= 2; };
    twice();
    SYNC_TWICE;
    twice();
    note(out, sums.x + sums.y + value + helpers::sum_of([=](unsigned thread) { return thread * factor; }));
}

__device__ void bump(unsigned& value) { value += own(); }
struct Counter {
    unsigned count = 7;
    __device__ void add() { count += own(); }
};

// Each variable starts the same in all threads, and is changed in a way that is easy to overlook.
__global__ void keeps_variables_apart(unsigned* out) {
    START
    unsigned by_call = 1, by_pointer = 2, by_reference = 3, by_cast = 4, in_group = 5, array[3] = {6}, late;
    unsigned *pointer = &by_pointer, *element = array + 1, &reference = by_reference;
    Counter counter;
    const unsigned& temporary = own() * 5;
    __syncthreads();
    bump(by_call), *pointer += own(), reference += own(), (int&)by_cast += own(), (in_group) += own(), *element = own();
    counter.add();
    late = by_call;
    out += 0 * own();
    cooperative_groups::thread_block block = cooperative_groups::this_thread_block();
    block.sync();
    note(out, by_call + 3 * *pointer + 5 * by_reference + 7 * by_cast + 9 * in_group + array[0] * *element);
    note(out, counter.count + temporary + late);
}

// A variable keeps the value that it was given, though what it was made from changes.
__global__ void keeps_old_values(unsigned* out) {
    START
    __shared__ unsigned changing;
    unsigned step = 1, scaled = own() * step;
    if (own() == 0) changing = 10;
    __syncthreads();
    unsigned read = changing, mixed = changing + own();
    __syncthreads();
    step += 4;
    if (own() == 0) changing = 20;
    __syncthreads();
    {
        unsigned step = scaled + 1;
        __syncthreads();
        note(out, step);
    }
    note(out, scaled + 3 * read + 5 * mixed + 7 * step + changing);
}

__global__ void leaves_loops(unsigned* out) {
    START
    for (int at = own(); at < 700; at += threads()) {
        if (at % 5 == 0) continue;
        if (at > 600 + blockIdx.x) break;
        note(out, at);
    }
    for (unsigned at = 3 * own() + 0xfffffe00; at >= 0xfffffe00; at += 100) note(out, at);
    int rounds = 0;
    while (true) {
        __syncthreads();
        ++rounds;
        if (own() == 2 * rounds) return;
        int few = __syncthreads_count(own() < rounds), are_first = __syncthreads_and(own() < 2);
        note(out, few + are_first + __syncthreads_or(own() == 4));
        if (rounds == 3) break;
    }
}

// The block skips these loops' tests while its least and greatest counters agree, and lets each row run ahead.
__global__ void counts_to_common_bounds(unsigned* out) {
    START
    for (int at = threadIdx.x; at < 1200 + blockIdx.x; at += 32) note(out, at + threadIdx.y);
    for (size_t at = own() * 37 % 50; at <= 149 + blockIdx.x; at += 50) note(out, at);
    for (int at = own(), end = 900, step = 1; at < end; at += step, end -= 9, ++step) note(out, at + 3 * end + 5 * step);
    for (int at = threadIdx.x, rounds = 0; at < 500; at += 32) {
        rounds += 2;
        note(out, at * rounds);
    }
    int at = threadIdx.x;
    at += 100;
    for (; at < 300.5f; at += 64) note(out, at);
    note(out, at);
}

struct Hole {};
__device__ bool operator<(int at, Hole) { return at < 200 && at != 44; }

// In these, what holds for the least and the greatest counter need not hold for those between.
__global__ void counts_out_of_order(unsigned* out) {
    START
    for (unsigned char at = own() % 200; at < 250; at += 7) note(out, at);
    for (int at = own() % 9 - 3; at < 100u; at += 7) note(out, at);
    for (int at = own() % 9 - 9; at < 0xfffffffbu; at += 1) note(out, at);
    for (int at = own(); at < 300 && blockIdx.x != 1; at += 32) note(out, at);
    for (int at = own() % 9; at < Hole(); at += 20) note(out, at);
}

// A prefetch must not work out an address that no thread does.
__global__ void walks_through_arrays(unsigned* out) {
    START
    __shared__ uint2 table[1024];
    uint2* pairs = table;
    for (int at = own(); at < 1024; at += threads()) pairs[at] = make_uint2(at, blockIdx.x);
    __syncthreads();
    int zero = gridDim.y - 1;
    for (int at = threadIdx.x; at < 1000; at += 64) {
        uint2 pair = pairs[at];
        unsigned guarded = zero ? pairs[at / zero].x : 1;
        note(out, pair.x + pair.y + guarded + pairs[999 - at].x + (zero && pairs[at % zero].y));
    }
}

__global__ void votes_and_shuffles(unsigned* out) {
    START
    if (own() % 7 == 3) return;
    unsigned long long ballot = __ballot_sync(anyaccel::all_lanes, own() % 3);
    note(out, ballot + (ballot >> 32) + __any_sync(~0u, own() == 40) + 2 * __all_sync(~0u, own() < 50));
    note(out, __shfl_sync(~0u, 0.5 * own(), own() * 5) * 4);
    if (own() % 32 < 16) note(out, __shfl_xor_sync(0xffff, own(), 9));
    note(out, __syncthreads_count(own() % 2));
    __syncwarp();
}

struct Best { float value; unsigned thread; };
__global__ void reduces(unsigned* out) {
    START
    float value = 1.f / (own() * 7 % 11 + 1);
    Best best = anyaccel::block_reduce(Best{value, own()}, [](Best a, Best b) { return a.value > b.value ? a : b; });
    note(out, best.thread + __float_as_uint(anyaccel::block_sum(value)) + anyaccel::warp_max(own()));
    for (int row = own() / warpSize; row < 5; row += 2) note(out, __float_as_uint(anyaccel::warp_sum(value + row)));
}

struct Position {
    unsigned index;
    __device__ Position(unsigned scale, unsigned start) : index(start + scale * own()) {}
};
typedef Position Place;
struct View { const unsigned& seen; };

__global__ void has_structs(unsigned* out) {
    START
    constexpr int count = 2;
    unsigned index = blockIdx.x;
    struct alignas(8) Pair { unsigned index, words[count]; } pairs[2], first = {own(), {index}};
    auto place = Place(3, index);
    pairs[1] = first;
    unsigned doubled = 2 * own(), tripled = 3 * own(), loaded = out[1 + blockIdx.x * threads() + own()] + own();
    const unsigned& chosen = own() % 2 ? doubled : tripled;
    View view{loaded};
    __syncthreads();
    note(out, chosen + 7 * view.seen);
    note(out, pairs[1].index + 3 * pairs[1].words[0] + 5 * place.index);
}

// More than a fiber's stack would hold for the whole block.
__global__ void has_large_variables(unsigned* out) {
    START
    unsigned table[400];
    for (int at = 0; at < 400; ++at) table[at] = at * own();
    __syncthreads();
    note(out, table[(own() * 13) % 400]);
}

// ---- These stay on fibers.

__global__ void meets_from_two_places(unsigned* out) {
    START
    unsigned value;
    if (own() % 2) value = __shfl_xor_sync(~0u, own(), 1);
    else value = __shfl_xor_sync(~0u, 2 * own(), 1);
    note(out, value);
}

__global__ void works_after_skipping_a_barrier(unsigned* out) {
    START
    __shared__ unsigned word;
    if (own() != threads() - 1) {
        __syncthreads();
        note(out, word);
    }
    if (own() == threads() - 1) word = 9 + blockIdx.x;
}

__global__ void meets_if_needed(unsigned* out) {
    START
    note(out, blockIdx.x > 0 && __syncthreads_count(1) > 1);
}

struct Barrier { __device__ void wait() { __syncthreads(); } };
__global__ void pauses_in_a_method(unsigned* out) {
    START
    __shared__ unsigned last;
    if (own() == threads() - 1) last = own() + blockIdx.x;
    Barrier().wait();
    if (own() < 9) note(out, last);
}

// One thread waits for the last, which must get its turn.
__global__ void polls_with_a_fence(unsigned* out) {
    START
    volatile unsigned* flag = out + (blockIdx.x + 1) * threads();
    if (own() == threads() - 1) *flag = 1;
    if (own() < 1) while (!*flag) __threadfence();
}
