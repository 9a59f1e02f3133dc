// CUDA's warp matrix functions for ROCm and the CPU, in plain arithmetic.
//
// Any 32 lanes hold a whole tile, so the halves of a warp of 64 may work on two tiles or on the same one. A lane has
// the elements of the accumulator that it has on NVIDIA, and all of the rows of A and columns of B that those need. So
// a product passes nothing between lanes.
#pragma once
#include <cuda_bf16.h>

namespace nvcuda::wmma {
struct matrix_a;
struct matrix_b;
struct accumulator;
struct row_major;
struct col_major;
enum layout_t { mem_row_major, mem_col_major };
namespace precision { struct tf32; }

__device__ inline float __float_to_tf32(float value) {
    return value != value ? value : __uint_as_float((__float_as_uint(value) + 0x1000) & ~0x1fffu);
}

namespace detail {
template <class Type> struct Traits {
    typedef Type Stored;
    typedef decltype(Type() * Type()) Sum;
    __device__ static Sum read(Type value) { return value; }
};
template <class Format> struct Traits<anyaccel::detail::Narrow<Format>> : Traits<float> {
    typedef anyaccel::detail::Narrow<Format> Stored;
};
template <> struct Traits<precision::tf32> : Traits<float> {
    __device__ static float read(float value) { return __uint_as_float(__float_as_uint(value) & ~0x1fffu); }
};

// A lane has every eighth row, and two of each eight columns.
__device__ inline unsigned row(unsigned nth) { return anyaccel::target::lane() % 32 / 4 + 8 * nth; }
__device__ inline unsigned column(unsigned nth) { return anyaccel::target::lane() % 4 * 2 + nth % 2 + nth / 2 * 8; }

struct Place {
    unsigned row, column;
    __device__ size_t offset(size_t stride, layout_t layout) const { return layout == mem_row_major ? row * stride + column : column * stride + row; }
};
template <class Use, int M, int N, int K> struct Shape;
template <int M, int N, int K> struct Shape<matrix_a, M, N, K> {
    static constexpr int count = M / 8 * K;
    __device__ static Place place(unsigned at) { return {row(at / K), at % K}; }
};
template <int M, int N, int K> struct Shape<matrix_b, M, N, K> {
    static constexpr int count = N / 4 * K;
    __device__ static Place place(unsigned at) { return {at % K, column(at / K)}; }
};
template <int M, int N, int K> struct Shape<accumulator, M, N, K> {
    static constexpr int count = M * N / 32;
    __device__ static constexpr unsigned nth_row(unsigned at) { return at / 2 % (M / 8); }
    __device__ static constexpr unsigned nth_column(unsigned at) { return at % 2 + at / (M / 4) * 2; }
    __device__ static Place place(unsigned at) { return {row(nth_row(at)), column(nth_column(at))}; }
};

template <class Layout> constexpr layout_t layout_of = mem_row_major;
template <> inline constexpr layout_t layout_of<col_major> = mem_col_major;

// A tensor core's lanes load and store together, and code relies on that for its order.
template <class Fragment, class Element> __device__ inline void load(Fragment& tile, const Element* first, unsigned stride, layout_t layout) {
    __syncwarp();
#pragma unroll
    for (int at = 0; at < tile.num_elements; ++at) tile.x[at] = first[Fragment::Shape::place(at).offset(stride, layout)];
    __syncwarp();
}
}

template <class Use, int M, int N, int K, class Type, class Layout = void> struct fragment {
    static_assert((M * N == 256 && M >= 8 && N >= 8 && K == 16) || (M == 16 && N == 16 && K == 8) || (M == 8 && N == 8 && K == 4),
                  "wmma has no tile of this shape");
    typedef detail::Shape<Use, M, N, K> Shape;
    typedef typename detail::Traits<Type>::Stored element_type, storage_element_type;
    enum { num_elements = Shape::count, num_storage_elements = num_elements };
    element_type x[num_elements];
};

template <class Fragment> __device__ inline void fill_fragment(Fragment& tile, typename Fragment::element_type value) {
    for (auto& element : tile.x) element = value;
}

template <class Use, int M, int N, int K, class Type, class Layout>
__device__ inline void load_matrix_sync(fragment<Use, M, N, K, Type, Layout>& tile, const typename detail::Traits<Type>::Stored* first, unsigned stride) {
    static_assert(!__is_same(Use, accumulator), "loading an accumulator takes a layout");
    detail::load(tile, first, stride, detail::layout_of<Layout>);
}
template <int M, int N, int K, class Type>
__device__ inline void load_matrix_sync(fragment<accumulator, M, N, K, Type>& tile, const Type* first, unsigned stride, layout_t layout) {
    detail::load(tile, first, stride, layout);
}

template <int M, int N, int K, class Type>
__device__ inline void store_matrix_sync(Type* first, const fragment<accumulator, M, N, K, Type>& tile, unsigned stride, layout_t layout) {
    __syncwarp();
#pragma unroll
    for (int at = 0; at < tile.num_elements; ++at) first[detail::Shape<accumulator, M, N, K>::place(at).offset(stride, layout)] = tile.x[at];
    __syncwarp();
}

template <int M, int N, int K, class Input, class LayoutA, class LayoutB, class Addend, class Result>
__device__ inline void mma_sync(fragment<accumulator, M, N, K, Result>& result, const fragment<matrix_a, M, N, K, Input, LayoutA>& a,
                                const fragment<matrix_b, M, N, K, Input, LayoutB>& b, const fragment<accumulator, M, N, K, Addend>& addend,
                                bool saturates = false) {
    typedef detail::Shape<accumulator, M, N, K> Shape;
    typedef detail::Traits<Input> Traits;
#pragma unroll
    for (int at = 0; at < Shape::count; ++at) {
        typename Traits::Sum sum = 0;
#pragma unroll
        for (int k = 0; k < K; ++k) sum += Traits::read(a.x[Shape::nth_row(at) * K + k]) * Traits::read(b.x[Shape::nth_column(at) * K + k]);
        if constexpr (__is_same(Result, int)) {
            long long total = (long long)sum + addend.x[at];
            result.x[at] = saturates && total != (int)total ? 0x7fffffff ^ total >> 63 : total;
        } else {
            result.x[at] = sum + (typename Traits::Sum)addend.x[at];
        }
    }
}
}
