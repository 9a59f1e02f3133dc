//! A stream: a thread that runs jobs in order.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use anyaccel_core::__private::Worker;
use anyaccel_core::driver::{DriverError, DriverResult, Failure, RawStream};
use parking_lot::{Condvar, Mutex, MutexGuard, RwLock, RwLockReadGuard};

use crate::work::Work;

/// Like a GPU's, a queue has a depth past which the host waits.
const DEPTH: u64 = 1 << 14;

/// A device's first fault. Copies run under the read lock, so that none is running once a fault can be seen.
#[derive(Default)]
pub(crate) struct Health {
    fault: RwLock<Option<DriverError>>,
    has_fault: AtomicBool,
}

impl Health {
    pub(crate) fn check(&self) -> DriverResult {
        if self.has_fault.load(Ordering::Acquire) { self.begin_copy().map(drop) } else { Ok(()) }
    }

    pub(crate) fn begin_copy(&self) -> DriverResult<RwLockReadGuard<'_, Option<DriverError>>> {
        let fault = self.fault.read();
        fault.clone().map_or(Ok(fault), Err)
    }

    fn fail(&self, error: DriverError) {
        let mut fault = self.fault.write();
        fault.get_or_insert(error);
        self.has_fault.store(true, Ordering::Release);
    }
}

/// The work of a capture, in the order in which it was queued. That order respects every wait within it.
pub(crate) type Recording = Arc<Mutex<Option<Vec<Work>>>>;

pub(crate) struct Queue {
    pub(crate) health: &'static Health,
    worker: Worker,
    /// Held while a job is added, so that jobs are counted in their order.
    queued: Mutex<u64>,
    done: Done,
    delays: Option<Mutex<fastrand::Rng>>,
    recording: Mutex<Option<Recording>>,
}

/// How many jobs have run. The thread that runs them wakes nobody before their count is reached.
#[derive(Default)]
#[repr(align(128))]
struct Done {
    count: AtomicU64,
    /// The least count that a thread sleeps for, or less.
    awaited: AtomicU64,
    sleep: Mutex<()>,
    reached: Condvar,
}

impl Done {
    fn get(&self) -> u64 {
        self.count.load(Ordering::SeqCst)
    }

    fn add_one(&self) {
        if self.count.fetch_add(1, Ordering::SeqCst) + 1 >= self.awaited.load(Ordering::SeqCst) {
            let _sleep = self.sleep.lock();
            self.awaited.store(u64::MAX, Ordering::SeqCst);
            self.reached.notify_all();
        }
    }

    fn wait_for(&self, jobs: u64) {
        if self.get() < jobs {
            self.reached.wait_while(&mut self.sleep.lock(), |()| {
                self.awaited.fetch_min(jobs, Ordering::SeqCst);
                self.get() < jobs
            });
        }
    }
}

impl Queue {
    pub(crate) fn create(health: &'static Health, delay_seed: Option<u64>) -> RawStream {
        RawStream::from_ptr(Box::leak(Box::new(Self {
            health,
            worker: Worker::new("anyaccel-cpu"),
            queued: Mutex::default(),
            done: Done::default(),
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
        let mut queued = self.queued.lock();
        while let Some(behind) = queued.checked_sub(DEPTH - 1).filter(|&behind| self.done.get() < behind) {
            MutexGuard::unlocked(&mut queued, || self.done.wait_for(behind));
        }
        let added = self.worker.run(move || {
            self.delay();
            // Dropping a job can run users' code too, and the job must be counted whatever that does.
            let ran = catch_unwind(AssertUnwindSafe(|| self.health.check().and_then(|()| job())));
            let panicked =
                |_| Err(DriverError::new(Failure::Fatal, "dropping a kernel's Rust body panicked"));
            if let Err(fault) = ran.unwrap_or_else(panicked) {
                self.health.fail(fault);
            }
            self.done.add_one();
        });
        added.map_err(|error| DriverError::new(Failure::Call, error.to_string()))?;
        *queued += 1;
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
        *self.queued.lock()
    }

    /// Whether all of its jobs have run, so that work done on the caller's thread now is in order too.
    pub(crate) fn is_idle(&self) -> bool {
        self.delays.is_none() && self.has_run(self.queued()).unwrap_or(false)
    }

    pub(crate) fn has_run(&self, jobs: u64) -> DriverResult<bool> {
        let finished = self.done.get() >= jobs;
        self.health.check().map(|()| finished)
    }

    pub(crate) fn wait_for(&self, jobs: u64) -> DriverResult {
        self.done.wait_for(jobs);
        self.health.check()
    }
}
