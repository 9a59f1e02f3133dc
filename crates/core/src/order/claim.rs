//! Keeping operations apart from the moment that they read their buffers' histories until they are noted there.
//!
//! Borrows do that for most work, but a graph's replay writes without `&mut`. A lock would not do: a driver call may
//! block, and `lend` runs users' code. So an operation claims its ranges, and only conflicting work waits for it.
//!
//! Work needs no claim on an allocation that only its own stream has used, and no graph.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::num::NonZeroUsize;
use std::sync::Arc;

use parking_lot::Mutex;

use super::access::{Access, Dependencies};
use super::allocation::{Allocation, State, Users, still_in_capture};
use super::extent::Extent;
use super::sequence::{Sequence, Use, keep_latest};
use crate::process::poll_until;
use crate::{Error, Result};

/// One range of one thread's claim.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Claimed {
    thread: NonZeroUsize,
    sequence: u32,
    extent: Extent,
    writes: bool,
}

impl Claimed {
    /// The claims that must not overlap in time with it.
    #[inline]
    fn conflicts(self, state: &State) -> impl Iterator<Item = &Self> {
        state
            .claims
            .iter()
            .filter(move |other| (other.writes || self.writes) && other.extent.overlaps(self.extent))
    }

    /// The other threads whose claims are in its way.
    #[inline]
    fn blockers(self, state: &State) -> impl Iterator<Item = NonZeroUsize> {
        self.conflicts(state).map(|other| other.thread).filter(move |&thread| thread != self.thread)
    }

    #[inline]
    fn release(self, state: &mut State) {
        if let Some(index) = state.claims.iter().rposition(|known| *known == self) {
            state.claims.swap_remove(index);
        }
    }
}

/// A number that no other live thread has. It works while the thread is ending, too.
#[inline]
pub(super) fn this_thread() -> NonZeroUsize {
    thread_local!(static TOKEN: u8 = const { 0 });
    TOKEN.with(|token| std::ptr::NonNull::from(token).addr())
}

/// The ranges of one operation on one sequence, until it is [noted](Self::note) or this is dropped. Within it, the
/// thread may queue further work on them, on the same sequence.
pub(crate) struct Claim<'a> {
    accesses: &'a [Access<'a>],
    sequence: &'a Sequence,
    /// `None` if no range had to be claimed.
    thread: Option<NonZeroUsize>,
    pub(crate) after: Dependencies,
}

