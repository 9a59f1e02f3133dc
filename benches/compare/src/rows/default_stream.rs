//! A prefetcher that feeds the default stream, against one that feeds a stream of the program's own.
//!
//! In CUDA's driver a call on the default stream keeps other threads out, so the uploads and the launches take turns there.

use std::sync::Arc;

use anyaccel::{Buffer, Device, DeviceManager, Prefetcher, Stream};

use crate::Result;
use crate::gpu::{self, Add, LANES};
use crate::measure::{Row, each};

const STEPS: usize = 1000;

pub fn measure(device: Device) -> Result {
    compare("Prefetch 640 B and launch six: default stream", 640, device)?;
    compare("The same, batches of 400 KiB", 400 << 10, device)
}

fn compare(work: &str, bytes: usize, device: Device) -> Result {
    let batch = Arc::<[f32]>::from(vec![1.0; bytes / 4]);
    let (default, own) = (device.manager().default_stream(device)?, gpu::stream(device)?);
    let step_on = |stream: &Stream| {
        let (add, mut sum) = (Add::new(stream)?, Buffer::new(LANES, stream)?);
        let all = each(1, || {
            for batch in Prefetcher::new(std::iter::repeat_n(batch.clone(), STEPS), 4, device)? {
                let batch = batch?;
                (0..6).try_for_each(|_| add.launch_on([&batch, &add.inputs[1]], &mut sum, stream))?;
            }
            stream.synchronize()
        });
        Ok(all? / STEPS as f64)
    };
    Row::new(work, "its own stream", None).pairs(11, || step_on(&default), || step_on(&own))
}
