// The kernels of `kernels.cu`, with OpenCL's own functions for work-groups and sub-groups.
#define KERNEL(name) kernel void name(global const float* x, global float* y, int rows, int width)
#define WARPS __attribute__((intel_reqd_sub_group_size(32)))

KERNEL(tree_sum) {
    local float partial[256];
    int thread = get_local_id(0), at = get_global_id(0);
    partial[thread] = at < rows * width ? x[at] : 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int step = get_local_size(0) / 2; step > 0; step /= 2) {
        if (thread < step) partial[thread] += partial[thread + step];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (thread == 0) y[get_group_id(0)] = partial[0];
}

float sum_of_lanes(float value) {
    for (int step = 16; step > 0; step /= 2) value += sub_group_shuffle_xor(value, step);
    return value;
}

WARPS KERNEL(shuffle_sum) {
    local float of_warp[32];
    int at = get_global_id(0), lane = get_local_id(0) % 32, warp = get_local_id(0) / 32;
    float sum = sum_of_lanes(at < rows * width ? x[at] : 0);
    if (lane == 0) of_warp[warp] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    // PoCL needs every sub-group to take part in a shuffle.
    sum = sum_of_lanes(lane < get_local_size(0) / 32 ? of_warp[lane] : 0);
    if (get_local_id(0) == 0) y[get_group_id(0)] = sum;
}

KERNEL(transpose) {
    local float tile[32][33];
    int across = get_local_id(0), first = get_local_id(1);
    int column = get_group_id(0) * 32 + across, row = get_group_id(1) * 32 + first;
    for (int down = 0; down < 32; down += 8)
        if (column < width && row + down < rows) tile[first + down][across] = x[(row + down) * width + column];
    barrier(CLK_LOCAL_MEM_FENCE);
    int new_column = get_group_id(1) * 32 + across, new_row = get_group_id(0) * 32 + first;
    for (int down = 0; down < 32; down += 8)
        if (new_column < rows && new_row + down < width) y[(new_row + down) * rows + new_column] = tile[across][first + down];
}

KERNEL(row_sum) {
    global const float* row = x + get_group_id(0) * width;
    float sum = 0;
    for (int at = get_local_id(0); at < width; at += get_local_size(0)) sum += row[at];
    sum = work_group_reduce_add(sum);
    if (get_local_id(0) == 0) y[get_group_id(0)] = sum;
}

KERNEL(softmax) {
    size_t start = get_group_id(0) * width;
    float most = -INFINITY, sum = 0;
    for (int at = get_local_id(0); at < width; at += get_local_size(0)) most = fmax(most, x[start + at]);
    most = work_group_reduce_max(most);
    for (int at = get_local_id(0); at < width; at += get_local_size(0)) sum += y[start + at] = exp(x[start + at] - most);
    float scale = 1 / work_group_reduce_add(sum);
    for (int at = get_local_id(0); at < width; at += get_local_size(0)) y[start + at] *= scale;
}

// `rows` is a multiple of the work-group's, as no work-item may return before a sub-group's function.
WARPS KERNEL(layer_norm) {
    int row = get_group_id(0) * get_local_size(1) + get_local_id(1), packs = width / 4;
    global const float4* from = (global const float4*)x + (size_t)row * packs;
    global float4* to = (global float4*)y + (size_t)row * packs;
    float sum = 0, squares = 0;
    for (int at = get_local_id(0); at < packs; at += 32) {
        float4 v = from[at];
        sum += v.x + v.y + v.z + v.w;
        squares += dot(v, v);
    }
    float mean = sub_group_reduce_add(sum) / width;
    float scale = rsqrt(sub_group_reduce_add(squares) / width - mean * mean + 1e-5f);
    for (int at = get_local_id(0); at < packs; at += 32) to[at] = (from[at] - mean) * scale;
}

float rounded_to_half(float value) {
    ushort bits;
    vstore_half(value, 0, (private half*)&bits);
    return vload_half(0, (private half*)&bits);
}

#define ELEMENTWISE(name, result) \
    KERNEL(name) { \
        int at = get_global_id(0); \
        if (at >= rows * width) return; \
        float v = x[at]; \
        y[at] = result; \
    }
ELEMENTWISE(scale, 3 * v)
ELEMENTWISE(silu, v / (1 + exp(-v)))
ELEMENTWISE(gelu, 0.5f * v * (1 + erf(0.70710678f * v)))
ELEMENTWISE(tanh_and_log, tanh(v) + log(5 + v))
ELEMENTWISE(sine_and_power, sin(v) * cos(3 * v) + pow(5 + v, v))
ELEMENTWISE(through_half, rounded_to_half(v))

KERNEL(strided_silu) {
    for (uint at = get_global_id(0); at < rows * width; at += get_global_size(0)) y[at] = x[at] / (1 + exp(-x[at]));
}
