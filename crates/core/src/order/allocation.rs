//! Memory with its history. Buffers, their ranges and graphs all refer to one of these.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use smallvec::SmallVec;
use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::claim::{Claimed, this_thread};
use super::extent::Extent;
use super::history::{History, Span};
use super::sequence::{Sequence, Use, Uses, keep_latest};
use crate::device::OpenDevice;
use crate::{Error, Result};

/// Where an allocation's memory came from.
pub(crate) trait Owner: Send + Sync {
    /// Takes the memory back, to reuse once `uses` have run. In a forked child it is never called.
    fn release(&mut self, uses: &[Use]);

    /// Whether graphs may use the same memory for their temporaries.
    fn lends_to_graphs(&self) -> bool {
        false
    }
}

/// Owns no memory.
impl Owner for () {
    fn release(&mut self, _: &[Use]) {}
}

/// Whoever drops it last gives the memory back.
pub(crate) struct Allocation<O: Owner + ?Sized = dyn Owner> {
    pub(crate) open: &'static OpenDevice,
    pub(crate) extent: Extent,
    /// Never held across a driver call, or together with another.
    state: SpinMutex<State, spin::Yield>,
    /// The id of the one sequence that has all its work, if it has no sources and no graph can touch it; or else `SHARED`.
    /// It spares most launches one of their two turns at the lock.
    sole_user: AtomicU32,
    owner: O,
}

const SHARED: u32 = u32::MAX;

pub(super) struct State {
    pub(super) history: History,
    /// The ranges on which threads are queueing work just now.
    pub(super) claims: SmallVec<[Claimed; 1]>,
    pub(super) users: Users,
    /// Whether graphs may use its memory for their temporaries.
    is_in_scratch: bool,
    /// The bytes at each end that are part of no buffer.
    guard: u16,
}

/// Who may queue work on an allocation. One that a capture made may share its memory with others, until that has ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Users {
    All,
    CaptureOf(NonZeroUsize),
    Nobody,
}

impl Users {
    pub(crate) fn this_capture() -> Self {
        Self::CaptureOf(this_thread())
    }
}

