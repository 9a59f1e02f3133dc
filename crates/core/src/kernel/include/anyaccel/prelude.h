// Comes before every program. It defines one of ANYACCEL_CPU, ANYACCEL_OPENCL, ANYACCEL_HIP and ANYACCEL_CUDA, and
// ANYACCEL_WARP_SIZE. Away from NVIDIA it also gives what CUDA source takes for granted.
#pragma once

#if defined(ANYACCEL_CPU)
#include <anyaccel/cpu.h>
#include <anyaccel/cpu_special.h>
#elif defined(ANYACCEL_OPENCL)
#include <anyaccel/opencl.h>
#elif defined(__HIPCC_RTC__) || defined(__HIP__)
#define ANYACCEL_HIP 1
#include <anyaccel/rocm.h>
#else
#define ANYACCEL_CUDA 1
#define ANYACCEL_WARP_SIZE 32
// NVRTC merges two copies through a temporary into one. From 128 bytes on, that is a forward loop, which is wrong where
// source and destination overlap. Its option against that would unroll every large copy in the process.
extern "C" __device__ __forceinline__ void* unmerged_memcpy(void* to, const void* from, size_t bytes) {
    if (bytes >= 128) asm volatile("" ::: "memory");
    memcpy(to, from, bytes);
    if (bytes >= 128) asm volatile("" ::: "memory");
    return to;
}
#define memcpy unmerged_memcpy
#endif
#ifndef ANYACCEL_CUDA
#include <anyaccel/intrinsics.h>
#include <anyaccel/integers.h>
#include <anyaccel/across.h>

// Source takes the branches that NVRTC 12.4 takes for an RTX 4090. That card has bf16 and fp8, and none of the
// clusters and bulk copies that code for later ones uses.
#define __CUDA_ARCH__ 890
#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __CUDACC_VER_MAJOR__ 12
#define __CUDACC_VER_MINOR__ 4
#define __CUDACC_VER_BUILD__ 0
#define CUDART_VERSION 12040

// For the declarations of launchers, which share headers with kernels.
typedef struct CUstream_st* cudaStream_t;
typedef unsigned long long cudaTextureObject_t;
typedef enum cudaError { cudaSuccess } cudaError_t;

// NVRTC lets braces narrow a number.
#ifdef __clang__
#pragma clang diagnostic ignored "-Wc++11-narrowing"
#else
#pragma GCC diagnostic ignored "-Wnarrowing"
#endif
#endif

// NVRTC has no built-in for either.
#if !defined(ANYACCEL_CUDA)
#define ANYACCEL_FLOAT(bits, built_in) (built_in)
#elif __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204
#define ANYACCEL_FLOAT(bits, built_in) __builtin_bit_cast(float, bits)
#else
#define ANYACCEL_FLOAT(bits, built_in) __int_as_float(bits)
#endif
#ifndef INFINITY
#define INFINITY ANYACCEL_FLOAT(0x7f800000, __builtin_inff())
#endif
#ifndef NAN
#define NAN ANYACCEL_FLOAT(0x7fc00000, __builtin_nanf(""))
#endif
