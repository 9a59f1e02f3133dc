//! Kernels: a Rust body, or else GPU source that the machine's C++ compiler has built.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyaccel_core::Settings;
use anyaccel_core::driver::{
    Compiler, DeviceTraits, DriverError, DriverResult, Failure, KernelDriver, Launch, LaunchLimits,
    RawFunction, RawModule, RawStream,
};
use anyaccel_emulator::{Call, HostCompiler, Kernel, SHARED_BYTES, Shape};

use crate::device::threads;
use crate::queue::Queue;
use crate::work::Work;

pub(crate) struct Kernels {
    cores: usize,
    warp_size: u32,
    chosen_compiler: Option<PathBuf>,
    compiler: OnceLock<HostCompiler>,
}

impl Kernels {
    pub(crate) fn new(settings: &Settings) -> Self {
        let cores = threads(settings);
        let chosen_compiler = settings.cpu_compiler.clone();
        Self { cores, warp_size: settings.cpu_warp_size, chosen_compiler, compiler: OnceLock::new() }
    }

    pub(crate) fn describe(&self, traits: &mut DeviceTraits) {
        (traits.processors, traits.warp_size) = (self.cores, self.warp_size as usize);
        (traits.shared_bytes, traits.cache_bytes) = (SHARED_BYTES as usize, cache_bytes());
        traits.cooperative_launch = true;
    }
}

// SAFETY: a launch is a job of its stream, with a copy of its arguments. A module is a boxed list of the emulator's
// kernels, and a function points to one of them.
unsafe impl KernelDriver for Kernels {
    fn runs_host_bodies(&self) -> bool {
        true
    }

    fn compiler(&self) -> DriverResult<&dyn Compiler> {
        if let Some(compiler) = self.compiler.get() {
            return Ok(compiler);
        }
        let found = HostCompiler::find(self.chosen_compiler.as_deref(), self.warp_size)?;
        Ok(self.compiler.get_or_init(|| found))
    }

    unsafe fn load_module(&self, image: &[u8]) -> DriverResult<RawModule> {
        let foreign = || DriverError::new(Failure::Call, "the code was not compiled for the CPU");
        Ok(RawModule::from_ptr(Box::into_raw(Box::new(Kernel::read_all(image).ok_or_else(foreign)?))))
    }

    unsafe fn unload_module(&self, module: RawModule) -> DriverResult {
        // SAFETY: the caller vouches for the module, and is done with it.
        drop(unsafe { Box::from_raw(module.as_ptr::<Vec<Kernel>>()) });
        Ok(())
    }

    unsafe fn function(&self, module: RawModule, name: &str) -> DriverResult<(RawFunction, LaunchLimits)> {
        // SAFETY: the caller vouches for the module.
        let kernel = unsafe { &*module.as_ptr::<Vec<Kernel>>() }.iter().find(|kernel| kernel.symbol == name);
        let missing = || DriverError::new(Failure::NoKernel, format!("the code has no kernel {name:?}"));
        let kernel = kernel.ok_or_else(missing)?;
        // A grid that no GPU would take is refused here too.
        let mut limits = LaunchLimits::default();
        (limits.threads_per_block, limits.shared_bytes) = (kernel.most_threads, SHARED_BYTES);
        Ok((RawFunction::from_ptr(std::ptr::from_ref(kernel).cast_mut()), limits))
    }

    unsafe fn parameter_sizes(&self, function: RawFunction) -> DriverResult<Option<Vec<usize>>> {
        // SAFETY: the caller vouches for the function.
        let kernel = unsafe { &*function.as_ptr::<Kernel>() };
        Ok(Some(kernel.parameters.iter().map(|parameter| parameter.size as usize).collect()))
    }

    /// A core runs one block at a time.
    unsafe fn occupancy(&self, _: RawFunction, _threads: u32, _shared_bytes: u32) -> DriverResult<u32> {
        Ok(1)
    }

    unsafe fn launch(&self, stream: RawStream, launch: &Launch<'_>) -> DriverResult {
        let work = match launch.host_body() {
            Some(body) => Work::Kernel(body),
            None => {
                let shape = Shape {
                    blocks: launch.blocks,
                    threads: launch.threads,
                    shared_bytes: launch.shared_bytes,
                    cooperative: launch.cooperative,
                };
                let arguments = launch.arguments().map(|argument| argument.bytes.to_vec()).collect();
                // SAFETY: the caller vouches for the function and its code.
                let call = unsafe { (*launch.function.as_ptr::<Kernel>()).bind(shape, arguments) }?;
                Work::Source(Box::new(Bound {
                    call: call.sanitized(launch.buffers),
                    cores: self.cores,
                    name: launch.name().into(),
                }))
            }
        };
        // SAFETY: the caller vouches for the stream and the buffers.
        unsafe { Queue::from_raw(stream).submit(work) }
    }
}

/// A launch with a copy of its arguments.
pub(crate) struct Bound {
    call: Call,
    cores: usize,
    name: String,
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

fn cache_bytes() -> usize {
    cfg_if::cfg_if! {
        if #[cfg(all(target_os = "linux", target_env = "gnu"))] {
            // SAFETY: `sysconf` has no preconditions.
            let sizes = [libc::_SC_LEVEL2_CACHE_SIZE, libc::_SC_LEVEL3_CACHE_SIZE].map(|name| unsafe { libc::sysconf(name) });
            usize::try_from(sizes[0].max(sizes[1])).unwrap_or(0)
        } else {
            0
        }
    }
}
