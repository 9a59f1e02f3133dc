//! What the ranks of one communicator share within a process.

use std::collections::VecDeque;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::agreement::{self, Signature, is_pairwise};
use super::schedule::{Held, Schedule};
use crate::driver::{Call, Connection, DriverError};
use crate::job::rendezvous::{Monitor, Notice};
use crate::order::{Access, Use, thread_token};
use crate::stream::{Promises, capture};
use crate::trace::Span;
use crate::{Error, Event, Result, Stream};

/// How long to wait for word of a rank that has gone, and for the work that it had done its part in.
pub(super) const GRACE: Duration = Duration::from_secs(1);

pub(super) type Calls = SmallVec<[Call; 1]>;

pub(super) struct World {
    pub(super) size: u32,
    /// One rank, or all of them in order.
    pub(super) locals: Vec<Local>,
    pub(super) timeout: Duration,
    checked: bool,
    pub(super) connection: Box<dyn Connection>,
    pub(super) monitor: Option<Mutex<Monitor>>,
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

/// A rank in this process.
pub(super) struct Local {
    pub(super) rank: u32,
    pub(super) promises: Promises,
    /// Held while issuing, so that calls are launched in the order of their positions.
    turn: Mutex<()>,
    pub(super) collectives: AtomicU64,
    pub(super) unfinished: Mutex<VecDeque<Unfinished>>,
    /// The thread that last used its communicator.
    pub(super) thread: AtomicUsize,
    pub(super) dropped: AtomicBool,
}

/// An operation or group that has not been seen to finish.
#[derive(Clone, Copy)]
pub(super) struct Unfinished {
    pub(super) at: Use,
    /// The first of the user's calls that it serves.
    pub(super) what: Option<Signature>,
    /// How many collectives the rank had issued with it.
    pub(super) collectives: u64,
}

impl Local {
    pub(super) fn new(rank: u32, stream: Stream) -> Self {
        Self {
            rank,
            promises: Promises::new(stream),
            turn: Mutex::default(),
            collectives: AtomicU64::new(0),
            unfinished: Mutex::default(),
            thread: AtomicUsize::new(thread_token()),
            dropped: AtomicBool::new(false),
        }
    }

    pub(super) fn stream(&self) -> &Stream {
        self.promises.stream()
    }

    /// Forgets what has finished, and gives the oldest that has not.
    pub(super) fn oldest(&self) -> Result<Option<Unfinished>> {
        let mut unfinished = self.unfinished.lock();
        let finished = unfinished.partition_point(|entry| entry.at.is_done().unwrap_or(false));
        unfinished.drain(..finished);
        self.stream().open().check().map(|()| unfinished.front().copied())
    }
}

impl World {
    pub(super) fn new(
        size: u32,
        locals: Vec<Local>,
        (timeout, checked): (Duration, bool),
        connection: Box<dyn Connection>,
        monitor: Option<Monitor>,
    ) -> Self {
        Self {
            size,
            timeout,
            checked,
            connection,
            monitor: monitor.map(Mutex::new),
            schedule: Mutex::new(Ok(Schedule::new(locals.len()))),
            locals,
            failure: OnceLock::new(),
            failing: Mutex::default(),
            departure: OnceLock::new(),
        }
    }

    /// Whether all ranks are in this process.
    pub(super) fn is_whole(&self) -> bool {
        self.locals.len() == self.size as usize
    }

    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Orders a user's calls, and launches them unless they must be held.
    pub(super) fn submit(&self, member: usize, calls: Calls, accesses: &mut [Access<'_>]) -> Result<Event> {
        capture::refuse("a collective")?;
        self.locals[member].stream().open().check()?;
        let _turn = self.locals[member].turn.lock();
        // The schedule compares the ranks of a whole world in any case.
        if self.checked && !self.is_whole() && !calls.is_empty() {
            agreement::confirm(self, &calls)?;
        }
        self.issue(member, calls.clone(), accesses, &calls)
    }

    /// The caller has the rank's turn. Messages speak of `purpose`.
    pub(super) fn issue(
        &self,
        member: usize,
        calls: Calls,
        accesses: &mut [Access<'_>],
        purpose: &[Call],
    ) -> Result<Event> {
        self.check()?;
        let local = &self.locals[member];
        let event = local.promises.issue(accesses)?;
        let added = calls.iter().filter(|call| !is_pairwise(call.operation)).count() as u64;
        let collectives = local.collectives.fetch_add(added, Ordering::Relaxed) + added;
        let what = purpose.first().map(Signature::of);
        local.unfinished.lock().push_back(Unfinished { at: event.at, what, collectives });
        if let Some(error) = self.outlasts_a_rank(collectives) {
            self.fail(error);
        }

        let mut schedule = self.schedule.lock();
        let schedule = match &mut *schedule {
            Ok(schedule) => schedule,
            Err(Ended { stopped }) => {
                local.promises.wind_up(*stopped);
                return self.check().map(|()| event);
            }
        };
        self.check()?;
        let position = event.at.position;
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
        let each = |step: fn(&Promises, u64) -> Result<()>| {
            let stepped =
                positions.iter().try_for_each(|&(member, at)| step(&self.locals[member].promises, at));
            stepped.map_err(|error| self.fail(error))
        };
        each(Promises::prepare)?;
        let calls: Calls = calls.iter().filter(|call| call.count > 0).copied().collect();
        let name = if let [call] = &calls[..] { call.operation.name() } else { "collectives" };
        let sequences = positions.iter().map(|&(member, _)| self.locals[member].promises.stream().sequence());
        let spans: Vec<_> = sequences.filter_map(|sequence| Span::work(sequence, name).ok()?).collect();
        // SAFETY: the calls' extents lie in buffers that are ordered at these positions, and so stay allocated
        // until the work has run. The schedule's lock keeps other launches out.
        let launched = if calls.is_empty() { Ok(()) } else { unsafe { self.connection.launch(&calls) } };
        spans.into_iter().for_each(Span::end);
        if let Err(error) = launched {
            self.check()?;
            // A launch that fails can make the engine cut earlier work short, so none counts from here on.
            let doubt = Error::Aborted { cause: error.to_string() };
            self.locals.iter().for_each(|local| local.promises.fail(doubt.clone()));
            return Err(self.blame(&error));
        }
        each(Promises::keep)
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

    /// Fails all unfinished and later operations, and gives the first cause. The watchdog does the rest.
    pub(super) fn fail(&self, error: Error) -> Error {
        let _failing = self.failing.lock();
        if self.failure.set(error.clone()).is_ok() {
            for local in &self.locals {
                // What has finished by now keeps its output.
                let _ = local.oldest();
                local.promises.fail(error.clone());
            }
        }
        self.check().err().unwrap_or(error)
    }
}
