//! An event: a count of one queue's jobs.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use anyaccel_core::driver::{DriverResult, RawEvent, Recording};
use parking_lot::Mutex;

use crate::queue::Queue;
use crate::work::Work;

pub(crate) struct Event {
    timed: bool,
    latest: Mutex<Record>,
}

#[derive(Clone, Default)]
enum Record {
    #[default]
    Never,
    Queued {
        queue: &'static Queue,
        jobs: u64,
        time: Option<Arc<OnceLock<Instant>>>,
    },
    Captured(Recording<Work>),
}

impl Event {
    pub(crate) fn create(timed: bool) -> RawEvent {
        RawEvent::from_ptr(Box::into_raw(Box::new(Self { timed, latest: Mutex::default() })))
    }

    /// # Safety
    /// `raw` must have come from [`create`](Self::create), and not be destroyed during `'a`.
    pub(crate) unsafe fn from_raw<'a>(raw: RawEvent) -> &'a Self {
        // SAFETY: passed on to the caller.
        unsafe { &*raw.as_ptr() }
    }

    pub(crate) fn record(&self, queue: &'static Queue) -> DriverResult {
        if let Some(recording) = queue.recording() {
            *self.latest.lock() = Record::Captured(recording);
            return Ok(());
        }
        let time = self.timed.then(Arc::<OnceLock<Instant>>::default);
        if let Some(time) = time.clone() {
            queue.run(move || {
                time.get_or_init(Instant::now);
                Ok(())
            })?;
        }
        *self.latest.lock() = Record::Queued { queue, jobs: queue.queued(), time };
        Ok(())
    }

    fn latest(&self) -> Record {
        self.latest.lock().clone()
    }

    /// Makes `waiter` wait. A fault of the event's device spreads to it, since its inputs are then missing.
    pub(crate) fn hold(&self, waiter: &'static Queue) -> DriverResult {
        match self.latest() {
            Record::Never => {}
            // The waiter stays idle, so its next brief work can run at once.
            Record::Queued { queue, jobs, .. } if matches!(queue.has_run(jobs), Ok(true)) => {}
            Record::Queued { queue, jobs, .. } => waiter.follow(queue, jobs)?,
            Record::Captured(recording) => waiter.capture().join(recording),
        }
        Ok(())
    }

    pub(crate) fn query(&self) -> DriverResult<bool> {
        let Record::Queued { queue, jobs, .. } = self.latest() else { return Ok(true) };
        queue.has_run(jobs)
    }

    pub(crate) fn synchronize(&self) -> DriverResult {
        let Record::Queued { queue, jobs, .. } = self.latest() else { return Ok(()) };
        queue.wait_for(jobs)
    }

    pub(crate) fn time(&self) -> Option<Instant> {
        let Record::Queued { time, .. } = self.latest() else { return None };
        time?.get().copied()
    }
}
