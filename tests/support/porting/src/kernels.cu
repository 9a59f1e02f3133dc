extern "C" __global__ void count(int* x) { x[threadIdx.x] = threadIdx.x + 1; }

#ifdef STEP
template <class T> __global__ void step(T* x) { x[threadIdx.x] += STEP; }
#endif
