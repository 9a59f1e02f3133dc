//! Getting streams, and making them current.
//!
//! c10 is entered at its cheapest point, with no tensor, and keeps its default settings.

use std::hint::black_box;

use anyaccel::{Device, DeviceManager, Priority};
use cudarc::driver::CudaContext;

use crate::measure::{Row, each, on_threads};
use crate::peers::c10::C10;
use crate::{Result, gpu};

const PAIRS: usize = 31;
const CALLS: usize = 50_000;

/// Keeps the compiler from leaving out the work that made `value`.
fn keep<T>(value: T) {
    black_box(&value);
}

pub fn measure(device: Device) -> Result {
    let (manager, stream) = (anyaccel::manager_for("cuda")?, gpu::stream(device)?);
    let cudarc = CudaContext::new(0)?;
    Row::new("Take and return an exclusive stream", "cudarc", 0.05).pairs(
        PAIRS,
        || each(CALLS, || manager.create_stream(black_box(device), Priority::NORMAL).map(keep)),
        || each(200, || cudarc.new_stream().map(keep)),
    )?;

    let c10 = C10::load()?;
    Row::new("Current stream of a given device", "c10", 1.0).pairs(
        PAIRS,
        || stream.scope(|| each(CALLS, || manager.current_stream(black_box(device)).map(keep))),
        || c10.time("current_stream", 0, CALLS),
    )?;
    Row::new("Enter and leave a stream context", "c10", 0.15).pairs(
        PAIRS,
        || each(CALLS, || manager.stream_context(black_box(&stream)).map(keep)),
        || c10.time("stream_context", 0, CALLS),
    )?;
    let pooled =
        |_, count| each(count, || manager.pooled_stream(black_box(device), Priority::NORMAL).map(keep));
    for (threads, work) in [(1, "Pooled stream"), (8, "Pooled stream, 8 threads")] {
        Row::new(work, "c10", 1.0).pairs(
            PAIRS,
            || on_threads(threads, CALLS, pooled),
            || on_threads(threads, CALLS, |thread, count| c10.time("pooled_stream", thread, count)),
        )?;
    }
    Ok(())
}
