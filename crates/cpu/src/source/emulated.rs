//! The emulator's modules and kernels as raw handles.

use std::path::Path;

use anyaccel_core::driver::{Compiler, DriverError, DriverResult, Failure, Launch, RawFunction, RawModule};
use anyaccel_emulator::{Call, HostCompiler, Kernel, Module, Shape};

pub(crate) fn compiler(chosen: Option<&Path>, warp_size: u32) -> DriverResult<Box<dyn Compiler>> {
    Ok(Box::new(HostCompiler::find(chosen, warp_size)?))
}

/// The handle points to the module's kernels, which are never freed.
pub(crate) fn load(image: &[u8]) -> DriverResult<RawModule> {
    Ok(RawModule::from_ptr(Box::into_raw(Box::<Vec<Kernel>>::new(Module::read(image)?.kernels().collect()))))
}

/// Also gives the most threads in a block.
///
/// # Safety
/// `module` came from [`load`].
pub(crate) unsafe fn function(module: RawModule, name: &str) -> DriverResult<(RawFunction, u32)> {
    // SAFETY: passed on to the caller.
    let kernel = unsafe { &*module.as_ptr::<Vec<Kernel>>() }.iter().find(|kernel| kernel.symbol() == name);
    let kernel = kernel
        .ok_or_else(|| DriverError::new(Failure::NoKernel, format!("the code has no kernel {name:?}")))?;
    Ok((RawFunction::from_ptr(std::ptr::from_ref(kernel).cast_mut()), kernel.most_threads()))
}

/// # Safety
/// `function` came from [`function`].
pub(crate) unsafe fn parameter_sizes(function: RawFunction) -> Vec<usize> {
    // SAFETY: passed on to the caller.
    unsafe { *function.as_ptr::<Kernel>() }
        .parameters()
        .iter()
        .map(|parameter| parameter.size as usize)
        .collect()
}

/// A launch with a copy of its arguments.
pub(crate) struct Bound {
    call: Call,
    cores: usize,
    name: String,
}

/// # Safety
/// The launch's function came from [`function`], and its module's code may be run.
pub(crate) unsafe fn bind(launch: &Launch<'_>, cores: usize) -> DriverResult<Bound> {
    let shape = Shape { blocks: launch.blocks, threads: launch.threads, cooperative: launch.cooperative };
    let arguments = launch.arguments().map(|argument| argument.bytes.to_vec()).collect();
    // SAFETY: passed on to the caller.
    let call = unsafe { (*launch.function.as_ptr::<Kernel>()).bind(shape, arguments) }?;
    Ok(Bound { call, cores, name: launch.name().into() })
}

impl Bound {
    /// # Safety
    /// It must run at its place in its stream.
    pub(crate) unsafe fn run(&self) -> DriverResult {
        // SAFETY: core has checked the arguments' sizes, and whoever launched the kernel vouched for the rest.
        unsafe { self.call.run(self.cores) }
            .map_err(|cause| DriverError::new(Failure::Fatal, format!("kernel {:?} met {cause}", self.name)))
    }
}
