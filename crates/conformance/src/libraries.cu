// Uses the parts of NVIDIA's libraries that every backend has. A CHECK that fails reports its line.
#include <cuComplex.h>
#include <cub/cub.cuh>
#include <cuda/std/array>
#include <cuda/std/limits>
#include <cuda/std/tuple>
#include <cuda/std/type_traits>
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <mma.h>

#define CHECK(...) ((__VA_ARGS__) ? (void)0 : (void)atomicMax(failed_line, __LINE__))

static_assert(cuda::std::numeric_limits<int>::lowest() == INT_MIN && cuda::std::numeric_limits<float>::max() == FLT_MAX);
static_assert(cuda::std::is_same_v<cuda::std::common_type_t<char, float, int>, float> && cuda::std::is_convertible_v<int*, void*>);
static_assert(cuda::std::make_index_sequence<5>::size() == 5 && sizeof(cuda::std::array<short, 3>) == 6);

// `one` is 1, which the compiler does not know.
__global__ void standard(int* failed_line, float one) {
    cuda::std::array<float, 3> values = {one, 2, 3};
    float sum = 0;
    for (float value : values) sum += value;
    auto [count, total] = cuda::std::make_tuple(values.size(), sum);
    CHECK(count == 3 && total == 6);
    cuda::std::tie(values[0], sum) = cuda::std::tuple<float, int>(7, 8);
    CHECK(cuda::std::get<0>(values) == 7 && sum == 8);
    cuComplex turned = cuCfmaf(make_cuComplex(one, 2), make_cuComplex(3, 1), make_cuComplex(2, -3));
    cuComplex quotient = cuCdivf(make_cuComplex(0x1p101f * one, 0), make_cuComplex(0x1p100f, 0x1p100f));
    CHECK(cuCrealf(turned) == 3 && cuCimagf(cuConjf(turned)) == -4 && fabsf(cuCabsf(turned) - 5) < 1e-6f);
    CHECK(quotient.x == 1 && quotient.y == -1);
#if !defined(ANYACCEL_CUDA) || __CUDACC_VER_MAJOR__ >= 13
    typedef cuda::std::numeric_limits<half> Half;
    typedef cuda::std::numeric_limits<nv_bfloat16> Bfloat;
    CHECK((float)Half::lowest() == -65504 && (float)Half::epsilon() == 0x1p-10f && (float)Half::min() == 0x1p-14f);
    CHECK((float)Bfloat::max() == 0x1.fep127f && (float)Bfloat::epsilon() == 0x1p-7f && (float)Bfloat::infinity() == INFINITY);
#endif
}

// Rounds every half to both kinds.
__global__ void to_eight_bits(float2* out) {
    unsigned bits = blockIdx.x * blockDim.x + threadIdx.x;
    half value = __ushort_as_half(bits);
    out[bits] = make_float2((float)__nv_fp8_e4m3(value), (float)__nv_fp8_e5m2((float)value));
}

// The numbers from `first` to `last`. Two join only in their order, which shows an operation that is made out of it.
struct Span {
    int first, last;
    __device__ bool is(int from, int to) const { return first == from && last == to; }
};
struct Join {
    __device__ Span operator()(Span a, Span b) const { return a.last + 1 == b.first ? Span{a.first, b.last} : Span{-9, -9}; }
};

template <int Size> __device__ void cub_warp(int* failed_line) {
    typedef cub::WarpReduce<int, Size> Reduce;
    typedef cub::WarpScan<int, Size> Scan;
    __shared__ typename Reduce::TempStorage for_reduce[192 / Size];
    __shared__ typename Scan::TempStorage for_scan[192 / Size];
    int thread = threadIdx.x, warp = thread / Size, rank = thread % Size, first = thread - rank, out, total;
    int sum = Reduce(for_reduce[warp]).Sum(thread), most = Reduce(for_reduce[warp]).Reduce(thread, cub::Max(), 5);
    CHECK(rank > 0 || (sum == Size * first + Size * (Size - 1) / 2 && most == first + 4));
    Scan scan(for_scan[warp]);
    scan.InclusiveSum(rank, out);
    CHECK(out == rank * (rank + 1) / 2);
    scan.ExclusiveSum(2, out, total);
    CHECK(out == 2 * rank && total == 2 * Size);
    scan.ExclusiveScan(thread, out, first + 2, cub::Max());
    CHECK(out == max(first + 2, thread - 1));
    CHECK(scan.Broadcast(thread, 3) == first + 3);
}

__global__ void cub_warps(int* failed_line, float) {
    cub_warp<32>(failed_line);
    cub_warp<8>(failed_line);
}

// Carries a total from one scan to the next.
struct Running {
    int total;
    __device__ int operator()(int more) { return (total += more) - more; }
};

