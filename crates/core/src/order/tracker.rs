//! What a buffer holds in order to be ordered: its own history, the one that it shares with graphs, or
//! those of the parts that it was joined from.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::history::History;
use super::poison::Extent;
use super::sequence::{Sequence, Use, Uses, keep_latest};
use super::shared::Shared;
use crate::device::Device;

pub(crate) struct Tracker {
    pub(super) own: History,
    /// Takes over once a graph has captured the buffer.
    shared: OnceLock<Arc<Shared>>,
    /// Those of the disjoint ranges that were borrowed last. They all have the shared history.
    lent: Option<Box<[Tracker]>>,
    /// Of a joined buffer, in order of address. They take its place in every operation, so `own` never sees one.
    pub(crate) parts: Box<[Part]>,
}

/// A range of a joined buffer that is ordered on its own. Its tracker has no parts.
pub(crate) struct Part {
    pub(crate) extent: Extent,
    pub(crate) tracker: Tracker,
}

impl Tracker {
    /// For new memory that was last used at `position` of `home`.
    #[inline]
    pub(crate) fn new(home: &'static Sequence, position: u64) -> Self {
        Self { own: History::new(home, position), shared: OnceLock::new(), lent: None, parts: Box::default() }
    }

    /// For a buffer that consists of `parts`.
    pub(crate) fn joined(home: &'static Sequence, mut parts: Vec<Part>) -> Self {
        match parts.len() {
            1 => parts.remove(0).tracker,
            _ => Self { parts: parts.into(), ..Self::new(home, 0) },
        }
    }

    /// The indices of the parts from the first that `extent` touches to the last.
    pub(super) fn touched(&self, extent: Extent) -> Range<usize> {
        let start = self.parts.partition_point(|part| part.extent.ends_before(extent));
        start..start + self.parts[start..].partition_point(|part| !extent.ends_before(part.extent))
    }

    /// For memory whose contents were written `at`.
    pub(crate) fn written(at: Use) -> Self {
        let mut tracker = Self::new(at.sequence, 0);
        tracker.own.note_write(Some(at));
        tracker
    }

