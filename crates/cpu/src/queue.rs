//! A stream: a thread that runs jobs in order.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use anyaccel_core::driver::{CaptureSlot, DriverError, DriverResult, Failure, RawStream, Recording, Worker};
use parking_lot::{Condvar, Mutex, RwLock, RwLockReadGuard};

use crate::work::Work;

/// Like a GPU's, a queue has a depth past which the host waits.
const DEPTH: u64 = 1 << 14;

/// A device's first fault. Copies run under the read lock, so that none is running once a fault can be seen.
#[derive(Default)]
pub(crate) struct Health(RwLock<Option<DriverError>>);

impl Health {
    pub(crate) fn check(&self) -> DriverResult {
        self.begin_copy().map(drop)
    }

    pub(crate) fn begin_copy(&self) -> DriverResult<RwLockReadGuard<'_, Option<DriverError>>> {
        let fault = self.0.read();
        fault.clone().map_or(Ok(fault), Err)
    }
}

pub(crate) struct Queue {
    pub(crate) health: &'static Health,
    worker: Worker,
    /// How many jobs have been added. It is held while one is, so that they are counted in their order.
    queued: Mutex<u64>,
    /// How many have run.
    done: Mutex<u64>,
    progressed: Condvar,
    pub(crate) capture: CaptureSlot<Work>,
    delays: Option<Mutex<fastrand::Rng>>,
}

impl Queue {
    pub(crate) fn create(health: &'static Health, delay_seed: Option<u64>) -> RawStream {
        RawStream::from_ptr(Box::leak(Box::new(Self {
            health,
            worker: Worker::new("anyaccel-cpu"),
            queued: Mutex::new(0),
            done: Mutex::new(0),
            progressed: Condvar::new(),
            capture: CaptureSlot::default(),
            delays: delay_seed.map(|seed| Mutex::new(fastrand::Rng::with_seed(seed))),
        })))
    }

    /// # Safety
    /// `raw` must have come from [`create`](Self::create).
    pub(crate) unsafe fn from_raw(raw: RawStream) -> &'static Self {
        // SAFETY: queues are never freed.
        unsafe { &*raw.as_ptr() }
    }

    /// Queues a call, even in a capture.
    pub(crate) fn run(&'static self, call: impl FnOnce() -> DriverResult + Send + 'static) -> DriverResult {
        self.wait_for(self.queued().saturating_sub(DEPTH))?;
        let mut queued = self.queued.lock();
        let added = self.worker.run(|| self.run_now(call));
        added.map_err(|error| DriverError::new(Failure::Call, error.to_string()))?;
        *queued += 1;
        Ok(())
    }

    /// Queues work, or adds it to the capture that this stream is in.
    ///
    /// # Safety
    /// Its memory must stay allocated until it has run.
    pub(crate) unsafe fn submit(&'static self, work: Work) -> DriverResult {
        let Some(recording) = self.recording() else {
            // SAFETY: it runs at its place in its stream, and the caller vouches for its memory.
            return self.run(move || unsafe { work.run(self.health) });
        };
        recording.push(work);
        Ok(())
    }

    /// If the job fails, that is the device's fault, and later jobs are skipped.
    fn run_now(&self, job: impl FnOnce() -> DriverResult) {
        self.delay();
        // Dropping a job can run users' code too, and the job must be counted whatever that does.
        let ran = catch_unwind(AssertUnwindSafe(|| self.health.check().and_then(|()| job())));
        let panicked = |_| Err(DriverError::new(Failure::Fatal, "dropping a kernel's Rust body panicked"));
        if let Err(fault) = ran.unwrap_or_else(panicked) {
            self.health.0.write().get_or_insert(fault);
        }
        *self.done.lock() += 1;
        self.progressed.notify_all();
    }

    fn delay(&self) {
        let Some(mut random) = self.delays.as_ref().map(Mutex::lock) else { return };
        match random.u8(..32) {
            0 => std::thread::sleep(Duration::from_micros(random.u64(..3000))),
            1..8 => std::thread::sleep(Duration::from_micros(random.u64(..200))),
            _ => {}
        }
    }

    /// The capture that this stream is in, if that has not ended.
    pub(crate) fn recording(&self) -> Option<Recording<Work>> {
        self.capture.recording()
    }

    pub(crate) fn queued(&self) -> u64 {
        *self.queued.lock()
    }

    /// Whether all of its jobs have run, so that work done on the caller's thread now is in order too.
    #[cfg(feature = "collectives")]
    pub(crate) fn is_idle(&self) -> bool {
        self.delays.is_none() && self.has_run(self.queued()).unwrap_or(false)
    }

    pub(crate) fn has_run(&self, jobs: u64) -> DriverResult<bool> {
        let finished = *self.done.lock() >= jobs;
        self.health.check().map(|()| finished)
    }

    pub(crate) fn wait_for(&self, jobs: u64) -> DriverResult {
        self.progressed.wait_while(&mut self.done.lock(), |done| *done < jobs);
        self.health.check()
    }
}
