//! A stream: a thread that runs jobs in order.
//!
//! A thread that waits for jobs which have not begun runs them itself. Otherwise a call that is followed by a wait would
//! pay for waking the stream's thread and then for being woken, which takes longer than copying megabytes.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};

use anyaccel_core::driver::{CaptureSlot, DriverError, DriverResult, Failure, RawStream, Recording, Worker};
use parking_lot::{Condvar, Mutex, RwLock, RwLockReadGuard};
use smallvec::SmallVec;

use crate::work::Work;

/// Like a GPU's, a queue has a depth past which the host waits.
const DEPTH: u64 = 1 << 14;
/// How often the depth is looked at, as the count of finished jobs is in another core's cache.
const DEPTH_STEP: u64 = 64;
/// How long a thread polls before it sleeps, which is about what waking it would take.
const SPIN: Duration = Duration::from_micros(30);
/// How long a stream's thread lets new jobs gather. Taking each at once would slow down whoever adds them.
const GATHER: Duration = Duration::from_micros(1);
/// Through how many streams, each waiting for the next, one thread runs jobs. Each takes some of its stack.
const MOST_LINKS: u8 = 4;

/// A device's first fault.
#[derive(Default)]
pub(crate) struct Health {
    fault: OnceLock<DriverError>,
    /// Copies run under the read lock, so that none is running once a fault can be seen.
    copying: RwLock<()>,
}

impl Health {
    pub(crate) fn check(&self) -> DriverResult {
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    pub(crate) fn begin_copy(&self) -> DriverResult<RwLockReadGuard<'_, ()>> {
        let copying = self.copying.read();
        self.check().map(|()| copying)
    }

    fn fail(&self, fault: DriverError) {
        let _no_copies = self.copying.write();
        self.fault.get_or_init(|| fault);
    }
}

enum Job {
    Work(Work),
    /// A graph's.
    Replay(Arc<[Work]>),
    /// For so many jobs of another queue.
    Wait(&'static Queue, u64),
    Call(Box<dyn FnOnce() -> DriverResult + Send>),
}

impl Job {
    /// Users' code does not, since it could tell by its stack, its thread-local state or the locks that are held.
    fn runs_on_any_thread(&self) -> bool {
        match self {
            Self::Work(work) => !work.is_users_code(),
            Self::Replay(_) => false,
            Self::Wait(..) | Self::Call(_) => true,
        }
    }
}

pub(crate) struct Queue {
    pub(crate) health: &'static Health,
    /// The most threads for one copy or fill.
    pub(crate) threads: usize,
    worker: Worker,
    delays: Option<Mutex<fastrand::Rng>>,
    front: Front,
    back: Back,
}

/// What adding a job writes.
#[derive(Default)]
#[repr(align(128))]
struct Front {
    /// The jobs that nobody has taken yet. `None` unless the stream's thread is going to look.
    waiting: Mutex<Option<VecDeque<Job>>>,
    /// How many have been added. It changes under that lock, so that they are counted in their order.
    queued: AtomicU64,
    capture: CaptureSlot<Work>,
}

/// What running a job writes.
#[derive(Default)]
#[repr(align(128))]
struct Back {
    done: AtomicU64,
    /// The least count for which a thread is asleep, or zero. It changes under `sleeping`.
    awaited: AtomicU64,
    sleeping: Mutex<()>,
    reached: Condvar,
}

impl Queue {
    pub(crate) fn create(health: &'static Health, threads: usize, delay_seed: Option<u64>) -> RawStream {
        RawStream::from_ptr(Box::leak(Box::new(Self {
            health,
            threads,
            worker: Worker::new("anyaccel-cpu"),
            delays: delay_seed.map(|seed| Mutex::new(fastrand::Rng::with_seed(seed))),
            front: Front::default(),
            back: Back::default(),
        })))
    }

    /// # Safety
    /// `raw` must have come from [`create`](Self::create).
    pub(crate) unsafe fn from_raw(raw: RawStream) -> &'static Self {
        // SAFETY: queues are never freed.
        unsafe { &*raw.as_ptr() }
    }

    /// Queues a call, even in a capture. It may run on any thread.
    pub(crate) fn run(&'static self, call: impl FnOnce() -> DriverResult + Send + 'static) -> DriverResult {
        self.add(Job::Call(Box::new(call)))
    }

    /// Queues waiting for the first `jobs` of `other`.
    pub(crate) fn follow(&'static self, other: &'static Self, jobs: u64) -> DriverResult {
        self.add(Job::Wait(other, jobs))
    }

    /// Queues a graph's work as one job.
    ///
    /// # Safety
    /// Its memory must stay allocated until it has run.
    pub(crate) unsafe fn replay(&'static self, graph: Arc<[Work]>) -> DriverResult {
        self.add(Job::Replay(graph))
    }

