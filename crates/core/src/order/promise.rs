//! What a sequence of promised work knows beyond an ordinary one.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

use crate::{Error, Result};

/// Which promised positions have really been queued, and from which one they have failed.
#[derive(Default)]
pub(crate) struct Ledger {
    state: Mutex<State>,
    changed: Condvar,
    /// The first position that failed, or 0.
    first_failed: AtomicU64,
}

#[derive(Default)]
struct State {
    kept: u64,
    failure: Option<Error>,
    /// Whether failed work may still reach the stream at any time, so that it never counts as over.
    abandoned: bool,
    /// The threads in [`Ledger::settle`], and since when.
    blocked: Vec<(usize, Instant)>,
}

/// A number that no other live thread has.
pub(crate) fn thread_token() -> usize {
    thread_local!(static TOKEN: u8 = const { 0 });
    TOKEN.with(|token| std::ptr::from_ref(token).addr())
}

impl Ledger {
    pub(crate) fn keep(&self, position: u64) {
        let mut state = self.state.lock();
        state.kept = position.max(state.kept);
        self.changed.notify_all();
    }

    pub(crate) fn is_kept(&self, position: u64) -> bool {
        self.state.lock().kept >= position
    }

    /// Fails `position`, which is not 0, and all later ones. Another call changes only the error.
    pub(crate) fn fail_from(&self, position: u64, error: Error) {
        let mut state = self.state.lock();
        if state.failure.replace(error).is_none() {
            self.first_failed.store(position, Ordering::SeqCst);
        }
    }

    /// Says that the failed positions that are not kept never will be.
    pub(crate) fn abandon(&self) {
        self.state.lock().abandoned = true;
        self.changed.notify_all();
    }

    pub(crate) fn verdict(&self, position: u64) -> Result<()> {
        let failed = (1..=position).contains(&self.first_failed.load(Ordering::SeqCst));
        failed.then(|| self.state.lock().failure.clone()).flatten().map_or(Ok(()), Err)
    }

    /// Blocks until the work up to `position` is on the stream, or has failed and is known not to come.
    pub(crate) fn settle(&self, position: u64) -> Result<()> {
        let mut state = self.state.lock();
        if state.kept < position {
            let thread = thread_token();
            state.blocked.push((thread, Instant::now()));
            self.changed.wait_while(&mut state, |state| state.kept < position && !state.abandoned);
            state.blocked.retain(|(blocked, _)| *blocked != thread);
        }
        if state.kept < position { state.failure.clone().map_or(Ok(()), Err) } else { Ok(()) }
    }

    /// Whether the thread of this token has been in [`settle`](Self::settle) for at least `time`.
    pub(crate) fn has_blocked(&self, thread: usize, time: Duration) -> bool {
        self.state.lock().blocked.iter().any(|(blocked, since)| *blocked == thread && since.elapsed() >= time)
    }
}
