// compile: -D Source=float -D Target=nv_bfloat16
// compile: -D Source=int64_t -D Target=half
// compile: -D Source=double -D Target=nv_bfloat16
// compile: -D Source=half -D Target=uint8_t
// compile: -D Source=nv_bfloat16 -D Target=double
#include <ops/tiles.h>

extern "C" __global__ void __launch_bounds__(ops::THREADS) convert(const Source* source, Target* target, uint64_t len) {
    ops::map(source, target, len, [](Source value) { return ops::convert<Target>(value); });
}