impl Allocation {
    /// For memory whose last use is `write`.
    #[inline(always)]
    pub(crate) fn new<O: Owner + 'static>(
        open: &'static OpenDevice,
        extent: Extent,
        write: Option<Use>,
        owner: O,
    ) -> Arc<Self> {
        // `Arc::new` would build it on the stack and copy it, which takes a fifth of an allocation's time.
        let place = Arc::<Allocation<O>>::new_uninit();
        let history = History::new(extent, write);
        let state = SpinMutex::new(State {
            history,
            claims: SmallVec::new(),
            users: Users::All,
            is_in_scratch: false,
            guard: 0,
        });
        let sole_user = AtomicU32::new(write.map_or(SHARED, |at| at.sequence.id));
        // SAFETY: nothing else refers to the new `Arc`, and this initializes it.
        unsafe {
            Arc::as_ptr(&place).cast::<Allocation<O>>().cast_mut().write(Allocation {
                open,
                extent,
                state,
                sole_user,
                owner,
            });
            place.assume_init()
        }
    }

    #[inline]
    pub(super) fn lock(&self) -> SpinMutexGuard<'_, State> {
        self.state.lock()
    }

    /// Whether work on `sequence` has nothing to wait for or inherit, and borrows keep all other work out of its way.
    #[inline]
    pub(super) fn is_used_only_by(&self, sequence: &Sequence) -> bool {
        // Relaxed suffices: what must precede the work has happened before the borrow that it has.
        self.sole_user.load(Ordering::Relaxed) == sequence.id
    }

    /// Changes the history of `extent`, and gives the lock.
    #[inline(always)]
    pub(super) fn update(&self, extent: Extent, change: impl FnMut(&mut Span)) -> SpinMutexGuard<'_, State> {
        let mut state = self.lock();
        let sole_user = state.history.update(extent, change).and_then(Span::sole_user);
        self.sole_user.store(sole_user.filter(|_| !state.is_in_scratch).unwrap_or(SHARED), Ordering::Relaxed);
        state
    }

    /// The work on any of it that is not known to have run.
    pub(crate) fn unfinished(&self) -> Uses {
        unfinished(self.lock().history.spans())
    }

    /// The collectives that `extent` was computed from, apart from those that have succeeded.
    pub(crate) fn sources(&self, extent: Extent) -> Uses {
        let mut sources = Uses::new();
        self.lock().history.within(extent).iter().for_each(|span| add_sources(&mut sources, &span.sources));
        sources
    }

    pub(crate) fn set_sources(&self, extent: Extent, sources: &Uses) {
        self.update(extent, |span| span.sources.clone_from(sources));
    }

    /// Notes a read that has waited for nothing, such as another library's.
    pub(crate) fn note_read(&self, extent: Extent, at: Use) {
        self.update(extent, |span| keep_latest(&mut span.reads, at));
    }

    /// Has the owner take the memory back as if all work on it had run.
    pub(crate) fn forget_uses(&mut self) {
        self.state.get_mut().history = History::new(self.extent, None);
    }

    /// Says that it lies among the temporaries of graphs, and who may use it.
    pub(crate) fn put_in_scratch(&self, users: Users) {
        let mut state = self.lock();
        (state.users, state.is_in_scratch) = (users, true);
    }

    pub(crate) fn set_guards(&self, bytes: u16) {
        self.lock().guard = bytes;
    }

    /// What lies between its guards, or all of it if it has none.
    pub(crate) fn contents(&self) -> Extent {
        let guard = u64::from(self.lock().guard);
        Extent { start: self.extent.start + guard, end: self.extent.end - guard }
    }

    /// Checks that this thread may capture work on `extent`, and says whether its capture made the allocation.
    pub(crate) fn check_capturable(&self, extent: Extent) -> Result<bool> {
        let state = self.lock();
        if state.history.within(extent).iter().any(|span| span.forbids_capture) {
            return Err(Error::NotCapturable { what: Self::BORROWED });
        }
        match state.users {
            Users::All => Ok(false),
            users if users == Users::this_capture() => Ok(true),
            _ => Err(still_in_capture()),
        }
    }

    /// What cannot be captured of a range that forbids it.
    pub(crate) const BORROWED: &str = "work on memory that another library has lent";

    pub(crate) fn forbid_capture(&self, extent: Extent) {
        self.update(extent, |span| span.forbids_capture = true);
    }

    /// Counts one more graph that uses `extent`, or with -1 one less.
    pub(crate) fn count_graph(&self, extent: Extent, change: i32) {
        self.update(extent, |span| span.graphs = span.graphs.wrapping_add_signed(change));
    }

    /// Whether a replay may touch `extent`.
    pub(crate) fn is_in_a_graph(&self, extent: Extent) -> bool {
        self.owner.lends_to_graphs() || self.lock().history.within(extent).iter().any(|span| span.graphs > 0)
    }
}

impl<O: Owner + ?Sized> Drop for Allocation<O> {
    #[inline]
    fn drop(&mut self) {
        match self.state.get_mut().history.spans() {
            _ if self.open.is_forked() => {}
            [only] if only.reads.is_empty() => {
                self.owner.release(only.write.filter(|at| !at.is_known_done()).as_slice())
            }
            spans => self.owner.release(&unfinished(spans)),
        }
    }
}

fn unfinished(spans: &[Span]) -> Uses {
    let mut uses = Uses::new();
    for span in spans {
        for &at in span.write.as_slice().iter().chain(&span.reads) {
            if !at.is_known_done() {
                keep_latest(&mut uses, at);
            }
        }
    }
    uses
}

#[inline]
pub(super) fn add_sources(all: &mut Uses, more: &Uses) {
    more.iter().filter(|source| !source.has_succeeded()).for_each(|&source| keep_latest(all, source));
}

#[cold]
pub(super) fn still_in_capture() -> Error {
    Error::invalid(
        "this buffer was allocated within a capture that has not ended, or whose end failed, so no other work \
         can use it; allocate it before the capture",
    )
}
