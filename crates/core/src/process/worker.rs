//! A thread that starts on first need and ends when it has been idle for a while.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::fork;
use super::table::Table;
use crate::{Error, Result};

/// How long a thread gives more work to come before it sleeps. Waking it costs as much as queueing many jobs.
const SPIN: Duration = Duration::from_micros(3);
const LINGER: Duration = Duration::from_secs(2);
/// Beyond this many idle threads in the process, one that runs out of work ends at once.
const MOST_IDLE: usize = 64;

/// What a [`Worker`] runs. A type of the caller's own is queued with no allocation.
pub trait Job: Send + 'static {
    /// Runs it, on the worker's thread.
    fn run(self);
}

type Closure = Box<dyn FnOnce() + Send>;

impl Job for Closure {
    fn run(self) {
        self();
    }
}

/// Runs jobs one after another, on a thread that exists only while there is work.
pub struct Worker<J = Closure>(Arc<Owner<J>>);

/// Dropping it tells the thread that no more work can come.
struct Owner<J>(Arc<WorkerState<J>>);

struct WorkerState<J> {
    name: &'static str,
    generation: u32,
    jobs: Mutex<Jobs<J>>,
    arrived: Condvar,
}

struct Jobs<J> {
    waiting: VecDeque<J>,
    has_thread: bool,
    closed: bool,
}

impl Worker {
    /// As [`push`](Self::push), for a closure.
    pub fn run(&self, job: impl FnOnce() + Send + 'static) -> Result<()> {
        self.push(Box::new(job))
    }
}

impl<J: Job> Worker<J> {
    /// `name` names the thread. None is started yet.
    pub fn new(name: &'static str) -> Self {
        let jobs = Mutex::new(Jobs { waiting: VecDeque::new(), has_thread: false, closed: false });
        let state = WorkerState { name, generation: fork::watch(), jobs, arrived: Condvar::new() };
        Self(Arc::new(Owner(Arc::new(state))))
    }

    /// Queues a job. A job that panics does not stop later ones. Fails if no thread can be started.
    #[inline]
    pub fn push(&self, job: J) -> Result<()> {
        let state = &self.0.0;
        let mut jobs = state.jobs.lock();
        if !jobs.has_thread {
            let served = state.clone();
            let started = std::thread::Builder::new().name(state.name.into()).spawn(move || served.serve());
            started
                .map_err(|cause| Error::host(format!("cannot start the thread {}: {cause}", state.name)))?;
            jobs.has_thread = true;
        }
        jobs.waiting.push_back(job);
        drop(jobs);
        state.arrived.notify_one();
        Ok(())
    }
}

impl<J> Clone for Worker<J> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<J> Drop for Owner<J> {
    fn drop(&mut self) {
        // In a forked child, the lock may be held by a thread that no longer exists.
        if self.0.generation == fork::generation() {
            self.0.jobs.lock().closed = true;
            self.0.arrived.notify_one();
        }
    }
}

impl<J: Job> WorkerState<J> {
    fn serve(&self) {
        let (mut jobs, mut taken) = (self.jobs.lock(), VecDeque::new());
        while !jobs.waiting.is_empty() || self.linger(&mut jobs) {
            std::mem::swap(&mut jobs.waiting, &mut taken);
            MutexGuard::unlocked(&mut jobs, || {
                // The panic hook has already reported a panic.
                taken.drain(..).for_each(|job| drop(catch_unwind(AssertUnwindSafe(|| job.run()))));
            });
        }
        (jobs.has_thread, jobs.waiting) = (false, VecDeque::new());
    }

    /// Says whether more work has come.
    fn linger(&self, jobs: &mut MutexGuard<'_, Jobs<J>>) -> bool {
        static IDLE: Table<AtomicUsize> = Table::new();
        // Yielding instead would cost it its turn on a busy machine.
        MutexGuard::unlocked(jobs, || {
            let start = Instant::now();
            while start.elapsed() < SPIN {
                std::hint::spin_loop();
            }
        });
        let idle = IDLE.at(fork::generation());
        if idle.fetch_add(1, Ordering::Relaxed) < MOST_IDLE {
            self.arrived.wait_while_for(jobs, |jobs| jobs.waiting.is_empty() && !jobs.closed, LINGER);
        }
        idle.fetch_sub(1, Ordering::Relaxed);
        !jobs.waiting.is_empty()
    }
}

impl<J> std::fmt::Debug for Worker<J> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Worker").field(&self.0.0.name).finish()
    }
}
