//! Waiting for several things in order.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::completion::{Completion, Wait, awaitable};
use super::event::Event;
use super::pending::{Notify, Pending};
use crate::Result;
use crate::order::Use;

/// A list of events, requests and other groups that is waited for in order, and drains as they finish.
///
/// A wait lasts until every member has finished, and gives the first error among them. A member that
/// failed stays until [`clear`](Self::clear). Clones are the same group.
///
/// ```
/// use anyaccel::{DeviceManager, Group, Request, Wait};
///
/// let manager = anyaccel::manager()?;
/// let stream = manager.current_stream(manager.assigned_device()?)?;
/// let push = Request::new();
/// push.mark_pending();
///
/// let step = Group::new();
/// step.push(&stream.record()?);
/// step.push(&push);
/// assert!(!step.is_complete()?);
/// push.complete(Ok(()));
/// step.wait()?;
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Group(Arc<Mutex<Arc<Mutex<Members>>>>);

type Awaited = Arc<dyn Pending>;

/// Members are numbered as they are pushed. Those that have finished leave from the front.
#[derive(Default)]
struct Members {
    /// The number of the first in `unfinished`.
    front: u64,
    unfinished: VecDeque<Awaited>,
    /// With their numbers. They are asked again, as the failure may be that of a single call.
    failed: VecDeque<(u64, Awaited)>,
}

impl Members {
    fn end(&self) -> u64 {
        self.front + self.unfinished.len() as u64
    }

    fn pop(&mut self) -> Option<Awaited> {
        self.unfinished.pop_front().inspect(|_| self.front += 1)
    }

    /// Takes out the first members, as far as they are known to have succeeded.
    fn drain(&mut self) -> Vec<Awaited> {
        std::iter::from_fn(|| self.unfinished.front()?.has_succeeded().then(|| self.pop())?).collect()
    }
}

impl Group {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds what `work` has outstanding now.
    pub fn push(&self, work: &(impl Wait + ?Sized)) {
        let Completion(work) = work.completion();
        // Kept flat, so that groups that take over from each other do not nest without end.
        let members = work.members();
        let list = self.0.lock().clone();
        let mut list = list.lock();
        let succeeded = list.drain();
        match members {
            Some(members) => list.unfinished.extend(members),
            None => list.unfinished.push_back(work),
        }
        // Dropping members may run users' code, so the lock goes first.
        drop((list, succeeded));
    }

    /// Forgets all members. Their work goes on.
    pub fn clear(&self) {
        let _forgotten = std::mem::take(&mut *self.0.lock());
    }
}

impl Wait for Group {
    fn completion(&self) -> Completion {
        let list = self.0.lock().clone();
        let end = list.lock().end();
        Completion(Arc::new(Prefix { list, end }))
    }
}

awaitable!(Group);

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Group").finish_non_exhaustive()
    }
}

/// Drops `value` on the callback thread once `uses` have run. If that cannot be known, it is leaked.
pub(crate) fn drop_after(uses: &[Use], value: impl Send + 'static) {
    if uses.is_empty() {
        return drop(value);
    }
    let events = Group::new();
    uses.iter().for_each(|&at| events.push(&Event::new(at, None)));
    let (uses, value) = (uses.to_vec(), ManuallyDrop::new(value));
    events.on_complete(move |outcome| {
        // The error may be of a single call, or of work that was aborted and is still winding down.
        if outcome.is_ok() || uses.iter().all(|at| at.wait().is_ok()) {
            drop(ManuallyDrop::into_inner(value));
        }
    });
}

/// The members that a group had at one moment. Taking it copies none, so that polling costs only what has finished.
#[derive(Clone)]
struct Prefix {
    list: Arc<Mutex<Members>>,
    end: u64,
}

/// How far a [`Prefix`] has come.
enum Reached {
    WaitsFor(Awaited),
    Finished(Result<()>),
}

impl Prefix {
    /// Asks each member in turn whether it has `finished`, with no lock held.
    fn advance(&self, finished: impl Fn(&dyn Pending) -> Result<bool>) -> Reached {
        while let Some((number, member)) = self.first_unfinished() {
            let outcome = if member.has_succeeded() { Ok(true) } else { finished(&*member) };
            if matches!(outcome, Ok(false)) {
                return Reached::WaitsFor(member);
            }
            let mut list = self.list.lock();
            if list.front == number && list.pop().is_some() && outcome.is_err() {
                list.failed.push_back((number, member.clone()));
            }
        }
        while let Some((number, member)) = self.first_failed() {
            match finished(&*member) {
                Ok(false) => return Reached::WaitsFor(member),
                Err(error) => return Reached::Finished(Err(error)),
                Ok(true) => self.list.lock().failed.retain(|(other, _)| *other != number),
            }
        }
        Reached::Finished(Ok(()))
    }

    fn first_unfinished(&self) -> Option<(u64, Awaited)> {
        let list = self.list.lock();
        list.unfinished.front().filter(|_| list.front < self.end).map(|first| (list.front, first.clone()))
    }

    fn first_failed(&self) -> Option<(u64, Awaited)> {
        self.list.lock().failed.front().filter(|(number, _)| *number < self.end).cloned()
    }

    fn outcome(&self, finished: impl Fn(&dyn Pending) -> Result<bool>) -> Result<bool> {
        match self.advance(finished) {
            Reached::WaitsFor(_) => Ok(false),
            Reached::Finished(outcome) => outcome.map(|()| true),
        }
    }
}

impl Pending for Prefix {
    fn poll(&self) -> Result<bool> {
        self.outcome(|member| member.poll())
    }

    fn block(&self, deadline: Option<Instant>) -> Result<bool> {
        self.outcome(|member| member.block(deadline))
    }

    fn notify(&self, notify: Notify) {
        match self.advance(|member| member.poll()) {
            Reached::Finished(outcome) => notify.call(outcome),
            Reached::WaitsFor(member) => {
                let (rest, awaited) = (self.clone(), member.clone());
                member.notify(notify.after(move |outcome, notify| match outcome {
                    // It could not be watched, and asking again would never end.
                    Err(error) if matches!(awaited.poll(), Ok(false)) => notify.call(Err(error)),
                    _ => rest.notify(notify),
                }));
            }
        }
    }

    fn has_succeeded(&self) -> bool {
        self.members().into_iter().flatten().all(|member| member.has_succeeded())
    }

    fn members(&self) -> Option<Vec<Awaited>> {
        let list = self.list.lock();
        let failed = list.failed.iter().map(|(number, member)| (*number, member));
        let ours =
            failed.chain((list.front..).zip(&list.unfinished)).take_while(|(number, _)| *number < self.end);
        Some(ours.map(|(_, member)| member).filter(|member| !member.has_succeeded()).cloned().collect())
    }
}
