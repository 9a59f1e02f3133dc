//! One device's OpenCL context, and what is made in it.

use std::ptr::{null, null_mut};

use anyaccel_core::driver::{DriverError, DriverResult, Failure};

use crate::api::*;
use crate::health::Health;
use crate::listing::Listed;

const ALIGNMENT: u32 = 128;

/// It lives as long as the process.
pub(crate) struct Context {
    pub(crate) api: Api,
    pub(crate) usm: Usm,
    pub(crate) device: Listed,
    pub(crate) raw: cl_context,
    pub(crate) health: Health,
}

impl Context {
    pub(crate) fn open(api: Api, device: Listed) -> DriverResult<&'static Self> {
        let lacking =
            || DriverError::new(Failure::Unavailable, "its platform lacks the functions for shared memory");
        let usm = Usm::load(&api, device.platform).ok_or_else(lacking)?;
        let properties = [CL_CONTEXT_PLATFORM, device.platform.0 as isize, 0];
        // SAFETY: the list ends in zero, and the device is that platform's.
        let raw =
            unsafe { create!(api, clCreateContext(properties.as_ptr(), 1, &device.id, None, null_mut())) }?;
        Ok(Box::leak(Box::new(Self { api, usm, device, raw, health: Health::default() })))
    }

    /// `properties` are pairs of a name and a value.
    pub(crate) fn create_queue(&self, properties: &[u64]) -> DriverResult<cl_command_queue> {
        let list = [properties, &[0]].concat();
        // SAFETY: the list ends in zero.
        let queue = unsafe {
            create!(self.api, clCreateCommandQueueWithProperties(self.raw, self.device.id, list.as_ptr()))
        }?;
        self.health.add_queue(queue);
        Ok(queue)
    }

    pub(crate) fn allocate(&self, bytes: usize) -> DriverResult<u64> {
        // SAFETY: the handles are ours.
        allocated(unsafe {
            create!(self.usm, clDeviceMemAllocINTEL(self.raw, self.device.id, null(), bytes, ALIGNMENT))
        })
    }

    pub(crate) fn allocate_pinned(&self, bytes: usize) -> DriverResult<u64> {
        // SAFETY: the context is ours.
        allocated(unsafe { create!(self.usm, clHostMemAllocINTEL(self.raw, null(), bytes, ALIGNMENT)) })
    }

    /// # Safety
    /// The address is that of one of this context's allocations, which no work uses.
    pub(crate) unsafe fn free(&self, address: u64) -> DriverResult {
        // SAFETY: passed on to the caller.
        unsafe { call!(self.usm, clMemFreeINTEL(self.raw, pointer(address))) }
    }
}

fn allocated(result: DriverResult<*mut std::ffi::c_void>) -> DriverResult<u64> {
    match result?.expose_provenance() {
        0 => Err(DriverError::new(Failure::OutOfMemory, "OpenCL gave no memory")),
        address => Ok(address as u64),
    }
}
