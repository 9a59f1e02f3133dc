//! The one pool of threads that shares copies, kernels and matrix products among the processor's cores.
//!
//! A caller posts its work and starts on it at once. Helpers join when they are free, so none is ever waited for
//! before it has begun, and callers on several streams cannot hold each other up.

use std::convert::Infallible;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use super::{DefaultFloatMode, Table, Worker, fork, poll_until};

/// For how long a waiting thread keeps its core to itself.
const SPIN: Duration = Duration::from_micros(20);
/// For how long a helper looks for more work before it sleeps. Waking it takes longer than a thin product does.
const AWAKE: Duration = Duration::from_micros(500);

#[derive(Default)]
struct Pool {
    /// One for each caller. Callers beyond these work alone, as the cores are then busy anyway.
    posts: [Post; 8],
    /// By lane.
    helpers: Table<Helper>,
}

#[derive(Default)]
#[repr(align(128))]
struct Post {
    /// The upper half counts the lanes that may join, and the lower half the helpers that are inside.
    state: AtomicU64,
    job: AtomicPtr<Job<'static>>,
}

struct Job<'a> {
    work: &'a (dyn Fn(usize) + Sync),
    has_panicked: AtomicBool,
}

struct Helper {
    worker: Worker,
    is_awake: AtomicBool,
}

/// Calls `work(0)` on this thread, and `work(lane)` on each helper from 1 up to `threads` that is free in time.
/// Returns when every call has. A lane is the same thread from one job to the next.
///
/// Any lane but 0 may stay away, so `work` must take pieces of the job until none is left.
pub fn parallel(threads: usize, work: impl Fn(usize) + Sync) {
    static BY_GENERATION: Table<Pool> = Table::new();
    if threads <= 1 {
        return work(0);
    }
    let pool = BY_GENERATION.at(fork::watch());
    let job = Job { work: &work, has_panicked: AtomicBool::new(false) };
    let address = (&raw const job).cast_mut().cast();
    let take =
        |post: &&Post| post.job.compare_exchange(std::ptr::null_mut(), address, Acquire, Relaxed).is_ok();
    let Some(post) = pool.posts.iter().find(take) else { return work(0) };

    let posted = Posted(post);
    post.state.fetch_add((threads as u64) << 32, SeqCst);
    for lane in 1..threads {
        pool.wake(lane);
    }
    work(0);
    drop(posted);
    assert!(!job.has_panicked.load(Relaxed), "a helper thread panicked");
}

/// Calls `work` once with each index below `count`, on up to `threads` threads.
///
/// Each thread starts on a range of its own, whose data may still be in its cache, and then helps with the others.
pub fn parallel_for(threads: usize, count: usize, work: impl Fn(usize) + Sync) {
    #[repr(align(128))]
    struct Next(AtomicUsize);

    let threads = threads.min(count);
    if threads <= 1 {
        return (0..count).for_each(work);
    }
    let start = |lane: usize| count / threads * lane + lane.min(count % threads);
    let ranges: Vec<Next> = (0..threads).map(|lane| Next(start(lane).into())).collect();
    parallel(threads, |lane| {
        for owner in (lane..threads).chain(0..lane) {
            let (Next(next), end) = (&ranges[owner], start(owner + 1));
            while let Ok(index) = next.fetch_update(Relaxed, Relaxed, |at| (at < end).then_some(at + 1)) {
                work(index);
            }
        }
    });
}

impl Pool {
    fn helper(&self, lane: usize) -> &Helper {
        let new = || Helper { worker: Worker::new("anyaccel-pool"), is_awake: AtomicBool::new(false) };
        self.helpers.get_or_init(lane as u32, new)
    }

    fn wake(&'static self, lane: usize) {
        let Helper { worker, is_awake } = self.helper(lane);
        let was_asleep = !is_awake.load(SeqCst) && !is_awake.swap(true, SeqCst);
        // If no thread can be started, the others do its share.
        if was_asleep && worker.run(move || self.serve(lane)).is_err() {
            is_awake.store(false, SeqCst);
        }
    }

    fn serve(&'static self, lane: usize) {
        let _mode = DefaultFloatMode::enter();
        let open = || self.posts.iter().find(|post| admits(post.state.load(SeqCst), lane));
        let mut idle_since = Instant::now();
        loop {
            if let Some(post) = open() {
                post.join(lane);
                idle_since = Instant::now();
                continue;
            }
            match idle_since.elapsed() {
                idle if idle < SPIN => std::hint::spin_loop(),
                idle if idle < AWAKE => std::thread::yield_now(),
                _ => break,
            }
        }
        self.helper(lane).is_awake.store(false, SeqCst);
        // A caller may have posted just now, and still have seen this helper awake.
        if open().is_some() {
            self.wake(lane);
        }
    }
}

fn admits(state: u64, lane: usize) -> bool {
    (lane as u64) < state >> 32
}

impl Post {
    fn join(&self, lane: usize) {
        if admits(self.state.fetch_add(1, Acquire), lane) {
            // SAFETY: the post was open when this helper was counted, and its caller waits for the count to be zero.
            let job = unsafe { &*self.job.load(Relaxed) };
            if catch_unwind(AssertUnwindSafe(|| (job.work)(lane))).is_err() {
                job.has_panicked.store(true, Relaxed);
            }
            self.close();
        }
        self.state.fetch_sub(1, Release);
    }

    fn close(&self) {
        if admits(self.state.load(Relaxed), 0) {
            self.state.fetch_and(u32::MAX.into(), Relaxed);
        }
    }
}

/// Keeps a job alive while helpers are in it, also if its caller panics.
struct Posted<'a>(&'a Post);

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        self.0.close();
        let (is_empty, start) = (|| self.0.state.load(Acquire) == 0, Instant::now());
        while !is_empty() && start.elapsed() < SPIN {
            std::hint::spin_loop();
        }
        let Ok(()) = poll_until(|| Ok::<_, Infallible>(is_empty()));
        self.0.job.store(std::ptr::null_mut(), Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_index_is_taken_once_while_many_threads_call() {
        let call = || {
            for count in 0..200 {
                let calls: Vec<AtomicUsize> = (0..count).map(|_| AtomicUsize::new(0)).collect();
                parallel_for(1 + count % 5, count, |index| _ = calls[index].fetch_add(1, Relaxed));
                assert!(calls.iter().all(|calls| calls.load(Relaxed) == 1));
            }
        };
        std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(call)));
    }

    #[test]
    fn every_lane_joins_a_job_that_lasts_and_is_waited_for() {
        let (joined, left) = (std::sync::Barrier::new(4), AtomicUsize::new(0));
        parallel(4, |lane| {
            joined.wait();
            std::thread::sleep(Duration::from_millis(5 * lane as u64));
            left.fetch_or(1 << lane, Relaxed);
        });
        assert_eq!(left.into_inner(), 0b1111);
    }

    #[test]
    #[should_panic = "a helper thread panicked"]
    fn a_helpers_panic_reaches_the_caller() {
        let joined = std::sync::Barrier::new(2);
        parallel(2, |lane| {
            joined.wait();
            assert_eq!(lane, 0);
        });
    }
}
