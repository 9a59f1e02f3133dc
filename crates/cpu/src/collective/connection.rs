//! Running a communicator's launches on its ranks' streams.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyaccel_core::driver::{Call, Connection, DefaultFloatMode, DriverResult, Plan};
use parking_lot::Mutex;

use super::exchange::{Endpoint, Exchange};
use super::link::Link;
use super::{GLANCE, failure};
use crate::queue::Queue;
use crate::work::Work;

/// Up to this many bytes, a launch on an idle stream starts on the caller's thread: waking the stream's
/// thread would take longer than the work.
const SMALL: usize = 1 << 20;
/// How long the caller's thread waits for a peer before it leaves the rest to the stream's.
const BRIEF: Duration = Duration::from_micros(100);

pub(super) struct Ranks(Arc<Shared>);

struct Shared {
    size: u32,
    /// Each member's rank, and its endpoint until the communicator ends.
    members: Vec<(u32, Mutex<Option<Endpoint>>)>,
    aborted: AtomicBool,
    failure: OnceLock<String>,
}

impl Ranks {
    /// `links` has one for each member.
    pub(super) fn new(plan: &Plan, links: Vec<Box<dyn Link>>) -> Self {
        let names = super::names(plan);
        let ranks = plan.members.iter().map(|member| member.rank);
        let member = |(rank, link)| (rank, Mutex::new(Some(Endpoint::new(rank, names.clone(), link))));
        Self(Arc::new(Shared {
            size: plan.size,
            members: ranks.zip(links).map(member).collect(),
            aborted: AtomicBool::new(false),
            failure: OnceLock::new(),
        }))
    }

    /// # Safety
    /// As for [`Connection::launch`], with the calls of one member.
    unsafe fn launch_on(&self, member: usize, calls: &[Call]) -> DriverResult {
        let Some(first) = calls.first() else { return Ok(()) };
        let (rank, size) = (self.0.members[member].0, self.0.size);
        let mut exchange = Exchange::new(calls, (rank, size)).map_err(failure)?;
        // SAFETY: the caller vouches for the stream.
        let queue = unsafe { Queue::from_raw(first.stream) };
        if queue.recording().is_some() {
            let (shared, calls) = (self.0.clone(), calls.to_vec());
            let replay = move || {
                let mut exchange = Exchange::new(&calls, (rank, size)).map_err(failure)?;
                // SAFETY: a graph runs it in the calls' place.
                unsafe { shared.finish(member, &mut exchange) }
            };
            // SAFETY: the graph keeps the calls' memory.
            return unsafe { queue.submit(Work::Collective(Box::new(replay))) };
        }
        let bytes =
            calls.iter().map(|call| call.extents(rank, size)).map(|(read, written)| read.max(written));
        let starts_here = bytes.sum::<usize>() <= SMALL && queue.is_idle();
        // SAFETY: on an idle stream, now is the calls' place.
        if starts_here && unsafe { self.0.run(member, &mut exchange, BRIEF) } {
            return Ok(());
        }
        let shared = self.0.clone();
        // SAFETY: the job runs in the calls' place.
        queue.run(move || unsafe { shared.finish(member, &mut exchange) })
    }
}

impl Shared {
    /// Runs an exchange to its end, or else holds the stream until the abort.
    unsafe fn finish(&self, member: usize, exchange: &mut Exchange) -> DriverResult {
        // SAFETY: passed on to the caller.
        if !unsafe { self.run(member, exchange, Duration::MAX) } {
            while !self.aborted.load(Ordering::Acquire) {
                std::thread::sleep(GLANCE);
            }
        }
        Ok(())
    }

    /// As [`Endpoint::run`]. A rank that may not spin does not wait briefly either.
    unsafe fn run(&self, member: usize, exchange: &mut Exchange, patience: Duration) -> bool {
        let mut endpoint = self.members[member].1.lock();
        let usable = |endpoint: &&mut Endpoint| patience > BRIEF || endpoint.may_spin();
        let Some(endpoint) = endpoint.as_mut().filter(usable).filter(|_| self.failure.get().is_none()) else {
            return false;
        };
        let _mode = DefaultFloatMode::enter();
        // SAFETY: passed on to the caller.
        unsafe { endpoint.run(exchange, &self.aborted, patience) }.unwrap_or_else(|cause| {
            self.failure.get_or_init(|| cause);
            false
        })
    }
}

// SAFETY: an exchange touches its calls' own extents alone, and one that fails holds its stream until the abort.
unsafe impl Connection for Ranks {
    unsafe fn launch(&self, calls: &[Call]) -> DriverResult {
        // SAFETY: passed on to the caller.
        unsafe {
            if self.0.members.len() == 1 {
                return self.launch_on(0, calls);
            }
            (0..self.0.members.len()).try_for_each(|member| {
                let own: Vec<Call> = calls.iter().filter(|call| call.member == member).copied().collect();
                self.launch_on(member, &own)
            })
        }
    }

    fn health(&self) -> DriverResult {
        self.0.failure.get().map_or(Ok(()), |cause| Err(failure(cause)))
    }

    fn halt(&self) {
        self.0.failure.get_or_init(|| "the communicator has ended".into());
    }

    fn abort(&self) -> bool {
        self.0.aborted.store(true, Ordering::Release);
        self.0.members.iter().filter_map(|(_, endpoint)| endpoint.lock().take()).for_each(Endpoint::abandon);
        true
    }

    fn close(&self) {
        self.0.members.iter().for_each(|(_, endpoint)| *endpoint.lock() = None);
    }
}
