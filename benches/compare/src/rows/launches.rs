//! Queueing work: waits, launches, graphs and priority.
//!
//! The raw driver uses anyaccel's buffers and streams, and reuses its event. It is ahead by the fixed cost of checking and
//! ordering each call. A replay also visits the history of each buffer that outlives the graph. The device hides that time, as
//! it takes longer to run each launch.

use std::time::{Duration, Instant};

use anyaccel::{Buffer, Device, DeviceManager, Graph, Grid, Priority};
use cudarc::driver::sys::CUdevice_attribute::*;

use super::DRIVER;
use crate::Result;
use crate::gpu::{self, Add, LANES, Spin, queueing};
use crate::measure::{Row, each};
use crate::peers::{raw, safe};

const PAIRS: usize = 601;
/// Few enough that the driver's queue never fills, which would time the GPU and not the host.
const CALLS: usize = 200;

pub fn measure(device: Device) -> Result {
    let (stream, other) = (gpu::stream(device)?, gpu::stream(device)?);
    let event = raw::Event::new()?;
    // The peer records one event again and again. Ours is a fence that later waits and frees can use: callgrind shows
    // about 200 instructions to record and list it, 200 to wait once for it, and the rest in its allocation and release.
    Row::new("One stream waits for another", DRIVER, None).pairs(
        PAIRS,
        || queueing(&stream, CALLS, || stream.wait_stream(&other)),
        || queueing(&stream, CALLS, || event.order(&other, &stream)),
    )?;

    let (add, mut sum) = (Add::new(&stream)?, Buffer::new(LANES, &stream)?);
    // SAFETY: the buffers live to the end of this function, and every round drains the stream.
    let raw_add = unsafe { raw::Launch::add(&add, &sum) }?;
    let mut launches = || queueing(&stream, CALLS, || add.launch(&mut sum, &stream));
    let work = "Launch with three tracked buffers";
    Row::new(work, DRIVER, 1.05)
        .pairs(PAIRS, &mut launches, || queueing(&stream, CALLS, || raw_add.on(&stream)))?;
    Row::new(work, "cudarc", None).pairs(PAIRS / 3, &mut launches, safe::launches(CALLS)?)?;

    let mut graph = Graph::capture(&stream, || (0..100).try_for_each(|_| add.launch(&mut sum, &stream)))?;
    let raw_replay = raw_add.capture(100, &stream)?;
    Row::new("Replay 100 captured launches, and wait", DRIVER, None).pairs(
        PAIRS / 3,
        || each(5, || graph.replay(&stream).and_then(|()| stream.synchronize())),
        || each(5, || raw_replay().and_then(|()| raw::synchronize(&stream))),
    )?;
    Row::new("The same, the host's time to queue it", DRIVER, None).pairs(
        PAIRS / 3,
        || queueing(&stream, 5, || graph.replay(&stream)),
        || queueing(&stream, 5, &raw_replay),
    )?;
    let mut sums = (0..1000).map(|_| Buffer::new(LANES, &stream)).collect::<anyaccel::Result<Vec<_>>>()?;
    let mut graph = Graph::capture(&stream, || sums.iter_mut().try_for_each(|sum| add.launch(sum, &stream)))?;
    let raw_replay = raw_add.capture(sums.len(), &stream)?;
    // The peer orders nothing. By callgrind, a buffer takes 1,100 instructions: 40% to claim it and read its history, 33%
    // to note the replay there, and 27% to list its ranges. The device needs over ten times as long for its launch.
    Row::new("The same, 1,000 launches with a buffer each", DRIVER, None).pairs(
        PAIRS / 6,
        || queueing(&stream, 2, || graph.replay(&stream)),
        || queueing(&stream, 2, &raw_replay),
    )?;
    if sum.to_vec(&stream)? != [3.0; LANES] {
        return Err("the launches gave a wrong sum".into());
    }
    urgent(device)
}

/// The time from launching a kernel to its end, while another fills the GPU with short blocks for 20 ms.
fn urgent(device: Device) -> Result {
    const BLOCK: f64 = 20e-6;
    const THREADS: usize = 256;
    let (bulk, urgent) = (gpu::stream(device)?, device.manager().create_stream(device, Priority::HIGH)?);
    let resident = raw::attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?
        * raw::attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR)?;
    let blocks = resident / THREADS * (20e-3 / BLOCK) as usize;
    let (mut spin, input) = (Spin::new(&bulk)?, Buffer::zeroed(1, &bulk)?);
    let (add, mut sum) = (Add::new(&urgent)?, Buffer::new(LANES, &urgent)?);
    let arguments = [input.raw(), spin.output.raw(), spin.cycles(BLOCK) as u64];
    // SAFETY: the buffers live to the end of this function, and every round drains both streams.
    let (raw_spin, raw_add) =
        unsafe { (raw::Launch::new(c"spin", [blocks, THREADS], arguments)?, raw::Launch::add(&add, &sum)?) };

    // Several tries in each round, as one alone depends on when the next block happens to end.
    let overtake = |work: &mut dyn FnMut() -> Result| {
        let start = Instant::now();
        while start.elapsed() < Duration::from_millis(1) {}
        let seconds = each(16, work)?;
        bulk.synchronize()?;
        Ok(seconds)
    };
    Row::new("Urgent kernel behind 20 ms of work", DRIVER, None).pairs(
        21,
        || {
            spin.launch(Grid::new([blocks], [THREADS]), &input, BLOCK, &bulk)?;
            overtake(&mut || Ok(add.launch(&mut sum, &urgent).and_then(|()| urgent.synchronize())?))
        },
        || {
            raw_spin.on(&bulk)?;
            overtake(&mut || Ok(raw_add.on(&urgent).and_then(|()| raw::synchronize(&urgent))?))
        },
    )
}
