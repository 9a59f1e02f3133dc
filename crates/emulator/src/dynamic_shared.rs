//! A core's dynamic shared memory. What a launch asks for ends at a guard, so that using more is a fault.

use std::ffi::CStr;
use std::io;

use crate::fiber::guard;

pub(crate) const OVERRUN: &CStr = c"a use of more dynamic shared memory than the launch asked for";
/// That of the widest vectors. The bytes that it leaves before the guard hold a pattern.
const ALIGNMENT: usize = 64;
const PATTERN: u8 = 0xa5;

/// It belongs to the thread that made it.
pub(crate) struct DynamicShared {
    pub start: *mut u8,
    pub len: usize,
}

impl DynamicShared {
    /// `len` is at most [`SHARED_BYTES`](crate::SHARED_BYTES).
    pub fn new(len: usize) -> io::Result<Self> {
        let memory = Self { start: guard()?.wrapping_sub(len.next_multiple_of(ALIGNMENT)), len };
        // SAFETY: the bytes before the guard are this thread's, and no block is running on it.
        unsafe { (*memory.gap()).fill(PATTERN) };
        Ok(memory)
    }

    fn gap(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(
            self.start.wrapping_add(self.len),
            self.len.wrapping_neg() % ALIGNMENT,
        )
    }

    /// Whether a block that has run wrote between the end and the guard.
    pub fn is_overrun(&self) -> bool {
        // SAFETY: as in `new`.
        unsafe { &*self.gap() }.iter().any(|&byte| byte != PATTERN)
    }
}
