//! Queueing work: wait for what it depends on, call the driver, note the use.

use std::sync::Arc;

use smallvec::SmallVec;

use super::capture;
use super::handle::Stream;
use crate::Result;
use crate::driver::RawStream;
use crate::order::{Access, Fence, Shared, Tracker, Use, Uses};
use crate::trace;
use crate::wait::Event;

/// What sort of operation is queued, with its name.
#[derive(Clone, Copy)]
pub(crate) enum Work<'a> {
    /// It runs later, on device memory alone. It can be captured.
    Device(&'a str),
    /// It runs later, and an event follows it, as its result is likely to be needed elsewhere.
    Transfer(&'static str),
    /// It has run by the time the driver call returns, whether or not that succeeds.
    Blocking(&'static str),
    /// It runs later, and cannot be captured.
    Uncaptured(&'static str),
    /// Like `Device`, queued by users' code, which may call anyaccel meanwhile.
    Foreign,
}

impl<'a> Work<'a> {
    #[inline]
    fn name(self) -> &'a str {
        match self {
            Self::Device(name) | Self::Transfer(name) | Self::Blocking(name) | Self::Uncaptured(name) => name,
            Self::Foreign => "foreign work",
        }
    }
}

impl Stream {
    /// Queues `call` after all earlier work on its buffers. No lock of the stream is held meanwhile.
    #[inline]
    pub(crate) fn submit<R>(
        &self,
        work: Work<'_>,
        accesses: &mut [Access<'_>],
        call: impl FnOnce(RawStream) -> Result<R>,
    ) -> Result<R> {
        self.open().check()?;
        let sequence = self.sequence();
        let usual = matches!(work, Work::Device(_) | Work::Uncaptured(_))
            && !capture::is_active()
            && accesses.iter_mut().all(|access| access.is_local_to(sequence));
        if !usual {
            return self.submit_in_order(work, accesses, call);
        }
        let result = trace::span(sequence, work.name(), || call(self.raw()));
        // A call that failed may still have queued something, so it counts.
        let at = sequence.advance();
        accesses.iter_mut().for_each(|access| access.note_local(at));
        result
    }

    /// The general case of [`submit`](Self::submit), out of line so that the usual one stays short.
    #[inline(never)]
    fn submit_in_order<R>(
        &self,
        work: Work<'_>,
        accesses: &mut [Access<'_>],
        call: impl FnOnce(RawStream) -> Result<R>,
    ) -> Result<R> {
        if capture::is_active() {
            return capture::submit(self, work, accesses, call);
        }
        in_turn(accesses, |accesses| {
            let mut doubts = self.wait_for_accesses(accesses, self.sequence())?;
            let mut result = trace::span(self.sequence(), work.name(), || call(self.raw()));
            if matches!(work, Work::Foreign) {
                result = self.catch_up(accesses, &mut doubts).and(result);
            }
            // A call that failed may still have queued something, so it counts.
            let finished = matches!(work, Work::Blocking(_)) && result.is_ok();
            let at = (!finished).then(|| self.sequence().advance());
            let mut record = matches!(work, Work::Transfer(_));
            for access in accesses {
                if result.is_err() {
                    access.keep_contents(&mut doubts);
                }
                record |= access.note(self.sequence(), at, &doubts);
            }
            if record && !finished {
                // Without it, a later wait only covers more than it needs to.
                let _ = self.sequence().record(false);
            }
            result
        })
    }

    /// Users' code can reach a captured buffer that it was lent, by a replay or through another part of it.
    /// A write stands for all earlier uses, so it must wait for those too, or else not count as a write.
    fn catch_up(&self, accesses: &mut [Access<'_>], doubts: &mut Uses) -> Result<()> {
        if accesses.iter().filter_map(Access::tracker).any(|tracker| tracker.shared().is_some()) {
            let waited = self.wait_for_accesses(accesses, self.sequence());
            *doubts = waited.inspect_err(|_| accesses.iter_mut().for_each(Access::demote_if_captured))?;
        }
        Ok(())
    }

    /// Makes this stream wait for what the accesses depend on, apart from work on `own`. Returns their doubts.
    #[inline]
    pub(super) fn wait_for_accesses(
        &self,
        accesses: &mut [Access<'_>],
        own: &crate::order::Sequence,
    ) -> Result<Uses> {
        let (mut waits, mut doubts) = (Uses::new(), Uses::new());
        for access in accesses {
            access.depend(own, &mut waits, &mut doubts)?;
        }
        for &at in &waits {
            self.wait_for(at, || at.cover())?;
        }
        Ok(doubts)
    }

    pub(super) fn wait_for(&self, at: Use, cover: impl FnOnce() -> Result<Option<Arc<Fence>>>) -> Result<()> {
        let id = at.sequence.id;
        if at.is_on(self.sequence()) || self.0.waits.lock().past(id) >= at.position.max(1) {
            return Ok(());
        }
        let Some(fence) = cover()? else { return Ok(()) };
        trace::waited(self.sequence(), fence.at, || {
            // SAFETY: we hold the stream, and `fence` keeps the recorded event, which is of this backend.
            self.open().call(|driver| unsafe { driver.wait_event(self.raw(), fence.raw) })
        })?;
        self.sequence().advance();
        self.0.waits.lock().note(id, fence.at.position);
        Ok(())
    }

    /// Makes this stream wait for `event`, which may be of any device of the same backend. The host does not block.
    pub fn wait_event(&self, event: &Event) -> Result<()> {
        capture::refuse("waiting for an event")?;
        self.device().manager().own("the event", event.device())?;
        self.open().check()?;
        self.wait_for(event.at, || event.fence())
    }

    /// Makes this stream wait for the work queued on `other` so far. The host does not block.
    pub fn wait_stream(&self, other: &Stream) -> Result<()> {
        let open = self.open();
        open.check()?;
        if capture::is_active() {
            return capture::order(other, self);
        }
        if self.device() != other.device() || open.settings.trace.is_some() {
            return self.wait_event(&other.record()?);
        }
        if self == other {
            return Ok(());
        }
        let mut waits = self.0.waits.lock();
        let scratch = match waits.scratch {
            Some(event) => event,
            None => *waits.scratch.insert(open.call(|driver| driver.create_event(false))?),
        };
        let (position, ordered) = other.sequence().progress.covered_by(|| {
            // SAFETY: we hold both streams, and the lock keeps other threads from recording the event.
            open.call(|driver| unsafe { driver.order_streams(other.raw(), self.raw(), scratch) })
        });
        ordered?;
        // The wait is work too: until it has run, the stream must not pass for idle.
        self.sequence().advance();
        waits.note(other.sequence().id, position);
        Ok(())
    }

    /// Records an event behind the work queued so far.
    pub fn record(&self) -> Result<Event> {
        self.record_event(false)
    }

    /// Records an event that also takes the time, for [`Event::elapsed_since`].
    pub fn record_timed(&self) -> Result<Event> {
        self.record_event(true)
    }

    fn record_event(&self, timed: bool) -> Result<Event> {
        capture::refuse("recording an event")?;
        self.open().check()?;
        // Foreign work may have been queued through the raw handle; this position stands for it.
        self.sequence().advance();
        self.sequence().record(timed).map(|fence| Event::new(fence.at, Some(fence)))
    }

    /// Whether all work on the stream has run. Never blocks.
    pub fn query(&self) -> Result<bool> {
        capture::refuse("querying a stream")?;
        self.sequence().query()
    }

    /// Blocks until the work queued so far has run.
    pub fn synchronize(&self) -> Result<()> {
        capture::refuse("synchronizing a stream")?;
        self.sequence().synchronize()
    }
}

/// Runs one operation while no other one touches those of its buffers that a graph has captured.
#[inline]
pub(super) fn in_turn<R>(accesses: &mut [Access<'_>], operation: impl FnOnce(&mut [Access<'_>]) -> R) -> R {
    fn captured<'a>(access: &'a Access<'_>) -> Option<&'a Arc<Shared>> {
        access.tracker().and_then(Tracker::shared)
    }
    if accesses.iter().all(|access| captured(access).is_none()) {
        return operation(accesses);
    }
    let mut shared: SmallVec<[Arc<Shared>; 8]> = accesses.iter().filter_map(captured).cloned().collect();
    // One order for all threads, so that they cannot deadlock.
    shared.sort_unstable_by_key(Arc::as_ptr);
    let _turns: SmallVec<[_; 8]> = shared.iter().map(|shared| shared.turn()).collect();
    accesses.iter_mut().for_each(Access::gather);
    operation(accesses)
}
