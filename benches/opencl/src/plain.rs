//! The peer: OpenCL's own calls, with one queue, no events, and no flush before the wait.

use std::ffi::CStr;
use std::ptr::{null, null_mut};

use anyaccel_core::Settings;
use anyaccel_core::driver::{DriverError, DriverResult, Failure, Search};

use crate::api::*;

pub struct Plain {
    api: Api,
    usm: Usm,
    device: cl_device_id,
    context: cl_context,
    queue: cl_command_queue,
}

impl Plain {
    /// Opens the first device that has this name.
    pub fn open(name: &str, settings: &Settings) -> DriverResult<Self> {
        let missing = || DriverError::new(Failure::Unavailable, format!("no platform has {name:?}"));
        let search = Search::new("OPENCL", ["libOpenCL.so.1", "OpenCL.dll"]);
        // SAFETY: the library is OpenCL's loader, and each list has the room that its call is told of.
        unsafe {
            let api = search.load(settings, |library| Api::load(library)).0.ok_or_else(missing)?;
            let (mut platforms, mut count) = ([Handle::default(); 16], 0);
            call!(api, clGetPlatformIDs(16, platforms.as_mut_ptr(), &mut count))?;
            for platform in platforms.into_iter().take(count as usize) {
                let mut device = Handle::default();
                (api.clGetDeviceIDs)(platform, CL_DEVICE_TYPE_ALL, 1, &mut device, null_mut());
                if text(|size, value, len| (api.clGetDeviceInfo)(device, CL_DEVICE_NAME, size, value, len))
                    == name
                {
                    let context = create!(api, clCreateContext(null(), 1, &device, None, null_mut()))?;
                    let queue = create!(api, clCreateCommandQueueWithProperties(context, device, null()))?;
                    return Ok(Self {
                        api,
                        usm: Usm::load(&api, platform).ok_or_else(missing)?,
                        device,
                        context,
                        queue,
                    });
                }
            }
        }
        Err(missing())
    }

    /// Device memory, or pinned memory, that is never freed.
    pub fn allocate(&self, bytes: usize, is_pinned: bool) -> DriverResult<u64> {
        // SAFETY: the handles are ours.
        let address = unsafe {
            match is_pinned {
                true => create!(self.usm, clHostMemAllocINTEL(self.context, null(), bytes, 128)),
                false => {
                    create!(self.usm, clDeviceMemAllocINTEL(self.context, self.device, null(), bytes, 128))
                }
            }
        };
        Ok(address?.expose_provenance() as u64)
    }

    /// # Safety
    /// The module must be valid.
    pub unsafe fn kernel(&self, spirv: &[u8], name: &CStr) -> DriverResult<cl_kernel> {
        // SAFETY: passed on to the caller.
        unsafe {
            let program =
                create!(self.api, clCreateProgramWithIL(self.context, spirv.as_ptr().cast(), spirv.len()))?;
            call!(self.api, clBuildProgram(program, 0, null(), null(), None, null_mut()))?;
            create!(self.api, clCreateKernel(program, name.as_ptr()))
        }
    }

    /// # Safety
    /// The kernel must take these two arguments, and stay within the memory with one block of `threads`.
    pub unsafe fn launch(&self, kernel: cl_kernel, threads: usize, data: u64, value: f32) -> DriverResult {
        // SAFETY: passed on to the caller.
        unsafe {
            call!(self.usm, clSetKernelArgMemPointerINTEL(kernel, 0, pointer(data)))?;
            call!(self.api, clSetKernelArg(kernel, 1, 4, (&raw const value).cast()))?;
            call!(
                self.api,
                clEnqueueNDRangeKernel(
                    self.queue,
                    kernel,
                    1,
                    null(),
                    &threads,
                    &threads,
                    0,
                    null(),
                    null_mut()
                )
            )
        }
    }

    /// Copies and waits.
    ///
    /// # Safety
    /// Both ranges must be valid.
    pub unsafe fn copy(&self, dst: u64, src: u64, bytes: usize) -> DriverResult {
        // SAFETY: passed on to the caller.
        unsafe {
            call!(
                self.usm,
                clEnqueueMemcpyINTEL(self.queue, 0, pointer(dst), pointer(src), bytes, 0, null(), null_mut())
            )
        }?;
        self.finish()
    }

    pub fn finish(&self) -> DriverResult {
        // SAFETY: the queue is ours.
        unsafe { call!(self.api, clFinish(self.queue)) }
    }
}