    /// Queues work, or adds it to the capture that this stream is in. Brief work on an idle stream runs at once.
    ///
    /// # Safety
    /// Its memory must stay allocated until it has run.
    pub(crate) unsafe fn submit(&'static self, work: Work) -> DriverResult {
        match self.recording() {
            Some(recording) => recording.push(work),
            // SAFETY: now is its place in the stream, and the caller vouches for its memory.
            None if work.is_brief() && self.is_idle() => unsafe { work.run(self) }?,
            None => self.add(Job::Work(work))?,
        }
        Ok(())
    }

    fn add(&'static self, job: Job) -> DriverResult {
        let queued = self.queued();
        self.wait_for(if queued.is_multiple_of(DEPTH_STEP) { queued.saturating_sub(DEPTH) } else { 0 })?;
        let mut waiting = self.front.waiting.lock();
        if waiting.is_none() {
            let started = self.worker.run(|| self.serve());
            started.map_err(|error| DriverError::new(Failure::Call, error.to_string()))?;
        }
        waiting.get_or_insert_default().push_back(job);
        self.front.queued.store(self.queued() + 1, Release);
        Ok(())
    }

    /// Runs jobs until none has come for a while.
    fn serve(&self) {
        let mut taken = VecDeque::new();
        loop {
            let earlier = match &mut *self.front.waiting.lock() {
                Some(jobs) if !jobs.is_empty() => {
                    std::mem::swap(jobs, &mut taken);
                    self.queued() - taken.len() as u64
                }
                waiting => return *waiting = None,
            };
            // A waiting thread may be running those.
            self.block_until(earlier);
            taken.drain(..).for_each(|job| self.run_now(job, MOST_LINKS));
            let has_work = || self.queued() > self.back.done.load(Relaxed);
            if !has_work() {
                spin_until(GATHER, || false);
                spin_until(SPIN, has_work);
            }
        }
    }

    /// Takes the next of the first `jobs`, as far as any thread may run them, unless an earlier one is still running.
    fn take_awaited(&self, jobs: u64) -> SmallVec<[Job; 4]> {
        let mut waiting = self.front.waiting.lock();
        let done = self.back.done.load(Acquire);
        let Some(waiting) = waiting.as_mut().filter(|waiting| done + waiting.len() as u64 == self.queued())
        else {
            return SmallVec::new();
        };
        let awaited = waiting.iter().take(jobs.saturating_sub(done) as usize);
        let count = awaited.take_while(|job| job.runs_on_any_thread()).count();
        waiting.drain(..count).collect()
    }

    /// If the job fails, that is the device's fault, and later jobs are skipped.
    fn run_now(&self, job: Job, links: u8) {
        self.delay();
        let run = move || match self.health.check().map(|()| job)? {
            // SAFETY: this is its place in its stream, and whoever submitted it vouched for its memory.
            Job::Work(work) => unsafe { work.run(self) },
            // SAFETY: as above.
            Job::Replay(graph) => graph.iter().try_for_each(|work| unsafe { work.run(self) }),
            Job::Wait(other, jobs) => other.wait_through(jobs, links),
            Job::Call(call) => call(),
        };
        // Dropping a job can run users' code too, and the job must be counted whatever that does.
        let panicked = |_| Err(DriverError::new(Failure::Fatal, "dropping a kernel's Rust body panicked"));
        if let Err(fault) = catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(panicked) {
            self.health.fail(fault);
        }
        // A sleeper writes `awaited` and then reads `done`, so at least one of the two sees the other.
        let Back { done, awaited, sleeping, reached } = &self.back;
        let done = done.fetch_add(1, SeqCst) + 1;
        if (1..=done).contains(&awaited.load(SeqCst)) {
            let _sleeping = sleeping.lock();
            awaited.store(0, SeqCst);
            reached.notify_all();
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
    pub(crate) fn recording(&self) -> Option<Recording<Work>> {
        self.capture().recording()
    }

    pub(crate) fn capture(&self) -> &CaptureSlot<Work> {
        &self.front.capture
    }

    pub(crate) fn queued(&self) -> u64 {
        self.front.queued.load(Acquire)
    }

    /// Whether all of its jobs have run, so that work done on the caller's thread now is in order too.
    pub(crate) fn is_idle(&self) -> bool {
        self.delays.is_none() && self.has_run(self.queued()).unwrap_or(false)
    }

    pub(crate) fn has_run(&self, jobs: u64) -> DriverResult<bool> {
        let finished = self.back.done.load(Acquire) >= jobs;
        self.health.check().map(|()| finished)
    }

    pub(crate) fn wait_for(&self, jobs: u64) -> DriverResult {
        self.wait_through(jobs, MOST_LINKS)
    }

    /// Waits, and may run the jobs of this many `links`: this queue, one that it waits for, and so on.
    fn wait_through(&self, jobs: u64, links: u8) -> DriverResult {
        if jobs > 0 && self.back.done.load(Acquire) < jobs {
            if links > 0 {
                self.take_awaited(jobs).into_iter().for_each(|job| self.run_now(job, links - 1));
            }
            self.block_until(jobs);
        }
        self.health.check()
    }

    fn block_until(&self, jobs: u64) {
        let Back { done, awaited, sleeping, reached } = &self.back;
        let has_run = || done.load(SeqCst) >= jobs;
        if !has_run() && !spin_until(SPIN, has_run) {
            reached.wait_while(&mut sleeping.lock(), |()| {
                if !(1..=jobs).contains(&awaited.load(SeqCst)) {
                    awaited.store(jobs, SeqCst);
                }
                !has_run()
            });
        }
    }
}

/// Polls for up to `patience`, unless the only core is needed by whoever is awaited.
fn spin_until(patience: Duration, is_done: impl Fn() -> bool) -> bool {
    static HAS_CORES: LazyLock<bool> =
        LazyLock::new(|| std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1));
    let start = Instant::now();
    while *HAS_CORES && start.elapsed() < patience {
        if is_done() {
            return true;
        }
        std::hint::spin_loop();
    }
    false
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread::{self, ThreadId};

    use super::*;

    /// Long enough for a job that starts too early to show it.
    const GLIMPSE: Duration = Duration::from_millis(50);

    /// The jobs that have ended, and where.
    type Log = Arc<Mutex<Vec<(u32, ThreadId)>>>;

    fn queue() -> &'static Queue {
        // SAFETY: it was just created.
        unsafe { Queue::from_raw(Queue::create(Box::leak(Box::default()), 1, None)) }
    }

