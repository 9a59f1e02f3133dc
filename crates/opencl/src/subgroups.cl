// Each thread says where it is in its sub-group, and what it gets from shuffles and votes that only some lanes come to.
#pragma OPENCL EXTENSION cl_khr_subgroup_ballot : enable
#pragma OPENCL EXTENSION cl_khr_subgroup_shuffle : enable

__attribute__((intel_reqd_sub_group_size(32))) kernel void probe(global uint4* out) {
    uint thread = get_local_id(0), lane = get_sub_group_local_id();
    uint4 found = (uint4)(lane, sub_group_shuffle(thread, 0), sub_group_ballot(1).x, 0);
    if (lane % 3 == 0) {
        // Each sub-group goes round another number of times.
        for (uint round = 0; round <= thread / 32; ++round) found.w += sub_group_ballot(lane % 2).x + sub_group_shuffle(thread, 0);
    }
    out[get_global_id(0)] = found;
}
