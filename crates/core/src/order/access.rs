//! How an operation uses its buffers: what it must wait for, and what they remember of it.

use super::poison::Extent;
use super::sequence::{Sequence, Use, Uses, keep_latest};
use super::tracker::Tracker;
use crate::Result;

/// How one operation uses one argument. The whole buffer is ordered, or of a joined one each part that the
/// extent touches. The extent also says which of it can be poisoned.
pub(crate) enum Access<'a> {
    /// It is no buffer.
    None,
    Read(&'a Tracker, Extent),
    /// It may read the old contents too.
    Write(&'a mut Tracker, Extent),
    /// It sets all of the extent, and reads none.
    Replace(&'a mut Tracker, Extent),
}

/// Runs `operation` with each access to a joined buffer replaced by one to each part that it touches.
#[inline]
pub(crate) fn by_parts<R>(accesses: &mut [Access<'_>], operation: impl FnOnce(&mut [Access<'_>]) -> R) -> R {
    let is_joined = accesses.iter().filter_map(Access::tracker).any(|tracker| !tracker.parts.is_empty());
    if is_joined { operation(&mut take_apart(accesses)) } else { operation(accesses) }
}

#[inline(never)]
fn take_apart<'a>(accesses: &'a mut [Access<'_>]) -> Vec<Access<'a>> {
    let mut apart = Vec::with_capacity(accesses.len());
    for access in accesses {
        let write = if access.reads() { Access::Write } else { Access::Replace };
        match access {
            Access::None => {}
            Access::Read(tracker, extent) if tracker.parts.is_empty() => {
                apart.push(Access::Read(tracker, *extent))
            }
            Access::Read(tracker, extent) => {
                let parts = tracker.parts[tracker.touched(*extent)].iter();
                apart.extend(parts.map(|part| Access::Read(&part.tracker, part.extent.within(*extent))));
            }
            Access::Write(tracker, extent) | Access::Replace(tracker, extent) => {
                if tracker.parts.is_empty() {
                    apart.push(write(tracker, *extent));
                    continue;
                }
                let touched = tracker.touched(*extent);
                let parts = tracker.parts[touched].iter_mut();
                apart.extend(parts.map(|part| write(&mut part.tracker, part.extent.within(*extent))));
            }
        }
    }
    apart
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
    /// Those of work on `sequence`.
    #[inline]
    pub(crate) fn of(accesses: &mut [Access<'_>], sequence: &Sequence) -> Self {
        let mut found = Self::default();
        accesses.iter_mut().for_each(|access| found.add(access, sequence));
        found
    }

    /// Fails if an input is poisoned.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.sources.iter().try_for_each(Use::check)
    }

    #[inline]
    fn add(&mut self, access: &mut Access<'_>, sequence: &Sequence) {
        let (Self { waits, sources }, reads) = (self, access.reads());
        let need = |at| add_wait(waits, at, sequence);
        match access {
            Access::None => {}
            Access::Read(tracker, extent) => tracker.inspect(|history| {
                history.write.map(need);
                history.sources.add_to(sources, *extent);
            }),
            Access::Write(tracker, extent) | Access::Replace(tracker, extent) => tracker.update(|history| {
                history.visit_uses(need);
                if reads {
                    history.sources.add_to(sources, *extent);
                }
            }),
        }
    }
}

#[inline(always)]
fn add_wait(waits: &mut Uses, at: Use, sequence: &Sequence) {
    if !at.is_on(sequence) && !at.is_known_done() {
        keep_latest(waits, at);
    }
}

impl Access<'_> {
    /// Its buffer's tracker, and the range that it uses.
    #[inline]
    pub(crate) fn target(&self) -> Option<(&Tracker, Extent)> {
        match self {
            Self::None => None,
            Self::Read(tracker, extent) => Some((tracker, *extent)),
            Self::Write(tracker, extent) | Self::Replace(tracker, extent) => Some((tracker, *extent)),
        }
    }

    #[inline]
    pub(crate) fn tracker(&self) -> Option<&Tracker> {
        self.target().map(|(tracker, _)| tracker)
    }

    #[inline]
    pub(crate) fn reads(&self) -> bool {
        matches!(self, Self::Read(..) | Self::Write(..))
    }

    #[inline]
    pub(crate) fn writes(&self) -> bool {
        matches!(self, Self::Write(..) | Self::Replace(..))
    }

    /// Whether work on `sequence` has nothing to wait for, inherit or record, so that
    /// [`note_local`](Self::note_local) is all that it needs.
    #[inline(always)]
    pub(crate) fn is_local_to(&mut self, sequence: &Sequence) -> bool {
        let (unread, tracker) = match self {
            Self::None => return true,
            Self::Read(tracker, _) => (true, *tracker),
            Self::Write(tracker, _) | Self::Replace(tracker, _) => {
                (tracker.own.is_read_only_at_home(), &**tracker)
            }
        };
        let history = &tracker.own;
        unread
            && std::ptr::eq(history.home, sequence)
            && history.crossing.is_settled_on(sequence)
            && history.write.is_none_or(|write| write.is_on(sequence))
            && history.sources.is_empty()
            && tracker.shared().is_none()
    }

    #[inline(always)]
    pub(crate) fn note_local(&mut self, at: Use) {
        match self {
            Self::None => {}
            Self::Read(tracker, _) => tracker.own.note_read_at_home(at.position),
            Self::Write(tracker, _) | Self::Replace(tracker, _) => tracker.own.note_write_at_home(Some(at)),
        }
    }

    /// Whether its buffer is neither captured nor joined, and has no sources. Work on such buffers takes no lock
    /// and inherits nothing, so [`add_plain_waits`](Self::add_plain_waits) and [`note_plain`](Self::note_plain) do.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        self.tracker().is_none_or(Tracker::is_plain)
    }

    #[inline(always)]
    pub(crate) fn add_plain_waits(&mut self, waits: &mut Uses, sequence: &Sequence) {
        let need = |at| add_wait(waits, at, sequence);
        match self {
            Self::None => {}
            Self::Read(tracker, _) => _ = tracker.own.write.map(need),
            Self::Write(tracker, _) | Self::Replace(tracker, _) => tracker.own.visit_uses(need),
        }
    }

    /// Returns whether an event should follow the operation.
    #[inline(always)]
    pub(crate) fn note_plain(&mut self, at: Use) -> bool {
        match self {
            Self::None => {}
            Self::Read(tracker, _) => tracker.own.note_read(at),
            Self::Write(tracker, _) | Self::Replace(tracker, _) => tracker.own.note_write(Some(at)),
        }
        self.tracker().is_some_and(|tracker| tracker.own.crossing.note_use(at.sequence))
    }

    /// Notes the operation, which is at `at`, or has already run if that is `None`. Its output inherits
    /// `sources`. Returns whether an event should follow it.
    #[inline]
    pub(crate) fn note(&mut self, sequence: &Sequence, at: Option<Use>, sources: &Uses) -> bool {
        match self {
            Self::None => false,
            Self::Read(tracker, _) => tracker.inspect(|history| {
                at.into_iter().for_each(|at| history.note_read(at));
                history.crossing.note_use(sequence)
            }),
            Self::Write(tracker, extent) | Self::Replace(tracker, extent) => tracker.update(|history| {
                history.note_write(at);
                history.sources.set(*extent, sources);
                history.crossing.note_use(sequence)
            }),
        }
    }

    /// Notes an operation that could not wait for all uses of its captured buffers. A write stands for earlier
    /// uses, so there it is noted as a read, which forgets none.
    pub(crate) fn note_unordered(&mut self, at: Use, sources: &Uses) {
        match self {
            Self::Write(tracker, extent) | Self::Replace(tracker, extent) if tracker.shared().is_some() => {
                tracker.update(|history| {
                    history.note_read(at);
                    history.sources.set(*extent, sources);
                })
            }
            _ => _ = self.note(at.sequence, Some(at), sources),
        }
    }

    /// Adds the sources of the contents that it was to replace. After a call that failed, those may still be there.
    pub(crate) fn keep_contents(&self, sources: &mut Uses) {
        if let Self::Replace(tracker, extent) = self {
            tracker.inspect(|history| history.sources.add_to(sources, *extent));
        }
    }

    /// Call it before an operation on a buffer that may be captured.
    pub(crate) fn share_late_reads(&mut self) {
        if let Self::Write(tracker, _) | Self::Replace(tracker, _) = self {
            tracker.share_late_reads();
        }
    }
}