    /// Keeps the stream's thread from looking for jobs, until the result is dropped.
    fn detain(queue: &Queue) -> mpsc::Sender<()> {
        let (gate, opened) = mpsc::channel();
        queue.worker.run(move || _ = opened.recv()).unwrap();
        gate
    }

    fn add(queue: &'static Queue, log: &Log, number: u32, work: impl FnOnce() + Send + 'static) {
        let log = log.clone();
        let call = move || {
            work();
            log.lock().push((number, thread::current().id()));
            Ok(())
        };
        queue.run(call).unwrap();
    }

    fn numbers(log: &Log) -> Vec<u32> {
        log.lock().iter().map(|(number, _)| *number).collect()
    }

    #[test]
    fn a_waiting_thread_runs_what_it_waits_for_on_any_stream_and_no_more() {
        let (first, second, log) = (queue(), queue(), Log::default());
        let _gates = [first, second].map(detain);
        add(first, &log, 1, || ());
        add(first, &log, 0, || ());
        second.follow(first, 1).unwrap();
        add(second, &log, 2, || ());
        add(second, &log, 0, || ());
        second.wait_for(2).unwrap();
        assert_eq!(*log.lock(), [1, 2].map(|number| (number, thread::current().id())));
    }

    #[test]
    fn the_streams_thread_does_not_overtake_a_waiting_one() {
        let (queue, log) = (queue(), Log::default());
        let gate = detain(queue);
        add(queue, &log, 1, || {
            drop(gate);
            thread::sleep(GLIMPSE);
        });
        add(queue, &log, 2, || ());
        queue.wait_for(1).unwrap();
        queue.block_until(2);
        assert_eq!(numbers(&log), [1, 2]);
    }

    #[test]
    fn a_waiting_thread_does_not_overtake_a_running_job() {
        let (queue, log) = (queue(), Log::default());
        let (begin, begun) = mpsc::channel();
        add(queue, &log, 1, move || {
            begin.send(()).unwrap();
            thread::sleep(GLIMPSE);
        });
        begun.recv().unwrap();
        add(queue, &log, 2, || ());
        queue.wait_for(2).unwrap();
        assert_eq!(numbers(&log), [1, 2]);
    }

    #[test]
    fn a_waiting_thread_neither_runs_nor_overtakes_a_graph() {
        let (queue, log) = (queue(), Log::default());
        let gate = detain(queue);
        // SAFETY: it has no memory.
        unsafe { queue.replay(Arc::new([])) }.unwrap();
        add(queue, &log, 2, || ());
        let waiter = thread::spawn(|| queue.wait_for(2));
        thread::sleep(GLIMPSE);
        assert!(!queue.has_run(1).unwrap());
        drop(gate);
        waiter.join().unwrap().unwrap();
        assert_eq!(numbers(&log), [2]);
    }
}
