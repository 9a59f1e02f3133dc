//! A buffer's last write, and its last read on each stream.

use spin::mutex::SpinMutex;

use super::crossing::Crossing;
use super::poison::{Extent, Sources};
use super::progress::Latest;
use super::sequence::{Sequence, Use, Uses, keep_latest};

/// Writes need `&mut`, so they take no lock. Nor do reads on the stream that allocated the buffer.
pub(super) struct History {
    /// Whether anything has been put into the buffer since it was allocated.
    pub(super) has_contents: bool,
    pub(super) forbids_capture: bool,
    pub(super) home: &'static Sequence,
    pub(super) write: Option<Use>,
    home_read: Latest,
    other_reads: SpinMutex<Uses, spin::Yield>,
    pub(super) crossing: Crossing,
    pub(super) sources: Sources,
}

impl History {
    /// For memory that was last used at `position` of `home`.
    #[inline]
    pub(super) fn new(home: &'static Sequence, position: u64) -> Self {
        Self {
            home,
            write: (position > 0).then(|| home.at(position)),
            home_read: Latest::default(),
            other_reads: SpinMutex::new(Uses::new_const()),
            crossing: Crossing::default(),
            sources: Sources::default(),
            has_contents: false,
            forbids_capture: false,
        }
    }

    /// Makes it as [`new`](Self::new), in place.
    #[inline(always)]
    pub(super) fn restart(&mut self, new_home: &'static Sequence, position: u64) {
        let Self { has_contents, forbids_capture, home, write, home_read, other_reads, crossing, sources } =
            self;
        (*has_contents, *forbids_capture, *home) = (false, false, new_home);
        (*write, *home_read) = ((position > 0).then(|| new_home.at(position)), Latest::default());
        (*crossing, *sources) = Default::default();
        other_reads.get_mut().clear();
    }

    /// The same history, for the part of the buffer at `extent`.
    pub(super) fn of_part(&self, extent: Extent) -> Self {
        let copy = Self {
            write: self.write,
            other_reads: SpinMutex::new(self.other_reads.lock().clone()),
            sources: self.sources.within(extent),
            has_contents: self.has_contents,
            forbids_capture: self.forbids_capture,
            ..Self::new(self.home, 0)
        };
        copy.home_read.note(self.home_read.get());
        copy
    }

    /// Whether no stream but the home one has read the buffer since its last write.
    #[inline]
    pub(super) fn is_read_only_at_home(&mut self) -> bool {
        self.other_reads.get_mut().is_empty()
    }

    /// The last position, if no stream but the home one has used the buffer.
    #[inline]
    pub(super) fn only_at_home(&mut self) -> Option<u64> {
        let written = self.write.map_or(Some(0), |write| write.is_on(self.home).then_some(write.position))?;
        self.is_read_only_at_home().then(|| written.max(self.home_read.get()))
    }

    /// Visits the last read on each stream, and the last write.
    #[inline(always)]
    pub(super) fn visit_uses(&mut self, mut visit: impl FnMut(Use)) {
        visit(self.home.at(self.home_read.get()));
        self.other_reads.get_mut().iter().for_each(|&at| visit(at));
        self.write.map(visit);
    }

    /// All uses that are not known to be done.
    #[inline]
    pub(super) fn unfinished(&mut self) -> Uses {
        let mut uses = Uses::new();
        self.visit_uses(|at| {
            if !at.is_known_done() {
                keep_latest(&mut uses, at);
            }
        });
        uses
    }

    #[inline(always)]
    pub(super) fn note_read(&self, at: Use) {
        if at.is_on(self.home) {
            self.note_read_at_home(at.position);
        } else {
            keep_latest(&mut self.other_reads.lock(), at);
        }
    }

    #[inline]
    pub(super) fn note_read_at_home(&self, position: u64) {
        self.home_read.note(position);
    }

    /// The write has waited for all earlier uses, so it stands for them.
    #[inline]
    pub(super) fn note_write(&mut self, at: Option<Use>) {
        self.note_write_at_home(at);
        self.other_reads.get_mut().clear();
    }

    /// As [`note_write`](Self::note_write), when no other stream has read the buffer.
    #[inline]
    pub(super) fn note_write_at_home(&mut self, at: Option<Use>) {
        (self.write, self.home_read, self.has_contents) = (at, Latest::default(), true);
    }
}
