//! Work that is ordered now and queued later, as collectives are.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::handle::{Role, Stream};
use super::submit::in_turn;
use crate::order::{Access, Fence, Ledger, Sequence, Uses, keep_latest};
use crate::wait::Event;
use crate::{Error, Result};

/// A sequence of its own over a real stream. Its owner issues one position at a time, and keeps them in order.
///
/// Whoever needs an issued position blocks until it is kept, so the owner must keep it or [wind up](Self::wind_up).
pub(crate) struct Promises {
    stream: Stream,
    sequence: &'static Sequence,
    /// What each position must wait for. A wait that was queued at once would hold up earlier positions.
    waits: Mutex<VecDeque<(u64, Arc<Fence>)>>,
}

impl Promises {
    pub(crate) fn new(stream: Stream) -> Self {
        let sequence =
            Box::leak(Box::new(Sequence::new(stream.open(), stream.raw(), Some(Ledger::default()))));
        Self { stream, sequence, waits: Mutex::default() }
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Gives the position of work that follows the buffers' earlier work, and that all their later work follows.
    pub(crate) fn issue(&self, accesses: &mut [Access<'_>]) -> Result<Event> {
        in_turn(accesses, |accesses| {
            let (mut earlier, mut doubts) = (Uses::new(), Uses::new());
            accesses
                .iter_mut()
                .try_for_each(|access| access.depend(self.sequence, &mut earlier, &mut doubts))?;
            let position = self.sequence.progress.queued() + 1;
            for at in earlier.into_iter().filter(|at| !at.is_on(self.stream.sequence())) {
                let fence = at.cover()?;
                self.waits.lock().extend(fence.map(|fence| (position, fence)));
            }
            let at = self.sequence.advance();
            keep_latest(&mut doubts, at);
            for access in accesses {
                access.note(self.sequence, Some(at), &doubts);
            }
            Ok(Event::new(at, None))
        })
    }

    /// Readies the stream for the work up to `position`.
    pub(crate) fn prepare(&self, position: u64) -> Result<()> {
        if matches!(self.stream.0.role, Role::Default) {
            // Others use this stream. Whoever needs their work must not have to wait for a peer as well.
            self.stream.sequence().tail().cover()?;
        }
        let mut waits = self.waits.lock();
        while let Some((_, fence)) = waits.front().filter(|(needed_by, _)| *needed_by <= position) {
            self.stream.wait_for(fence.at, || Ok(Some(fence.clone())))?;
            waits.pop_front();
        }
        Ok(())
    }

    /// Says that the work up to `position` is now on the stream.
    pub(crate) fn keep(&self, position: u64) -> Result<()> {
        self.stream.sequence().advance();
        self.sequence.record_as(Some(position), false)?;
        self.ledger(|ledger| ledger.keep(position));
        Ok(())
    }

    /// Fails every position that has not been seen to complete. Call it before stopping the engine.
    pub(crate) fn fail(&self, error: Error) {
        self.ledger(|ledger| ledger.fail_from(self.sequence.progress.done() + 1, error));
    }

    /// After [`fail`](Self::fail), ends the waiting for positions that were never kept. Their memory is reused
    /// only if the engine has `stopped`, so that none of their work can still be queued.
    pub(crate) fn wind_up(&self, stopped: bool) {
        let last = self.sequence.progress.queued();
        // A write stands for the uses that it follows, even if it never runs.
        if !stopped || self.prepare(last).and_then(|()| self.keep(last)).is_err() {
            self.ledger(Ledger::abandon);
        }
    }

    pub(crate) fn is_kept(&self, position: u64) -> bool {
        self.ledger(|ledger| ledger.is_kept(position))
    }

    /// Whether a thread has been blocked on a position that is not kept, for at least `time`.
    pub(crate) fn has_blocked(&self, thread: usize, time: Duration) -> bool {
        self.ledger(|ledger| ledger.has_blocked(thread, time))
    }

    fn ledger<R: Default>(&self, visit: impl FnOnce(&Ledger) -> R) -> R {
        self.sequence.ledger.as_ref().map(visit).unwrap_or_default()
    }
}
