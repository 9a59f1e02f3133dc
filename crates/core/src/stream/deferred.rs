//! Work that is ordered now and queued later, as collectives are.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use super::handle::{Role, Stream};
use crate::device::OpenDevice;
use crate::order::{Access, Deferred, Dependencies, Fence, Sequence, Use, Uses, keep_latest, when_queued};
use crate::process::Table;
use crate::{Error, Result};

/// A sequence of its own over a real stream. Its owner issues one position at a time, and queues them in order.
///
/// Whoever needs an issued position blocks until it is queued, so the owner must do that or [close](Self::close).
pub(crate) struct DeferredQueue {
    stream: Stream,
    sequence: &'static Sequence,
    state: &'static Deferred,
    /// What each position must wait for. A wait that was queued at once would hold up earlier positions.
    waits: Mutex<VecDeque<(u64, Arc<Fence>)>>,
}

/// By device, each queue's sequence and whether the queue is gone. That of one that is gone stays while it has fences.
static SEQUENCES: Table<Mutex<Vec<(&'static Sequence, bool)>>> = Table::new();

pub(super) fn release_events(open: &OpenDevice) {
    SEQUENCES.at(open.device.id()).lock().retain(|&(sequence, ended)| !(sequence.release_events() && ended));
}

impl Drop for DeferredQueue {
    fn drop(&mut self) {
        let open = self.sequence.open;
        if open.is_forked() {
            return;
        }
        self.sequence.end();
        let mut sequences = SEQUENCES.at(open.device.id()).lock();
        sequences.iter_mut().for_each(|(known, ended)| *ended |= known.id == self.sequence.id);
    }
}

impl DeferredQueue {
    /// The last position of each of a device's queues.
    pub(crate) fn tails(open: &OpenDevice) -> Vec<Use> {
        SEQUENCES.at(open.device.id()).lock().iter().map(|(sequence, _)| sequence.tail()).collect()
    }

    pub(crate) fn new(stream: Stream) -> Self {
        let state = Box::leak(Box::default());
        let sequence = Box::leak(Box::new(Sequence::new(stream.open(), stream.raw(), Some(state))));
        let mut sequences = SEQUENCES.at(stream.device().id()).lock();
        // So a program that forms communicators again and again keeps the events of only the latest.
        sequences.retain(|&(earlier, ended)| !(ended && earlier.release_events()));
        sequences.push((sequence, false));
        Self { stream, sequence, state, waits: Mutex::default() }
    }

    pub(crate) fn stream(&self) -> &Stream {
        &self.stream
    }

    pub(crate) fn state(&self) -> &'static Deferred {
        self.state
    }

    /// Gives the position of work that follows the buffers' earlier work, and that all their later work follows.
    /// With it come the collectives of other queues that its inputs were computed from, and that may yet fail.
    pub(crate) fn issue(&self, accesses: &mut [Access<'_>]) -> Result<(Use, Uses)> {
        when_queued(accesses, self.sequence, |accesses, Dependencies { waits, mut sources }| {
            let position = self.sequence.progress.queued() + 1;
            for at in waits.into_iter().filter(|at| !at.is_on(self.stream.sequence())) {
                let fence = at.cover()?;
                self.waits.lock().extend(fence.map(|fence| (position, fence)));
            }
            let at = self.sequence.advance();
            keep_latest(&mut sources, at);
            for access in accesses {
                access.note(self.sequence, Some(at), &sources);
            }
            sources.retain(|source| !source.is_on(self.sequence));
            Ok((at, sources))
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
    pub(crate) fn note_queued(&self, position: u64) -> Result<()> {
        self.stream.sequence().advance();
        self.sequence.record_as(Some(position), false)?;
        self.state.note_queued(position);
        Ok(())
    }

    /// Fails every position that has not been seen to complete. Call it before stopping the engine.
    pub(crate) fn fail(&self, error: Error) {
        self.state.fail_from(self.sequence.progress.done() + 1, error);
    }

    /// After [`fail`](Self::fail), ends the waiting for positions that were never queued. Their memory is reused
    /// only if the engine has `stopped`, so that none of their work can still be queued.
    pub(crate) fn close(&self, stopped: bool) {
        let last = self.sequence.progress.queued();
        // A write stands for the uses that it follows, even if it never runs.
        if !stopped || self.prepare(last).and_then(|()| self.note_queued(last)).is_err() {
            self.state.abandon();
        }
    }
}
