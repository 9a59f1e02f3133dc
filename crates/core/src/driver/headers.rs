//! The headers that kernels can include with no set-up.

/// What each compiler puts before a program.
pub const PRELUDE: &str = "#include <anyaccel/prelude.h>\n";

type Header = (&'static str, &'static str);

macro_rules! files {
    ($($name:literal),*) => {
        &[$(($name, include_str!(concat!("../kernel/include/", $name)))),*]
    };
}

macro_rules! aliases {
    ($($target:literal: $($name:literal)*;)*) => {
        &[$($(($name, concat!("#include <", $target, ">\n")),)*)*]
    };
}

macro_rules! lacking {
    ($($name:literal)*) => {
        &[$(($name, concat!("#error \"", $name, " is for NVIDIA only: put its use under #ifdef ANYACCEL_CUDA\"\n"))),*]
    };
}

macro_rules! renamed {
    ($([$($name:literal)*] $suffixes:tt)*) => {
        &[("anyaccel/renamed.h", concat!($($(renamed!($name $suffixes),)*)*))]
    };
    ($name:literal [$($suffix:literal)*]) => {
        concat!($("#define ", $name, $suffix, " anyaccel_", $name, $suffix, "\n"),*)
    };
}

const EVERYWHERE: [&[Header]; 2] = [
    files![
        "anyaccel/prelude.h",
        "anyaccel/reduce.h",
        "anyaccel/libc.h",
        "anyaccel/std.h",
        "anyaccel/tuple.h",
        "anyaccel/cub.h"
    ],
    aliases! {
        "anyaccel/libc.h": "assert.h" "float.h" "inttypes.h" "limits.h" "math.h" "stdbool.h" "stddef.h" "stdint.h"
            "stdio.h" "stdlib.h" "string.h" "cassert" "cfloat" "cinttypes" "climits" "cmath" "cstddef" "cstdint"
            "cstdio" "cstdlib" "cstring" "ctime" "time.h" "new";
        "anyaccel/std.h": "algorithm" "functional" "initializer_list" "limits" "type_traits" "utility";
        "anyaccel/tuple.h": "array" "tuple";
    },
];

const BESIDE_THE_TOOLKIT: &[Header] =
    &[("cub/cub.cuh", include_str!("../kernel/include/anyaccel/cub_toolkit.h"))];

