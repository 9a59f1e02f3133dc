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
    typedef decltype(Type() * Type()) Total;
    __device__ static Total read(Type value) { return value; }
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
template <class Use, int Height, int Width, int Depth> struct Shape;
template <int Height, int Width, int Depth> struct Shape<matrix_a, Height, Width, Depth> {
    static constexpr int count = Height / 8 * Depth;
    __device__ static Place place(unsigned at) { return {row(at / Depth), at % Depth}; }
};
template <int Height, int Width, int Depth> struct Shape<matrix_b, Height, Width, Depth> {
    static constexpr int count = Width / 4 * Depth;
    __device__ static Place place(unsigned at) { return {at % Depth, column(at / Depth)}; }
};
template <int Height, int Width, int Depth> struct Shape<accumulator, Height, Width, Depth> {
    static constexpr int count = Height * Width / 32;
    __device__ static constexpr unsigned nth_row(unsigned at) { return at / 2 % (Height / 8); }
    __device__ static constexpr unsigned nth_column(unsigned at) { return at % 2 + at / (Height / 4) * 2; }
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

template <class Use, int Height, int Width, int Depth, class Type, class Layout = void> struct fragment {
    static_assert((Depth == 16 && Height * Width == 256 && Height >= 8 && Width >= 8) ||
                      (Height == 2 * Depth && Width == Height && (Depth == 8 || Depth == 4)),
                  "wmma has no tile of this shape");
    typedef detail::Shape<Use, Height, Width, Depth> Shape;
    typedef typename detail::Traits<Type>::Stored element_type, storage_element_type;
    enum { num_elements = Shape::count, num_storage_elements = num_elements };
    element_type x[num_elements];
};

template <class Fragment> __device__ inline void fill_fragment(Fragment& tile, typename Fragment::element_type value) {
    for (auto& element : tile.x) element = value;
}

template <class Use, int Height, int Width, int Depth, class Type, class Layout>
__device__ inline void load_matrix_sync(fragment<Use, Height, Width, Depth, Type, Layout>& tile,
                                        const typename detail::Traits<Type>::Stored* first, unsigned stride) {
    static_assert(!__is_same(Use, accumulator), "loading an accumulator takes a layout");
    detail::load(tile, first, stride, detail::layout_of<Layout>);
}
template <int Height, int Width, int Depth, class Type>
__device__ inline void load_matrix_sync(fragment<accumulator, Height, Width, Depth, Type>& tile, const Type* first,
                                        unsigned stride, layout_t layout) {
    detail::load(tile, first, stride, layout);
}

template <int Height, int Width, int Depth, class Type>
__device__ inline void store_matrix_sync(Type* first, const fragment<accumulator, Height, Width, Depth, Type>& tile,
                                         unsigned stride, layout_t layout) {
    __syncwarp();
#pragma unroll
    for (int at = 0; at < tile.num_elements; ++at)
        first[detail::Shape<accumulator, Height, Width, Depth>::place(at).offset(stride, layout)] = tile.x[at];
    __syncwarp();
}

template <int Height, int Width, int Depth, class Factor, class LayoutA, class LayoutB, class Addend, class Result>
__device__ inline void mma_sync(fragment<accumulator, Height, Width, Depth, Result>& result,
                                const fragment<matrix_a, Height, Width, Depth, Factor, LayoutA>& a,
                                const fragment<matrix_b, Height, Width, Depth, Factor, LayoutB>& b,
                                const fragment<accumulator, Height, Width, Depth, Addend>& addend, bool saturates = false) {
    typedef detail::Shape<accumulator, Height, Width, Depth> Shape;
    typedef detail::Traits<Factor> Traits;
#pragma unroll
    for (int at = 0; at < Shape::count; ++at) {
        typename Traits::Total sum = 0;
#pragma unroll
        for (int k = 0; k < Depth; ++k)
            sum += Traits::read(a.x[Shape::nth_row(at) * Depth + k]) * Traits::read(b.x[Shape::nth_column(at) * Depth + k]);
        if constexpr (__is_same(Result, int)) {
            long long total = (long long)sum + addend.x[at];
            result.x[at] = saturates && total != (int)total ? 0x7fffffff ^ total >> 63 : total;
        } else {
            result.x[at] = sum + (typename Traits::Total)addend.x[at];
        }
    }
}
}
