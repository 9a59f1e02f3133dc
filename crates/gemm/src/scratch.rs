//! Memory that a thread keeps from one product to the next, so that it stays in that thread's cache.

use std::cell::RefCell;

use crate::vector::LINE;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Line(#[allow(dead_code)] [u8; LINE]);

thread_local! {
    /// A stack, so that each use gets back the memory that it had last time.
    static SPARE: RefCell<Vec<Vec<Line>>> = const { RefCell::new(Vec::new()) };
}

/// Room for elements of type `T`, aligned to a line. It holds whatever was last written there.
pub(crate) struct Scratch<T> {
    lines: Vec<Line>,
    pub start: *mut T,
}

impl<T> Scratch<T> {
    pub fn new(count: usize) -> Self {
        // A thread that is ending may have no stack any more.
        let mut lines = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten().unwrap_or_default();
        let needed = (count * size_of::<T>()).div_ceil(LINE);
        if lines.len() < needed {
            lines = vec![Line([0; LINE]); needed];
        }
        Self { start: lines.as_mut_ptr().cast(), lines }
    }
}

impl<T> Drop for Scratch<T> {
    fn drop(&mut self) {
        let _ = SPARE.try_with(|spare| spare.borrow_mut().push(std::mem::take(&mut self.lines)));
    }
}
