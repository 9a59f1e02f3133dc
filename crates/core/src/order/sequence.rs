//! A stream's sequence of operations, and the events that fence places in it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};

use parking_lot::{Mutex, RwLock};
use smallvec::SmallVec;

use super::progress::Progress;
use super::promise::Ledger;
use crate::Result;
use crate::device::OpenDevice;
use crate::driver::{DriverError, Failure, RawEvent, RawStream};

/// After this many new fences, those that have completed are let go.
const TRIM_EVERY: usize = 32;
/// Past this many, the oldest fences are let go unfinished: a later one covers their work too.
const MOST_FENCES: usize = 1024;

#[repr(align(128))]
pub(crate) struct Sequence {
    pub(crate) progress: Progress,
    pub(crate) id: u32,
    pub(crate) open: &'static OpenDevice,
    raw: AtomicUsize,
    /// Set when positions are promised before their work is queued. Only the owner then records fences.
    pub(crate) ledger: Option<Ledger>,
    /// In order of position.
    fences: Mutex<VecDeque<Arc<Fence>>>,
    /// Events to record again: untimed, timed.
    spare: Mutex<[Vec<RawEvent>; 2]>,
    /// Whether the user may have destroyed the raw stream. A fence then covers all its work.
    retired: RwLock<bool>,
}

impl Sequence {
    pub(crate) fn new(open: &'static OpenDevice, raw: RawStream, ledger: Option<Ledger>) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        Self {
            progress: Progress::default(),
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            open,
            raw: AtomicUsize::new(raw.0),
            ledger,
            fences: Mutex::default(),
            spare: Mutex::default(),
            retired: RwLock::new(false),
        }
    }

    #[inline]
    pub(crate) fn raw(&self) -> RawStream {
        RawStream(self.raw.load(Ordering::Relaxed))
    }

    /// Counts an operation that was just queued.
    #[inline]
    pub(crate) fn advance(&'static self) -> Use {
        self.at(self.progress.advance())
    }

    #[inline]
    pub(crate) fn at(&'static self, position: u64) -> Use {
        Use { sequence: self, position }
    }

    /// The last operation queued.
    pub(crate) fn tail(&'static self) -> Use {
        self.at(self.progress.queued())
    }

    /// Records an event behind all that is queued.
    pub(crate) fn record(&'static self, timed: bool) -> Result<Arc<Fence>> {
        self.record_as(None, timed)
    }

    /// Records an event that stands for `position`, or for all that is queued.
    pub(crate) fn record_as(&'static self, position: Option<u64>, timed: bool) -> Result<Arc<Fence>> {
        let spare = self.spare.lock()[usize::from(timed)].pop();
        let raw = spare.map_or_else(|| self.open.call(|driver| driver.create_event(timed)), Ok)?;
        let (queued, recorded) = self.progress.covered_by(|| {
            // SAFETY: the event is ours alone, and the stream is held by the caller or not yet retired.
            self.open.call(|driver| unsafe { driver.record_event(raw, self.raw()) })
        });
        let fence = Arc::new(Fence { at: self.at(position.unwrap_or(queued)), raw, timed });
        recorded?;
        self.remember(&fence);
        Ok(fence)
    }

    fn remember(&self, fence: &Arc<Fence>) {
        let mut fences = self.fences.lock();
        let place = fences.partition_point(|known| known.at.position <= fence.at.position);
        fences.insert(place, fence.clone());
        let done = self.progress.done();
        while fences.len() > MOST_FENCES || fences.front().is_some_and(|first| first.at.position <= done) {
            fences.pop_front();
        }
        if fences.len() >= TRIM_EVERY && fences.len().is_multiple_of(TRIM_EVERY) && fences.len() < MOST_FENCES
        {
            let probe = fences[TRIM_EVERY / 2].clone();
            drop(fences);
            // Only to learn what is done. A fault is kept by the device and reported by the next call.
            let _ = probe.query();
        } else if fences.len() == MOST_FENCES {
            fences.drain(..TRIM_EVERY + 1);
        }
    }

    fn earliest_fence(&self, position: u64) -> Option<Arc<Fence>> {
        let fences = self.fences.lock();
        fences.get(fences.partition_point(|known| known.at.position < position)).cloned()
    }

    /// Whether all work on the raw stream has run, foreign work too.
    pub(crate) fn query(&self) -> Result<bool> {
        // SAFETY: the stream is held by the caller or not yet retired.
        let query = || self.open.call(|driver| unsafe { driver.query_stream(self.raw()) });
        let (position, idle) = self.progress.covered_by(query);
        idle.inspect(|&idle| self.progress.reach(if idle { position } else { 0 }))
    }

    /// Blocks until all work on the raw stream has run.
    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the caller holds the stream.
        let wait = || self.open.call(|driver| unsafe { driver.synchronize_stream(self.raw()) });
        let (position, waited) = self.progress.covered_by(wait);
        waited.map(|()| self.progress.reach(position))
    }

    /// Like [`synchronize`](Self::synchronize), for work on memory that is only borrowed: whatever it
    /// returns, the work has stopped. A stream that cannot be waited for counts as a fatal fault.
    pub(crate) fn drain(&self) -> Result<()> {
        let Err(first) = self.synchronize() else { return Ok(()) };
        if (0..8).any(|_| self.synchronize().is_ok()) {
            return Ok(());
        }
        self.open.check()?;
        Err(self.open.report(DriverError::new(Failure::Fatal, first.to_string())))
    }

    /// Lets go of a foreign stream: nothing uses its handle afterwards.
    pub(crate) fn retire(&'static self) {
        let mut retired = self.retired.write();
        if !self.tail().is_known_done() && self.record(false).is_err() {
            let _ = self.drain();
        }
        *retired = true;
    }

    /// Continues a retired sequence, whose work has all run, on another raw stream.
    pub(crate) fn revive(&self, raw: RawStream) {
        let mut retired = self.retired.write();
        self.raw.store(raw.0, Ordering::Relaxed);
        *retired = false;
    }
}

