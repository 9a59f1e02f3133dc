// PyTorch's side of the comparison. Each loop is here, so that the compiler inlines what it would in PyTorch.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include <chrono>
#include <cstdio>
#include <vector>

namespace cuda = c10::cuda;
namespace allocator = c10::cuda::CUDACachingAllocator;

namespace {

template <class T>
void keep(const T& value) {
    asm volatile("" : : "r"(&value) : "memory");
}

// A negative figure is a failure.
template <class Work>
double guarded(Work work) {
    try {
        return work();
    } catch (const std::exception& error) {
        std::fprintf(stderr, "c10: %s\n", error.what());
        return -1;
    }
}

template <class Work>
double each(size_t count, Work work) {
    auto start = std::chrono::steady_clock::now();
    for (size_t done = 0; done < count; done++) work();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / count;
}

cuda::CUDAStream stream(size_t index) {
    static const auto streams = [] {
        allocator::init(cuda::device_count());
        std::vector<cuda::CUDAStream> made;
        while (made.size() < 8) made.push_back(cuda::getStreamFromPool(0, 0));
        return made;
    }();
    return streams.at(index);
}

}  // namespace

extern "C" double current_stream(size_t thread, size_t count) {
    return guarded([&] {
        cuda::CUDAStreamGuard guard(stream(thread));
        return each(count, [] { keep(cuda::getCurrentCUDAStream(0)); });
    });
}

extern "C" double stream_context(size_t thread, size_t count) {
    return guarded([&] {
        auto entered = stream(thread);
        return each(count, [&] {
            cuda::CUDAStreamGuard guard(entered);
            keep(guard);
        });
    });
}

extern "C" double pooled_stream(size_t, size_t count) {
    return guarded([&] { return each(count, [] { keep(cuda::getStreamFromPool(0, 0)); }); });
}

// The allocator's cheapest entry: no tensor, no `DataPtr`, and no look-up of the current stream.
extern "C" double allocate_and_free(size_t thread, size_t count) {
    return guarded([&] {
        cuda::CUDAStreamGuard guard(stream(thread));
        cudaStream_t raw = stream(thread).stream();
        return each(count, [&] { allocator::raw_delete(allocator::raw_alloc_with_stream(1 << 20, raw)); });
    });
}

// As in traces.rs.
struct Step {
    size_t slot, bytes, filled, stream, user;
};

extern "C" double run_trace(const Step* steps, size_t count, size_t slots, double* peak_held) {
    return guarded([&] {
        cuda::CUDAStreamGuard guard(stream(0));
        std::vector<c10::DataPtr> live(slots);
        allocator::resetPeakStats(0);
        size_t current = 0;
        double seconds = each(1, [&] {
            for (const Step* step = steps; step != steps + count; step++) {
                auto& buffer = live.at(step->slot);
                buffer.clear();
                if (step->bytes == 0) continue;
                if (step->stream != current) cuda::setCurrentCUDAStream(stream(current = step->stream));
                buffer = allocator::get()->allocate(step->bytes);
                if (step->user != current) allocator::recordStream(buffer, stream(step->user));
                C10_CUDA_CHECK(cudaMemsetAsync(buffer.get(), 1, step->filled, stream(step->user).stream()));
            }
            C10_CUDA_CHECK(cudaDeviceSynchronize());
        });
        *peak_held = allocator::getDeviceStats(0).reserved_bytes[0].peak;
        live.clear();
        allocator::emptyCache();
        return seconds;
    });
}
