//! A buffer's last write, and its last read on each stream.

use parking_lot::Mutex;

use super::crossing::Crossing;
use super::poison::{Extent, Sources};
use super::progress::Latest;
use super::sequence::{Sequence, Use, Uses, keep_latest};

/// Writes need `&mut`, so they take no lock. Nor do reads on the stream that allocated the buffer.
///
/// In this order a new one is written with no overlapping stores, which would stall the move that follows.
#[repr(C)]
pub(super) struct History {
    /// Whether anything has been put into the buffer since it was allocated.
    pub(super) has_contents: bool,
    pub(super) forbids_capture: bool,
    pub(super) home: &'static Sequence,
    pub(super) write: Option<Use>,
    home_read: Latest,
    other_reads: Mutex<Uses>,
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
            other_reads: Mutex::new(Uses::new_const()),
            crossing: Crossing::default(),
            sources: Sources::default(),
            has_contents: false,
            forbids_capture: false,
        }
    }

    /// The same history, for the part of the buffer at `extent`.
    pub(super) fn of_part(&self, extent: Extent) -> Self {
        let copy = Self {
            write: self.write,
            other_reads: Mutex::new(self.other_reads.lock().clone()),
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

    /// The last read on each stream.
    #[inline]
    pub(super) fn reads(&mut self) -> impl Iterator<Item = Use> {
        [self.home.at(self.home_read.get())].into_iter().chain(self.other_reads.get_mut().iter().copied())
    }

    /// All uses that are not known to be done.
    pub(super) fn unfinished(&mut self) -> Uses {
        let mut uses = Uses::new();
        for at in self.write.into_iter().chain(self.reads()).filter(|at| !at.is_known_done()) {
            keep_latest(&mut uses, at);
        }
        uses
    }

    #[inline]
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
