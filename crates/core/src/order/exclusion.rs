//! Keeping operations on captured buffers apart. A replay writes without `&mut`, so borrows no longer do that.
//!
//! anyaccel's own operations hold the buffers' locks throughout. Users' code never runs under them: it holds a
//! [`Loan`], which only work that conflicts with it waits for.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};
use smallvec::SmallVec;

use super::access::{Access, Dependencies, by_parts};
use super::poison::Extent;
use super::sequence::Sequence;
use super::shared::{Lent, Shared};
use crate::process::{Table, fork};
use crate::{Error, Result};

const WARN_AFTER: Duration = Duration::from_secs(3);

/// Runs `operation` while no other one touches those of its buffers that a graph has captured. It is
/// given the parts of joined buffers in their place.
///
/// It fails, having run nothing, if it would wait for a loan whose thread is waiting for this one.
#[inline]
pub(crate) fn exclusively<R>(
    accesses: &mut [Access<'_>],
    operation: impl FnOnce(&mut [Access<'_>]) -> Result<R>,
) -> Result<R> {
    by_parts(accesses, |accesses| with_locks(accesses, operation))
}

#[inline]
fn with_locks<R>(
    accesses: &mut [Access<'_>],
    operation: impl FnOnce(&mut [Access<'_>]) -> Result<R>,
) -> Result<R> {
    if captured(accesses).next().is_none() {
        return operation(accesses);
    }
    let mut buffers: SmallVec<[Arc<Shared>; 8]> =
        captured(accesses).map(|(shared, _)| shared.clone()).collect();
    // One order for all threads, so that they cannot deadlock.
    buffers.sort_unstable_by_key(Arc::as_ptr);
    loop {
        let locks: SmallVec<[_; 8]> = buffers.iter().map(|shared| shared.lock()).collect();
        let any_lent = locks.iter().any(|state| !state.borrow().lent.is_empty());
        let lenders = if any_lent { lenders_in_the_way(accesses) } else { Vec::new() };
        if lenders.is_empty() {
            accesses.iter_mut().for_each(Access::share_late_reads);
            return operation(accesses);
        }
        // Taken first, so that the end of a loan cannot be missed.
        let waiting = Waiters::get().waiting.lock();
        drop(locks);
        Waiters::get().wait(waiting, lenders)?;
    }
}

/// Runs `operation`, which is work on `sequence`, [`exclusively`] and once all that it must wait for is queued.
/// It fails at once if an input is poisoned.
///
/// No lock is held while a collective is awaited: the thread that is to issue its counterpart may need the buffers first.
#[inline]
pub(crate) fn when_queued<R>(
    accesses: &mut [Access<'_>],
    sequence: &Sequence,
    operation: impl FnOnce(&mut [Access<'_>], Dependencies) -> Result<R>,
) -> Result<R> {
    let (mut operation, mut held) = (Some(operation), None);
    loop {
        let outcome = exclusively(accesses, |accesses| {
            let dependencies = Dependencies::of(accesses, sequence);
            // What fails while it waits poisons its output instead, as it would have a moment later.
            if held.is_none() {
                dependencies.check()?;
            }
            held = dependencies.waits.iter().copied().find(|at| !at.is_queued());
            operation
                .take_if(|_| held.is_none())
                .map(|operation| operation(accesses, dependencies))
                .transpose()
        })?;
        match outcome {
            Some(value) => return Ok(value),
            None => held.iter().try_for_each(|at| at.wait_until_queued())?,
        }
    }
}

/// The captured buffers among `accesses`, each with this thread's use of it.
#[inline]
fn captured<'a>(accesses: &'a [Access<'_>]) -> impl Iterator<Item = (&'a Arc<Shared>, Lent)> {
    accesses.iter().filter_map(|access| {
        let (tracker, extent) = access.target()?;
        Some((tracker.shared()?, Lent { thread: this_thread(), extent, writes: access.writes() }))
    })
}

#[cold]
fn lenders_in_the_way(accesses: &[Access<'_>]) -> Vec<usize> {
    let mut lenders = Vec::new();
    for (shared, ours) in captured(accesses) {
        let conflicts = |theirs: &&Lent| {
            theirs.thread != ours.thread
                && (theirs.writes || ours.writes)
                && (theirs.extent.overlaps(ours.extent) || ours.extent == Extent::ORDER_ONLY)
        };
        lenders.extend(shared.lock().borrow().lent.iter().filter(conflicts).map(|theirs| theirs.thread));
    }
    lenders
}

/// A number that no other live thread has. It works while the thread is ending, too.
#[inline]
fn this_thread() -> usize {
    thread_local!(static TOKEN: u8 = const { 0 });
    TOKEN.with(|token| std::ptr::from_ref(token).addr())
}

/// Captured buffers on which users' code is queueing work, until this is dropped.
pub(crate) struct Loan(SmallVec<[(Arc<Shared>, Lent); 4]>);

impl Loan {
    /// Call it within [`exclusively`].
    pub(crate) fn begin(accesses: &[Access<'_>]) -> Self {
        let lend = |(shared, lent): (&Arc<Shared>, Lent)| {
            shared.lock().borrow_mut().lent.push(lent);
            (shared.clone(), lent)
        };
        Self(captured(accesses).map(lend).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        for (shared, ours) in &self.0 {
            let state = shared.lock();
            let lent = &mut state.borrow_mut().lent;
            lent.iter().rposition(|each| each == ours).map(|index| lent.remove(index));
        }
        if !self.is_empty() {
            Waiters::get().wake_all();
        }
    }
}

#[derive(Default)]
struct Waiters {
    /// For each thread that waits for loans, the threads that hold them.
    waiting: Mutex<HashMap<usize, Vec<usize>>>,
    loan_ended: Condvar,
}

impl Waiters {
    fn get() -> &'static Self {
        static BY_GENERATION: Table<Waiters> = Table::new();
        BY_GENERATION.at(fork::generation())
    }

    /// Blocks until any loan ends. Nobody who waits here closes a circle, so following `waiting` comes to an end.
    fn wait(
        &self,
        mut waiting: MutexGuard<'_, HashMap<usize, Vec<usize>>>,
        lenders: Vec<usize>,
    ) -> Result<()> {
        let (thread, mut awaited) = (this_thread(), lenders.clone());
        while let Some(lender) = awaited.pop() {
            if lender == thread {
                return Err(Error::invalid(
                    "this would deadlock: it needs a captured buffer that another thread has lent, and that thread \
                     needs one that this thread has lent; replay graphs outside `lend`",
                ));
            }
            awaited.extend(waiting.get(&lender).into_iter().flatten());
        }
        waiting.insert(thread, lenders);
        let is_listed = |waiting: &mut HashMap<usize, Vec<usize>>| waiting.contains_key(&thread);
        if self.loan_ended.wait_while_for(&mut waiting, is_listed, WARN_AFTER).timed_out() {
            tracing::warn!(
                "a thread has waited {WARN_AFTER:?} for a captured buffer that another has within `lend`"
            );
            self.loan_ended.wait_while(&mut waiting, is_listed);
        }
        Ok(())
    }

    /// Each waiter looks again, and so lists only the loans that are still in its way.
    fn wake_all(&self) {
        self.waiting.lock().clear();
        self.loan_ended.notify_all();
    }
}