    /// The sequence of the stream that allocated the buffer.
    #[inline]
    pub(crate) fn home(&self) -> &'static Sequence {
        self.own.home
    }

    #[inline]
    pub(crate) fn device(&self) -> Device {
        self.home().open.device
    }

    /// A tracker with the same history, for a part of the buffer or for a graph.
    pub(crate) fn of_part(&self, extent: Extent) -> Self {
        if self.parts.is_empty() {
            return Self {
                own: self.own.of_part(extent),
                shared: self.shared.clone(),
                lent: None,
                parts: Box::default(),
            };
        }
        let narrow = |part: &Part| {
            let extent = part.extent.within(extent);
            Part { extent, tracker: part.tracker.of_part(extent) }
        };
        Self::joined(self.home(), self.parts[self.touched(extent)].iter().map(narrow).collect())
    }

    /// Trackers for `count` ranges that are written side by side, and are ordered as the whole buffer is.
    pub(crate) fn lend_parts(&mut self, count: usize) -> &mut [Self] {
        let lent = (0..count).map(|_| self.alias()).collect();
        self.lent.insert(lent)
    }

    /// Another tracker that shares this one's history, or those of its parts.
    fn alias(&mut self) -> Self {
        let home = self.home();
        if self.parts.is_empty() {
            let shared = self.share().clone();
            self.share_late_reads();
            return Self { shared: shared.into(), ..Self::new(home, 0) };
        }
        let alias = |part: &mut Part| Part { extent: part.extent, tracker: part.tracker.alias() };
        Self::joined(home, self.parts.iter_mut().map(alias).collect())
    }

    /// Hands the history over to state that graphs can reach at each replay.
    pub(crate) fn share(&self) -> &Arc<Shared> {
        self.shared.get_or_init(|| Arc::new(Shared::new(self.own.of_part(Extent::ALL))))
    }

    #[inline]
    pub(crate) fn shared(&self) -> Option<&Arc<Shared>> {
        self.shared.get()
    }

    /// Whether no graph and no other buffer shares any of its history.
    pub(crate) fn is_alone(&mut self) -> bool {
        // The ranges that were borrowed last have ended, but still share it.
        self.lent = None;
        self.parts.iter_mut().for_each(|part| part.tracker.lent = None);
        let trackers = self.parts.iter().map(|part| &part.tracker).chain([&*self]);
        let mut shared: Vec<_> = trackers.filter_map(Self::shared).collect();
        shared.sort_unstable_by_key(|history| Arc::as_ptr(history));
        shared.chunk_by(|a, b| Arc::ptr_eq(a, b)).all(|ours| Arc::strong_count(ours[0]) == ours.len())
    }

    pub(crate) fn forbid_capture(&mut self) {
        self.update(|history| history.forbids_capture = true);
        self.parts.iter_mut().for_each(|part| part.tracker.forbid_capture());
    }

    pub(crate) fn forbids_capture(&self) -> bool {
        self.inspect(|history| history.forbids_capture)
    }

    /// Whether its own history is in charge, and has no sources.
    #[inline(always)]
    pub(super) fn is_plain(&self) -> bool {
        self.shared().is_none() && self.parts.is_empty() && self.own.sources.is_empty()
    }

    /// Whether it is no more than its own history.
    #[inline(always)]
    pub(super) fn is_bare(&self) -> bool {
        self.shared().is_none() && self.parts.is_empty() && self.lent.is_none()
    }

    /// In a forked child: makes sure that nothing is released, here or by a graph's state.
    #[cold]
    pub(crate) fn abandon<M>(&mut self, memory: M) {
        std::mem::forget((memory, self.shared.take(), self.lent.take(), std::mem::take(&mut self.parts)));
    }

    /// Visits whichever history is in charge.
    #[inline]
    pub(super) fn inspect<R>(&self, visit: impl FnOnce(&History) -> R) -> R {
        match self.shared() {
            Some(shared) => shared.with_history(|history| visit(history)),
            None => visit(&self.own),
        }
    }

    #[inline]
    pub(super) fn update<R>(&mut self, visit: impl FnOnce(&mut History) -> R) -> R {
        match self.shared.get() {
            Some(shared) => shared.with_history(visit),
            None => visit(&mut self.own),
        }
    }

    /// Whether nothing has been put into the buffer, and no graph can do so.
    pub(crate) fn is_blank(&self) -> bool {
        self.shared().is_none() && !self.own.has_contents
    }

    /// Whether anything has been put into the buffer, apart from what a capture records.
    pub(crate) fn has_contents(&self) -> bool {
        self.inspect(|history| history.has_contents)
    }

    /// The last position at home, if nothing has been put into the buffer and no other stream has used it.
    /// What a capture records does not count.
    pub(crate) fn untouched_since(&mut self) -> Option<u64> {
        self.share_late_reads();
        self.update(|history| history.only_at_home().filter(|_| !history.has_contents))
    }

    /// Of a buffer that is not joined.
    #[inline]
    pub(crate) fn last_write(&self) -> Option<Use> {
        self.inspect(|history| history.write)
    }

    /// The last write, and those of the collectives that `extent` was computed from that have not succeeded yet.
    /// A joined buffer has no one last write.
    pub(crate) fn origin(&self, extent: Extent) -> (Option<Use>, Uses) {
        if !self.parts.is_empty() {
            let mut sources = Uses::new();
            let parts = self.parts[self.touched(extent)].iter();
            parts.flat_map(|part| part.tracker.origin(extent).1).for_each(|at| keep_latest(&mut sources, at));
            return (None, sources);
        }
        self.inspect(|history| {
            let mut sources = Uses::new();
            history.sources.add_to(&mut sources, extent);
            (history.write, sources)
        })
    }

    /// Notes that the host has replaced all of the contents, when no work was using them.
    pub(crate) fn note_replaced(&mut self) {
        self.update(|history| history.sources.set(Extent::ALL, &Uses::new()));
    }

    /// The last position, if no stream but the home one has used the buffer.
    #[inline]
    pub(crate) fn only_at_home(&mut self) -> Option<u64> {
        self.own.only_at_home().filter(|_| self.shared().is_none())
    }

    /// All uses that are not known to be done, apart from those that a graph's state holds.
    pub(crate) fn unfinished(&mut self) -> Uses {
        self.own.unfinished()
    }

    /// Before a captured buffer is written, moves over any read that raced with its capture.
    pub(super) fn share_late_reads(&mut self) {
        let Some(shared) = self.shared.get() else { return };
        let uses = self.own.unfinished();
        if !uses.is_empty() {
            shared.with_history(|history| uses.into_iter().for_each(|at| history.note_read(at)));
            self.own.note_write(None);
        }
    }
}
