//! Reports on training. Each loss is read one step late, so that the device always has work queued.

use std::io::Write;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use anyaccel::{Buffer, Device, PinnedBuffer};
use anyhow::{Result, ensure};

pub struct Progress {
    out: Box<dyn Write>,
    device: Device,
    steps: RangeInclusive<u64>,
    tokens: usize,
    every: Option<u64>,
    /// The totals of even and of odd steps.
    downloads: [PinnedBuffer<f32>; 2],
    unread: Option<u64>,
    /// The last step that was printed, and when.
    printed: (u64, Instant),
    loss: f32,
}

impl Progress {
    pub fn new(
        out: Box<dyn Write>,
        steps: RangeInclusive<u64>,
        tokens: usize,
        every: Option<u64>,
        device: Device,
    ) -> Result<Self> {
        let downloads = [PinnedBuffer::new(2, device)?, PinnedBuffer::new(2, device)?];
        let printed = (steps.start() - 1, Instant::now());
        Ok(Self { out, device, steps, tokens, every, downloads, unread: None, printed, loss: f32::NAN })
    }

    /// Queues the download of a step's totals, and reports on the step before.
    pub fn note(&mut self, step: u64, totals: &Buffer<f32>) -> Result<()> {
        totals.download_pinned(&mut self.downloads[step as usize % 2], None)?;
        self.catch_up()?;
        self.unread = Some(step);
        Ok(())
    }

    /// Waits for the last step that was noted, and reports on it.
    pub fn catch_up(&mut self) -> Result<()> {
        let Some(step) = self.unread.take() else { return Ok(()) };
        let totals = self.downloads[step as usize % 2].read()?;
        ensure!(
            totals.iter().all(|total| total.is_finite()),
            "training diverged at step {step}; lower --learning-rate"
        );
        self.loss = totals[0];

        let (first, last, elapsed) = (*self.steps.start(), *self.steps.end(), self.printed.1.elapsed());
        let is_due = match self.every {
            Some(every) => step.is_multiple_of(every),
            None => step.is_multiple_of((last - first + 1).div_ceil(20)) || elapsed > Duration::from_secs(5),
        };
        if is_due || step == first || step == last {
            let speed = (step - self.printed.0) as f64 * self.tokens as f64 / elapsed.as_secs_f64();
            writeln!(self.out, "step {step}/{last}  loss {:.4}  {speed:.0} tokens/s", self.loss)?;
            self.printed = (step, Instant::now());
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<()> {
        self.catch_up()?;
        writeln!(self.out, "peak memory {} MiB", self.device.memory_stats()?.peak_reserved_bytes >> 20)?;
        Ok(writeln!(self.out, "final loss {:.4}", self.loss)?)
    }
}
