//! Copies between the host and the GPU, each timed until the data has arrived.
//!
//! Against pinned memory, a `Vec` loses the time in which the threads wake and fill or empty the first and last slots, and a
//! pause of the link between slots. Without `CLDEMOTE` an upload loses more.

use std::cell::RefCell;
use std::sync::Arc;

use anyaccel::{Buffer, Device, Grid, PinnedBuffer, Prefetcher, Stream};

use super::DRIVER;
use crate::Result;
use crate::gpu::{self, Spin};
use crate::measure::{Row, Unit, each};
use crate::peers::raw;

const MIB: usize = 1 << 20;
const LARGE: usize = 256 * MIB;

/// The memory that both sides copy between.
struct Ends {
    stream: Stream,
    memory: RefCell<(Vec<u8>, Buffer<u8>)>,
}

pub fn noise(bytes: usize) -> Vec<u8> {
    let mut noise = vec![0; bytes];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    noise
}

impl Ends {
    fn new(bytes: usize, device: Device) -> Result<Self> {
        let (stream, host) = (gpu::stream(device)?, noise(bytes));
        let buffer = Buffer::from_slice(&host, &stream)?;
        Ok(Self { stream, memory: RefCell::new((host, buffer)) })
    }

    /// The seconds for one of `count` copies of the first `bytes`.
    fn time(
        &self,
        bytes: usize,
        count: usize,
        copy: impl Fn(&mut [u8], &mut Buffer<u8>) -> Result,
    ) -> Result<f64> {
        let (host, buffer) = &mut *self.memory.borrow_mut();
        each(count, || copy(&mut host[..bytes], buffer))
    }

    /// Compares uploads, and then downloads, of the first `bytes`.
    fn compare(&self, bytes: usize, [up, down]: [Row; 2]) -> Result {
        let (stream, count) = (&self.stream, (4 * MIB / bytes).clamp(1, 40));
        let pairs = (1024 * MIB / bytes).clamp(5, 41) | 1;
        let time = |copy: &dyn Fn(&mut [u8], &mut Buffer<u8>) -> Result| self.time(bytes, count, copy);
        let upload = |host: &mut [u8], buffer: &mut Buffer<u8>| {
            buffer.slice_mut(..bytes)?.upload(host, stream)?;
            Ok(stream.synchronize()?)
        };
        up.pairs(pairs, || time(&upload), || time(&|host, buffer| Ok(raw::upload(buffer, host, stream)?)))?;
        down.pairs(
            pairs,
            || time(&|host, buffer| Ok(buffer.slice(..bytes)?.download(host, stream)?)),
            || time(&|host, buffer| Ok(raw::download(host, buffer)?)),
        )
    }

    fn check(self) -> Result {
        let (host, _) = self.memory.into_inner();
        if host == noise(host.len()) { Ok(()) } else { Err("the copies changed the data".into()) }
    }
}

