// Kernels include the driver's header for its version alone.
#pragma once
#include <anyaccel/libc.h>

#define CUDA_VERSION CUDART_VERSION
