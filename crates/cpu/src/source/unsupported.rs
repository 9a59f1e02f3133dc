//! The same functions where the emulator does not run. With no compiler, the others are never reached.

use std::path::Path;

use anyaccel_core::driver::{Compiler, DriverError, DriverResult, Failure, Launch, RawFunction, RawModule};

fn refuse<T>() -> DriverResult<T> {
    let what = "kernel source on this system; use Linux, macOS or WSL, or give the kernel a Rust body";
    Err(DriverError::new(Failure::Unsupported, what))
}

pub(crate) fn compiler(_: Option<&Path>, _: u32) -> DriverResult<Box<dyn Compiler>> {
    refuse()
}

pub(crate) fn load(_: &[u8]) -> DriverResult<RawModule> {
    refuse()
}

pub(crate) unsafe fn function(_: RawModule, _: &str) -> DriverResult<(RawFunction, u32)> {
    refuse()
}

pub(crate) unsafe fn parameter_sizes(_: RawFunction) -> Vec<usize> {
    Vec::new()
}

pub(crate) enum Bound {}

pub(crate) unsafe fn bind(_: &Launch<'_>, _: usize) -> DriverResult<Bound> {
    refuse()
}

impl Bound {
    pub(crate) unsafe fn run(&self) -> DriverResult {
        match *self {}
    }
}
