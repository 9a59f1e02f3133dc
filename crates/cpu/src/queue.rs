//! A stream: a thread that runs jobs in order.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use anyaccel_core::__private::Worker;
use anyaccel_core::driver::{DriverError, DriverResult, Failure, RawStream};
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

    fn fail(&self, error: DriverError) {
        self.0.write().get_or_insert(error);
    }
}

/// The work of a capture, in the order in which it was queued. That order respects every wait within it.
pub(crate) type Recording = Arc<Mutex<Option<Vec<Work>>>>;

pub(crate) struct Queue {
    pub(crate) health: &'static Health,
    worker: Worker,
    counts: Mutex<Counts>,
    progressed: Condvar,
    delays: Option<Mutex<fastrand::Rng>>,
    recording: Mutex<Option<Recording>>,
}

#[derive(Default)]
struct Counts {
    queued: u64,
    done: u64,
}

impl Queue {
    pub(crate) fn create(health: &'static Health, delay_seed: Option<u64>) -> RawStream {
        RawStream::from_ptr(Box::leak(Box::new(Self {
            health,
            worker: Worker::new("anyaccel-cpu"),
            counts: Mutex::default(),
            progressed: Condvar::new(),
            delays: delay_seed.map(|seed| Mutex::new(fastrand::Rng::with_seed(seed))),
            recording: Mutex::default(),
        })))
    }

    /// # Safety
    /// `raw` must have come from [`create`](Self::create).
    pub(crate) unsafe fn from_raw(raw: RawStream) -> &'static Self {
        // SAFETY: queues are never freed.
        unsafe { &*raw.as_ptr() }
    }

    /// Queues a job. If it fails, that is the device's fault, and later jobs are skipped.
    pub(crate) fn run(&'static self, job: impl FnOnce() -> DriverResult + Send + 'static) -> DriverResult {
        self.health.check()?;
        let mut counts = self.counts.lock();
        self.progressed.wait_while(&mut counts, |counts| counts.queued - counts.done >= DEPTH);
        let queued = self.worker.run(move || {
            self.delay();
            // Dropping a job can run users' code too, and the job must be counted whatever that does.
            let ran = catch_unwind(AssertUnwindSafe(|| self.health.check().and_then(|()| job())));
            let panicked =
                |_| Err(DriverError::new(Failure::Fatal, "dropping a kernel's Rust body panicked"));
            if let Err(fault) = ran.unwrap_or_else(panicked) {
                self.health.fail(fault);
            }
            self.counts.lock().done += 1;
            self.progressed.notify_all();
        });
        queued.map_err(|error| DriverError::new(Failure::Call, error.to_string()))?;
        counts.queued += 1;
        Ok(())
    }

    /// Queues work, or adds it to the capture that this stream is in.
    ///
    /// # Safety
    /// Its memory must stay allocated until it has run.
    pub(crate) unsafe fn submit(&'static self, work: Work) -> DriverResult {
        match self.recording() {
            Some(recording) => {
                recording.lock().get_or_insert_default().push(work);
                Ok(())
            }
            // SAFETY: it runs at its place in this stream.
            None => self.run(move || unsafe { work.run(self.health) }),
        }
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
    pub(crate) fn recording(&self) -> Option<Recording> {
        self.recording.lock().clone().filter(|recording| recording.lock().is_some())
    }

    pub(crate) fn join(&self, recording: Recording) {
        *self.recording.lock() = Some(recording);
    }

    pub(crate) fn queued(&self) -> u64 {
        self.counts.lock().queued
    }

    /// Whether all of its jobs have run, so that work done on the caller's thread now is in order too.
    pub(crate) fn is_idle(&self) -> bool {
        self.delays.is_none() && self.has_run(self.queued()).unwrap_or(false)
    }

    pub(crate) fn has_run(&self, jobs: u64) -> DriverResult<bool> {
        let finished = self.counts.lock().done >= jobs;
        self.health.check().map(|()| finished)
    }

    pub(crate) fn wait_for(&self, jobs: u64) -> DriverResult {
        self.progressed.wait_while(&mut self.counts.lock(), |counts| counts.done < jobs);
        self.health.check()
    }
}
