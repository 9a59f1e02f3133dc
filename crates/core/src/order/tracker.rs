//! What a buffer remembers of the work that uses it.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::progress::Latest;
use super::sequence::{Sequence, Use, Uses, keep_latest};
use crate::Result;
use crate::device::Device;

/// For this many uses after a buffer has crossed streams, an event follows each one, so that the next
/// crossing waits for that use and not for all that was queued since.
const HEAT: u64 = 32;

/// A buffer's last write, and its last read on each stream. Writes need `&mut`, so they take no lock.
pub(crate) struct Tracker {
    pub(crate) home: &'static Sequence,
    write: Option<Use>,
    home_read: Latest,
    other_reads: Mutex<Uses>,
    /// The last user's sequence id plus one, shifted above the remaining heat. Only a hint.
    crossing: AtomicU64,
    /// Promised work that the contents came from, and that may yet be given up.
    doubts: Vec<Use>,
    /// Takes over once a graph has captured the buffer.
    shared: OnceLock<Arc<Shared>>,
}

impl Tracker {
    /// For memory that was last used at `position` of `home`.
    #[inline]
    pub(crate) fn new(home: &'static Sequence, position: u64) -> Self {
        Self {
            home,
            write: (position > 0).then(|| home.at(position)),
            home_read: Latest::default(),
            other_reads: Mutex::default(),
            crossing: AtomicU64::new(0),
            doubts: Vec::new(),
            shared: OnceLock::new(),
        }
    }

    #[inline]
    pub(crate) fn device(&self) -> Device {
        self.home.open.device
    }

    /// A tracker with the same history, for a part of the buffer or for a graph.
    pub(crate) fn duplicate(&self) -> Self {
        Self { shared: self.shared.clone(), ..self.history() }
    }

    fn history(&self) -> Self {
        let mut copy = Self::new(self.home, 0);
        copy.write = self.write;
        copy.home_read.note(self.home_read.get());
        copy.other_reads = Mutex::new(self.other_reads.lock().clone());
        copy.doubts.clone_from(&self.doubts);
        copy
    }

    /// Hands the history over to state that graphs can reach at each replay.
    pub(crate) fn share(&self) -> &Arc<Shared> {
        self.shared.get_or_init(|| {
            let tracker = ReentrantMutex::new(RefCell::new(self.history()));
            Arc::new(Shared { tracker, heirs: Mutex::default(), divided: AtomicBool::new(false) })
        })
    }

    #[inline]
    pub(crate) fn shared(&self) -> Option<&Arc<Shared>> {
        self.shared.get()
    }

    /// In a forked child: makes sure that nothing is released, here or by a graph's state.
    #[cold]
    pub(crate) fn abandon<M>(&mut self, memory: M) {
        std::mem::forget((memory, self.shared.take()));
    }

    pub(crate) fn last_write(&self) -> Option<Use> {
        self.shared().map_or(self.write, |shared| shared.with(|tracker| tracker.write))
    }

    /// Whether the contents are known not to come from promised work.
    pub(crate) fn is_certain(&self) -> bool {
        self.shared()
            .map_or(self.doubts.is_empty(), |shared| shared.with(|tracker| tracker.doubts.is_empty()))
    }

    /// Fails if the contents came from work that was given up.
    pub(crate) fn verdict(&self) -> Result<()> {
        match self.shared() {
            Some(shared) => shared.with(|tracker| tracker.verdict()),
            None => self.doubts.iter().try_for_each(Use::verdict),
        }
    }

    /// The last position, if no stream but the home one has used the buffer.
    #[inline]
    pub(crate) fn only_at_home(&mut self) -> Option<u64> {
        let written = self.write.map_or(Some(0), |write| write.is_on(self.home).then_some(write.position))?;
        (self.other_reads.get_mut().is_empty() && self.shared().is_none())
            .then(|| written.max(self.home_read.get()))
    }

    /// All uses that are not known to be done, apart from those that a graph's state holds.
    pub(crate) fn unfinished(&mut self) -> Uses {
        let mut uses = self.other_reads.get_mut().clone();
        for own in self.write.into_iter().chain([self.home.at(self.home_read.get())]) {
            keep_latest(&mut uses, own);
        }
        uses.retain(|known| !known.is_known_done());
        uses
    }

