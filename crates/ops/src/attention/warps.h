// Tiles of 64 heads in shared memory, and their products with the 16 rows that each of a block's four warps has in its registers.
#pragma once
#include "matrix_cores.h"

constexpr int TILE = 64, THREADS = 2 * TILE, COLUMNS = (SIZE + 31) / 32 * 32;

// Hopper's instructions take all four warps, read a tile straight from shared memory, and end later.
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define HAS_WARPGROUPS 1
#else
#define HAS_WARPGROUPS 0
#endif
// The rows whose warps must all take part in a product.
constexpr int TEAM = HAS_WARPGROUPS ? TILE : 16;

__device__ inline int lane() { return threadIdx.x % 32; }
// The first row of this warp, and of its team.
__device__ inline int warp_row() { return threadIdx.x / 32 * 16; }
__device__ inline int team_row() { return HAS_WARPGROUPS ? 0 : warp_row(); }

// Stripes of 64 columns. A row's packs are shuffled by its number, which keeps both rows and columns clear of bank conflicts,
// and is Hopper's "128-byte swizzle". For that, a tile starts at a multiple of 1,024 bytes.
struct Tile {
    alignas(16) Real stripes[(COLUMNS + 63) / 64][TILE][64];
    __device__ Real* at(unsigned row, unsigned column) { return &stripes[column / 64][row][column % 64 ^ row % 8 * PACK]; }
};

// A warp's left factor, in parts of 16 columns.
template <int N> struct Factor { Words parts[N / 16]; };

template <int N> struct Sums {
    float at[N / 8][4];
    __device__ static int row(int i) { return lane() / 4 + i / 2 * 8; }
    __device__ static int column(int n, int i) { return 8 * n + lane() % 4 * 2 + i % 2; }
};
#define EACH_SUM(n, i, N) EACH(n, (N) / 8) EACH(i, 4)

// The 16 × 16 matrix at this place. Its quarters come by columns if `IS_DOWN`, and otherwise by rows.
template <bool IS_DOWN, bool TRANSPOSES = false> __device__ inline Words load_square(Tile& tile, unsigned row, unsigned column) {
    return load_matrices<TRANSPOSES>([&](unsigned n, unsigned within) {
        return tile.at(row / 8 * 8 + 8 * (IS_DOWN ? n % 2 : n / 2) + within, column + 8 * (IS_DOWN ? n / 2 : n % 2));
    });
}

__device__ inline Factor<COLUMNS> own_rows(Tile& tile) {
    Factor<COLUMNS> factor;
    EACH(k, COLUMNS / 16) factor.parts[k] = load_square<true>(tile, warp_row(), 16 * k);
    return factor;
}

template <int N> __device__ inline Factor<N> rounded(const Sums<N>& sums) {
    Factor<N> factor;
    EACH(n, N / 8) EACH(h, 2) factor.parts[n / 2].items[n % 2 * 2 + h] = round_pair(sums.at[n][2 * h], sums.at[n][2 * h + 1]);
    return factor;
}

// Adds `factor` times the `K` rows of `tile` from `first` on. With `IS_TRANSPOSED`, it instead sets the sums to `factor` times
// the transpose of `N` rows.
template <bool IS_TRANSPOSED, int N, int K> __device__ inline void warp_product(Sums<N>& sums, const Factor<K>& factor, Tile& tile, int first) {
    if (IS_TRANSPOSED) sums = {};
    EACH(k, K / 16) EACH(j, N / 16) {
        Words b = IS_TRANSPOSED ? load_square<false>(tile, first + 16 * j, 16 * k) : load_square<true, true>(tile, first + 16 * k, 16 * j);
        EACH(h, 2) multiply(sums.at[2 * j + h], factor.parts[k], b.items[2 * h], b.items[2 * h + 1]);
    }
}

#if HAS_WARPGROUPS
// Keeps the compiler from moving a use of the sums across this place.
template <int N> __device__ inline void pin(Sums<N>& sums) { EACH_SUM(n, i, N) asm volatile("" : "+f"(sums.at[n][i]) :: "memory"); }