/// One operation's place. Position 0 is before all work.
#[derive(Clone, Copy)]
pub(crate) struct Use {
    pub(crate) sequence: &'static Sequence,
    pub(crate) position: u64,
}

/// At most one use for each sequence.
pub(crate) type Uses = SmallVec<[Use; 2]>;

/// Adds `new`, or moves the use of its sequence forward.
pub(crate) fn keep_latest(uses: &mut Uses, new: Use) {
    match uses.iter_mut().find(|known| known.is_on(new.sequence)) {
        Some(known) => known.position = known.position.max(new.position),
        None => uses.push(new),
    }
}

impl Use {
    #[inline]
    pub(crate) fn is_on(&self, sequence: &Sequence) -> bool {
        std::ptr::eq(self.sequence, sequence)
    }

    /// Whether it has been seen to complete. Calls no driver.
    #[inline]
    pub(crate) fn is_known_done(&self) -> bool {
        self.sequence.progress.done() >= self.position
    }

    /// The error of promised work that was given up.
    pub(crate) fn verdict(&self) -> Result<()> {
        self.sequence.ledger.as_ref().map_or(Ok(()), |ledger| ledger.verdict(self.position))
    }

    /// Whether it may never be seen to complete, as its device has a fault or it was given up.
    pub(crate) fn is_lost(&self) -> bool {
        self.sequence.open.check().is_err() || self.verdict().is_err()
    }

    /// The earliest event that covers it, recorded now if there is none; `None` if it has run.
    /// For promised work this blocks until that is queued or given up.
    pub(crate) fn cover(self) -> Result<Option<Arc<Fence>>> {
        let Self { sequence, position } = self;
        sequence.ledger.as_ref().map_or(Ok(()), |ledger| ledger.settle(position))?;
        let retired = sequence.retired.read();
        // Marks are let go once they are done, so look for one before looking at the count.
        let fence = sequence.earliest_fence(position);
        if sequence.at(position).is_known_done() {
            Ok(None)
        } else if fence.is_some() {
            Ok(fence)
        } else if *retired {
            sequence.open.check().map(|()| None)
        } else {
            sequence.record_as(sequence.ledger.is_some().then_some(position), false).map(Some)
        }
    }

    /// Whether it has run. Never blocks.
    pub(crate) fn is_done(self) -> Result<bool> {
        if self.is_known_done() {
            return Ok(true);
        }
        if self.sequence.ledger.as_ref().is_some_and(|ledger| !ledger.is_kept(self.position)) {
            return Ok(false);
        }
        self.cover()?.map_or(Ok(true), |fence| fence.query())
    }

    /// Blocks until it has run.
    pub(crate) fn wait(self) -> Result<()> {
        self.cover()?.map_or(Ok(()), |fence| fence.synchronize())
    }
}

/// A recorded event. Its raw handle is recorded again only after the last reference is gone.
pub(crate) struct Fence {
    pub(crate) at: Use,
    pub(crate) raw: RawEvent,
    pub(crate) timed: bool,
}

impl Fence {
    pub(crate) fn query(&self) -> Result<bool> {
        // SAFETY: the event is recorded and lives as long as `self`.
        let complete = self.at.sequence.open.call(|driver| unsafe { driver.query_event(self.raw) })?;
        if complete {
            self.at.sequence.progress.reach(self.at.position);
        }
        Ok(complete)
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        // SAFETY: the event is recorded and lives as long as `self`.
        self.at.sequence.open.call(|driver| unsafe { driver.synchronize_event(self.raw) })?;
        self.at.sequence.progress.reach(self.at.position);
        Ok(())
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        let sequence = self.at.sequence;
        if sequence.open.is_forked() {
            return;
        }
        let mut spares = sequence.spare.lock();
        let spare = &mut spares[usize::from(self.timed)];
        if spare.len() < MOST_FENCES {
            spare.push(self.raw);
        } else {
            drop(spares);
            // SAFETY: this was the last reference to the event.
            let _ = sequence.open.call(|driver| unsafe { driver.destroy_event(self.raw) });
        }
    }
}
