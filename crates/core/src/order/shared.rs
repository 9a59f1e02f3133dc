//! The history of a buffer that a graph has captured. A replay writes without `&mut`, so it is behind a lock.

use std::cell::RefCell;

use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::history::History;
use super::poison::Extent;
use super::sequence::Uses;

/// What a captured buffer, its parts and its graphs have in common. Whichever goes last frees the memory.
pub(crate) struct Shared {
    state: ReentrantMutex<RefCell<State>>,
    deferred_frees: Mutex<Vec<DeferredFree>>,
}

pub(super) struct State {
    pub(super) history: History,
    pub(super) lent: Vec<Lent>,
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
        let state = ReentrantMutex::new(RefCell::new(State { history, lent: Vec::new() }));
        Self { state, deferred_frees: Mutex::default() }
    }

    pub(super) fn lock(&self) -> ReentrantMutexGuard<'_, RefCell<State>> {
        self.state.lock()
    }

    pub(super) fn with_history<R>(&self, visit: impl FnOnce(&mut History) -> R) -> R {
        visit(&mut self.lock().borrow_mut().history)
    }

    /// Calls `free` with the unfinished uses, once no buffer and no graph refers to this state.
    pub(crate) fn defer_free(&self, free: impl FnOnce(Uses) + Send + 'static) {
        self.deferred_frees.lock().push(Box::new(free));
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let uses = self.state.get_mut().get_mut().history.unfinished();
        self.deferred_frees.get_mut().drain(..).for_each(|free| free(uses.clone()));
    }
}
