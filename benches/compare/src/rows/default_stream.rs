//! A prefetcher that feeds the default stream, against one that feeds a stream of the program's own.

use std::sync::Arc;

use anyaccel::{Batch, Buffer, Device, DeviceManager, Prefetcher, Stream};

use crate::Result;
use crate::gpu::{self, Add, LANES};
use crate::measure::{Row, each};

const STEPS: usize = 1000;

/// A type of the user's own, which is uploaded on the prefetcher's thread however small it is.
#[derive(Clone)]
struct Sample(Arc<[f32]>);

impl Batch for Sample {
    type OnDevice = Buffer<f32>;

    fn upload(self, stream: &Stream) -> anyaccel::Result<Buffer<f32>> {
        self.0.upload(stream)
    }
}

pub fn measure(device: Device) -> Result {
    let batch = |bytes: usize| Arc::<[f32]>::from(vec![1.0; bytes / 4]);
    compare("Prefetch 640 B and launch six: default stream", 1.1, batch(640), device)?;
    compare("The same, a batch type of the user's own", None, Sample(batch(640)), device)?;
    compare("The same, batches of 400 KiB", None, batch(400 << 10), device)
}

fn compare<B>(work: &str, target: impl Into<Option<f64>>, batch: B, device: Device) -> Result
where
    B: Batch<OnDevice = Buffer<f32>> + Clone + Send + 'static,
{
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
    Row::new(work, "its own stream", target).pairs(11, || step_on(&default), || step_on(&own))
}
