// What CUDA source takes for granted, for clang's `-x hip --offload=spirv64`.
// The functions that are only declared here are filled in afterwards, by the passes in `spirv/`.
#pragma once

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;

#define ANYACCEL_WARP_SIZE 32
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __shared__ __attribute__((shared))
#define __constant__ __attribute__((constant))
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads, ...) __attribute__((annotate("anyaccel_bounds", (unsigned)(threads))))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define NULL __null

// The headers that are borrowed from the CPU do not say `__device__`.
#pragma clang force_cuda_host_device begin
#include <anyaccel/vectors.h>

#define ANYACCEL_FIXED __attribute__((const, noconvergent))
ANYACCEL_FIXED size_t __spirv_BuiltInLocalInvocationId(int);
ANYACCEL_FIXED size_t __spirv_BuiltInWorkgroupId(int);
ANYACCEL_FIXED size_t __spirv_BuiltInWorkgroupSize(int);
ANYACCEL_FIXED size_t __spirv_BuiltInNumWorkgroups(int);
ANYACCEL_FIXED size_t __spirv_ocl_u_mul_hi(size_t, size_t);
void __spirv_ControlBarrier(int execution_scope, int memory_scope, int semantics);
void __spirv_MemoryBarrier(int scope, int semantics);

extern "C" {
// These two become parameters of the kernels that call them.
ANYACCEL_FIXED unsigned anyaccel_shape();
ANYACCEL_FIXED unsigned long long anyaccel_report();
// Returns from the kernel.
[[noreturn]] void anyaccel_exit();
int printf(const char*, ...);
// OpenCL has neither, so a kernel that calls one is refused.
long long clock64();
void grid_sync();
}

namespace anyaccel::opencl {
// SPIR-V's scopes, and its semantics for a sequentially consistent order of shared and global memory.
enum : int { device = 1, work_group = 2, sub_group = 3, all_memory = 0x310 };

// OpenCL does not say how it cuts a block of several axes into sub-groups. So a kernel that uses them runs such a
// block along one axis, and is told its shape, with 11 bits for x and for y. Otherwise the shape is zero.
inline unsigned block_size(int axis) {
#ifdef ANYACCEL_SUBGROUPS
    if (unsigned shape = anyaccel_shape()) return shape >> 11 * axis & 2047;
#endif
    return __spirv_BuiltInWorkgroupSize(axis);
}
inline unsigned thread_index(int axis) {
#ifdef ANYACCEL_SUBGROUPS
    if (anyaccel_shape()) {
        unsigned thread = __spirv_BuiltInLocalInvocationId(0), row = thread / block_size(0);
        return axis == 0 ? thread % block_size(0) : axis == 1 ? row % block_size(1) : row / block_size(1);
    }
#endif
    return __spirv_BuiltInLocalInvocationId(axis);
}

// The same as in health.rs. `claimed` is on the device, and `text` on the host.
struct Report {
    unsigned claimed;
    unsigned long long text;
};
constexpr unsigned report_len = 1024;

// OpenCL has no trap. The first thread to fail tells the host why, and each leaves its kernel.
[[noreturn]] inline void fail(const char* message) {
    auto report = (Report*)(__attribute__((opencl_global)) Report*)anyaccel_report();
    if (__scoped_atomic_exchange_n(&report->claimed, 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_DEVICE) == 0) {
        auto text = (volatile __attribute__((opencl_global)) char*)report->text;
#pragma nounroll
        for (unsigned at = 0; at < report_len - 1 && message[at]; ++at) text[at] = message[at];
    }
    anyaccel_exit();
}

// Objects and not macros, since source may use their names for other things too.
#define ANYACCEL_AXES(name, read) \
    struct name { \
        __declspec(property(get = get_x)) unsigned x; \
        __declspec(property(get = get_y)) unsigned y; \
        __declspec(property(get = get_z)) unsigned z; \
        static unsigned get_x() { return read(0); } \
        static unsigned get_y() { return read(1); } \
        static unsigned get_z() { return read(2); } \
        operator uint3() const { return {x, y, z}; } \
        operator dim3() const { return {x, y, z}; } \
    };
ANYACCEL_AXES(ThreadIndex, thread_index) ANYACCEL_AXES(BlockIndex, __spirv_BuiltInWorkgroupId)
ANYACCEL_AXES(BlockSize, block_size) ANYACCEL_AXES(GridSize, __spirv_BuiltInNumWorkgroups)
#undef ANYACCEL_AXES
}
static constexpr __device__ anyaccel::opencl::ThreadIndex threadIdx;
static constexpr __device__ anyaccel::opencl::BlockIndex blockIdx;
static constexpr __device__ anyaccel::opencl::BlockSize blockDim;
static constexpr __device__ anyaccel::opencl::GridSize gridDim;
static constexpr int warpSize = ANYACCEL_WARP_SIZE;

