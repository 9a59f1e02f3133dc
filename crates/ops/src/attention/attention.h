// What attention's kernels share. The host defines `Real`, the type of the elements, and `SIZE`, that of a head.
#pragma once
#include <anyaccel/reduce.h>
#include <ops/element.h>

constexpr int PACK = 8, PACKS = (SIZE + PACK - 1) / PACK, WIDTH = PACKS * PACK;
typedef ops::Pack<float, PACK> Floats;

// Below any score, and finite, so that a query with no visible key gives no NaN.
constexpr float LEAST = -3e38f;

// A loop of a fixed length, which keeps its arrays in registers.
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

struct Shape {
    unsigned batch, queries, keys, heads, key_heads, size, is_causal;
    float scale;
};

struct Strides {
    uint64_t start, sequence, token, head;
    __device__ uint64_t at(unsigned b, unsigned t, unsigned h) const { return start + b * sequence + t * token + h * head; }
};

// What counts in one sequence: the queries from `first_query` up to `queries`, and the keys up to `keys`.
struct Lengths {
    int first_query, queries, keys;
    bool is_causal;

    __device__ Lengths(const Shape& shape, const unsigned* query_lengths, const unsigned* key_lengths, unsigned sequence) {
        queries = query_lengths ? min(query_lengths[sequence], shape.queries) : shape.queries;
        keys = key_lengths ? min(key_lengths[sequence], shape.keys) : shape.keys;
        if (queries == 0 || keys == 0) queries = keys = 0;
        is_causal = shape.is_causal;
        first_query = is_causal ? max(queries - keys, 0) : 0;
    }

    // How many keys a query sees. Padding sees none.
    __device__ int visible(int query) const {
        if (query < first_query || query >= queries) return 0;
        return is_causal ? keys - (queries - 1 - query) : keys;
    }
};

// A pack of a temporary, which is always whole and aligned.
template <class Element> __device__ inline Floats load(const Element* from) {
    auto pack = *(const ops::Pack<Element, PACK>*)from;
    Floats values;
    EACH(i, PACK) values.items[i] = float(pack.items[i]);
    return values;
}

template <class Element> __device__ inline void store(Element* to, const Floats& values) {
    ops::Pack<Element, PACK> pack;
    EACH(i, PACK) pack.items[i] = Element(values.items[i]);
    *(ops::Pack<Element, PACK>*)to = pack;
}

__device__ inline bool is_whole(const Real* head, int column) {
    return column + PACK <= SIZE && ops::is_aligned<ops::Pack<Real, PACK>>(head);
}

// A pack of one of the caller's heads, with zeros past its end.
__device__ inline Floats load_from_head(const Real* head, int column) {
    if (is_whole(head, column)) return load(head + column);
    Floats values;
    EACH(i, PACK) values.items[i] = column + i < SIZE ? float(head[column + i]) : 0;
    return values;
}

__device__ inline void store_in_head(Real* head, int column, const Floats& values) {
    if (is_whole(head, column)) return store(head + column, values);
    EACH(i, PACK) if (column + i < SIZE) head[column + i] = Real(values.items[i]);
}
