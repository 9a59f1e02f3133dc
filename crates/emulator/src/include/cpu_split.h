// What a kernel needs once it has been rewritten to run a whole block. The module `split` writes the calls.
#pragma once

namespace anyaccel {
template <class Signature, int Token, class Type> alignas(128) static thread_local Type helpers_shared;
}

namespace anyaccel::cpu {
template <auto Value> struct Constant { static constexpr auto value = Value; };
template <class... Type> struct List {};
template <class List, int At> struct Nth;
template <class First, class... Rest> struct Nth<List<First, Rest...>, 0> { typedef First type; };
template <class First, class... Rest, int At> struct Nth<List<First, Rest...>, At> : Nth<List<Rest...>, At - 1> {};
template <class List, int At> using Listed = typename Nth<List, At>::type;

template <class Type> struct OffsetOf { typedef Type type; };
template <class Type> struct OffsetOf<Type*> { typedef ptrdiff_t type; };
template <class Type> using Offset = typename OffsetOf<Type>::type;

// For code that is there only for its types.
template <class Type> inline Type& some() { __builtin_trap(); }

// A call of it tells the compiler not to make what follows fast.
__attribute__((noinline, cold)) static void rarely() { asm(""); }

template <class Type> struct Plain { typedef Type type; };
template <class Type> struct Plain<const Type> { typedef Type type; };

template <class Type> inline void copy_to(Type& place, const Type& value) {
    if constexpr (__is_class(Type) || __is_union(Type)) __builtin_memcpy((void*)&place, (const void*)&value, sizeof value);
    else place = value;
}
template <class Type, size_t Count> inline void copy_to(Type (&place)[Count], const Type (&value)[Count]) {
    __builtin_memcpy((void*)place, (const void*)value, sizeof value);
}
template <class Type> inline void put(Type& place, const typename detail::Same<Type>::type& value) { copy_to(place, value); }

// Active threads that are neighbours along x. A thread's number is `row + x`.
struct Run { unsigned short begin, end, row, y, z; };
struct Runs {
    const Run *first, *last;
    const Run* begin() const { return first; }
    const Run* end() const { return last; }
};

// If a run has used the neighbouring elements from `first` to `last`, asks for those that later rounds or blocks are
// likely to use. A round has so many instructions that the processor would not look far enough ahead.
template <class Element> inline void prefetch_after(Run run, Element* first, Element* last) {
    constexpr size_t ahead = 8 << 10, line = 64;
    size_t start = (size_t)first, bytes = (run.end - run.begin) * sizeof(Element);
    if (sizeof(Element) > line || (size_t)last + sizeof(Element) != start + bytes) return;
#pragma GCC unroll 1
    for (size_t at = line; at <= bytes; at += line) __builtin_prefetch((const void*)(start + ahead + at));
}

// The compiler knows the ranges of these when a kernel starts, and forgets them for the built-in variables at any call.
struct Position {
    const unsigned index = blockIdx.x, width = blockDim.x;
    void enter(Run run) const { set_y_and_z(threadIdx, run.y, run.z), blockIdx.x = index, blockDim.x = width; }
};

// Some of a block's threads. Two sets with one version are equal.
struct Threads {
    Word words[16];
    int count;
    Word version;

    Word of_warp(int first) const { return words[first / 64] >> first % 64 & ~0ULL >> (64 - warpSize); }
};

// The least and the greatest start of a strided counter. All threads add the same offset to theirs, so those two can
// often answer for the rest.
template <class Counter> struct Span {
    static constexpr Counter largest = ~0ULL >> (64 - 8 * sizeof(Counter) + (Counter(-1) < 0));
    Counter least = largest, most = ~largest;

    void add(Counter start) { least = start < least ? start : least, most = start > most ? start : most; }

    // Whether every counter is sure to be below `bound`, or if `is_inclusive`, not above it.
    template <class Bound> bool is_within(Counter offset, Bound bound, bool is_inclusive) const {
        Counter first, last;
        if constexpr (!is_number<Bound>) return false;
        else return is_in_order(offset, first, last) && (is_inclusive ? last <= bound : last < bound);
    }

    // Whether none is.
    template <class Bound> bool is_past(Counter offset, Bound bound, bool is_inclusive) const {
        Counter first, last;
        if constexpr (!is_number<Bound>) return false;
        else return is_in_order(offset, first, last) && (is_inclusive ? first > bound : first >= bound);
    }

  private:
    // Any other type may have a comparison of its own.
    template <class Type> static constexpr bool is_number = !__is_class(Type) && !__is_union(Type) && !__is_enum(Type);

    // A counter that wraps is out of order, and so is a negative one beside an unsigned bound.
    bool is_in_order(Counter offset, Counter& first, Counter& last) const {
        return !__builtin_add_overflow(least, offset, &first) && !__builtin_add_overflow(most, offset, &last) && first >= 0;
    }
};

template <class Type> struct Copies;

// Its functions that are not inlined are compiled once for the program, not at each loop and meeting of each kernel.
struct Block {
    const int threads = blockDim.x * blockDim.y * blockDim.z;
    // What is left of a fiber's stack for the threads' variables.
    ptrdiff_t stack = 384 << 10;
    Threads alive;
    // What each active thread made of the last condition.
    alignas(64) int flags[1024];