impl<'a> Claim<'a> {
    /// Returns once all that the work must wait for is queued. It fails at once if an input is poisoned.
    ///
    /// Nothing is claimed while it blocks: the thread that is to issue a collective's counterpart may need the buffers first.
    #[inline(always)]
    pub(crate) fn new(accesses: &'a [Access<'a>], sequence: &'a Sequence) -> Result<Self> {
        let is_alone = |access: &Access<'_>| {
            !matches!(access, Access::SharedWrite(..))
                && access.target().is_none_or(|(it, _)| it.is_used_only_by(sequence))
        };
        if accesses.iter().all(is_alone) {
            return Ok(Self { accesses, sequence, thread: None, after: Dependencies::default() });
        }
        Self::wait_for_all(accesses, sequence)
    }

    fn wait_for_all(accesses: &'a [Access<'a>], sequence: &'a Sequence) -> Result<Self> {
        let (thread, mut has_waited) = (Some(this_thread()), false);
        loop {
            let mut claim = Self { accesses: &[], sequence, thread, after: Dependencies::default() };
            if let Some((allocation, wanted)) = claim.take(accesses)? {
                drop(claim);
                wait_for_turn(allocation, wanted)?;
                continue;
            }
            // What fails while it waits poisons its output instead, as it would have a moment later.
            if !has_waited {
                claim.after.sources.iter().try_for_each(Use::check)?;
            }
            let Some(held) = claim.after.waits.iter().copied().find(|at| !at.is_queued()) else {
                return Ok(claim);
            };
            drop(claim);
            held.wait_until_queued()?;
            has_waited = true;
        }
    }

    /// Claims one range after another, and stops at one that another thread has.
    #[inline]
    fn take(&mut self, accesses: &'a [Access<'a>]) -> Result<Option<(&'a Arc<Allocation>, Claimed)>> {
        for (index, &access) in accesses.iter().enumerate() {
            let Some((allocation, wanted)) = self.range_of(access) else { continue };
            let mut state = allocation.lock();
            if state.users != Users::All && !matches!(access, Access::Keep(..)) {
                return Err(still_in_capture());
            }
            if wanted.blockers(&state).next().is_some() {
                return Ok(Some((allocation, wanted)));
            }
            if wanted.conflicts(&state).any(|own| own.sequence != wanted.sequence) {
                return Err(Error::invalid(
                    "within `lend`, a graph that conflicts with a lent buffer can be replayed only on the same stream",
                ));
            }
            state.claims.push(wanted);
            self.after.add(access, &state.history, Some(self.sequence));
            self.accesses = &accesses[..=index];
        }
        Ok(None)
    }

    #[inline]
    fn range_of(&self, access: Access<'a>) -> Option<(&'a Arc<Allocation>, Claimed)> {
        let (allocation, extent) = access.target()?;
        Some((
            allocation,
            Claimed { thread: self.thread?, sequence: self.sequence.id, extent, writes: access.writes() },
        ))
    }

    /// Notes the operation, which is at `at`, or has already run if that is `None`, and ends the claim. Its outputs
    /// inherit the sources. Returns whether an event should follow it.
    #[inline(always)]
    pub(crate) fn note(&mut self, at: Option<Use>) -> bool {
        let (mut wants_event, sources) = (false, &self.after.sources);
        for &access in std::mem::take(&mut self.accesses).iter().rev() {
            let Some((allocation, extent)) = access.target() else { continue };
            let mut state = allocation.update(
                extent,
                #[inline(always)]
                |span| {
                    if access.writes() {
                        span.write = at;
                        match at.filter(|_| self.thread.is_some()) {
                            // Without `&mut`, a reader that needed no claim may have come since the history was read.
                            Some(at) => span.reads.retain(|read| !self.after.precedes(*read, at)),
                            None => span.reads.clear(),
                        }
                    } else if let Some(at) = at {
                        keep_latest(&mut span.reads, at);
                    }
                    if access.is_output() && !(span.sources.is_empty() && sources.is_empty()) {
                        span.sources.clone_from(sources);
                    }
                    wants_event |= span.crossing.note_use(self.sequence);
                },
            );
            if let Some((_, claimed)) = self.range_of(access) {
                claimed.release(&mut state);
            }
        }
        wants_event
    }
}

impl Drop for Claim<'_> {
    #[inline]
    fn drop(&mut self) {
        for (allocation, claimed) in self.accesses.iter().rev().filter_map(|&access| self.range_of(access)) {
            claimed.release(&mut allocation.lock());
        }
    }
}

/// Blocks until no claim is in the way of `wanted`. It fails if their threads are, in the end, waiting for this one.
#[cold]
fn wait_for_turn(allocation: &Arc<Allocation>, wanted: Claimed) -> Result<()> {
    /// What each thread is waiting for. None of them closes a circle, so following them comes to an end.
    static WAITING: Mutex<BTreeMap<NonZeroUsize, (Arc<Allocation>, Claimed)>> = Mutex::new(BTreeMap::new());
    let mut waiting = WAITING.lock();
    let mut ahead: Vec<_> = wanted.blockers(&allocation.lock()).collect();
    while let Some(thread) = ahead.pop() {
        if thread == wanted.thread {
            return Err(Error::invalid(
                "this would deadlock: it needs a captured buffer that another thread has lent, and that thread \
                 needs one that this thread has lent; replay graphs outside `lend`",
            ));
        }
        if let Some((allocation, theirs)) = waiting.get(&thread) {
            ahead.extend(theirs.blockers(&allocation.lock()));
        }
    }
    waiting.insert(wanted.thread, (allocation.clone(), wanted));
    drop(waiting);
    let Ok(()) = poll_until(|| Ok::<_, Infallible>(wanted.blockers(&allocation.lock()).next().is_none()));
    WAITING.lock().remove(&wanted.thread);
    Ok(())
}
