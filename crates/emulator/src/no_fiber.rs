//! Stands in for `fiber` on systems that have none. No source is compiled there, so none of this is reached.

use std::io;

use crate::abi::{Entry, Reason, Shared, Wait};

pub(crate) const IS_SUPPORTED: bool = false;

pub(crate) struct Fiber;

impl Fiber {
    pub const NONE: Self = Self;

    pub unsafe fn new(_: Entry, _: *mut Shared, _: *const *const u8) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn resume(&mut self) -> Option<Wait> {
        None
    }
}

pub(crate) extern "C" fn pause(_: Reason, _: u32, _: u64, _: u64, _: u32) {}

pub(crate) fn guard() -> io::Result<*mut u8> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn catch_crashes() {}