    __attribute__((noinline)) Block() {
        runs_block = true;
        for (int word = 0; word < 16; ++word) {
            int rest = threads - 64 * word;
            alive.words[word] = rest >= 64 ? ~0ULL : rest > 0 ? (1ULL << rest) - 1 : 0;
        }
        alive.count = threads, alive.version = ++versions;
    }
    // Said again where the compiler sees it, which removes the entry's loops over threads.
    ~Block() { runs_block = true; }

    __attribute__((noinline)) Runs runs(const Threads& set) {
        Listing& listed = set.count == threads ? whole : part;
        if (set.version != listed.version) list(listed, set, threads, blockDim.x, blockDim.y);
        return {listed.runs, listed.runs + listed.count};
    }

    Runs runs(const Run& alone) { return {&alone, &alone + 1}; }

    // Keeps the `count` threads of `set` that have set their flags.
    void narrow(Threads& set, int count) {
        if (count != 0 && count != set.count) keep_flagged(set, flags, threads);
        set.count = count;
    }

    __attribute__((noinline)) void remove(Threads& set, const Threads& part) {
        if (part.count == 0) return;
        for (int word = 0; word < 16; ++word) set.words[word] &= ~part.words[word];
        set.count -= part.count, set.version = ++versions;
    }

    // The bytes of the stack for each thread's copy of a variable, or 1 if they must come from the heap.
    size_t room(size_t size) const { return (ptrdiff_t)bytes(size) <= stack ? bytes(size) : 1; }
    size_t bytes(size_t size) const { return size * ((threads + warpSize - 1) & -warpSize) + 128; }

    void barrier(const Threads& active) {
        if (stuck != 0) check_deadlock(active, missed, stuck);
    }

    template <class Votes> int count(const Threads& active, Votes& votes) {
        barrier(active);
        int yes = 0;
        for (Run run : runs(active))
            for (int x = run.begin; x < run.end; ++x) yes += votes[run.row + x];
        return yes;
    }

    // Lanes of the mask that are elsewhere must return before they reach a barrier.
    void meet(const Threads& active, detail::Mask mask) {
        if (active.count != alive.count) note_missed(active, mask);
    }

    // A lane that is not there offers zeros.
    template <class Value> void exchange(const Threads& active, detail::Mask mask, Copies<Value>& offered) {
        meet(active, mask);
        if (active.count != threads || threads % warpSize != 0) clear_absent<sizeof(Value)>(active, threads, (char*)&offered[0]);
    }

    // Replaces each lane's vote by its warp's ballot.
    template <class Ballot> void vote(const Threads& active, detail::Mask mask, Copies<Ballot>& votes) {
        exchange(active, mask, votes);
        for (int first = 0; first < threads; first += warpSize) {
            if (active.of_warp(first) == 0) continue;
            Ballot ballot = 0;
            for (int lane = 0; lane < warpSize; ++lane) ballot |= votes[first + lane] << lane;
            for (int lane = 0; lane < warpSize; ++lane) votes[first + lane] = ballot & mask.lanes;
        }
    }

    // Replaces each lane's value by its warp's total.
    template <class Value, class Op> void reduce_warps(const Threads& active, Copies<Value>& values, Op op) {
        for (int first = 0; first < threads; first += warpSize) {
            Word present = active.of_warp(first);
            if (present == 0) continue;
            int lanes = threads - first < warpSize ? threads - first : warpSize;
            if (present != ~0ULL >> (64 - lanes)) fail_at(first + __builtin_ctzll(present), incomplete_warp);
            Value total = combine_lanes(&values[first], lanes, op);
            for (int lane = 0; lane < warpSize; ++lane) copy_to(values[first + lane], total);
        }
    }

    template <class Value, class Op> Value reduce(const Threads& active, Copies<Value>& values, Op op) {
        barrier(active);
        if (active.count != threads) fail_at(runs(active).first->row + runs(active).first->begin, incomplete_block);
        return combine_warps(&values[0], threads, op);
    }

  private:
    // The lanes that a meeting has gone on without, and how many lanes waited for them.
    Threads missed;
    int stuck = 0;
    Word versions = 0;

    // The runs of the whole block, and of the part of it that was last asked for.
    struct Listing {
        Word version = 0;
        int count;
        Run runs[1024];
    } whole, part;

    [[noreturn]] static void fail_at(int thread, const char* message) {
        shared->pause(trap, thread, 0, (Word)message, 0);
        __builtin_unreachable();
    }

    __attribute__((noinline, cold)) static void check_deadlock(const Threads& active, const Threads& missed, int stuck) {
        static __thread char message[120];
        for (int word = 0; word < 16; ++word) {
            if ((active.words[word] & missed.words[word]) == 0) continue;
            const char* format = "a deadlock: %d threads wait for their block, 0 for the grid and %d for lanes of their warp";
            __builtin_snprintf(message, sizeof message, format, active.count > stuck ? active.count - stuck : 1, stuck);
            fail_at(-1, message);
        }
    }

