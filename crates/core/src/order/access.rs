//! How an operation uses its buffers: what it must wait for, and what they remember of it.

use std::sync::Arc;

use super::allocation::{Allocation, add_sources};
use super::extent::Extent;
use super::history::History;
use super::sequence::{Sequence, Use, Uses, keep_latest};

/// How one operation uses one argument.
#[derive(Clone, Copy)]
pub(crate) enum Access<'a> {
    /// It is no buffer.
    None,
    Read(&'a Arc<Allocation>, Extent),
    /// It may read the old contents too.
    Write(&'a Arc<Allocation>, Extent),
    /// As `Write`, through a shared borrow, which keeps no other thread away.
    SharedWrite(&'a Arc<Allocation>, Extent),
    /// It sets all of the extent, and reads none.
    Replace(&'a Arc<Allocation>, Extent),
    /// It is ordered as a write, and leaves the contents as they were.
    Keep(&'a Arc<Allocation>, Extent),
}

/// What an operation follows.
#[derive(Default)]
pub(crate) struct Dependencies {
    /// The work on other sequences that it must wait for.
    pub(crate) waits: Uses,
    /// The collectives that its inputs were computed from, apart from those that have succeeded.
    pub(crate) sources: Uses,
}

impl Dependencies {
    /// Whether `other` runs before the operation that has these, and is at `at`.
    #[inline]
    pub(super) fn precedes(&self, other: Use, at: Use) -> bool {
        let covers = |later: &Use| later.is_on(other.sequence) && later.position >= other.position;
        covers(&at) || self.waits.iter().any(covers) || other.is_known_done()
    }

    /// Adds those of one access, by work on `sequence` or by the host.
    #[inline]
    pub(super) fn add(&mut self, access: Access<'_>, history: &History, sequence: Option<&Sequence>) {
        let Some((_, extent)) = access.target() else { return };
        let mut wait_for = |at: Use| {
            if !sequence.is_some_and(|sequence| at.is_on(sequence)) && !at.is_known_done() {
                keep_latest(&mut self.waits, at);
            }
        };
        for span in history.within(extent) {
            if access.writes() {
                span.reads.iter().copied().for_each(&mut wait_for);
            }
            span.write.map(&mut wait_for);
            if access.reads() {
                add_sources(&mut self.sources, &span.sources);
            }
        }
    }
}

impl<'a> Access<'a> {
    #[inline]
    pub(crate) fn target(self) -> Option<(&'a Arc<Allocation>, Extent)> {
        match self {
            Self::None => None,
            Self::Read(allocation, extent)
            | Self::Write(allocation, extent)
            | Self::SharedWrite(allocation, extent)
            | Self::Replace(allocation, extent)
            | Self::Keep(allocation, extent) => Some((allocation, extent)),
        }
    }

    /// Whether the operation's result depends on the contents.
    #[inline]
    pub(crate) fn reads(self) -> bool {
        matches!(self, Self::Read(..) | Self::Write(..) | Self::SharedWrite(..))
    }

    /// Whether it must follow earlier reads.
    #[inline]
    pub(crate) fn writes(self) -> bool {
        !matches!(self, Self::None | Self::Read(..))
    }

    /// Whether the contents become the operation's result.
    #[inline]
    pub(crate) fn is_output(self) -> bool {
        matches!(self, Self::Write(..) | Self::SharedWrite(..) | Self::Replace(..))
    }

    /// What the host would have to wait for, to use the range in this way now.
    pub(crate) fn dependencies(self) -> Dependencies {
        let mut found = Dependencies::default();
        if let Some((allocation, _)) = self.target() {
            found.add(self, &allocation.lock().history, None);
        }
        found
    }
}
