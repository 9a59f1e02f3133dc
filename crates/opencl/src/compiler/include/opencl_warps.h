// Warps: the device's sub-groups under ANYACCEL_SUBGROUPS, and otherwise runs of 32 threads that meet in shared memory.
//
// OpenCL wants all threads of a block at the same barrier. Where they may be elsewhere, or may have returned,
// `spirv/rounds.rs` makes the kernel a loop, in each round of which every thread calls `anyaccel_meet_apart`.
#pragma once

namespace anyaccel::opencl {
// Why a thread has stopped. The first two are also in rounds.rs.
enum Stop : unsigned { returned, at_barrier, shuffling, voting, counting_active };

inline unsigned threads() { return blockDim.x * blockDim.y * blockDim.z; }
inline unsigned thread() { return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z); }

// The shared memory of meetings. A launch sizes it, as kernel.rs says: these flags, and then three words for each thread.
// It is a parameter because PoCL gives all blocks one copy of a variable that a kernel does not name itself.
typedef __attribute__((opencl_local)) unsigned* Board;
enum : unsigned { is_running, warps_meet, some_go_on, flags = 4 };

// The result of a round: the place at which the thread goes on, or one of these, and the value of its warp function.
constexpr unsigned stays = 0, all_returned = ~0u;
inline unsigned long long outcome(unsigned place, unsigned value) { return (unsigned long long)place << 32 | value; }
}

#ifdef ANYACCEL_SUBGROUPS
typedef unsigned anyaccel_Ballot __attribute__((ext_vector_type(4)));
ANYACCEL_FIXED unsigned __spirv_BuiltInSubgroupLocalInvocationId();
unsigned __spirv_GroupNonUniformShuffle(int scope, unsigned word, unsigned source);
anyaccel_Ballot __spirv_GroupNonUniformBallot(int scope, bool yes);

// The lanes of a sub-group run in step, so none has to be waited for.
namespace anyaccel::target {
typedef unsigned Word;
inline unsigned lane() { return __spirv_BuiltInSubgroupLocalInvocationId(); }
inline Word read_lane(unsigned long long, bool, Word word, unsigned source) {
    return __spirv_GroupNonUniformShuffle(opencl::sub_group, word, source);
}
inline unsigned long long vote(unsigned long long, bool, bool yes) { return __spirv_GroupNonUniformBallot(opencl::sub_group, yes).x; }
inline unsigned long long active_lanes(unsigned) { return vote(0, false, true); }
inline void sync_lanes(unsigned long long, bool) { __spirv_ControlBarrier(opencl::sub_group, opencl::sub_group, opencl::all_memory); }
inline void sync_grid() { grid_sync(); }
}

extern "C" __device__ unsigned long long anyaccel_meet_apart(anyaccel::opencl::Board board, unsigned place, unsigned stop, unsigned, unsigned, unsigned) {
    using namespace anyaccel::opencl;
    __syncthreads();
    board[is_running] = false;
    __syncthreads();
    if (stop != returned) board[is_running] = true;
    __syncthreads();
    return outcome(!board[is_running] ? all_returned : stop == returned ? stays : place, 0);
}
#else
// Becomes a call of one of the two functions below. `lanes` is the source's line for `counting_active`.
extern "C" unsigned anyaccel_meet(unsigned stop, unsigned lanes, unsigned word, unsigned source);

namespace anyaccel::target {
typedef unsigned Word;
inline unsigned lane() { return opencl::thread() % 32; }
inline Word read_lane(unsigned long long lanes, bool, Word word, unsigned source) {
    return anyaccel_meet(opencl::shuffling, lanes, word, source);
}
inline unsigned long long vote(unsigned long long lanes, bool, bool yes) { return anyaccel_meet(opencl::voting, lanes, yes, 0); }
inline unsigned long long active_lanes(unsigned line) { return anyaccel_meet(opencl::counting_active, line, true, 0); }
inline void sync_lanes(unsigned long long lanes, bool) { read_lane(lanes, false, 0, 0); }
inline void sync_grid() { grid_sync(); }
}

namespace anyaccel::opencl {
inline unsigned lanes_from(unsigned first) { return threads() - first < 32 ? threads() - first : 32; }
}

// For a kernel whose threads all come to each meeting.
extern "C" __device__ unsigned anyaccel_meet_together(anyaccel::opencl::Board board, unsigned stop, unsigned, unsigned word, unsigned source) {
    using namespace anyaccel::opencl;
    Board words = board + flags;
    unsigned first = thread() & ~31u, value = 0;
    words[thread()] = word;
    __syncthreads();
    if (stop == shuffling) value = words[first + source < threads() ? first + source : first];
#pragma nounroll
    for (unsigned lane = 0; stop != shuffling && lane < lanes_from(first); ++lane) value |= words[first + lane] << lane;
    __syncthreads();
    return value;
}

// A warp function goes on once none of its lanes is at another, and a barrier once no thread is at any.
extern "C" __device__ unsigned long long anyaccel_meet_apart(anyaccel::opencl::Board board, unsigned place, unsigned stop, unsigned lanes, unsigned word, unsigned source) {
    using namespace anyaccel::opencl;
    Board words = board + flags, masks = words + threads(), stops = masks + threads();
    __syncthreads();
    stops[thread()] = stop, masks[thread()] = lanes, words[thread()] = word;
    board[is_running] = board[warps_meet] = board[some_go_on] = false;
    __syncthreads();
    unsigned first = thread() & ~31u, votes = 0, elsewhere = 0;
#pragma nounroll
    for (unsigned lane = 0; stop > at_barrier && lane < lanes_from(first); ++lane) {
        bool is_here = (stops[first + lane] == stop) & (masks[first + lane] == lanes);
        votes |= unsigned(is_here & (words[first + lane] != 0)) << lane;
        elsewhere |= unsigned(!is_here & (stops[first + lane] > at_barrier)) << lane;
    }
    bool goes_on = stop == counting_active || (stop > at_barrier && (elsewhere & lanes) == 0);
    unsigned value = stop == shuffling ? words[first + source < threads() ? first + source : first] : votes;
    if (stop != returned) board[is_running] = true;
    if (stop > at_barrier) board[warps_meet] = true;
    if (goes_on) board[some_go_on] = true;
    __syncthreads();
    // Lanes that wait for each other at different warp functions get undefined values in CUDA too, and must not hang.
    if (stop > at_barrier ? !board[some_go_on] : stop == at_barrier && !board[warps_meet]) goes_on = true;
    return outcome(!board[is_running] ? all_returned : goes_on ? place : stays, value);
}
#endif
