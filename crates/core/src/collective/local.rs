//! One rank of a communicator in this process.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64};

use parking_lot::Mutex;

use super::signature::Signature;
use crate::order::{Use, Uses, keep_latest};
use crate::stream::DeferredQueue;
use crate::{Error, Result, Stream};

pub(super) struct Local {
    pub(super) rank: u32,
    pub(super) queue: DeferredQueue,
    /// Held while issuing, so that calls are launched in the order of their positions.
    pub(super) issuing: Mutex<()>,
    pub(super) collectives: AtomicU64,
    pub(super) unfinished: Mutex<VecDeque<Unfinished>>,
    /// The collectives of other ranks and communicators that its inputs were computed from.
    sources: Mutex<Uses>,
    pub(super) dropped: AtomicBool,
}

/// An operation or group that has not been seen to finish.
#[derive(Clone, Copy)]
pub(super) struct Unfinished {
    pub(super) at: Use,
    /// The first of the user's calls that it serves.
    pub(super) what: Option<Signature>,
    /// How many collectives the rank had issued with it.
    pub(super) collectives: u64,
}

impl Local {
    pub(super) fn new(rank: u32, stream: Stream) -> Self {
        Self {
            rank,
            queue: DeferredQueue::new(stream),
            issuing: Mutex::default(),
            collectives: AtomicU64::new(0),
            unfinished: Mutex::default(),
            sources: Mutex::default(),
            dropped: AtomicBool::new(false),
        }
    }

    pub(super) fn stream(&self) -> &Stream {
        self.queue.stream()
    }

    /// Forgets what has finished, and gives the oldest that has not.
    pub(super) fn oldest(&self) -> Result<Option<Unfinished>> {
        let mut unfinished = self.unfinished.lock();
        let finished = unfinished.partition_point(|entry| entry.at.is_done().unwrap_or(false));
        unfinished.drain(..finished);
        self.stream().open().check().map(|()| unfinished.front().copied())
    }

    pub(super) fn add_sources(&self, new: &[Use]) {
        let mut sources = self.sources.lock();
        sources.retain(|source| !source.has_succeeded());
        new.iter().for_each(|&source| keep_latest(&mut sources, source));
    }

    /// The error of an aborted collective whose output it was to pass on, if there is one.
    pub(super) fn poisoned_source(&self) -> Option<Error> {
        self.sources.lock().iter().find_map(|source| source.sequence.deferred?.failure(source.position))
    }
}