inline void __syncthreads() {
    using namespace anyaccel::opencl;
    __spirv_ControlBarrier(work_group, work_group, all_memory);
}
inline void __threadfence_block() { __spirv_MemoryBarrier(anyaccel::opencl::work_group, anyaccel::opencl::all_memory); }
inline void __threadfence() { __spirv_MemoryBarrier(anyaccel::opencl::device, anyaccel::opencl::all_memory); }
inline void __threadfence_system() { __threadfence(); }
inline void __nanosleep(unsigned) {}
[[noreturn]] inline void __trap() { anyaccel::opencl::fail("a trap"); }
inline void* memcpy(void* to, const void* from, size_t bytes) { return __builtin_memcpy(to, from, bytes); }
inline void* memset(void* to, int byte, size_t bytes) { return __builtin_memset(to, byte, bytes); }

#define ANYACCEL_QUOTE(text) #text
#define ANYACCEL_TEXT(text) ANYACCEL_QUOTE(text)
#define assert(holds) \
    ((holds) ? (void)0 : anyaccel::opencl::fail("the failed assertion `" #holds "` at " __FILE__ ":" ANYACCEL_TEXT(__LINE__)))

#include <anyaccel/opencl_warps.h>
#include <anyaccel/warp.h>
// PoCL's never reaches 1.
#define __builtin_tanhf(x) (__builtin_fabsf(x) > 10 ? __builtin_copysignf(1, x) : __builtin_tanhf(x))
// PoCL's give +0 for the least numbers, and where `tgamma` underflows from below.
#define __builtin_log1pf(x) (__builtin_fabsf(x) < __FLT_MIN__ ? x : __builtin_log1pf(x))
#define __builtin_log1p(x) (__builtin_fabs(x) < __DBL_MIN__ ? x : __builtin_log1p(x))
#define __builtin_tgammaf(x) __builtin_copysignf(__builtin_tgammaf(x), __builtin_fmodf(x, 2) < -1 ? 1 : x)
#define __builtin_tgamma(x) __builtin_copysign(__builtin_tgamma(x), __builtin_fmod(x, 2) < -1 ? 1 : x)
// OpenCL has these under other names.
#define __builtin_lrintf(x) (long)__builtin_rintf(x)
#define __builtin_lroundf(x) (long)__builtin_roundf(x)
#define __builtin_lrint(x) (long)__builtin_rint(x)
#define __builtin_lround(x) (long)__builtin_round(x)
#define __builtin_llrint __builtin_lrint
#define __builtin_llround __builtin_lround
#define __builtin_scalbn __builtin_ldexp
// Clang crashes on its own `frexp` if the exponent is not used.
#define __builtin_frexpf(x, power) \
    __builtin_ldexpf(x, -(*power = x != 0 && __builtin_isfinite(x) ? __builtin_ilogbf(x) + 1 : 0))
#define __builtin_frexp(x, power) \
    __builtin_ldexp(x, -(*power = x != 0 && __builtin_isfinite(x) ? __builtin_ilogb(x) + 1 : 0))
#include <anyaccel/cpu_maths.h>
#include <anyaccel/cpu_special.h>
#include <anyaccel/opencl_atomics.h>
#undef ANYACCEL_FIXED

// Every thread clears the count, as any may have returned.
__device__ inline int __syncthreads_count(int yes) {
    __shared__ int count;
    __syncthreads();
    count = 0;
    __syncthreads();
    if (yes) atomicAdd(&count, 1);
    __syncthreads();
    return count;
}
__device__ inline int __syncthreads_or(int yes) { return __syncthreads_count(yes) != 0; }
__device__ inline int __syncthreads_and(int yes) { return __syncthreads_count(!yes) == 0; }
#pragma clang force_cuda_host_device end
