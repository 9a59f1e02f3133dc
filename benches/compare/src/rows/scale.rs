//! Costs that must not grow: with live buffers, with streams, or with time.
//!
//! In the ring of streams anyaccel also allocates and frees, and needs an event for each step to free without waiting.
//! 256 streams cost more than two where their state does not stay in the processor's cache, so a slower host can miss that target.

use anyaccel::{Buffer, Device, DeviceManager, Grid, Prefetcher, Stream};

use super::DRIVER;
use crate::Result;
use crate::gpu::{self, Add, LANES, Spin, queueing};
use crate::measure::{Row, Unit, each};
use crate::peers::raw;

const CALLS: usize = 256;
/// Several laps of the longest ring, so that its memory too is reused while work is in flight.
const STEPS: usize = 1024;

pub fn measure(device: Device) -> Result {
    let stream = gpu::stream(device)?;
    let add = Add::new(&stream)?;
    let among = |count: usize| {
        let mut live =
            (0..count).map(|_| Buffer::new(LANES, &stream)).collect::<anyaccel::Result<Vec<_>>>()?;
        let mut random = fastrand::Rng::with_seed(0);
        let mut round = || {
            queueing(&stream, CALLS, || {
                let buffer = &mut live[random.usize(..count)];
                *buffer = Buffer::new(LANES, &stream)?;
                add.launch(buffer, &stream)
            })
        };
        Ok((0..8).map(|_| round()).sum::<Result<f64>>()? / 8.0)
    };
    Row::new("Allocate, launch, free: 100,000 live buffers", "100 live buffers", 1.2).pairs(
        21,
        || among(100_000),
        || among(100),
    )?;

    // Streams are never destroyed, so two are also measured before the others exist.
    let mut few = Ring::new(2, device)?;
    few.against_driver(&add)?;
    let mut many = Ring::new(256, device)?;
    many.against_driver(&add)?;
    Row::new("Allocate, wait, launch, free: 256 streams", "2 streams", 1.1).pairs(
        41,
        || many.relay(&add),
        || few.relay(&add),
    )
}

/// Streams that take turns, each reading what the one before it wrote.
struct Ring {
    streams: Vec<Stream>,
    last: Buffer<f32>,
}

impl Ring {
    fn new(count: usize, device: Device) -> Result<Self> {
        let streams = (0..count).map(|_| gpu::stream(device)).collect::<anyaccel::Result<Vec<_>>>()?;
        Ok(Self { last: Buffer::zeroed(LANES, &streams[0])?, streams })
    }

    fn relay(&mut self, add: &Add) -> Result<f64> {
        relay(&self.streams, |_, stream| {
            let mut next = Buffer::new(LANES, stream)?;
            add.launch_on([&self.last, &self.last], &mut next, stream)?;
            self.last = next;
            Ok(())
        })
    }

    /// The driver's side only waits and launches.
    fn against_driver(&mut self, add: &Add) -> Result {
        let (streams, event) = (self.streams.clone(), raw::Event::new()?);
        let sum = Buffer::new(LANES, &streams[0])?;
        // SAFETY: the buffers outlive this function's rounds, which drain every stream.
        let launch = unsafe { raw::Launch::add(add, &sum) }?;
        Row::new(format!("Allocate, wait, launch, free: {} streams", streams.len()), DRIVER, None).pairs(
            41,
            || self.relay(add),
            || {
                relay(&streams, |before, stream| {
                    Ok(event.order(before, stream).and_then(|()| launch.on(stream))?)
                })
            },
        )
    }
}

fn relay(streams: &[Stream], mut step: impl FnMut(&Stream, &Stream) -> Result) -> Result<f64> {
    let mut turns = 0..;
    let seconds = each(STEPS, || {
        let turn = turns.next().unwrap_or(0);
        step(&streams[turn % streams.len()], &streams[(turn + 1) % streams.len()])
    });
    streams.iter().try_for_each(Stream::synchronize)?;
    seconds
}

/// A million small steps, each with a prefetched batch, an allocation and a launch.
pub fn steady(device: Device) -> Result {
    let stream = gpu::stream(device)?;
    let mut spin = Spin::new(&stream)?;
    let mut batches = Prefetcher::new(std::iter::repeat_with(|| vec![1u8; 640]), 4, device)?;
    let mut used_after = |steps| -> Result<[f64; 2]> {
        for batch in batches.by_ref().take(steps) {
            spin.output = Buffer::new(1, &stream)?;
            spin.launch(Grid::new([1], [1]), &batch?, 0.0, &stream)?;
        }
        device.manager().synchronize(device)?;
        let memory = device.memory_info()?;
        Ok([resident_bytes()?, (memory.total - memory.free) as f64])
    };
    let (early, late) = (used_after(50_000)?, used_after(950_000)?);
    for (index, memory) in ["Host", "Device"].into_iter().enumerate() {
        Row::new(format!("{memory} memory after a million steps"), "after 50,000", 1.01)
            .unit(Unit::Bytes)
            .print(&[(late[index], early[index])])?;
    }
    Ok(())
}

#[cfg(target_os = "linux")]
fn resident_bytes() -> Result<f64> {
    let kib = procfs::process::Process::myself()?.status()?.vmrss.ok_or("the resident size is not known")?;
    Ok(kib as f64 * 1024.0)
}

#[cfg(not(target_os = "linux"))]
fn resident_bytes() -> Result<f64> {
    Err("the resident size is read on Linux only".into())
}
