// CUDA's vector types, with its sizes and alignments. hipRTC's own have operators, which clash with a program's.
#pragma once

#define ANYACCEL_VECTORS(name, Type) \
    struct name##1 { Type x; }; \
    struct alignas(2 * sizeof(Type)) name##2 { Type x, y; }; \
    struct name##3 { Type x, y, z; }; \
    struct alignas(sizeof(Type) < 4 ? 4 * sizeof(Type) : 16) name##4 { Type x, y, z, w; }; \
    __device__ constexpr name##1 make_##name##1(Type x) { return {x}; } \
    __device__ constexpr name##2 make_##name##2(Type x, Type y) { return {x, y}; } \
    __device__ constexpr name##3 make_##name##3(Type x, Type y, Type z) { return {x, y, z}; } \
    __device__ constexpr name##4 make_##name##4(Type x, Type y, Type z, Type w) { return {x, y, z, w}; }
ANYACCEL_VECTORS(char, signed char) ANYACCEL_VECTORS(uchar, unsigned char)
ANYACCEL_VECTORS(short, short) ANYACCEL_VECTORS(ushort, unsigned short)
ANYACCEL_VECTORS(int, int) ANYACCEL_VECTORS(uint, unsigned)
ANYACCEL_VECTORS(long, long) ANYACCEL_VECTORS(ulong, unsigned long)
ANYACCEL_VECTORS(longlong, long long) ANYACCEL_VECTORS(ulonglong, unsigned long long)
ANYACCEL_VECTORS(float, float) ANYACCEL_VECTORS(double, double)
#undef ANYACCEL_VECTORS

#ifndef ANYACCEL_HIP
struct dim3 {
    unsigned x, y, z;
    __device__ constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    __device__ constexpr dim3(uint3 sizes) : x(sizes.x), y(sizes.y), z(sizes.z) {}
    __device__ constexpr operator uint3() const { return {x, y, z}; }
};
#endif
