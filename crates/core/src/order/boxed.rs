//! A tracker on the heap, which keeps its buffer small enough to move cheaply. Each thread reuses the boxes.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use super::sequence::Sequence;
use super::tracker::Tracker;

const MOST_SPARES: usize = 64;

thread_local! {
    /// All are [bare](Tracker::is_bare).
    #[allow(clippy::vec_box, reason = "the boxes are what is kept")]
    static SPARES: RefCell<Vec<Box<Tracker>>> = const { RefCell::new(Vec::new()) };
}

pub(crate) struct BoxedTracker(ManuallyDrop<Box<Tracker>>);

impl BoxedTracker {
    /// As [`Tracker::new`].
    #[inline(always)]
    pub(crate) fn new(home: &'static Sequence, position: u64) -> Self {
        let Ok(Some(mut spare)) = SPARES.try_with(|spares| spares.borrow_mut().pop()) else {
            return Self::without_spare(home, position);
        };
        spare.own.restart(home, position);
        Self(ManuallyDrop::new(spare))
    }

    #[cold]
    fn without_spare(home: &'static Sequence, position: u64) -> Self {
        Tracker::new(home, position).into()
    }
}

impl From<Tracker> for BoxedTracker {
    fn from(tracker: Tracker) -> Self {
        Self(ManuallyDrop::new(Box::new(tracker)))
    }
}

impl Drop for BoxedTracker {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let tracker = unsafe { ManuallyDrop::take(&mut self.0) };
        if tracker.is_bare() {
            let _ = SPARES.try_with(|spares| {
                let mut spares = spares.borrow_mut();
                if spares.len() < MOST_SPARES {
                    spares.push(tracker);
                }
            });
        }
    }
}

impl Deref for BoxedTracker {
    type Target = Tracker;

    #[inline(always)]
    fn deref(&self) -> &Tracker {
        &self.0
    }
}

impl DerefMut for BoxedTracker {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Tracker {
        &mut self.0
    }
}
