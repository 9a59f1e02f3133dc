//! OpenCL's programs and kernels, released when they are dropped.

use std::ffi::CString;
use std::ptr::{null, null_mut};

use anyaccel_core::driver::{DriverError, DriverResult, Failure, compile_error};
use bytemuck::Pod;

use crate::api::*;
use crate::context::Context;
use crate::event::NONE;
use crate::queue::Queue;

/// A program that is built for its context's device.
pub(crate) struct Program {
    context: &'static Context,
    raw: cl_program,
}

impl Program {
    /// # Safety
    /// The module must be valid.
    pub(crate) unsafe fn from_spirv(context: &'static Context, words: &[u32]) -> DriverResult<Self> {
        let (code, len) = (words.as_ptr().cast(), size_of_val(words));
        // SAFETY: passed on to the caller.
        Self::build(context, unsafe { create!(context.api, clCreateProgramWithIL(context.raw, code, len)) }?)
    }

    /// # Safety
    /// It must have come from [`binary`](Self::binary).
    pub(crate) unsafe fn from_binary(context: &'static Context, binary: &[u8]) -> DriverResult<Self> {
        let (mut code, len, device) = (binary.as_ptr(), binary.len(), &context.device.id);
        // SAFETY: passed on to the caller.
        let raw = unsafe {
            create!(
                context.api,
                clCreateProgramWithBinary(context.raw, 1, device, &len, &mut code, null_mut())
            )
        };
        Self::build(context, raw?)
    }

    pub(crate) fn from_opencl_c(context: &'static Context, source: &str) -> DriverResult<Self> {
        let (mut text, len) = (source.as_ptr().cast(), source.len());
        // SAFETY: the text has this length.
        Self::build(context, unsafe {
            create!(context.api, clCreateProgramWithSource(context.raw, 1, &mut text, &len))
        }?)
    }

    fn build(context: &'static Context, raw: cl_program) -> DriverResult<Self> {
        let (program, api, device) = (Self { context, raw }, &context.api, &context.device);
        // Without the first, Intel's runtime cannot link atomics on generic pointers. The second is CUDA's default.
        let options =
            match device.ask::<u64>(api, CL_DEVICE_SINGLE_FP_CONFIG) & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT {
                0 => c"-cl-std=CL3.0",
                _ => c"-cl-std=CL3.0 -cl-fp32-correctly-rounded-divide-sqrt",
            };
        // SAFETY: the handles are ours, and `text` gives a buffer with its size.
        unsafe {
            let Err(cause) = call!(api, clBuildProgram(raw, 0, null(), options.as_ptr(), None, null_mut()))
            else {
                return Ok(program);
            };
            let log = text(|size, value, len| {
                (api.clGetProgramBuildInfo)(raw, device.id, CL_PROGRAM_BUILD_LOG, size, value, len)
            });
            Err(compile_error(format!("{} refused the code: {cause}\n{log}", device.runtime).as_bytes()))
        }
    }

    /// The runtime's own form of it, which needs no second compilation.
    pub(crate) fn binary(&self) -> DriverResult<Vec<u8>> {
        let (api, raw) = (&self.context.api, self.raw);
        // SAFETY: the program has one device, and so one binary, for which there is room.
        unsafe {
            let len = info(|size, value, len| {
                call!(api, clGetProgramInfo(raw, CL_PROGRAM_BINARY_SIZES, size, value, len))
            })?;
            let mut binary = vec![0u8; len];
            let mut place = binary.as_mut_ptr();
            let places = (&raw mut place).cast();
            call!(api, clGetProgramInfo(raw, CL_PROGRAM_BINARIES, size_of::<usize>(), places, null_mut()))
                .map(|()| binary)
        }
    }

    pub(crate) fn kernel(&self, symbol: &str) -> DriverResult<Kernel> {
        let context = self.context;
        let symbol =
            CString::new(symbol).map_err(|cause| DriverError::new(Failure::NoKernel, cause.to_string()))?;
        // SAFETY: the program is ours.
        let raw = unsafe { create!(context.api, clCreateKernel(self.raw, symbol.as_ptr())) }?;
        let kernel = Kernel { context, raw };
        // Addresses also come within structs and as numbers.
        for kind in
            [CL_KERNEL_EXEC_INFO_INDIRECT_HOST_ACCESS_INTEL, CL_KERNEL_EXEC_INFO_INDIRECT_DEVICE_ACCESS_INTEL]
        {
            // SAFETY: the value is a `cl_bool`.
            unsafe {
                call!(context.api, clSetKernelExecInfo(kernel.raw, kind, 4, std::ptr::from_ref(&1u32).cast()))
            }?;
        }
        Ok(kernel)
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is ours. Its kernels have references of their own.
        _ = unsafe { call!(self.context.api, clReleaseProgram(self.raw)) };
    }
}

/// A kernel holds the arguments of its next launch, so setting them needs `&mut`.
pub(crate) struct Kernel {
    context: &'static Context,
    raw: cl_kernel,
}

impl Kernel {
    pub(crate) fn ask<T: Pod>(&self, what: u32) -> DriverResult<T> {
        let Self { context, raw } = *self;
        // SAFETY: the handles are ours, and `info` gives a buffer with its size.
        info(|size, value, len| unsafe {
            call!(context.api, clGetKernelWorkGroupInfo(raw, context.device.id, what, size, value, len))
        })
    }

    pub(crate) fn set_value(&mut self, index: u32, bytes: &[u8]) -> DriverResult {
        // SAFETY: the runtime copies the bytes.
        unsafe {
            call!(self.context.api, clSetKernelArg(self.raw, index, bytes.len(), bytes.as_ptr().cast()))
        }
    }

    pub(crate) fn set_pointer(&mut self, index: u32, address: u64) -> DriverResult {
        // SAFETY: the runtime does not follow the address.
        unsafe { call!(self.context.usm, clSetKernelArgMemPointerINTEL(self.raw, index, pointer(address))) }
    }

    pub(crate) fn set_shared(&mut self, index: u32, bytes: usize) -> DriverResult {
        // SAFETY: shared memory has no value.
        unsafe { call!(self.context.api, clSetKernelArg(self.raw, index, bytes, null())) }
    }

    /// # Safety
    /// With this grid and its arguments, the kernel must stay within memory that is allocated until it has run.
    pub(crate) unsafe fn enqueue(
        &mut self,
        queue: &Queue,
        blocks: [u32; 3],
        threads: [u32; 3],
    ) -> DriverResult {
        let local = threads.map(|size| size as usize);
        let global = [0, 1, 2].map(|axis| blocks[axis] as usize * local[axis]);
        let (api, global, local) = (&self.context.api, global.as_ptr(), local.as_ptr());
        // SAFETY: passed on to the caller.
        queue.enqueue(|queue| unsafe {
            call!(api, clEnqueueNDRangeKernel(queue, self.raw, 3, null(), global, local, 0, NONE, null_mut()))
        })
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        // SAFETY: the kernel is ours. Its queued launches have references of their own.
        _ = unsafe { call!(self.context.api, clReleaseKernel(self.raw)) };
    }
}
