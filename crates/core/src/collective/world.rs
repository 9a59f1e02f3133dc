//! What the ranks of one communicator share within a process.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::local::{Local, Unfinished};
use super::schedule::{Held, Schedule};
use super::signature::{Calls, Signature, is_pairwise};
use crate::driver::{Call, Connection, DriverError};
use crate::job::rendezvous::{Monitor, Notice};
use crate::order::Access;
use crate::process::{Table, fork};
use crate::stream::DeferredQueue;
use crate::trace::Span;
use crate::{Error, Event, Result};

/// How long to wait for word of a rank that has gone, and for the work that it had done its part in.
pub(super) const GRACE: Duration = Duration::from_secs(1);

/// By fork generation, every world of this process.
static WORLDS: Table<Mutex<Vec<Weak<World>>>> = Table::new();

pub(super) struct World {
    pub(super) size: u32,
    /// One rank, or all of them in order.
    pub(super) locals: Vec<Local>,
    pub(super) timeout: Duration,
    pub(super) checked: bool,
    pub(super) connection: Box<dyn Connection>,
    pub(super) monitor: Option<Arc<Mutex<Monitor>>>,
    /// Its lock is held during a launch.
    pub(super) schedule: Mutex<Result<Schedule, Ended>>,
    failure: OnceLock<Error>,
    /// Keeps the watchdog from aborting the engine before the unfinished operations have been failed.
    failing: Mutex<()>,
    /// A rank that has left, and the number of collectives that it took part in.
    pub(super) departure: OnceLock<(u32, u64)>,
}

/// The engine has been aborted.
pub(super) struct Ended {
    /// Whether it is sure to queue no more work.
    pub(super) stopped: bool,
}

impl World {
    pub(super) fn new(
        size: u32,
        locals: Vec<Local>,
        (timeout, checked): (Duration, bool),
        connection: Box<dyn Connection>,
        monitor: Option<Monitor>,
    ) -> Arc<Self> {
        let monitor = monitor.map(|monitor| Arc::new(Mutex::new(monitor)));
        if let Some(monitor) = monitor.as_ref().map(Arc::downgrade) {
            let check = move || monitor.upgrade().map_or(Ok(()), |monitor| check_peers(&mut monitor.lock()));
            locals[0].queue.state().set_peer_check(Box::new(check));
        }
        let world = Arc::new(Self {
            size,
            timeout,
            checked,
            connection,
            monitor,
            schedule: Mutex::new(Ok(Schedule::new(locals.len()))),
            locals,
            failure: OnceLock::new(),
            failing: Mutex::default(),
            departure: OnceLock::new(),
        });
        let mut worlds = WORLDS.at(fork::generation()).lock();
        worlds.retain(|world| world.strong_count() > 0);
        worlds.push(Arc::downgrade(&world));
        world
    }

