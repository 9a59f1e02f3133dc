//! How much memory a trace of allocations holds, and how long it takes.
//!
//! "Held" is the peak. On the transformer's traces both sides place the buffers alike. anyaccel's small lead there comes from
//! unmapping idle pages as it grows, which needs their work to have run. With a host far ahead of the device, or once a step
//! repeats, expect the same figure from both.

use std::time::Instant;

use anyaccel::{Buffer, Device, Stream};

use crate::measure::{Row, Unit};
use crate::peers::c10::C10;
use crate::traces::{self, Step, peak_live};
use crate::{Result, gpu};

const PAIRS: u64 = 5;
const PEER: &str = "c10, expandable";

type Trace = (&'static str, fn(u64) -> Vec<Step>);
const TRACES: [Trace; 3] = [
    ("growing lengths", |_| traces::growing()),
    ("mixed lengths", traces::mixed),
    ("random sizes", traces::random),
];

/// What a trace cost, from an empty cache.
pub struct Cost {
    pub peak_held: f64,
    /// Until its work has run.
    pub seconds: f64,
}

pub fn streams(device: Device, count: usize) -> Result<Vec<Stream>> {
    Ok((0..count).map(|_| gpu::stream(device)).collect::<anyaccel::Result<_>>()?)
}

pub fn cost(trace: &[Step], streams: &[Stream]) -> Result<Cost> {
    let device = streams[0].device();
    device.empty_cache()?;
    device.reset_peak_memory()?;
    let start = Instant::now();
    let live = traces::run(trace, streams)?;
    streams.iter().try_for_each(Stream::synchronize)?;
    let seconds = start.elapsed().as_secs_f64();
    drop(live);
    device.empty_cache()?;
    Ok(Cost { peak_held: device.memory_stats()?.peak_reserved_bytes as f64, seconds })
}

/// The process was started with PyTorch's expandable segments on.
pub fn against_expandable_segments(device: Device) -> Result {
    let (streams, c10) = (streams(device, 4)?, C10::load()?);
    for (name, make) in TRACES {
        let (mut held, mut times) = (Vec::new(), Vec::new());
        for seed in 0..=PAIRS {
            let trace = make(seed);
            let first = seed.is_multiple_of(2).then(|| c10.cost(&trace));
            let (ours, theirs) = (cost(&trace, &streams)?, first.unwrap_or_else(|| c10.cost(&trace))?);
            let live = peak_live(&trace) as f64;
            held.push((ours.peak_held / live, theirs.peak_held / live));
            times.push((ours.seconds, theirs.seconds));
        }
        Row::new(format!("Held ÷ peak live: {name}"), PEER, 1.0).unit(Unit::Factor).print(&held[1..])?;
        Row::new("The same, the trace's time", PEER, 1.0).print(&times[1..])?;
    }
    Ok(())
}

/// The process was started with virtual memory off.
pub fn with_plain_segments(device: Device) -> Result {
    let streams = streams(device, 1)?;
    for (name, make) in &TRACES[..2] {
        let pair = |trace: Vec<Step>| Ok((cost(&trace, &streams)?.peak_held, peak_live(&trace) as f64));
        let pairs = (1..=3).map(make).map(pair).collect::<Result<Vec<_>>>()?;
        Row::new(format!("Held with plain segments: {name}"), "peak live", 1.5)
            .unit(Unit::Bytes)
            .print(&pairs)?;
    }
    Ok(())
}

/// Every allocation misses its stream's cache.
pub fn on_many_streams(device: Device) -> Result {
    let streams = streams(device, 10_000)?;
    let once_on_each = |streams: &[Stream], keep: bool| {
        device.empty_cache()?;
        let (mut kept, start) = (Vec::with_capacity(streams.len()), Instant::now());
        for stream in streams {
            let buffer = Buffer::<u8>::new(64 << 10, stream)?;
            kept.extend(keep.then_some(buffer));
        }
        Ok(start.elapsed().as_secs_f64())
    };
    for (work, keep) in
        [("Allocate once on each of 10,000 streams", true), ("The same, freeing each at once", false)]
    {
        Row::new(work, "1,000 streams", 15.0).pairs(
            11,
            || once_on_each(&streams, keep),
            || once_on_each(&streams[..1000], keep),
        )?;
    }
    Ok(())
}
