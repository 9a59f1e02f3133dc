//! The history of a buffer that a graph has captured. A replay writes without `&mut`, so it is behind a lock.

use std::cell::RefCell;

use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::history::History;
use super::poison::Extent;
use super::replay_log::Attachment;
use super::sequence::{Sequence, Use, Uses};

/// What a captured buffer, its parts and its graphs have in common. Whichever goes last frees the memory.
pub(crate) struct Shared {
    state: ReentrantMutex<RefCell<SharedState>>,
    deferred_frees: Mutex<Vec<DeferredFree>>,
}

pub(super) struct SharedState {
    pub(super) history: History,
    pub(super) lent: Vec<Lent>,
    attachment: Option<Attachment>,
}

impl SharedState {
    #[inline]
    fn detach(&mut self) {
        if let Some(attachment) = self.attachment.take() {
            attachment.detach(&mut self.history);
        }
    }
}

/// A range on which foreign code is queueing work just now.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Lent {
    pub(super) thread: usize,
    pub(super) extent: Extent,
    pub(super) writes: bool,
}

type DeferredFree = Box<dyn FnOnce(Uses) + Send>;

impl Shared {
    pub(super) fn new(history: History) -> Self {
        let state =
            ReentrantMutex::new(RefCell::new(SharedState { history, lent: Vec::new(), attachment: None }));
        Self { state, deferred_frees: Mutex::default() }
    }

    pub(super) fn lock(&self) -> ReentrantMutexGuard<'_, RefCell<SharedState>> {
        let state = self.state.lock();
        state.borrow_mut().detach();
        state
    }

    /// Has the graph that it is attached to, if any, visit it at the next replay.
    pub(crate) fn detach(&self) {
        drop(self.lock());
    }

    /// Attaches it to the graph whose replay on `sequence` has just noted it, unless it is lent or wants events.
    /// The replay still holds the lock, and does not take it again.
    pub(crate) fn attach(&self, sequence: &Sequence, attachment: impl FnOnce() -> Attachment) -> bool {
        let state = self.lock();
        let mut state = state.borrow_mut();
        state.attachment =
            (state.lent.is_empty() && state.history.crossing.is_settled_on(sequence)).then(attachment);
        state.attachment.is_some()
    }

    pub(super) fn with_history<R>(&self, visit: impl FnOnce(&mut History) -> R) -> R {
        visit(&mut self.lock().borrow_mut().history)
    }

    /// Whether anything has been put into the buffer after its write `at`, or with `None` ever.
    pub(crate) fn is_written_after(&self, at: Option<Use>) -> bool {
        let state = self.lock();
        let SharedState { history, lent, .. } = &*state.borrow();
        // A loan's write is noted only when it ends.
        lent.iter().any(|lent| lent.writes)
            || if at.is_some() { history.write != at } else { history.has_contents }
    }

    /// Calls `free` with the unfinished uses, once no buffer and no graph refers to this state.
    pub(crate) fn defer_free(&self, free: impl FnOnce(Uses) + Send + 'static) {
        self.deferred_frees.lock().push(Box::new(free));
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let state = self.state.get_mut().get_mut();
        state.detach();
        let uses = state.history.unfinished();
        self.deferred_frees.get_mut().drain(..).for_each(|free| free(uses.clone()));
    }
}
