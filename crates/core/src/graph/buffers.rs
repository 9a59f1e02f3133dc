//! A graph's buffers, and ordering each replay with other work on them.

use std::sync::Arc;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::collectives::Collectives;
use crate::Result;
use crate::driver::RawStream;
use crate::order::{Access, Attachment, Extent, ReplayLog, Shared, Tracker, Use, Uses, when_queued};
use crate::stream::{Captured, Stream, Work};

pub(super) const REPLAY: &str = "graph replay";

pub(super) struct Buffers {
    /// For each buffer, the ranges that the graph uses.
    buffers: Vec<(Arc<Shared>, Vec<Captured>)>,
    /// Orders the replays among themselves.
    replays: Tracker,
    log: Arc<Mutex<ReplayLog>>,
}

impl Buffers {
    pub(super) fn new(buffers: Vec<Vec<Captured>>, stream: &Stream) -> Self {
        let with_history = |ranges: Vec<Captured>| Some((ranges.first()?.shared().clone(), ranges));
        let buffers: Vec<_> = buffers.into_iter().filter_map(with_history).collect();
        let log = ReplayLog { last: None, detached: (0..buffers.len()).collect() };
        Self { buffers, replays: Tracker::new(stream.sequence(), 0), log: Arc::new(Mutex::new(log)) }
    }

    pub(super) fn ranges(&self) -> impl Iterator<Item = &Captured> {
        self.buffers.iter().flat_map(|(_, ranges)| ranges)
    }

    pub(super) fn last_replay(&self) -> Option<Use> {
        self.replays.last_write()
    }

    pub(super) fn unfinished_replays(&mut self) -> Uses {
        self.replays.unfinished()
    }

    /// In a forked child: makes sure that nothing is released.
    pub(super) fn abandon(&mut self) {
        std::mem::forget(std::mem::take(&mut self.buffers));
    }

    /// Queues `launch` as a replay. If that visits any buffer, `on_locked` first runs under the locks.
    #[inline]
    pub(super) fn replay(
        &mut self,
        collectives: Option<&dyn Collectives>,
        stream: &Stream,
        on_locked: impl Fn() -> Result<()>,
        launch: impl Fn(RawStream) -> Result<()>,
    ) -> Result<()> {
        let Some(collectives) = collectives else { return self.submit(stream, on_locked, launch) };
        let ranges =
            self.buffers.iter_mut().flat_map(|(_, ranges)| ranges).map(Captured::access_if_abortable);
        let mut all: SmallVec<[_; 16]> =
            ranges.chain([Access::Replace(&mut self.replays, Extent::ALL)]).collect();
        collectives.replay(stream, &mut all, &|accesses| {
            on_locked().and_then(|()| stream.submit(Work::Uncaptured(REPLAY), accesses, &launch))
        })
    }

    /// The same with no collectives, visiting only the buffers that are detached.
    #[inline]
    fn submit(
        &mut self,
        stream: &Stream,
        on_locked: impl Fn() -> Result<()>,
        launch: impl Fn(RawStream) -> Result<()>,
    ) -> Result<()> {
        loop {
            let mut log = self.log.lock();
            if log.detached.is_empty() {
                let mut accesses = [Access::Replace(&mut self.replays, Extent::ALL)];
                let launched = stream.submit(Work::Uncaptured(REPLAY), &mut accesses, &launch);
                log.last = self.replays.last_write();
                return launched;
            }
            log.detached.sort_unstable();
            let detached = SmallVec::<[usize; 16]>::from_slice(&log.detached);
            drop(log);
            if self.submit_with(&detached, stream, &on_locked, &launch)? {
                return Ok(());
            }
        }
    }

    /// Gives `false`, having queued nothing, if more buffers than `detached` must be visited.
    fn submit_with(
        &mut self,
        detached: &[usize],
        stream: &Stream,
        on_locked: &dyn Fn() -> Result<()>,
        launch: &dyn Fn(RawStream) -> Result<()>,
    ) -> Result<bool> {
        let is_all = detached.len() == self.buffers.len();
        let (mut accesses, mut visited) = (SmallVec::<[_; 16]>::new(), SmallVec::<[_; 16]>::new());
        let (mut rest, mut next) = (self.buffers.iter_mut(), 0);
        for &buffer in detached {
            let Some((shared, ranges)) = rest.nth(buffer - next) else { break };
            next = buffer + 1;
            let first = accesses.len();
            accesses.extend(ranges.iter_mut().map(Captured::access));
            visited.push((buffer, &*shared, accesses[first..].iter().any(Access::writes)));
        }
        accesses.push(Access::Replace(&mut self.replays, Extent::ALL));

        let mut has_sources = false;
        let queued = when_queued(&mut accesses, stream.sequence(), |accesses, dependencies| {
            // Every output inherits them.
            has_sources = !dependencies.sources.is_empty();
            on_locked()?;
            let mut log = self.log.lock();
            if log.detached.len() > detached.len() || (has_sources && !is_all) {
                return Ok(false);
            }
            let launched = stream.submit_behind(dependencies, Work::Uncaptured(REPLAY), accesses, launch);
            log.last = accesses.last().and_then(Access::tracker).and_then(Tracker::last_write);
            if launched.is_ok() && !has_sources {
                log.detached.clear();
                for &(buffer, shared, is_written) in &visited {
                    let attachment = || Attachment { log: self.log.clone(), buffer, is_written };
                    if !shared.attach(stream.sequence(), attachment) {
                        log.detached.push(buffer);
                    }
                }
            }
            launched.map(|()| true)
        })?;
        drop((accesses, visited));
        if has_sources && !queued {
            self.buffers.iter().for_each(|(shared, _)| shared.detach());
        }
        Ok(queued)
    }
}
