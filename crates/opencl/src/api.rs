//! The part of OpenCL that we call, under the names of Khronos's headers. `scripts/ci/opencl_declarations.py` compares
//! this file with those.
#![allow(non_camel_case_types, non_snake_case)]

use std::ffi::{CStr, c_char, c_void};

use anyaccel_core::driver::{DriverError, DriverResult, Failure};
use anyaccel_core::function_table;
use bytemuck::Pod;

/// Any of OpenCL's objects. All may be used from any thread.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub(crate) struct Handle(pub(crate) usize);

pub(crate) type cl_platform_id = Handle;
pub(crate) type cl_device_id = Handle;
pub(crate) type cl_context = Handle;
pub(crate) type cl_command_queue = Handle;
pub(crate) type cl_program = Handle;
pub(crate) type cl_kernel = Handle;
pub(crate) type cl_event = Handle;
type EventCallback = unsafe extern "C" fn(cl_event, i32, *mut c_void);
type ContextCallback = Option<unsafe extern "C" fn(*const c_char, *const c_void, usize, *mut c_void)>;
type ProgramCallback = Option<unsafe extern "C" fn(cl_program, *mut c_void)>;

pub(crate) const CL_COMPLETE: i32 = 0;
pub(crate) const CL_MEM_OBJECT_ALLOCATION_FAILURE: i32 = -4;
pub(crate) const CL_OUT_OF_RESOURCES: i32 = -5;
pub(crate) const CL_OUT_OF_HOST_MEMORY: i32 = -6;
pub(crate) const CL_INVALID_BUFFER_SIZE: i32 = -61;

pub(crate) const CL_DEVICE_TYPE_CPU: u64 = 1 << 1;
pub(crate) const CL_DEVICE_TYPE_ALL: u64 = 0xffff_ffff;
pub(crate) const CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT: u64 = 1 << 7;
pub(crate) const CL_CONTEXT_PLATFORM: isize = 0x1084;
pub(crate) const CL_QUEUE_PROPERTIES: u64 = 0x1093;
pub(crate) const CL_QUEUE_PROFILING_ENABLE: u64 = 1 << 1;
pub(crate) const CL_QUEUE_PRIORITY_KHR: u64 = 0x1096;
pub(crate) const CL_QUEUE_PRIORITY_HIGH_KHR: u64 = 1 << 0;
pub(crate) const CL_QUEUE_PRIORITY_LOW_KHR: u64 = 1 << 2;

pub(crate) const CL_PLATFORM_NAME: u32 = 0x0902;
pub(crate) const CL_PLATFORM_EXTENSIONS: u32 = 0x0904;
pub(crate) const CL_DEVICE_TYPE: u32 = 0x1000;
pub(crate) const CL_DEVICE_VENDOR_ID: u32 = 0x1001;
pub(crate) const CL_DEVICE_MAX_COMPUTE_UNITS: u32 = 0x1002;
pub(crate) const CL_DEVICE_MAX_MEM_ALLOC_SIZE: u32 = 0x1010;
pub(crate) const CL_DEVICE_SINGLE_FP_CONFIG: u32 = 0x101b;
pub(crate) const CL_DEVICE_GLOBAL_MEM_CACHE_SIZE: u32 = 0x101e;
pub(crate) const CL_DEVICE_GLOBAL_MEM_SIZE: u32 = 0x101f;
pub(crate) const CL_DEVICE_LOCAL_MEM_SIZE: u32 = 0x1023;
pub(crate) const CL_DEVICE_NAME: u32 = 0x102b;
pub(crate) const CL_DRIVER_VERSION: u32 = 0x102d;
pub(crate) const CL_DEVICE_EXTENSIONS: u32 = 0x1030;
pub(crate) const CL_DEVICE_HOST_UNIFIED_MEMORY: u32 = 0x1035;
pub(crate) const CL_DEVICE_IL_VERSION: u32 = 0x105b;
pub(crate) const CL_DEVICE_UUID_KHR: u32 = 0x106a;
pub(crate) const CL_DEVICE_PCI_BUS_INFO_KHR: u32 = 0x410f;
pub(crate) const CL_PROGRAM_BINARY_SIZES: u32 = 0x1165;
pub(crate) const CL_PROGRAM_BINARIES: u32 = 0x1166;
pub(crate) const CL_PROGRAM_BUILD_LOG: u32 = 0x1183;
pub(crate) const CL_KERNEL_WORK_GROUP_SIZE: u32 = 0x11b0;
pub(crate) const CL_KERNEL_LOCAL_MEM_SIZE: u32 = 0x11b2;
pub(crate) const CL_EVENT_COMMAND_EXECUTION_STATUS: u32 = 0x11d3;
pub(crate) const CL_PROFILING_COMMAND_END: u32 = 0x1283;
pub(crate) const CL_KERNEL_EXEC_INFO_INDIRECT_HOST_ACCESS_INTEL: u32 = 0x4200;
pub(crate) const CL_KERNEL_EXEC_INFO_INDIRECT_DEVICE_ACCESS_INTEL: u32 = 0x4201;

