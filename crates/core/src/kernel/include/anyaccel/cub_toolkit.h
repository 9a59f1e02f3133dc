// Stands in for <cub/cub.cuh> on NVIDIA, where that also brings in host code, which NVRTC cannot compile.
#pragma once
#include <cub/version.cuh>

// Before this version, every part of CUB has host code.
#if CUB_VERSION < 200400
#include <anyaccel/cub.h>
#else
// First, since in CUB 2 it brings in host code once another header has defined Thrust's version.
#include <cub/block/block_load.cuh>

#include <cub/block/block_adjacent_difference.cuh>
#include <cub/block/block_discontinuity.cuh>
#include <cub/block/block_exchange.cuh>
#include <cub/block/block_histogram.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
#include <cub/thread/thread_load.cuh>
#include <cub/thread/thread_operators.cuh>
#include <cub/thread/thread_store.cuh>
#include <cub/warp/warp_exchange.cuh>
#include <cub/warp/warp_load.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>
#include <cub/warp/warp_store.cuh>
#endif

// CUB 3 dropped these, which most code uses.
#if CUB_VERSION >= 300000
namespace cub {
using Sum = ::cuda::std::plus<>;
using Max = ::cuda::maximum<>;
using Min = ::cuda::minimum<>;
}
#endif