    #[inline]
    fn note_read(&self, at: Use) {
        if at.is_on(self.home) {
            self.home_read.note(at.position);
        } else {
            keep_latest(&mut self.other_reads.lock(), at);
        }
    }

    /// The write has waited for all earlier uses, so it stands for them.
    #[inline]
    fn note_write(&mut self, at: Option<Use>) {
        self.write = at;
        self.home_read = Latest::default();
        self.other_reads.get_mut().clear();
    }

    /// Notes a use on `sequence`, and says whether an event should follow it.
    #[inline]
    fn is_hot_on(&self, sequence: &Sequence) -> bool {
        let user = as_user(sequence);
        let old = self.crossing.load(Ordering::Relaxed);
        if old == user {
            return false;
        }
        let heat = if old == 0 {
            0
        } else if old & !0xff == user {
            (old & 0xff) - 1
        } else {
            HEAT
        };
        self.crossing.store(user | heat, Ordering::Relaxed);
        heat > 0
    }
}

/// A tracker's `crossing` when `sequence` was its last user and no heat remains.
#[inline]
fn as_user(sequence: &Sequence) -> u64 {
    (u64::from(sequence.id) + 1) << 8
}

/// The tracker of a captured buffer. It keeps the memory of a dropped buffer until the last graph is gone.
pub(crate) struct Shared {
    tracker: ReentrantMutex<RefCell<Tracker>>,
    heirs: Mutex<Vec<Release>>,
    /// Whether it serves several parts of a buffer, so that no write replaces all that it stands for.
    divided: AtomicBool,
}

type Release = Box<dyn FnOnce(Uses) + Send>;

impl Shared {
    /// Held for a whole operation: a replay writes without `&mut`, so borrows no longer keep others out.
    pub(crate) fn turn(&self) -> ReentrantMutexGuard<'_, RefCell<Tracker>> {
        self.tracker.lock()
    }

    fn with<R>(&self, visit: impl FnOnce(&mut Tracker) -> R) -> R {
        visit(&mut self.turn().borrow_mut())
    }

    /// Notes that the buffer is being split.
    pub(crate) fn divide(&self) {
        // Relaxed suffices: only the parts replace contents, and they are made afterwards.
        self.divided.store(true, Ordering::Relaxed);
    }

    /// Calls `release` with the unfinished uses, once no buffer and no graph refers to this state.
    pub(crate) fn bequeath(&self, release: impl FnOnce(Uses) + Send + 'static) {
        self.heirs.lock().push(Box::new(release));
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let uses = self.tracker.get_mut().get_mut().unfinished();
        self.heirs.get_mut().drain(..).for_each(|release| release(uses.clone()));
    }
}

