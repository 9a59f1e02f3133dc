//! Work that is ordered now and queued later, as collectives are.

use super::capture;
use super::handle::Stream;
use super::submit::in_turn;
use crate::order::{Access, Ledger, Timeline, keep_latest};
use crate::wait::Event;
use crate::{Error, Result};

/// A timeline of its own over a real stream. Positions are issued and kept in the same order.
///
/// Whoever needs an issued position blocks until it is kept or failed, so the owner must do one or the other.
pub(crate) struct Promises {
    stream: Stream,
    timeline: &'static Timeline,
}

impl Promises {
    pub(crate) fn new(stream: Stream) -> Self {
        let timeline =
            Box::leak(Box::new(Timeline::new(stream.open(), stream.raw(), Some(Ledger::default()))));
        Self { stream, timeline }
    }

    /// Makes the stream wait for the buffers' earlier work, and orders all their later work after the returned event.
    pub(crate) fn issue(&self, accesses: &mut [Access<'_>]) -> Result<Event> {
        capture::refuse("a collective")?;
        self.stream.open().check()?;
        in_turn(accesses, |accesses| {
            let mut doubts = self.stream.wait_for_accesses(accesses, self.timeline)?;
            let at = self.timeline.advance();
            keep_latest(&mut doubts, at);
            for access in accesses {
                access.note(self.timeline, Some(at), &doubts);
            }
            Ok(Event::new(at, None))
        })
    }

    /// Says that the work up to `position` is now on the stream.
    pub(crate) fn keep(&self, position: u64) -> Result<()> {
        self.stream.timeline().advance();
        let recorded = self.timeline.record_as(Some(position), false);
        self.timeline.ledger.iter().for_each(|ledger| ledger.keep(position));
        recorded.map(drop)
    }

    /// Fails every position that has not been seen to complete. Call it before stopping the engine, and
    /// only when no work beyond the kept positions is on the stream or will be.
    pub(crate) fn fail(&self, error: Error) {
        let first = self.timeline.progress.done() + 1;
        self.timeline.ledger.iter().for_each(|ledger| ledger.fail_from(first, error.clone()));
    }
}
