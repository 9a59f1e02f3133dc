//! What every kind of outstanding work can do, and how its waiters are told.

use std::sync::{Arc, Weak};
use std::task::Waker;
use std::time::Instant;

use parking_lot::Mutex;

use crate::Result;

pub(super) trait Pending: Send + Sync {
    /// Whether it has finished. Never blocks.
    fn poll(&self) -> Result<bool>;
    /// Blocks until it has finished, or returns `false` at the deadline.
    fn block(&self, deadline: Option<Instant>) -> Result<bool>;
    fn notify(&self, notify: Notify);
    /// Whether it is already known to have succeeded. Starts nothing and calls no driver.
    fn has_succeeded(&self) -> bool;
    /// The work that it is a list of, if it is one.
    fn members(&self) -> Option<Vec<Arc<dyn Pending>>> {
        None
    }
}

/// Called once with the outcome, on whichever thread learns it. It must not block.
pub(super) struct Notify {
    pub(super) call: Box<dyn FnOnce(Result<()>) + Send>,
    /// The future that it is for, if any.
    pub(super) slot: Option<Weak<Mutex<FutureState>>>,
}

/// Where a future's outcome is left.
#[derive(Debug)]
pub(super) enum FutureState {
    Waiting(Waker),
    Finished(Result<()>),
}

impl Notify {
    pub(super) fn call(self, outcome: Result<()>) {
        (self.call)(outcome);
    }

    /// One for the same waiter that calls `step`, which is to pass this one on.
    pub(super) fn after(self, step: impl FnOnce(Result<()>, Self) + Send + 'static) -> Self {
        Self { slot: self.slot.clone(), call: Box::new(|outcome| step(outcome, self)) }
    }

    /// Whether its future was dropped, so that it need not be kept.
    pub(super) fn is_cancelled(&self) -> bool {
        self.slot.as_ref().is_some_and(|slot| slot.strong_count() == 0)
    }
}