    /// Whether all ranks are in this process.
    pub(super) fn is_whole(&self) -> bool {
        self.locals.len() == self.size as usize
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Like [`check`](Self::check), for the program. A reader may have heard of a failure before the watchdog has.
    pub(super) fn report(&self) -> Result<()> {
        let states = || self.locals.iter().map(|local| local.queue.state());
        let failure = self.check().err().or_else(|| states().find_map(|state| state.failure(u64::MAX)));
        failure.inspect(|_| states().for_each(|state| state.note_reported())).map_or(Ok(()), Err)
    }

    /// Orders calls, and launches them unless they must be held. The caller holds the rank's `issuing` lock.
    /// Messages speak of `purpose`.
    pub(super) fn issue(
        &self,
        member: usize,
        calls: Calls,
        accesses: &mut [Access<'_>],
        purpose: &[Call],
    ) -> Result<Event> {
        self.check()?;
        let local = &self.locals[member];
        let (at, sources) = local.queue.issue(accesses)?;
        let event = Event::new(at, None);
        let added = calls.iter().filter(|call| !is_pairwise(call.operation)).count() as u64;
        let collectives = local.collectives.fetch_add(added, Ordering::Relaxed) + added;
        let what = purpose.first().map(Signature::of);
        local.unfinished.lock().push_back(Unfinished { at, what, collectives });
        if let Some(error) = self.outlasts_a_rank(collectives) {
            self.fail(error);
        }
        if !sources.is_empty() {
            // In this order: a source that fails later finds this rank among its dependents.
            local.add_sources(&sources);
            self.fail_if_poisoned();
        }

        let mut schedule = self.schedule.lock();
        let schedule = match &mut *schedule {
            Ok(schedule) => schedule,
            Err(Ended { stopped }) => {
                local.queue.close(*stopped);
                return self.check().map(|()| event);
            }
        };
        self.check()?;
        let position = at.position;
        if self.is_whole() {
            schedule.hold(member, Held { position, calls });
            self.launch_ready(schedule, member)?;
        } else {
            self.launch(&[(member, position)], &calls)?;
        }
        Ok(event)
    }

    fn launch_ready(&self, schedule: &mut Schedule, member: usize) -> Result<()> {
        let mut candidates = vec![member];
        while let Some(rank) = candidates.pop() {
            if let Some(ready) = schedule.take_ready(rank).map_err(|error| self.fail(error))? {
                self.launch(&ready.positions, &ready.calls)?;
                candidates = (0..self.locals.len()).collect();
            }
        }
        Ok(())
    }

    fn launch(&self, positions: &[(usize, u64)], calls: &[Call]) -> Result<()> {
        let each = |step: fn(&DeferredQueue, u64) -> Result<()>| {
            let stepped = positions.iter().try_for_each(|&(member, at)| step(&self.locals[member].queue, at));
            stepped.map_err(|error| self.fail(error))
        };
        each(DeferredQueue::prepare)?;
        let calls: Calls = calls.iter().filter(|call| call.count > 0).copied().collect();
        let name = if let [call] = &calls[..] { call.operation.name() } else { "collectives" };
        let sequences = positions.iter().map(|&(member, _)| self.locals[member].queue.stream().sequence());
        let spans: Vec<_> = sequences.filter_map(|sequence| Span::work(sequence, name).ok()?).collect();
        // Ranks are in the order of their members, which differs from one communicator to another.
        let mut streams: Vec<_> = positions.iter().map(|&(member, _)| self.locals[member].stream()).collect();
        streams.sort_unstable_by_key(|stream| stream.sequence().id);
        let together: Vec<_> = streams
            .iter()
            .filter(|_| streams.len() > 1)
            .filter_map(|stream| stream.lock_launches())
            .collect();
        // SAFETY: the calls' extents lie in buffers that are ordered at these positions, and so stay allocated
        // until the work has run. The schedule's lock keeps other launches out.
        let launched = if calls.is_empty() { Ok(()) } else { unsafe { self.connection.launch(&calls) } };
        drop(together);
        spans.into_iter().for_each(Span::end);
        if let Err(error) = launched {
            self.check()?;
            // A launch that fails can make the engine cut earlier work short, so none counts from here on.
            let provisional = Error::Aborted { cause: error.to_string() };
            self.locals.iter().for_each(|local| local.queue.fail(provisional.clone()));
            Self::fail_dependents();
            return Err(self.blame(&error));
        }
        each(DeferredQueue::note_queued)
    }

    /// The error of a collective that a rank left without.
    pub(super) fn outlasts_a_rank(&self, collectives: u64) -> Option<Error> {
        let &(rank, theirs) = self.departure.get().filter(|(_, theirs)| collectives > *theirs)?;
        Some(Error::Aborted { cause: Notice::Left { rank, collectives: theirs }.to_string() })
    }

    /// Fails for an engine's error. That is often the first sign of a rank's death, so it waits for the name.
    pub(super) fn blame(&self, error: &DriverError) -> Error {
        let start = Instant::now();
        let cause = loop {
            match self.monitor.as_ref().map(|monitor| monitor.lock().poll().cloned()) {
                Some(Some(notice)) => break format!("{notice}; here, {error}"),
                Some(None) if start.elapsed() < GRACE.min(self.timeout) => std::thread::sleep(GRACE / 100),
                _ => break error.to_string(),
            }
        };
        self.fail(Error::Aborted { cause })
    }

    /// Fails if a rank was to pass on the output of an aborted collective. Gives whether one was.
    fn fail_if_poisoned(&self) -> bool {
        let poisoned = self.locals.iter().find_map(|local| Some((local.rank, local.poisoned_source()?)));
        let Some((rank, error)) = poisoned else { return false };
        let cause = format!(
            "the input of rank {rank} came from another communicator, which failed: {}",
            cause_of(&error)
        );
        self.fail(Error::Aborted { cause });
        true
    }

    /// Fails every world of this process whose work depends on failed work, and tells its other ranks.
    /// Gives whether any of those are in other processes.
    pub(super) fn fail_dependents() -> bool {
        let mut worlds: Vec<_> =
            WORLDS.at(fork::generation()).lock().iter().filter_map(Weak::upgrade).collect();
        let mut any_remote = false;
        while let Some(index) = worlds.iter().position(|world| world.fail_if_poisoned()) {
            let world = worlds.swap_remove(index);
            world.announce();
            any_remote |= !world.is_whole();
        }
        any_remote
    }

    /// Tells the other ranks that this one has failed, or else that it is leaving.
    pub(super) fn announce(&self) {
        let (Some(monitor), Local { rank, collectives, .. }) = (&self.monitor, &self.locals[0]) else {
            return;
        };
        monitor.lock().announce(&match self.check() {
            Ok(()) => Notice::Left { rank: *rank, collectives: collectives.load(Ordering::Relaxed) },
            Err(error) => Notice::Failed { rank: *rank, cause: cause_of(&error) },
        });
    }

    /// Fails all unfinished and later operations, and gives the first cause. The watchdog does the rest.
    pub(super) fn fail(&self, error: Error) -> Error {
        let _failing = self.failing.lock();
        if self.failure.set(error.clone()).is_ok() {
            for local in &self.locals {
                // What has finished by now keeps its output.
                let _ = local.oldest();
                local.queue.fail(error.clone());
            }
        }
        self.check().err().unwrap_or(error)
    }
}

/// Fails if another rank has said that it is aborting.
pub(super) fn check_peers(monitor: &mut Monitor) -> Result<()> {
    monitor.poll();
    monitor.failure().map_or(Ok(()), |notice| Err(Error::Aborted { cause: notice.to_string() }))
}

fn cause_of(error: &Error) -> String {
    match error {
        Error::Aborted { cause } => cause.clone(),
        other => other.to_string(),
    }
}