    __attribute__((noinline)) void note_missed(const Threads& active, detail::Mask mask) {
        if (stuck == 0) missed = {};
        for (int first = 0; first < threads; first += warpSize) {
            Word present = active.of_warp(first), absent = alive.of_warp(first) & mask.lanes & ~present;
            for (int half = 0; mask.by_halves && half < warpSize; half += 32)
                if ((unsigned)(present >> half) == 0) absent &= ~(0xffffffffULL << half);
            if (present != 0 && absent != 0) missed.words[first / 64] |= absent << first % 64, stuck += __builtin_popcountll(present);
        }
    }

    template <size_t Size> __attribute__((noinline)) static void clear_absent(const Threads& active, int threads, char* values) {
        for (int first = 0; first < threads; first += warpSize) {
            Word present = active.of_warp(first);
            for (Word absent = present == 0 ? 0 : ~present & ~0ULL >> (64 - warpSize); absent != 0; absent &= absent - 1)
                __builtin_memset(values + Size * (first + __builtin_ctzll(absent)), 0, Size);
        }
    }

    __attribute__((noinline)) void keep_flagged(Threads& set, const int* flags, int threads) {
        for (int first = 0; first < threads; first += 32) {
            if ((unsigned)(set.words[first / 64] >> first % 64) == 0) continue;
            unsigned cleared = 0;
            for (int at = 0; at < 32; ++at) cleared |= (~flags[first + at] & 1u) << at;
            set.words[first / 64] &= ~((Word)cleared << first % 64);
        }
        set.version = ++versions;
    }

    // The first thread from `at` on that is in the set, or with `flip` that is not.
    static int next(const Threads& set, int at, int threads, Word flip) {
        for (; at < threads; at = (at | 63) + 1)
            if (Word rest = (set.words[at / 64] ^ flip) >> at % 64) return at + __builtin_ctzll(rest);
        return threads;
    }

    __attribute__((noinline)) static void list(Listing& listed, const Threads& set, int threads, int width, int height) {
        int count = 0, row = 0, y = 0, z = 0;
        for (int at = next(set, 0, threads, 0); at < threads; at = next(set, at, threads, 0)) {
            for (int end = set.count == threads ? threads : next(set, at, threads, ~0ULL); at < end;) {
                for (; at >= row + width; row += width)
                    if (++y == height) y = 0, ++z;
                int stop = end < row + width ? end : row + width;
                listed.runs[count++] = {(unsigned short)(at - row), (unsigned short)(stop - row), (unsigned short)row, (unsigned short)y, (unsigned short)z};
                at = stop;
            }
        }
        listed.version = set.version, listed.count = count;
    }
};

__attribute__((noinline, cold, malloc)) static char* allocate(size_t bytes) {
    char* start = (char*)__builtin_malloc(bytes);
    if (!start) fail("no memory for the threads' variables");
    return start;
}

// Each thread's copy of a variable. Both the stack and the heap show the compiler that nothing else points there.
template <class Type> struct Copies {
    typedef typename Plain<Type>::type Stored;
    static_assert(__is_trivially_copyable(Stored) && alignof(Type) <= 64);
    static constexpr size_t size = sizeof(Type);
    static constexpr bool has_constructor = !__is_trivially_constructible(Type);

    Copies(Block& block, char* room, size_t bytes) : block(block), bytes(bytes) {
        block.stack -= bytes;
        start = bytes > 1 ? room : allocate(block.bytes(size));
        first = (Stored*)(start + (-(size_t)start & 63));
    }
    Copies(const Copies&) = delete;
    ~Copies() {
        block.stack += bytes;
        if (__builtin_expect(bytes == 1, false)) __builtin_free(start);
    }

    Type& operator[](int thread) { return first[thread]; }
    void set(int thread, const Stored& value) { copy_to(first[thread], value); }

    // What a shuffle gives to `thread`.
    template <auto Source> auto read(int thread, detail::Int which, detail::Int lanes = warpSize) {
        return first[(thread & -warpSize) + (int)Source(thread & (warpSize - 1), which.value, lanes.value)];
    }

  private:
    Block& block;
    size_t bytes;
    char* start;
    Stored* first;
};

// A reference is kept as a pointer, with room for a temporary that it may be bound to.
template <class Type> struct Referent {
    Type* pointer;
    alignas(Type) char temporary[sizeof(Type)];
};
template <class Type> struct Copies<Type&> : Copies<Referent<Type>> {
    typedef Copies<Referent<Type>> Base;
    typedef typename Plain<Type>::type Value;
    using Base::Base;

    Type& operator[](int thread) { return *Base::operator[](thread).pointer; }
    void refer(int thread, Type& referent) { Base::operator[](thread).pointer = &referent; }
    void refer(int thread, Value&& temporary) {
        static_assert(__is_trivially_copyable(Value));
        Value& kept = *(Value*)Base::operator[](thread).temporary;
        copy_to(kept, temporary), refer(thread, kept);
    }
};
template <class Type> struct Copies<Type&&> : Copies<Type&> { using Copies<Type&>::Copies; };
}
