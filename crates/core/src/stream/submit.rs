//! Queueing work: wait for what it depends on, call the driver, note the use.

use std::sync::Arc;

use super::capture;
use super::handle::Stream;
use super::work::Work;
use crate::Result;
use crate::driver::RawStream;
use crate::order::{Access, Dependencies, Fence, Loan, Use, Uses, exclusively, keep_latest, when_queued};
use crate::trace;
use crate::wait::Event;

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
        if !matches!(work, Work::Device(_) | Work::Uncaptured(_)) || capture::is_active() {
            return self.submit_in_order(work, accesses, call);
        }
        if !accesses.iter_mut().all(|access| access.is_local_to(sequence)) {
            return self.submit_across(work, accesses, call);
        }
        let result = trace::span(sequence, work.name(), || call(self.raw()));
        // A call that failed may still have queued something, so it counts.
        let at = sequence.advance();
        accesses.iter_mut().for_each(|access| access.note_local(at));
        result
    }

    /// The next most usual case of [`submit`](Self::submit): plain buffers that other streams have used.
    #[inline(never)]
    fn submit_across<R>(
        &self,
        work: Work<'_>,
        accesses: &mut [Access<'_>],
        call: impl FnOnce(RawStream) -> Result<R>,
    ) -> Result<R> {
        if !accesses.iter().all(Access::is_plain) {
            return self.submit_in_order(work, accesses, call);
        }
        let (sequence, mut waits) = (self.sequence(), Uses::new());
        accesses.iter_mut().for_each(|access| access.add_plain_waits(&mut waits, sequence));
        self.wait_for_all(&waits)?;
        let result = trace::span(sequence, work.name(), || call(self.raw()));
        let at = sequence.advance();
        if accesses.iter_mut().fold(false, |record, access| access.note_plain(at) | record) {
            self.mark();
        }
        result
    }

    /// Records an event for whoever may need the work so far. Without it, a later wait only covers more than it needs to.
    #[inline]
    fn mark(&self) {
        let _ = self.sequence().record(false);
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
        if matches!(work, Work::Foreign) {
            return self.submit_foreign(accesses, call);
        }
        when_queued(accesses, self.sequence(), |accesses, dependencies| {
            self.submit_behind(dependencies, work, accesses, call)
        })
    }

    /// What [`submit`](Self::submit) does within [`when_queued`].
    #[inline]
    pub(crate) fn submit_behind<R>(
        &self,
        Dependencies { waits, sources }: Dependencies,
        work: Work<'_>,
        accesses: &mut [Access<'_>],
        call: impl FnOnce(RawStream) -> Result<R>,
    ) -> Result<R> {
        self.wait_for_all(&waits)?;
        let result = trace::span(self.sequence(), work.name(), || call(self.raw()));
        self.note(work, accesses, sources, result)
    }

    /// Runs users' code, which holds none of our locks.
    fn submit_foreign<R>(
        &self,
        accesses: &mut [Access<'_>],
        call: impl FnOnce(RawStream) -> Result<R>,
    ) -> Result<R> {
        let (mut sources, loan) =
            when_queued(accesses, self.sequence(), |accesses, Dependencies { waits, sources }| {
                self.wait_for_all(&waits).map(|()| (sources, Loan::begin(accesses)))
            })?;
        let result = trace::span(self.sequence(), Work::Foreign.name(), || call(self.raw()));
        exclusively(accesses, |accesses| {
            // Meanwhile a captured buffer may have been used, by a replay or through another part of it.
            if !loan.is_empty() {
                let late = Dependencies::of(accesses, self.sequence());
                late.sources.iter().for_each(|&source| keep_latest(&mut sources, source));
                if let Err(error) = self.wait_for_all(&late.waits) {
                    let at = self.sequence().advance();
                    accesses.iter_mut().for_each(|access| access.note_unordered(at, &sources));
                    return Err(error);
                }
            }
            self.note(Work::Foreign, accesses, sources, result)
        })
    }

    /// Has the buffers remember work whose driver call gave `result`.
    #[inline]
    fn note<R>(
        &self,
        work: Work<'_>,
        accesses: &mut [Access<'_>],
        mut sources: Uses,
        result: Result<R>,
    ) -> Result<R> {
        if result.is_err() {
            accesses.iter().for_each(|access| access.keep_contents(&mut sources));
        }
        // A call that failed may still have queued something, so it counts.
        let finished = matches!(work, Work::Blocking(_)) && result.is_ok();
        let at = (!finished).then(|| self.sequence().advance());
        let mut record = matches!(work, Work::Transfer(_));
        for access in accesses {
            record |= access.note(self.sequence(), at, &sources);
        }
        if finished {
            // The host has the data now.
            sources.iter().try_for_each(Use::confirm)?;
        } else if record {
            self.mark();
        }
        result
    }

    #[inline]
    fn wait_for_all(&self, uses: &[Use]) -> Result<()> {
        uses.iter().try_for_each(|&at| self.wait_for(at, || at.cover()))
    }

    pub(super) fn wait_for(&self, at: Use, cover: impl FnOnce() -> Result<Option<Arc<Fence>>>) -> Result<()> {
        let id = at.sequence.id;
        if at.is_on(self.sequence()) || self.0.waits.lock().past(id) >= at.position.max(1) {
            return Ok(());
        }
        let Some(fence) = cover()? else { return Ok(()) };
        let _between_launches = self.lock_launches();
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
        let _between_launches = self.lock_launches();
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
