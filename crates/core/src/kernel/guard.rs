//! Finding a GPU kernel's writes just outside a buffer, under `ANYACCEL_SANITIZE`.
//!
//! The guards of each buffer that a launch may write are filled before it and checked after it, all on the device.
//! So the host does not wait, and a graph checks each replay.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use parking_lot::Mutex;

use super::Program;
use super::code::Code;
use super::module::Loader;
use crate::Result;
use crate::driver::{DriverResult, Launch, Param, RawFunction, RawStream};
use crate::memory::GUARD_BYTES;
use crate::order::{Access, Extent};

const KERNEL: &str = "anyaccel_check_guard";
const PATTERN: u8 = 0xa5;

/// A guard that a launch may reach.
pub(super) struct Guard<'a> {
    argument: usize,
    side: &'static str,
    address: u64,
    /// That of filling it.
    pub access: Access<'a>,
}

impl<'a> Guard<'a> {
    /// Those that an argument reaches up to, if it is written.
    pub fn beside(access: Access<'a>, argument: usize) -> Vec<Self> {
        let Some((allocation, extent)) = access.target().filter(|_| access.writes()) else {
            return Vec::new();
        };
        let (all, contents, mut guards) = (allocation.extent, allocation.contents(), Vec::new());
        for (side, is_reached, start, end) in [
            ("before the start", extent.start == contents.start, all.start, contents.start),
            ("past the end", extent.end == contents.end, contents.end, all.end),
        ] {
            if is_reached && start < end {
                let access = Access::Replace(allocation, Extent { start, end });
                guards.push(Self { argument, side, address: start, access });
            }
        }
        guards
    }
}

/// One device's checker.
pub(super) struct Guards {
    function: RawFunction,
    code: Arc<Code>,
    /// In pinned memory, which the host can read after a fault: the number of the check that has failed, from 1.
    failed: &'static AtomicU32,
    /// What each check's failure means.
    checks: Mutex<Vec<String>>,
}

impl Guards {
    /// `None` where the CPU or a tool checks each access.
    pub fn of(loader: Loader) -> Result<Option<&'static Self>> {
        let Loader { open, kernels } = loader;
        if !open.settings.sanitize || kernels.runs_host_bodies() || open.traits.is_under_memory_checker {
            return Ok(None);
        }
        let load = || {
            let (function, code) = loader.find(&Program::source(include_str!("guard.cu")), KERNEL)?;
            let word = open.call(|driver| driver.allocate_pinned(size_of::<u32>()))?.cast::<u32>();
            // SAFETY: pinned memory is aligned, and this word is never freed.
            let failed = unsafe {
                word.write(0);
                AtomicU32::from_ptr(word)
            };
            Ok(Self { function: function.raw, code, failed, checks: Mutex::default() })
        };
        open.programs.guards.get_or_try(load).map(Some)
    }

    /// Queues a launch and the checks of `guards`.
    ///
    /// # Safety
    /// As for the driver's launch, and the guards are ordered as written by it.
    pub unsafe fn launch(
        &self,
        stream: RawStream,
        launch: &Launch<'_>,
        guards: &[Guard<'_>],
    ) -> DriverResult {
        let Loader { open, kernels } = self.code.loader;
        for &Guard { address, .. } in guards {
            // SAFETY: passed on to the caller.
            unsafe { open.driver.fill(stream, address, &[PATTERN], GUARD_BYTES) }?;
        }
        // SAFETY: passed on to the caller.
        unsafe { kernels.launch(stream, launch) }?;
        for &Guard { argument, side, address, .. } in guards {
            let failure = format!("kernel {:?} wrote {side} of argument {}", launch.name, argument + 1);
            let addresses = [address, self.failed.as_ptr().expose_provenance() as u64];
            let numbers = [self.number(failure), GUARD_BYTES as u32, PATTERN.into()];
            let pointers = addresses.iter().map(|address| (std::ptr::from_ref(address).cast::<c_void>(), 8));
            let arguments =
                pointers.chain(numbers.iter().map(|number| (std::ptr::from_ref(number).cast(), 4)));
            let (values, params): (Vec<_>, Vec<_>) = arguments
                .map(|(value, size)| (value.cast_mut(), Param { size, len: 0, is_buffer: size == 8 }))
                .unzip();
            let check = Launch {
                function: self.function,
                blocks: [1; 3],
                threads: [128, 1, 1],
                shared_bytes: 0,
                cooperative: false,
                values: &values,
                params: &params,
                name: KERNEL,
                body: None,
                buffers: &[],
            };
            // SAFETY: the kernel takes these, and reads only the guard.
            unsafe { kernels.launch(stream, &check) }?;
        }
        Ok(())
    }

    fn number(&self, failure: String) -> u32 {
        let mut checks = self.checks.lock();
        let known = checks.iter().position(|known| *known == failure);
        let index = known.unwrap_or_else(|| {
            checks.push(failure);
            checks.len() - 1
        });
        index as u32 + 1
    }

    /// Why a check has stopped the device, if one has.
    pub fn failure(&self) -> Option<String> {
        let index = (self.failed.load(Ordering::Acquire) as usize).checked_sub(1)?;
        self.checks.lock().get(index).cloned()
    }
}
