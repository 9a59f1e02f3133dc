//! Allocating, and how much memory that holds.

use std::hint::black_box;

use anyaccel::{Buffer, Device, Stream};

use crate::measure::{Row, Unit, each, on_threads};
use crate::peers::c10::{C10, Step};
use crate::peers::raw;
use crate::{Result, gpu};

const PAIRS: usize = 31;
const MIB: usize = 1 << 20;
/// The most buffers that are alive in a trace.
const SLOTS: usize = 256;

pub fn measure(device: Device) -> Result {
    let streams = (0..8).map(|_| gpu::stream(device)).collect::<anyaccel::Result<Vec<_>>>()?;
    let ours = |thread: usize, count| {
        let stream = &streams[thread];
        each(count, || Buffer::<u8>::new(black_box(MIB), stream).map(|buffer| _ = black_box(&buffer)))
    };
    raw::keep_pool_memory()?;
    let work = "Allocate and free 1 MiB";
    Row::new(work, "driver's pool", 0.1).pairs(
        PAIRS,
        || ours(0, 20_000),
        || gpu::queueing(&streams[0], 2000, || raw::allocate_and_free(MIB, &streams[0])),
    )?;

    let c10 = C10::load()?;
    let theirs = |thread, count| c10.time("allocate_and_free", thread, count);
    Row::new(work, "c10", 0.2).pairs(PAIRS, || ours(0, 20_000), || theirs(0, 5000))?;
    Row::new("The same, 8 threads with a stream each", "c10", 0.02).pairs(
        PAIRS,
        || on_threads(8, 100_000, ours),
        || on_threads(8, 1000, theirs),
    )?;

    device.empty_cache()?;
    c10.held_after(&[], 0)?;
    let (mut our_traces, mut their_traces) = ((0..).map(trace), (0..).map(trace));
    let overhead = |trace: Option<Vec<Step>>, run: &dyn Fn(&[Step]) -> Result<f64>| {
        let trace = trace.unwrap_or_default();
        Ok(run(&trace)? / peak_live(&trace) as f64)
    };
    Row::new("Memory held ÷ peak live bytes", "c10", 1.0).unit(Unit::Factor).pairs(
        5,
        || overhead(our_traces.next(), &|trace| held_after(trace, &streams)),
        || overhead(their_traces.next(), &|trace| c10.held_after(trace, SLOTS)),
    )
}

/// Sizes spread evenly over the powers from 512 bytes to 64 MiB. One buffer in eight is used on a second stream.
fn trace(seed: u64) -> Vec<Step> {
    let mut random = fastrand::Rng::with_seed(seed);
    let step = |_| {
        let (slot, stream) = (random.usize(..SLOTS), random.usize(..4));
        let user = (stream + usize::from(random.u8(..8) == 0)) % 4;
        Step { slot, bytes: (9.0 + 17.0 * random.f64()).exp2() as usize, stream, user }
    };
    (0..5000).map(step).collect()
}

fn peak_live(trace: &[Step]) -> usize {
    let mut live = [0; SLOTS];
    let after = |step: &Step| {
        live[step.slot] = step.bytes;
        live.iter().sum()
    };
    trace.iter().map(after).max().unwrap_or(0)
}

/// Neither allocator gives memory back unasked, so what it holds at the end is its peak.
fn held_after(trace: &[Step], streams: &[Stream]) -> Result<f64> {
    let (device, mut live) = (streams[0].device(), Vec::from_iter((0..SLOTS).map(|_| None)));
    for step in trace {
        live[step.slot] = None;
        live[step.slot]
            .insert(Buffer::new(step.bytes, &streams[step.stream])?)
            .fill(1u8, &streams[step.user])?;
    }
    let held = device.memory_stats()?.reserved_bytes;
    drop(live);
    device.empty_cache()?;
    Ok(held as f64)
}
