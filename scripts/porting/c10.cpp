// The rows of the porting table that PyTorch has only in C++.
#include <c10/cuda/CUDAGuard.h>

#include <iostream>
#include <vector>

int main() {
    using namespace c10::cuda;
    CUDAStream side = getStreamFromPool();
    bool within;
    {
        std::vector<CUDAStream> streams{side};
        CUDAMultiStreamGuard guard(streams);
        within = getCurrentCUDAStream() == side;
    }
    bool restored = getCurrentCUDAStream() == getDefaultCUDAStream();
    auto packed = side.pack3();
    bool same = CUDAStream::unpack3(packed.stream_id, packed.device_index, packed.device_type) == side;

    std::cout << std::boolalpha;
    std::cout << "[\"c10::cuda::CUDAMultiStreamGuard\", [" << within << ", " << restored << "]]\n";
    std::cout << "[\"CUDAStream::pack3\", " << same << "]\n";
}