function_table! {
    /// The loader's functions.
    pub(crate) struct Api {
        required {
            fn clGetPlatformIDs(u32, *mut cl_platform_id, *mut u32) -> i32;
            fn clGetPlatformInfo(cl_platform_id, u32, usize, *mut c_void, *mut usize) -> i32;
            fn clGetDeviceIDs(cl_platform_id, u64, u32, *mut cl_device_id, *mut u32) -> i32;
            fn clGetDeviceInfo(cl_device_id, u32, usize, *mut c_void, *mut usize) -> i32;
            fn clGetExtensionFunctionAddressForPlatform(cl_platform_id, *const c_char) -> *mut c_void;
            fn clCreateContext(*const isize, u32, *const cl_device_id, ContextCallback, *mut c_void, *mut i32) -> cl_context;

            fn clCreateCommandQueueWithProperties(cl_context, cl_device_id, *const u64, *mut i32) -> cl_command_queue;
            fn clFlush(cl_command_queue) -> i32;
            fn clFinish(cl_command_queue) -> i32;
            fn clEnqueueMarkerWithWaitList(cl_command_queue, u32, *const cl_event, *mut cl_event) -> i32;
            fn clEnqueueBarrierWithWaitList(cl_command_queue, u32, *const cl_event, *mut cl_event) -> i32;
            fn clCreateUserEvent(cl_context, *mut i32) -> cl_event;
            fn clSetUserEventStatus(cl_event, i32) -> i32;
            fn clSetEventCallback(cl_event, i32, EventCallback, *mut c_void) -> i32;
            fn clWaitForEvents(u32, *const cl_event) -> i32;
            fn clGetEventInfo(cl_event, u32, usize, *mut c_void, *mut usize) -> i32;
            fn clGetEventProfilingInfo(cl_event, u32, usize, *mut c_void, *mut usize) -> i32;
            fn clReleaseEvent(cl_event) -> i32;

            fn clCreateProgramWithIL(cl_context, *const c_void, usize, *mut i32) -> cl_program;
            fn clCreateProgramWithSource(cl_context, u32, *mut *const c_char, *const usize, *mut i32) -> cl_program;
            fn clCreateProgramWithBinary(cl_context, u32, *const cl_device_id, *const usize, *mut *const u8, *mut i32, *mut i32) -> cl_program;
            fn clBuildProgram(cl_program, u32, *const cl_device_id, *const c_char, ProgramCallback, *mut c_void) -> i32;
            fn clGetProgramInfo(cl_program, u32, usize, *mut c_void, *mut usize) -> i32;
            fn clGetProgramBuildInfo(cl_program, cl_device_id, u32, usize, *mut c_void, *mut usize) -> i32;
            fn clReleaseProgram(cl_program) -> i32;
            fn clCreateKernel(cl_program, *const c_char, *mut i32) -> cl_kernel;
            fn clGetKernelWorkGroupInfo(cl_kernel, cl_device_id, u32, usize, *mut c_void, *mut usize) -> i32;
            fn clSetKernelExecInfo(cl_kernel, u32, usize, *const c_void) -> i32;
            fn clSetKernelArg(cl_kernel, u32, usize, *const c_void) -> i32;
            fn clEnqueueNDRangeKernel(cl_command_queue, cl_kernel, u32, *const usize, *const usize, *const usize, u32, *const cl_event, *mut cl_event) -> i32;
            fn clReleaseKernel(cl_kernel) -> i32;
        }
    }
}

