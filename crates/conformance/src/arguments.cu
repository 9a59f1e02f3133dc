// For a block with a thread for each element.
extern "C" __global__ void swap_and_add(unsigned* left, unsigned* right, const unsigned* addend) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x, held = left[i];
    left[i] = right[i];
    right[i] = held + (addend ? addend[i] : 0);
}

#define FIVE(name) unsigned name##0, unsigned name##1, unsigned name##2, unsigned name##3, unsigned name##4
#define SUM(name) name##0 + 2 * name##1 + 3 * name##2 + 4 * name##3 + 5 * name##4
struct Tensors { unsigned* at[40]; };

// Each of 40 threads adds the weighted sum of 20 values to the first element of its tensor.
extern "C" __global__ void add_to_all(Tensors tensors, FIVE(a), FIVE(b), FIVE(c), FIVE(d)) {
    if (tensors.at[threadIdx.x]) tensors.at[threadIdx.x][0] += SUM(a) + SUM(b) + SUM(c) + SUM(d);
}
