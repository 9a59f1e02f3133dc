//! Whether a device's sub-groups behave as warps. OpenCL promises neither which threads form one, nor much else.

use anyaccel_core::Settings;
use anyaccel_core::driver::DriverResult;

use crate::program::Program;
use crate::queue::Queue;

/// The last says that a sub-group's lanes may part ways. PoCL's may not, and lacks it.
const EXTENSIONS: [&str; 4] = [
    "cl_intel_required_subgroup_size",
    "cl_khr_subgroup_ballot",
    "cl_khr_subgroup_shuffle",
    "cl_khr_subgroup_non_uniform_vote",
];
/// Less than a warp, whole ones, and some with a rest.
const BLOCKS: [u32; 5] = [3, 32, 33, 100, 256];

/// Whether kernels are to use them. A runtime for the CPU has real ones only in the kernels that it can vectorize, so
/// no test vouches for the next kernel.
pub(crate) fn are_warps(queue: &'static Queue, settings: &Settings) -> bool {
    let device = &queue.context.device;
    if !settings.opencl_subgroups.unwrap_or(!device.info.is_host) {
        return false;
    }
    let problem = match EXTENSIONS.iter().find(|extension| !device.has(extension)) {
        Some(extension) => format!("it lacks {extension}"),
        None => match first_wrong_block(queue) {
            Ok(None) => return true,
            Ok(Some(threads)) => format!("they give other results in a block of {threads}"),
            Err(error) => error.to_string(),
        },
    };
    tracing::warn!(
        "warps on {} go through shared memory and not its sub-groups, as {problem}",
        device.info.name
    );
    false
}

fn first_wrong_block(queue: &'static Queue) -> DriverResult<Option<u32>> {
    let context = queue.context;
    let mut kernel = Program::from_opencl_c(context, include_str!("subgroups.cl"))?.kernel("probe")?;
    // It stays allocated after an error, as a launch may still be writing it.
    let out = context.allocate_pinned(2 * 256 * size_of::<[u32; 4]>())?;
    kernel.set_pointer(0, out)?;
    let mut wrong = None;
    for threads in BLOCKS {
        let (place, len) = (crate::api::pointer(out).cast::<[u32; 4]>(), 2 * threads as usize);
        // SAFETY: there is room for each thread of two blocks, and the host touches it only while no launch runs.
        let found = unsafe {
            place.write_bytes(0xff, len);
            kernel.enqueue(queue, [2, 1, 1], [threads, 1, 1])?;
            queue.marker()?.wait()?;
            std::slice::from_raw_parts(place, len)
        };
        if !found.iter().copied().eq((0..2 * threads).map(|index| of_a_warp(index % threads, threads))) {
            wrong = wrong.or(Some(threads));
        }
    }
    // SAFETY: the launches have run.
    unsafe { context.free(out) }.map(|()| wrong)
}

/// What `subgroups.cl` must give.
fn of_a_warp(thread: u32, threads: u32) -> [u32; 4] {
    let (lane, first) = (thread % 32, thread / 32 * 32);
    let present = u32::MAX >> (32 - (threads - first).min(32));
    // Lanes 3, 9, 15, 21 and 27.
    let each_round = (present & 0x0820_8208) + first;
    [lane, first, present, if lane % 3 == 0 { each_round * (thread / 32 + 1) } else { 0 }]
}