const IN_PLACE_OF_THE_TOOLKIT: [&[Header]; 4] = [
    files![
        "anyaccel/rocm.h",
        "anyaccel/vectors.h",
        "anyaccel/warp.h",
        "anyaccel/across.h",
        "anyaccel/intrinsics.h",
        "anyaccel/integers.h",
        "anyaccel/narrow.h",
        "anyaccel/cuda_std.h",
        "cuComplex.h",
        "cuda.h",
        "cuda_fp16.h",
        "cuda_bf16.h",
        "cuda_fp8.h",
        "cooperative_groups.h",
        "math_constants.h",
        "mma.h"
    ],
    aliases! {
        "anyaccel/libc.h": "builtin_types.h" "cuda_runtime.h" "cuda_runtime_api.h" "device_atomic_functions.h"
            "device_functions.h" "device_launch_parameters.h" "device_types.h" "driver_types.h" "math_functions.h"
            "vector_functions.h" "vector_types.h" "hip/hip_runtime.h";
        "cuda_fp16.h": "hip/hip_fp16.h";
        "cooperative_groups.h": "cooperative_groups/reduce.h" "cooperative_groups/scan.h";
        "anyaccel/cuda_std.h": "cuda/cmath" "cuda/functional" "cuda/std/array" "cuda/std/bit" "cuda/std/cassert"
            "cuda/std/cfloat" "cuda/std/climits" "cuda/std/cmath" "cuda/std/cstddef" "cuda/std/cstdint"
            "cuda/std/cstdlib" "cuda/std/cstring" "cuda/std/functional" "cuda/std/initializer_list" "cuda/std/limits"
            "cuda/std/tuple" "cuda/std/type_traits" "cuda/std/utility";
        "anyaccel/cub.h": "cub/cub.cuh" "cub/block/block_load.cuh" "cub/block/block_reduce.cuh"
            "cub/block/block_scan.cuh" "cub/block/block_store.cuh" "cub/thread/thread_operators.cuh"
            "cub/util_type.cuh" "cub/version.cuh" "cub/warp/warp_reduce.cuh" "cub/warp/warp_scan.cuh";
    },
    // Some version of hipRTC has each of these, and ours could not overload it. Each name takes each suffix.
    renamed! {
        [
            "__shfl_sync" "__shfl_up_sync" "__shfl_down_sync" "__shfl_xor_sync" "__ballot_sync" "__any_sync" "__all_sync"
            "__match_any_sync" "__match_all_sync" "__syncwarp" "__activemask" "__trap" "__nanosleep"
            "__popc" "__popcll" "__ffs" "__ffsll" "__umul24" "__funnelshift_lc" "__funnelshift_rc" "__mul64hi" "__sad"
            "__usad" "__hadd" "__rhadd" "__uhadd" "__urhadd" "__saturatef" "__frsqrt_rn"
            "__dadd_rn" "__dsub_rn" "__dmul_rn" "__ddiv_rn" "expm1" "expm1f" "log1p" "log1pf" "ilogb" "ilogbf"
            "half" "half2" "__half" "__half2" "__half_raw" "__half2_raw" "__float2half" "__double2half" "__short_as_half"
            "__ushort_as_half" "__float2half2_rn" "__floats2half2_rn" "__float22half2_rn" "make_half2"
            "__float2bfloat16" "__double2bfloat16" "__short_as_bfloat16" "__ushort_as_bfloat16" "__float2bfloat162_rn"
            "__floats2bfloat162_rn" "__float22bfloat162_rn" "uchar" "ullong" "int64_t" "uint64_t"
        ] [""]
        ["atomic"] ["Add" "Sub" "Exch" "Min" "Max" "And" "Or" "Xor" "Inc" "Dec" "CAS"]
        ["__reduce_"] ["add_sync" "min_sync" "max_sync" "and_sync" "or_sync" "xor_sync"]
        [
            "__fadd" "__fsub" "__fmul" "__fdiv" "__frcp" "__fsqrt"
            "__float2int" "__float2uint" "__float2ll" "__float2ull" "__double2int" "__double2uint" "__double2ll" "__double2ull"
            "__float2half" "__short2half" "__ushort2half" "__int2half" "__uint2half" "__ll2half" "__ull2half"
        ] ["_rn" "_rz" "_rd" "_ru"]
        ["__double2float" "__int2float" "__uint2float" "__ll2float" "__ull2float"] ["_rz" "_rd" "_ru"]
        [
            "char" "uchar" "short" "ushort" "int" "uint" "long" "ulong" "longlong" "ulonglong" "float" "double"
            "make_char" "make_uchar" "make_short" "make_ushort" "make_int" "make_uint" "make_long" "make_ulong"
            "make_longlong" "make_ulonglong" "make_float" "make_double"
        ] ["1" "2" "3" "4"]
    },
    lacking! {
        "cuda_fp6.h" "cuda_fp4.h" "cuda_pipeline.h" "cuda_awbarrier.h" "curand_kernel.h"
        "cooperative_groups/memcpy_async.h" "cuda/atomic" "cuda/barrier" "cuda/pipeline" "cuda/ptx"
    },
];

/// The name and text of each header for a compiler that has the CUDA toolkit's.
pub fn standard_headers() -> impl Iterator<Item = Header> {
    EVERYWHERE.into_iter().flatten().chain(BESIDE_THE_TOOLKIT).copied()
}

/// The same for one that has not.
pub fn portable_headers() -> impl Iterator<Item = Header> {
    EVERYWHERE.into_iter().chain(IN_PLACE_OF_THE_TOOLKIT).flatten().copied()
}
