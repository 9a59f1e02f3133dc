// For one block. It stops the device if a byte of the guard is no longer `pattern`, and tells the host which check failed.
extern "C" __global__ void anyaccel_check_guard(const unsigned char* guard, volatile unsigned* failed, unsigned check, unsigned bytes,
                                                unsigned pattern) {
    for (unsigned at = threadIdx.x; at < bytes; at += blockDim.x) {
        if (guard[at] == pattern) continue;
        *failed = check;
        __threadfence_system();
        __trap();
    }
}
