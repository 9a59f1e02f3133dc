//! What a capture does with each buffer, and so how each replay uses it.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;

use super::handle::Stream;
use crate::Result;
use crate::driver::{CaptureMark, RawEvent, RawStream};
use crate::order::{Access, Extent, Shared, Tracker};

/// An operation in the capture: its capture stream, and the event behind it.
pub(crate) type Node = (RawStream, RawEvent);

pub(super) struct Footprint {
    tracker: Tracker,
    pub(super) write: Option<Node>,
    pub(super) reads: Vec<Node>,
    /// The addresses that the graph reads before it has written them.
    pub(super) inputs: RangeSet<u64>,
    pub(super) outputs: RangeSet<u64>,
    /// Whether it held nothing when it was captured.
    was_blank: bool,
    /// All of it, if it has the memory of temporaries that were dropped earlier in the capture.
    pub(super) reused: Option<Extent>,
    /// For such a one, the place between those and its own uses, once it has any.
    pub(super) first_use: Option<Result<Option<CaptureMark>>>,
}

/// How each replay uses one range of a buffer.
pub(crate) struct Captured {
    tracker: Tracker,
    extent: Extent,
    usage: RangeUse,
}

#[derive(Clone, Copy)]
enum RangeUse {
    Read,
    Write,
    Replace,
    /// Temporaries write there, and what the program has put there is restored.
    Restore,
}

/// A buffer in which the program can put something for the graph to read or leave alone, which temporaries would destroy.
pub(crate) struct Survivor {
    pub(crate) shared: Arc<Shared>,
    pub(crate) extent: Extent,
    /// The place behind those temporaries.
    pub(crate) first_use: Result<CaptureMark>,
}

impl Captured {
    /// Stands for `values`, which are dropped once the graph is gone and its replays have run.
    pub(super) fn keeping(stream: &Stream, values: Vec<(Stream, Arc<dyn Any + Send + Sync>)>) -> Self {
        let values: Vec<_> = values.into_iter().map(|(_, value)| value).collect();
        let tracker = Tracker::new(stream.sequence(), 0);
        tracker.share().defer_free(move |replays| crate::wait::drop_after(&replays, values));
        Self { tracker, extent: Extent::ALL, usage: RangeUse::Replace }
    }

    pub(crate) fn shared(&self) -> &Arc<Shared> {
        self.tracker.share()
    }

    #[inline]
    pub(crate) fn access(&mut self) -> Access<'_> {
        match self.usage {
            RangeUse::Read => Access::Read(&self.tracker, self.extent),
            RangeUse::Write => Access::Write(&mut self.tracker, self.extent),
            RangeUse::Replace => Access::Replace(&mut self.tracker, self.extent),
            RangeUse::Restore => Access::Replace(&mut self.tracker, Extent::ORDER_ONLY),
        }
    }

    /// The same for a graph with collectives, which an abort may stop before it has restored anything.
    pub(crate) fn access_if_abortable(&mut self) -> Access<'_> {
        match self.usage {
            RangeUse::Restore => Access::Write(&mut self.tracker, self.extent),
            _ => self.access(),
        }
    }
}

impl Footprint {
    pub(super) fn new(tracker: &Tracker, was_blank: bool) -> Self {
        Self {
            tracker: tracker.of_part(Extent::ALL),
            write: None,
            reads: Vec::new(),
            inputs: RangeSet::new(),
            outputs: RangeSet::new(),
            was_blank,
            reused: None,
            first_use: None,
        }
    }

    /// Whether it has the memory of temporaries, and no uses of its own so far.
    pub(super) fn lacks_mark(&self) -> bool {
        self.reused.is_some() && self.first_use.is_none()
    }

    /// Its ranges, and whether it is a survivor.
    pub(super) fn finish(mut self) -> (Vec<Captured>, Option<Survivor>) {
        // The program still has it, or another graph does.
        let outlives_capture = Arc::strong_count(self.tracker.share()) > 1;
        let (mut survivor, mut restored) = (None, Vec::new());
        if let Some(all) = self.reused.and_then(Extent::range) {
            if outlives_capture || self.tracker.has_contents() {
                restored.extend(self.outputs.gaps(&all));
                let is_at_risk = !self.inputs.is_empty() || !restored.is_empty();
                let first_use = self.first_use.and_then(Result::transpose).filter(|_| is_at_risk);
                let (shared, extent) = (self.tracker.share().clone(), all.into());
                survivor = first_use.map(|first_use| Survivor { shared, extent, first_use });
            } else {
                // The temporaries before it write all over it.
                self.outputs.insert(all);
            }
        }
        // A temporary starts each replay with unspecified contents, so it carries nothing over from the last.
        let is_temporary = self.was_blank && !outlives_capture;
        let range = |range: &Range<u64>, usage| {
            let extent = Extent::from(range.clone());
            Captured { tracker: self.tracker.of_part(extent), extent, usage }
        };
        let is_in_place = self.inputs == self.outputs;
        let writes = if is_in_place && !is_temporary { RangeUse::Write } else { RangeUse::Replace };
        // Writing any of a buffer orders all of it.
        let inputs =
            self.inputs.iter().filter(|_| !is_in_place && (!is_temporary || self.outputs.is_empty()));
        let ranges = inputs.map(|input| range(input, RangeUse::Read));
        let ranges = ranges.chain(self.outputs.iter().map(|output| range(output, writes)));
        (ranges.chain(restored.iter().map(|gap| range(gap, RangeUse::Restore))).collect(), survivor)
    }
}