pub fn large(device: Device) -> Result {
    let row = |work: &str, target: f64| Row::new(work, DRIVER, target).unit(Unit::SecondsFor(LARGE));
    let ends = Ends::new(LARGE, device)?;
    let rows = [row("Upload 256 MiB from a Vec", 1.0 / 5.0), row("Download 256 MiB into a Vec", 1.0 / 3.0)];
    ends.compare(LARGE, rows)?;

    let stream = ends.stream.clone();
    let memory =
        RefCell::new((PinnedBuffer::from_slice(&noise(LARGE), device)?, Buffer::new(LARGE, &stream)?));
    let time = |copy: &dyn Fn(&mut PinnedBuffer<u8>, &mut Buffer<u8>) -> Result| {
        let (host, buffer) = &mut *memory.borrow_mut();
        each(1, || copy(host, buffer))
    };
    let pinned_upload = || time(&|host, buffer| Ok(raw::upload(buffer, host.read()?, &stream)?));
    let pinned_download = || time(&|host, buffer| Ok(raw::download(host.write()?, buffer)?));
    row("Upload 256 MiB of pinned memory", 1.0 / 0.98).pairs(
        61,
        || {
            time(&|host, buffer| {
                Ok(buffer.upload_pinned(host, &stream).and_then(|()| stream.synchronize())?)
            })
        },
        pinned_upload,
    )?;
    row("Download 256 MiB into pinned memory", 1.0 / 0.98).pairs(
        61,
        || {
            time(&|host, buffer| {
                Ok(buffer.download_pinned(host, &stream).and_then(|()| stream.synchronize())?)
            })
        },
        pinned_download,
    )?;
    let against_pinned = |work| Row::new(work, "pinned memory", 1.0 / 0.9).unit(Unit::SecondsFor(LARGE));
    against_pinned("Upload 256 MiB from a Vec").pairs(
        31,
        || ends.time(LARGE, 1, |host, buffer| Ok(buffer.upload(host, &stream)?)),
        pinned_upload,
    )?;
    against_pinned("Download 256 MiB into a Vec").pairs(
        31,
        || ends.time(LARGE, 1, |host, buffer| Ok(buffer.download(host, &stream)?)),
        pinned_download,
    )?;
    ends.check()?;
    prefetch(&stream)
}

/// Steps that each upload 64 MiB of ordinary memory, and compute for as long as that takes.
fn prefetch(stream: &Stream) -> Result {
    const STEPS: usize = 60;
    let (batch, one_block): (Arc<[u8]>, _) = (noise(64 * MIB).into(), Grid::new([1], [32]));
    let mut input = Buffer::from_slice(&batch, stream)?;
    let (mut alone, mut overlapped) = (Spin::new(stream)?, Spin::new(stream)?);
    let copies = |input: &mut Buffer<u8>| each(STEPS / 3, || input.upload(&batch, stream));
    let length = copies(&mut input).and_then(|_| copies(&mut input))?;
    Row::new("Prefetched step, copy as long as compute", "the longer alone", 1.1).pairs(
        7,
        || {
            let mut batches = Prefetcher::new(std::iter::repeat_n(batch.clone(), STEPS), 2, stream.device())?;
            let all = each(1, || {
                batches.try_for_each(|batch| overlapped.launch(one_block, &batch?, length, stream))?;
                stream.synchronize()
            });
            Ok(all? / STEPS as f64)
        },
        || {
            let compute = each(1, || {
                (0..10).try_for_each(|_| alone.launch(one_block, &input, length, stream))?;
                stream.synchronize()
            });
            Ok(copies(&mut input)?.max(compute? / 10.0))
        },
    )
}

pub fn sweep(device: Device) -> Result {
    let ends = Ends::new(1024 * MIB, device)?;
    // Each power of four, and the sizes at and just past which a copy changes its route.
    let mut sizes: Vec<usize> = (1..=15).map(|power| 1 << (2 * power)).collect();
    sizes.extend([65 << 10, 129 << 10, 513 << 10, 2 * MIB, 4160 << 10, 8 * MIB, 33 * MIB]);
    sizes.sort_unstable();
    for bytes in sizes {
        let unit = bytes.trailing_zeros() as usize / 10;
        let size = format!("{} {}", bytes >> (10 * unit), ["B", "KiB", "MiB", "GiB"][unit]);
        let large = (bytes >= 2 * MIB).then_some(1.1);
        let upload_target = match bytes / MIB {
            2 => Some(0.7),
            4..=16 => Some(0.5),
            _ => large,
        };
        let row = |(way, target)| Row::new(format!("{way} {size}"), DRIVER, target);
        ends.compare(bytes, [("Upload", upload_target), ("Download", large)].map(row))?;
    }
    let staging = device.memory_stats()?.staging_bytes as f64;
    Row::new("Pinned memory for staging, after all that", "its limit", 1.0)
        .unit(Unit::Bytes)
        .print(&[(staging, (128 * MIB) as f64)])?;
    ends.check()
}