// As `warp_product`, for the whole team. The sums are not to be touched before `finish`.
template <bool IS_TRANSPOSED, int N, int K> __device__ inline void start_product(Sums<N>& sums, Factor<K> factor, Tile& tile, int first) {
    // A descriptor has the swizzle, the step between groups of eight rows, and an address. Both are in packs.
    constexpr uint64_t FORM = 1ull << 62 | 64ull << 32 | 64 << 16;
    unsigned start = (unsigned)__cvta_generic_to_shared(tile.stripes[0][first]) % (1 << 18) / 16;
    pin(sums);
    EACH(k, K / 16) EACH(i, 4) asm volatile("" : "+r"(factor.parts[k].items[i]));
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    EACH(k, K / 16) EACH(j, N / 32) {
        int row = IS_TRANSPOSED ? 32 * j : 16 * k, column = IS_TRANSPOSED ? 16 * k : 32 * j;
        uint64_t descriptor = FORM + start + ((column / 64 * TILE + row) * 64 + column % 64) / PACK;
        const unsigned* a = factor.parts[k].items;
#define FOUR(n) "+f"(sums.at[4 * j + n][0]), "+f"(sums.at[4 * j + n][1]), "+f"(sums.at[4 * j + n][2]), "+f"(sums.at[4 * j + n][3])
#define WGMMA(type) \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, %21, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32." type "." type \
        " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19}, %20, adds, 1, 1, %22; }" \
        : FOUR(0), FOUR(1), FOUR(2), FOUR(3) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor), \
          "r"(int(!IS_TRANSPOSED || k > 0)), "n"(int(!IS_TRANSPOSED)))
        if constexpr (std::is_same_v<Real, half>) WGMMA("f16");
        else WGMMA("bf16");
    }
}

template <class... All> __device__ inline void finish(All&... sums) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    (pin(sums), ...);
}

// A barrier, after which products see what each warp has copied.
__device__ inline void share_tiles() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
}
#else
template <bool IS_TRANSPOSED, int N, int K> __device__ inline void start_product(Sums<N>& sums, Factor<K> factor, Tile& tile, int first) {
    warp_product<IS_TRANSPOSED>(sums, factor, tile, first);
}
template <class... All> __device__ inline void finish(All&...) {}
__device__ inline void share_tiles() { __syncthreads(); }
#endif

// One head of each token of a sequence, of which those from `begin` up to `end` count. A warp moves its own rows of a tile.
template <class Element> struct Head {
    Element* start;
    uint64_t step;
    int begin, end;

    // Visits each of this lane's packs in the tile that starts at the token `first`.
    template <class Visit> __device__ void each_pack(Tile& tile, int first, Visit visit) const {
        int row = warp_row() + lane() / 8, column = lane() % 8 * PACK;
        Element* pack = start + (first + row) * step + column;
        EACH(n, 4) {
            bool counts = first + row >= begin && first + row < end;
            EACH(j, (COLUMNS + 63) / 64) {
                visit(tile.at(row, 64 * j + column), pack + 64 * j, counts && (64 * j + 64 <= SIZE || 64 * j + column < SIZE));
            }
            row += 4, pack += 4 * step;
        }
    }

    // What does not count becomes zeros.
    __device__ void fetch(Tile& tile, int first) const { each_pack(tile, first, [](auto... all) { start_copy(all...); }); }

    // The sums pass through `tile`, to leave in whole packs.
    __device__ void store(const Sums<COLUMNS>& sums, Tile& tile, int first) const {
        Factor<COLUMNS> words = rounded(sums);
        __syncwarp();
        EACH(n, COLUMNS / 8) EACH(h, 2) {
            *(Pair*)tile.at(warp_row() + sums.row(2 * h), sums.column(n, 0)) = same_bits<Pair>(words.parts[n / 2].items[n % 2 * 2 + h]);
        }
        __syncwarp();
        each_pack(tile, first, [](Real* from, Real* to, bool counts) { if (counts) *(Words*)to = *(Words*)from; });
    }
};