/// Declares the table of an extension, whose functions differ by platform.
macro_rules! extension_table {
    ($(#[$doc:meta])* $table:ident { $(fn $name:ident($($input:ty),*) -> $output:ty;)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy)]
        pub(crate) struct $table {
            $(pub(crate) $name: unsafe extern "C" fn($($input),*) -> $output,)*
        }

        impl $table {
            pub(crate) fn load(api: &Api, platform: cl_platform_id) -> Option<Self> {
                Some(Self {
                    // SAFETY: the name ends in a zero, and the address is null or that of a function of this type.
                    $($name: unsafe {
                        let name = concat!(stringify!($name), "\0").as_ptr().cast();
                        let address = (api.clGetExtensionFunctionAddressForPlatform)(platform, name);
                        std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn($($input),*) -> $output>>(address)?
                    },)*
                })
            }
        }
    };
}

extension_table! {
    /// Intel's unified shared memory, whose allocations have addresses as CUDA's have.
    Usm {
        fn clDeviceMemAllocINTEL(cl_context, cl_device_id, *const u64, usize, u32, *mut i32) -> *mut c_void;
        fn clHostMemAllocINTEL(cl_context, *const u64, usize, u32, *mut i32) -> *mut c_void;
        fn clMemFreeINTEL(cl_context, *mut c_void) -> i32;
        fn clSetKernelArgMemPointerINTEL(cl_kernel, u32, *const c_void) -> i32;
        fn clEnqueueMemcpyINTEL(cl_command_queue, u32, *mut c_void, *const c_void, usize, u32, *const cl_event, *mut cl_event) -> i32;
        fn clEnqueueMemFillINTEL(cl_command_queue, *mut c_void, *const c_void, usize, usize, u32, *const cl_event, *mut cl_event) -> i32;
    }
}

#[inline]
pub(crate) fn check(function: &str, status: i32) -> DriverResult {
    if status == 0 { Ok(()) } else { Err(failure(function, status)) }
}

#[cold]
fn failure(function: &str, status: i32) -> DriverError {
    let (is_memory, name) = match status {
        CL_MEM_OBJECT_ALLOCATION_FAILURE => (true, " (CL_MEM_OBJECT_ALLOCATION_FAILURE)"),
        CL_OUT_OF_RESOURCES => (true, " (CL_OUT_OF_RESOURCES)"),
        CL_OUT_OF_HOST_MEMORY => (true, " (CL_OUT_OF_HOST_MEMORY)"),
        CL_INVALID_BUFFER_SIZE => (true, " (CL_INVALID_BUFFER_SIZE)"),
        _ => (false, ""),
    };
    let failure = if is_memory { Failure::OutOfMemory } else { Failure::Call };
    DriverError::new(failure, format!("{function} failed with OpenCL's status {status}{name}"))
}

/// Calls a function that returns its status.
macro_rules! call {
    ($table:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $crate::api::check(stringify!($function), ($table.$function)($($argument),*))
    };
}

/// Calls a function that returns what it has made, and takes a place for its status last.
macro_rules! create {
    ($table:expr, $function:ident($($argument:expr),* $(,)?)) => {{
        let mut status = 0;
        let made = ($table.$function)($($argument,)* &mut status);
        $crate::api::check(stringify!($function), status).map(|()| made)
    }};
}

pub(crate) use {call, create};

/// What one of the `clGet…Info` functions gives. `ask` passes its last three arguments on.
pub(crate) fn info<T: Pod>(
    ask: impl FnOnce(usize, *mut c_void, *mut usize) -> DriverResult,
) -> DriverResult<T> {
    let mut value = T::zeroed();
    ask(size_of::<T>(), (&raw mut value).cast(), std::ptr::null_mut()).map(|()| value)
}

/// The same for text, which is empty if the runtime has none.
pub(crate) fn text(ask: impl Fn(usize, *mut c_void, *mut usize) -> i32) -> String {
    let mut len = 0;
    ask(0, std::ptr::null_mut(), &mut len);
    let mut bytes = vec![0u8; len + 1];
    ask(len, bytes.as_mut_ptr().cast(), std::ptr::null_mut());
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().trim().into()
}

pub(crate) fn pointer(address: u64) -> *mut c_void {
    std::ptr::with_exposed_provenance_mut(address as usize)
}
