//! What a timeline of promised work knows beyond an ordinary one.

use std::sync::OnceLock;

use parking_lot::{Condvar, Mutex};

use crate::{Error, Result};

/// Which promised positions have really been queued, and from which one they have failed.
#[derive(Default)]
pub(crate) struct Ledger {
    kept: Mutex<u64>,
    changed: Condvar,
    failure: OnceLock<(u64, Error)>,
}

impl Ledger {
    pub(crate) fn keep(&self, position: u64) {
        let mut kept = self.kept.lock();
        *kept = position.max(*kept);
        self.changed.notify_all();
    }

    /// Fails `position` and all later ones. The first failure stays.
    pub(crate) fn fail_from(&self, position: u64, error: Error) {
        self.failure.get_or_init(|| (position, error));
        let _kept = self.kept.lock();
        self.changed.notify_all();
    }

    pub(crate) fn verdict(&self, position: u64) -> Result<()> {
        match self.failure.get() {
            Some((first, error)) if position >= *first => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// The last position at or before `position` whose work is, or will ever be, on a stream.
    /// `None` while that is still open.
    pub(crate) fn settled(&self, position: u64) -> Option<u64> {
        self.settled_given(*self.kept.lock(), position)
    }

    /// Blocks until [`settled`](Self::settled) has an answer.
    pub(crate) fn settle(&self, position: u64) -> u64 {
        let mut kept = self.kept.lock();
        loop {
            match self.settled_given(*kept, position) {
                Some(last) => return last,
                None => self.changed.wait(&mut kept),
            }
        }
    }

    fn settled_given(&self, kept: u64, position: u64) -> Option<u64> {
        (kept >= position || self.failure.get().is_some()).then(|| position.min(kept))
    }
}
