//! Waiting for several things in order.

use std::collections::VecDeque;
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::Mutex;

use super::completion::{Completion, Kind, Notify, Pending, Wait};
use super::event::Event;
use crate::Result;
use crate::order::Use;

/// A list of events, requests and other groups that is waited for in order, and drains as they finish.
///
/// A wait lasts until every member has finished, and gives the first error among them. A member that
/// failed stays until [`clear`](Self::clear). Clones are the same group.
#[derive(Clone, Default, Debug)]
pub struct Group(Arc<Mutex<VecDeque<Completion>>>);

impl Group {
    /// An empty group.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds what `work` has outstanding now.
    pub fn push(&self, work: &(impl Wait + ?Sized)) {
        match work.completion() {
            // Kept flat, so that groups that take over from each other do not nest without end.
            Completion(Kind::Members(members)) => self.drained().extend(members.0.iter().cloned()),
            single => self.drained().push_back(single),
        }
    }

    /// Forgets all members. Their work goes on.
    pub fn clear(&self) {
        self.0.lock().clear();
    }

    fn drained(&self) -> parking_lot::MutexGuard<'_, VecDeque<Completion>> {
        let mut members = self.0.lock();
        while members.front().is_some_and(|first| first.0.has_succeeded()) {
            members.pop_front();
        }
        members
    }
}

impl Wait for Group {
    fn completion(&self) -> Completion {
        let mut members = self.0.lock();
        members.retain(|member| !member.0.has_succeeded());
        Completion(Kind::Members(Members(members.iter().cloned().collect())))
    }
}

/// Drops `value` on the callback thread once `uses` have run. If that cannot be known, it is leaked.
pub(crate) fn drop_after(uses: &[Use], value: impl Send + 'static) {
    if uses.is_empty() {
        return drop(value);
    }
    let events = uses.iter().map(|&at| Event::new(at, None).completion()).collect();
    let (uses, value) = (uses.to_vec(), ManuallyDrop::new(value));
    Completion(Kind::Members(Members(events))).on_complete(move |outcome| {
        // The error may be of a single call, or of work that was given up and is still winding down.
        if outcome.is_ok() || uses.iter().all(|at| at.wait().is_ok()) {
            drop(ManuallyDrop::into_inner(value));
        }
    });
}

#[derive(Clone, Default)]
pub(crate) struct Members(Arc<[Completion]>);

impl Members {
    fn each(&self, finished: impl Fn(&Kind) -> Result<bool>) -> Result<bool> {
        let mut so_far = Ok(true);
        for member in self.0.iter() {
            match finished(&member.0) {
                Ok(false) => return Ok(false),
                outcome => so_far = so_far.and(outcome),
            }
        }
        so_far
    }

    fn notify_from(self, first: usize, mut so_far: Result<()>, notify: Notify) {
        for (index, member) in self.0.iter().enumerate().skip(first) {
            match member.0.poll() {
                Ok(false) => {
                    let rest = self.clone();
                    return member.0.notify(notify.after(move |outcome, notify| {
                        rest.notify_from(index + 1, so_far.and(outcome), notify)
                    }));
                }
                outcome => so_far = so_far.and(outcome.map(drop)),
            }
        }
        notify.call(so_far);
    }
}

impl Pending for Members {
    fn poll(&self) -> Result<bool> {
        self.each(Kind::poll)
    }

    fn block(&self, deadline: Option<Instant>) -> Result<bool> {
        self.each(|member| member.block(deadline))
    }

    fn notify(&self, notify: Notify) {
        self.clone().notify_from(0, Ok(()), notify);
    }

    fn has_succeeded(&self) -> bool {
        self.0.iter().all(|member| member.0.has_succeeded())
    }
}
