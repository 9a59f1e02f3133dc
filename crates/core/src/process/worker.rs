//! A thread that starts on first need and ends when it has been idle for a while.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::{Error, Result};

const LINGER: Duration = Duration::from_secs(2);

type Job = Box<dyn FnOnce() + Send>;

/// Runs jobs one after another, on a thread that exists only while there is work.
#[derive(Clone)]
pub struct Worker(Arc<State>);

struct State {
    name: &'static str,
    jobs: Mutex<Jobs>,
    arrived: Condvar,
}

#[derive(Default)]
struct Jobs {
    waiting: VecDeque<Job>,
    has_thread: bool,
}

impl Worker {
    /// `name` names the thread. None is started yet.
    pub fn new(name: &'static str) -> Self {
        Self(Arc::new(State { name, jobs: Mutex::default(), arrived: Condvar::new() }))
    }

    /// Queues a job. A job that panics does not stop later ones. Fails if no thread can be started.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        let mut jobs = self.0.jobs.lock();
        if !jobs.has_thread {
            let state = self.0.clone();
            let started = std::thread::Builder::new().name(self.0.name.into()).spawn(move || state.serve());
            started
                .map_err(|cause| Error::host(format!("cannot start the thread {}: {cause}", self.0.name)))?;
            jobs.has_thread = true;
        }
        jobs.waiting.push_back(Box::new(job));
        drop(jobs);
        self.0.arrived.notify_one();
        Ok(())
    }
}

impl State {
    fn serve(&self) {
        let mut jobs = self.jobs.lock();
        loop {
            if let Some(job) = jobs.waiting.pop_front() {
                // The panic hook has already reported a panic.
                MutexGuard::unlocked(&mut jobs, || drop(catch_unwind(AssertUnwindSafe(job))));
            } else if self.arrived.wait_for(&mut jobs, LINGER).timed_out() && jobs.waiting.is_empty() {
                jobs.has_thread = false;
                return;
            }
        }
    }
}

impl std::fmt::Debug for Worker {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Worker").field(&self.0.name).finish()
    }
}
