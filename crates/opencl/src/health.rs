//! Device faults. OpenCL has no trap: a kernel that fails writes why into host memory, and the device runs on.
//!
//! Core takes a fault to mean that no copy touches the host's memory any more. So before one is reported, the device
//! takes no more work, and all that is queued is let go and waited for.

use std::ffi::CStr;
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use anyaccel_core::driver::{DriverError, DriverResult, Failure};
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

use crate::api::*;
use crate::context::Context;
use crate::event::UserEvent;
use crate::queue::Queue;

/// `report_len` in `opencl.h`.
const REPORT_LEN: usize = 1024;

#[derive(Default)]
pub(crate) struct Health {
    /// The address of the `Report` in `opencl.h`, and its text.
    report: OnceLock<(u64, &'static [AtomicU8])>,
    /// A fault that the host has found.
    cause: OnceLock<String>,
    /// Work is queued under the read lock. The fault is here once the queues have been drained.
    fault: RwLock<Option<DriverError>>,
    queues: Mutex<Vec<cl_command_queue>>,
    user_events: Mutex<Vec<Weak<UserEvent>>>,
}

impl Health {
    pub(crate) fn add_queue(&self, queue: cl_command_queue) {
        self.queues.lock().push(queue);
    }

    /// Call it under [`Context::admit`].
    pub(crate) fn add_user_event(&self, event: &Arc<UserEvent>) {
        let mut events = self.user_events.lock();
        if events.len() == events.capacity() {
            events.retain(|event| event.strong_count() > 0);
        }
        events.push(Arc::downgrade(event));
    }

    /// Where kernels report a fault.
    pub(crate) fn report_address(&self) -> u64 {
        self.report.get().map_or(0, |report| report.0)
    }

    /// Notes a fault for the next call to report. It does not block, so a runtime's callback may call it.
    pub(crate) fn raise(&self, cause: impl ToString) {
        self.cause.get_or_init(|| cause.to_string());
    }

    #[inline]
    pub(crate) fn has_failed(&self) -> bool {
        self.cause.get().is_some()
            || self.report.get().is_some_and(|(_, text)| text[0].load(Ordering::Acquire) != 0)
    }
}

impl Context {
    /// Gives kernels their place to report a fault, before any is loaded.
    pub(crate) fn prepare_report(&self, queue: &Queue) -> DriverResult {
        let (report, text) = (self.allocate(16)?, self.allocate_pinned(REPORT_LEN)?);
        // SAFETY: both allocations are new, large enough and never freed.
        let zeroed = unsafe {
            queue.upload(report, bytemuck::bytes_of(&[0, text]))?;
            pointer(text).write_bytes(0, REPORT_LEN);
            std::slice::from_raw_parts(pointer(text).cast(), REPORT_LEN)
        };
        self.health.report.get_or_init(|| (report, zeroed));
        queue.marker()?.wait()
    }

    #[inline]
    pub(crate) fn check(&self) -> DriverResult {
        if self.health.has_failed() { Err(self.drain()) } else { Ok(()) }
    }

    /// Lets the caller queue work, without blocking, while it holds the result.
    #[inline]
    pub(crate) fn admit(&self) -> DriverResult<RwLockReadGuard<'_, Option<DriverError>>> {
        self.check()?;
        let fault = self.health.fault.read();
        fault.clone().map_or(Ok(fault), Err)
    }

    /// Makes an error the device's fault.
    #[cold]
    pub(crate) fn fail(&self, cause: impl ToString) -> DriverError {
        self.health.raise(cause);
        self.drain()
    }

    #[cold]
    fn drain(&self) -> DriverError {
        let mut fault = self.health.fault.write();
        let drain = || {
            let user_events = std::mem::take(&mut *self.health.user_events.lock());
            user_events.iter().filter_map(Weak::upgrade).for_each(|event| event.complete());
            for queue in self.health.queues.lock().clone() {
                // SAFETY: queues are never released. One that fails runs nothing any more either.
                _ = unsafe { call!(self.api, clFinish(queue)) };
            }
            let text = self.health.report.get().map_or(&[][..], |report| report.1);
            let text: Vec<u8> = text.iter().map(|byte| byte.load(Ordering::Acquire)).collect();
            let cause = match CStr::from_bytes_until_nul(&text).unwrap_or_default().to_string_lossy() {
                said if said.is_empty() => self.health.cause.get().cloned().unwrap_or_default(),
                said => format!("a kernel met {said}"),
            };
            DriverError::new(Failure::Fatal, cause)
        };
        fault.get_or_insert_with(drain).clone()
    }
}
