// What Clang's optimizer can make of portable source, asked for by name so that each surely occurs. Each is compared
// with arithmetic in 64 bits, on operands that the compiler cannot tell to be the same.
typedef long long Wide;

#define CHECK(holds) if (!(holds)) failures[__LINE__ - 1] = width;

template <class Value> __device__ Value hidden(Value value) {
    volatile Value kept = value;
    return kept;
}

template <int width> __device__ void integers(unsigned* failures) {
    typedef _BitInt(width) Signed;
    typedef unsigned _BitInt(width) Unsigned;
    constexpr Wide all = (1LL << width) - 1, most = all / 2, least = ~most;
    const Wide edges[] = {0, 1, 3, -1, -2, most, least, most / 3};
    Wide x = hidden(edges[blockIdx.x]), y = hidden(edges[threadIdx.x]), u = x & all, v = y & all;
    Signed sx = hidden(x), sy = hidden(y), sr;
    Unsigned ux = sx, uy = sy, ur;
    auto clamped = [](Wide value, Wide low, Wide high) { return min(max(hidden(value), low), high); };

    CHECK(Wide(Unsigned(ux + uy) / Unsigned(3)) == ((u + v) & all) / 3)
    CHECK(Wide(Unsigned(ux - uy) / Unsigned(3)) == ((u - v) & all) / 3)
    CHECK(Wide(Unsigned(ux * uy) / Unsigned(3)) == (u * v & all) / 3)
    CHECK((Unsigned(ux << 2) > uy) == ((u << 2 & all) > v))
    CHECK(Wide(sx >> 1) == x >> 1 && Wide(sx / Signed(-3)) == x / -3 && Wide(sx % Signed(3)) == x % 3)
    CHECK((sx < sy) == (x < y))
    CHECK((float)sx == (float)x && Wide(Unsigned(Signed(hidden(-3.5f))) / Unsigned(3)) == (all - 2) / 3)
    CHECK(Wide(Unsigned(__builtin_elementwise_abs(sx))) == abs(x))
    CHECK(Wide(__builtin_elementwise_min(sx, sy)) == min(x, y) && Wide(__builtin_elementwise_max(sx, sy)) == max(x, y))
    CHECK(Wide(__builtin_elementwise_min(ux, uy)) == min(u, v) && Wide(__builtin_elementwise_max(ux, uy)) == max(u, v))
    CHECK(Wide(__builtin_elementwise_add_sat(sx, sy)) == clamped(x + y, least, most))
    CHECK(Wide(__builtin_elementwise_sub_sat(sx, sy)) == clamped(x - y, least, most))
    CHECK(Wide(__builtin_elementwise_add_sat(ux, uy)) == clamped(u + v, 0, all))
    CHECK(Wide(__builtin_elementwise_sub_sat(ux, uy)) == clamped(u - v, 0, all))
    CHECK(__builtin_add_overflow(sx, sy, &sr) == (x + y != clamped(x + y, least, most)))
    CHECK(__builtin_sub_overflow(sx, sy, &sr) == (x - y != clamped(x - y, least, most)))
    CHECK(__builtin_mul_overflow(sx, sy, &sr) == (x * y != clamped(x * y, least, most)))
    CHECK(__builtin_add_overflow(ux, uy, &ur) == (u + v > all) && Wide(ur) == ((u + v) & all))
    CHECK(__builtin_sub_overflow(ux, uy, &ur) == (u < v))
    CHECK(__builtin_mul_overflow(ux, uy, &ur) == (hidden(u * v) > all))
    CHECK(__builtin_clzg(ux, width) == __clzll(u) - 64 + width && __builtin_ctzg(ux, width) == __ffsll(u | ~all) - 1)
    CHECK(__builtin_popcountg(ux) == __popcll(u))
    CHECK(Wide(__builtin_elementwise_bitreverse(ux)) == __brevll(u) >> (64 - width))
    CHECK(Wide(__builtin_elementwise_fshl(ux, uy, uy)) == ((u << v % width | v >> (width - v % width)) & all))
    CHECK(Wide(__builtin_elementwise_fshr(ux, uy, ux)) == ((v >> u % width | u << (width - u % width)) & all))
}

__device__ void floats(unsigned* failures) {
    constexpr int width = 32;
    const float edges[] = {0.0f, -0.0f, 1, -1, INFINITY, -INFINITY, NAN, 0x1p-100f};
    float x = edges[blockIdx.x], y = edges[threadIdx.x];
    auto is = [=](float found, float number) { return isnan(x) || isnan(y) ? isnan(found) : __float_as_int(found) == __float_as_int(number); };
    CHECK(is(__builtin_elementwise_minimum(x, y), fminf(x, y)))
    CHECK(is(__builtin_elementwise_maximum(x, y), fmaxf(x, y)))
}

__device__ void six_bytes(unsigned* failures) {
    constexpr int width = 48;
    unsigned long long x = 0x0807060504030201 * threadIdx.x;
    CHECK(__builtin_bswapg((unsigned _BitInt(width))hidden(x)) == __builtin_bswap64(x) >> 16)
}

// For 8 blocks of 8 threads.
extern "C" __global__ void widths(unsigned* failures, unsigned) {
    integers<5>(failures);
    integers<16>(failures);
    integers<24>(failures);
    floats(failures);
    six_bytes(failures);
}