/// How one operation uses one argument.
pub(crate) enum Access<'a> {
    /// It is no buffer.
    None,
    Read(&'a Tracker),
    /// It may read the old contents too.
    Write(&'a mut Tracker),
    /// It replaces all of the contents.
    Replace(&'a mut Tracker),
}

impl Access<'_> {
    #[inline]
    pub(crate) fn tracker(&self) -> Option<&Tracker> {
        match self {
            Self::None => None,
            Self::Read(tracker) => Some(tracker),
            Self::Write(tracker) | Self::Replace(tracker) => Some(tracker),
        }
    }

    pub(crate) fn writes(&self) -> bool {
        matches!(self, Self::Write(_) | Self::Replace(_))
    }

    /// Turns the write of a captured buffer into a read, which forgets none of its uses.
    pub(crate) fn demote_if_captured(&mut self) {
        *self = match std::mem::replace(self, Self::None) {
            Self::Write(tracker) | Self::Replace(tracker) if tracker.shared().is_some() => {
                Self::Read(tracker)
            }
            other => other,
        };
    }

    /// Whether work on `sequence` has nothing to wait for, inherit or record, so that
    /// [`note_local`](Self::note_local) is all that it needs.
    #[inline(always)]
    pub(crate) fn is_local_to(&mut self, sequence: &Sequence) -> bool {
        let (unread, tracker) = match self {
            Self::None => return true,
            Self::Read(tracker) => (true, *tracker),
            Self::Write(tracker) | Self::Replace(tracker) => {
                (tracker.other_reads.get_mut().is_empty(), &**tracker)
            }
        };
        unread
            && std::ptr::eq(tracker.home, sequence)
            && tracker.crossing.load(Ordering::Relaxed) == as_user(sequence)
            && tracker.write.is_none_or(|write| write.is_on(sequence))
            && tracker.doubts.is_empty()
            && tracker.shared().is_none()
    }

    #[inline(always)]
    pub(crate) fn note_local(&mut self, at: Use) {
        match self {
            Self::None => {}
            Self::Read(tracker) => tracker.home_read.note(at.position),
            Self::Write(tracker) | Self::Replace(tracker) => {
                (tracker.write, tracker.home_read) = (Some(at), Latest::default());
            }
        }
    }

    /// After a call that failed, the old contents may still be there.
    pub(crate) fn keep_contents(&self, doubts: &mut Uses) {
        if let Self::Replace(tracker) = self {
            let mut keep =
                |tracker: &Tracker| tracker.doubts.iter().for_each(|&doubt| keep_latest(doubts, doubt));
            match tracker.shared() {
                Some(shared) => shared.with(|tracker| keep(tracker)),
                None => keep(tracker),
            }
        }
    }

    /// Before a captured buffer is written, moves over any read that raced with its capture.
    pub(crate) fn gather(&mut self) {
        let (Self::Write(local) | Self::Replace(local)) = self else { return };
        let uses = local.unfinished();
        let (Some(shared), false) = (local.shared(), uses.is_empty()) else { return };
        shared.with(|tracker| uses.into_iter().for_each(|at| tracker.note_read(at)));
        local.note_write(None);
    }

    /// Visits the same access on whichever tracker is in charge.
    #[inline]
    fn resolve<R>(&mut self, visit: impl FnOnce(&mut Access<'_>) -> R) -> R {
        let Some(shared) = self.tracker().and_then(Tracker::shared) else { return visit(self) };
        let whole = !shared.divided.load(Ordering::Relaxed);
        shared.with(|tracker| match self {
            Self::None | Self::Read(_) => visit(&mut Access::Read(tracker)),
            Self::Replace(_) if whole => visit(&mut Access::Replace(tracker)),
            Self::Write(_) | Self::Replace(_) => visit(&mut Access::Write(tracker)),
        })
    }

    /// Adds what work on `sequence` must wait for to `waits`, and what may yet spoil its inputs to `doubts`.
    #[inline]
    pub(crate) fn depend(&mut self, sequence: &Sequence, waits: &mut Uses, doubts: &mut Uses) -> Result<()> {
        self.resolve(|access| {
            let mut need = |at: Use| {
                if !at.is_on(sequence) && !at.is_known_done() {
                    keep_latest(waits, at);
                }
            };
            if let Access::Write(tracker) | Access::Replace(tracker) = access {
                need(tracker.home.at(tracker.home_read.get()));
                tracker.other_reads.get_mut().iter().copied().for_each(&mut need);
            }
            let Some(tracker) = access.tracker() else { return Ok(()) };
            tracker.write.map(need);
            if matches!(access, Access::Replace(_)) {
                return Ok(());
            }
            tracker.doubts.iter().try_for_each(|&doubt| {
                // In this order: work that is given up is failed before it can be seen to end.
                if !doubt.is_known_done() {
                    keep_latest(doubts, doubt);
                }
                doubt.verdict()
            })
        })
    }

    /// Notes the operation, which is at `at`, or has already run if that is `None`. Its outputs inherit
    /// `doubts`. Returns whether an event should follow it.
    #[inline]
    pub(crate) fn note(&mut self, sequence: &Sequence, at: Option<Use>, doubts: &[Use]) -> bool {
        self.resolve(|access| {
            match access {
                Access::None => {}
                Access::Read(tracker) => at.into_iter().for_each(|at| tracker.note_read(at)),
                Access::Write(tracker) | Access::Replace(tracker) => {
                    tracker.note_write(at);
                    tracker.doubts.clear();
                    if !doubts.is_empty() {
                        tracker.doubts.extend_from_slice(doubts);
                    }
                }
            }
            access.tracker().is_some_and(|tracker| tracker.is_hot_on(sequence))
        })
    }
}