template <int Threads> __device__ void cub_block(int* failed_line) {
    typedef cub::KeyValuePair<int, float> Best;
    typedef cub::BlockReduce<float, Threads> Sum;
    typedef cub::BlockReduce<Best, Threads> Search;
    typedef cub::BlockReduce<Span, Threads> JoinAll;
    typedef cub::BlockScan<int, Threads> Scan;
    typedef cub::BlockScan<Span, Threads> JoinEach;
    typedef cub::BlockLoad<int, Threads, 3, cub::BLOCK_LOAD_TRANSPOSE> Load;
    typedef cub::BlockStore<int, Threads, 3, cub::BLOCK_STORE_STRIPED> Store;
    __shared__ union {
        typename Sum::TempStorage sum;
        typename Search::TempStorage search;
        typename JoinAll::TempStorage join_all;
        typename Scan::TempStorage scan;
        typename JoinEach::TempStorage join_each;
        typename Load::TempStorage load;
        typename Store::TempStorage store;
    } storage;
    __shared__ int stored[3 * Threads];
    int thread = threadIdx.x;

    float pair[2] = {1, (float)thread}, sum = Sum(storage.sum).Sum(pair);
    __syncthreads();
    float of_some = Sum(storage.sum).Sum(thread + 1.0f, 40);
    __syncthreads();
    Best best = Search(storage.search).Reduce(Best(thread, thread % 30), cub::ArgMax());
    __syncthreads();
    Span span = JoinAll(storage.join_all).Reduce(Span{thread, thread}, Join());
    CHECK(thread > 0 || (sum == Threads * (Threads + 1) / 2 && of_some == 820));
    CHECK(thread > 0 || (best.key == 29 && best.value == 29 && span.is(0, Threads - 1)));

    Span all;
    __syncthreads();
    JoinEach(storage.join_each).InclusiveScan(Span{thread, thread}, span, Join(), all);
    CHECK(span.is(0, thread) && all.is(0, Threads - 1));
    __syncthreads();
    JoinEach(storage.join_each).ExclusiveScan(Span{thread, thread}, span, Span{-2, -1}, Join(), all);
    CHECK(span.is(-2, thread - 1) && all.is(0, Threads - 1));

    Running running = {100};
    int items[3];
    for (int round = 0; round < 2; ++round) {
        items[0] = items[1] = items[2] = 1;
        __syncthreads();
        Scan(storage.scan).ExclusiveSum(items, items, running);
        CHECK(items[0] == 100 + 3 * (round * Threads + thread) && items[2] == items[0] + 2);
    }
    __syncthreads();
    Scan(storage.scan).InclusiveSum(thread, items[1]);
    CHECK(items[1] == thread * (thread + 1) / 2);

    for (int at = 0; at < 3; ++at) items[at] = at * Threads + thread;
    __syncthreads();
    Store(storage.store).Store(stored, items);
    __syncthreads();
    Load(storage.load).Load(stored, items, 100, -1);
    for (int at = 0; at < 3; ++at) CHECK(items[at] == (3 * thread + at < 100 ? 3 * thread + at : -1));
}

__global__ void cub_whole_warps(int* failed_line, float) { cub_block<192>(failed_line); }
__global__ void cub_last_warp_in_part(int* failed_line, float) { cub_block<72>(failed_line); }

__shared__ __align__(32) char memory[4][3][1024];

// Each `lanes` threads work out 2(AB + C) for a tile of their own. All numbers are small and whole, so it is exact.
template <int M, int N, int K, class Input, class Stored, class Sum, bool ByRows> __device__ void multiply(int* failed_line, int lanes) {
    using namespace nvcuda::wmma;
    int warp = threadIdx.x / lanes, lane = threadIdx.x % lanes;
    Stored *a = (Stored*)memory[warp][0], *b = (Stored*)memory[warp][1];
    Sum* c = (Sum*)memory[warp][2];
    auto of_a = [=](int row, int k) { return (row * 3 + k + warp) % 5 - 2; };
    auto of_b = [=](int k, int column) { return (k * k + column) % 7 - 3; };
    auto place = [](int row, int column, int rows, int columns) { return ByRows ? row * columns + column : column * rows + row; };
    for (int at = lane; at < M * K; at += lanes) a[place(at / K, at % K, M, K)] = (float)of_a(at / K, at % K);
    for (int at = lane; at < K * N; at += lanes) b[place(at / N, at % N, K, N)] = (float)of_b(at / N, at % N);
    for (int at = lane; at < M * N; at += lanes) c[place(at / N, at % N, M, N)] = (float)at;
    __syncthreads();

    typedef cuda::std::conditional_t<ByRows, row_major, col_major> Layout;
    fragment<matrix_a, M, N, K, Input, Layout> left;
    fragment<matrix_b, M, N, K, Input, Layout> right;
    fragment<accumulator, M, N, K, Sum> sum, zero;
    fill_fragment(zero, 0.0f);
    load_matrix_sync(left, a, ByRows ? K : M);
    load_matrix_sync(right, b, ByRows ? N : K);
    load_matrix_sync(sum, c, ByRows ? N : M, ByRows ? mem_row_major : mem_col_major);
    mma_sync(sum, left, right, sum);
    for (int at = 0; at < sum.num_elements; ++at) sum.x[at] += sum.x[at] + zero.x[at];
    __syncthreads();
    store_matrix_sync(c, sum, N, mem_row_major);
    __syncthreads();

    for (int at = lane; at < M * N; at += lanes) {
        int expected = at;
        for (int k = 0; k < K; ++k) expected += of_a(at / N, k) * of_b(k, at % N);
        CHECK((float)c[at] == 2 * expected);
    }
    __syncthreads();
}

// For a block of 128 threads.
__global__ void tiles(int* failed_line, float) {
    multiply<16, 16, 16, half, half, float, true>(failed_line, 32);
    multiply<16, 16, 16, half, half, half, false>(failed_line, warpSize);
    multiply<32, 8, 16, signed char, signed char, int, true>(failed_line, 32);
#if __CUDA_ARCH__ >= 800
    multiply<8, 32, 16, nv_bfloat16, nv_bfloat16, float, false>(failed_line, 32);
    multiply<16, 16, 8, nvcuda::wmma::precision::tf32, float, float, true>(failed_line, 32);
#endif
}
