// The functions that GCC and Clang call from code built with -fsanitize, in place of their run-time libraries, which would
// have to be loaded before the process starts. Each only tells `sanitize/mod.rs`. This file is not instrumented.
typedef __SIZE_TYPE__ Size;

// The same as `Event`.
enum Event : unsigned { starts, ends, reads, writes, reads_atomically, writes_atomically, fences, bad_shift, bad_conversion };

extern "C" {
__attribute__((visibility("default"))) void (*anyaccel_sanitizer)(Event, const volatile void* address, Size size, void* caller);
// Tells where this core's thread-local storage, and so the block's shared memory, lies.
__thread char anyaccel_anchor;

// A constructor may run before there is anyone to tell.
#define TELL(event, address, size) \
    (anyaccel_sanitizer ? anyaccel_sanitizer(event, address, size, __builtin_return_address(0)) : (void)0)

void anyaccel_thread_starts(void* block, unsigned thread) { anyaccel_sanitizer(starts, &anyaccel_anchor, thread, block); }
void anyaccel_thread_ends() { TELL(ends, 0, 0); }

void __tsan_init() {}
void __tsan_func_entry(void*) {}
void __tsan_func_exit(void*) {}
void __tsan_vptr_read(void*) {}
void __tsan_vptr_update(void*, void*) {}
void __tsan_read_range(void* address, Size size) { TELL(reads, address, size); }
void __tsan_write_range(void* address, Size size) { TELL(writes, address, size); }

#define ACCESSES(size) \
    void __tsan_read##size(void* address) { TELL(reads, address, size); } \
    void __tsan_write##size(void* address) { TELL(writes, address, size); } \
    void __tsan_unaligned_read##size(void* address) { TELL(reads, address, size); } \
    void __tsan_unaligned_write##size(void* address) { TELL(writes, address, size); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)

#define CHANGE(bits, Word, name, built_in) \
    Word __tsan_atomic##bits##_##name(volatile Word* address, Word value, int) { \
        return TELL(writes_atomically, address, sizeof value), built_in(address, value, __ATOMIC_SEQ_CST); \
    }
#define SWAP(bits, Word, name) \
    int __tsan_atomic##bits##_compare_exchange_##name(volatile Word* address, Word* expected, Word value, int, int) { \
        TELL(writes_atomically, address, sizeof value); \
        return __atomic_compare_exchange_n(address, expected, value, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST); \
    }
#define ATOMICS(bits, Word) \
    Word __tsan_atomic##bits##_load(const volatile Word* address, int) { \
        return TELL(reads_atomically, address, sizeof(Word)), __atomic_load_n(address, __ATOMIC_SEQ_CST); \
    } \
    void __tsan_atomic##bits##_store(volatile Word* address, Word value, int) { \
        TELL(writes_atomically, address, sizeof value), __atomic_store_n(address, value, __ATOMIC_SEQ_CST); \
    } \
    Word __tsan_atomic##bits##_compare_exchange_val(volatile Word* address, Word expected, Word value, int, int) { \
        return TELL(writes_atomically, address, sizeof value), __sync_val_compare_and_swap(address, expected, value); \
    } \
    SWAP(bits, Word, strong) SWAP(bits, Word, weak) CHANGE(bits, Word, exchange, __atomic_exchange_n) \
    CHANGE(bits, Word, fetch_add, __atomic_fetch_add) CHANGE(bits, Word, fetch_sub, __atomic_fetch_sub) \
    CHANGE(bits, Word, fetch_and, __atomic_fetch_and) CHANGE(bits, Word, fetch_or, __atomic_fetch_or) \
    CHANGE(bits, Word, fetch_xor, __atomic_fetch_xor) CHANGE(bits, Word, fetch_nand, __atomic_fetch_nand)
ATOMICS(8, unsigned char) ATOMICS(16, unsigned short) ATOMICS(32, unsigned) ATOMICS(64, unsigned long long)

void __tsan_atomic_signal_fence(int) { TELL(fences, 0, 0); }
void __tsan_atomic_thread_fence(int) { TELL(fences, 0, 0), __atomic_thread_fence(__ATOMIC_SEQ_CST); }

// The compilers leave these to the library. Being hidden, ours serve only the kernels. `volatile` keeps a loop from
// becoming a call to its own function.
#define MOVE(name) \
    void* name(void* to, const void* from, Size size) { \
        TELL(reads, from, size), TELL(writes, to, size); \
        for (Size step = 0; step < size; ++step) { \
            Size at = to < from ? step : size - 1 - step; \
            ((volatile char*)to)[at] = ((const char*)from)[at]; \
        } \
        return to; \
    }
#define SET(name) \
    void* name(void* to, int byte, Size size) { \
        TELL(writes, to, size); \
        for (Size at = 0; at < size; ++at) ((volatile char*)to)[at] = byte; \
        return to; \
    }
MOVE(memcpy) MOVE(memmove) SET(memset) MOVE(__tsan_memcpy) MOVE(__tsan_memmove) SET(__tsan_memset)

void __ubsan_handle_shift_out_of_bounds(void*, void*, void*) { TELL(bad_shift, 0, 0); }
void __ubsan_handle_float_cast_overflow(void*, void*) { TELL(bad_conversion, 0, 0); }
}
