//! Loading and launching kernels.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use anyaccel_core::Settings;
use anyaccel_core::driver::{
    Compiled, Compiler, DeviceTraits, DriverError, DriverResult, Failure, KernelDriver, Launch, LaunchLimits,
    RawFunction, RawModule, RawStream, Source,
};
use parking_lot::Mutex;

use crate::api::*;
use crate::compiler::{Clang, SpirvCompiler};
use crate::context::Context;
use crate::program::{Kernel, Program};
use crate::queue::Queue;
use crate::spirv::{Abilities, Hidden, Image, KernelInfo};

/// The bytes of the `Board` in `opencl_warps.h`: its flags, and its words for each thread.
const BOARD_FLAGS: usize = 16;
const BOARD_WORDS: usize = 12;
/// The shared memory that the board and the runtime's padding may take from a block.
const OWN_SHARED_BYTES: usize = 13 << 10;
/// Ends an image in which the runtime's binary and its length follow the SPIR-V.
const WITH_BINARY: &[u8] = b"anyaccel built";

pub(crate) struct Kernels {
    pub(crate) context: &'static Context,
    pub(crate) abilities: Abilities,
    pub(crate) settings: Settings,
    compiler: OnceLock<DeviceCompiler>,
}

impl Kernels {
    pub(crate) fn new(queue: &'static Queue, settings: &Settings) -> DriverResult<Self> {
        let (context, subgroups) = (queue.context, crate::subgroups::are_warps(queue, settings));
        let is_pocl = context.device.runtime.starts_with("Portable Computing Language");
        let abilities = Abilities { f64: context.device.has("cl_khr_fp64"), subgroups, is_pocl };
        context.check()?;
        Ok(Self { context, abilities, settings: settings.clone(), compiler: OnceLock::new() })
    }

    pub(crate) fn describe(&self, traits: &mut DeviceTraits) {
        let Context { api, device, .. } = self.context;
        traits.processors = device.ask::<u32>(api, CL_DEVICE_MAX_COMPUTE_UNITS) as usize;
        traits.cache_bytes = device.ask::<u64>(api, CL_DEVICE_GLOBAL_MEM_CACHE_SIZE) as usize;
        (traits.warp_size, traits.shared_bytes) = (32, self.shared_bytes());
    }

    fn local_bytes(&self) -> usize {
        self.context.device.ask::<u64>(&self.context.api, CL_DEVICE_LOCAL_MEM_SIZE) as usize
    }

    /// No more than the largest GPU has, so that a runtime for the CPU refuses what they would.
    fn shared_bytes(&self) -> usize {
        self.local_bytes().saturating_sub(OWN_SHARED_BYTES).min(227 << 10)
    }

    /// # Safety
    /// The image must be valid SPIR-V, or have come from this device's compiler.
    pub(crate) unsafe fn load(&self, image: &[u8]) -> DriverResult<Module> {
        let (spirv, binary) = split(image).unwrap_or((image, &[]));
        let Image { words, kernels } = read(spirv, self.abilities)?;
        // SAFETY: passed on to the caller.
        let program = words.map(|words| unsafe {
            let built = (!binary.is_empty()).then(|| Program::from_binary(self.context, binary).ok());
            built.flatten().map_or_else(|| Program::from_spirv(self.context, &words), Ok)
        });
        Ok(Module { program: program.transpose()?, kernels, functions: Mutex::default() })
    }

    pub(crate) fn find(&self, module: &Module, symbol: &str) -> DriverResult<Arc<Function>> {
        let mut functions = module.functions.lock();
        if let Some(function) = functions.get(symbol) {
            return Ok(function.clone());
        }
        let (info, program) = match (module.kernels.get(symbol), &module.program) {
            (Some(Ok(info)), Some(program)) => (info.clone(), program),
            (Some(Err(needs)), _) => {
                return Err(DriverError::new(
                    Failure::Unsupported,
                    format!("the kernel {symbol:?}: it needs {needs}"),
                ));
            }
            _ => {
                return Err(DriverError::new(
                    Failure::NoKernel,
                    format!("the code has no kernel {symbol:?}"),
                ));
            }
        };
        let (kernel, mut limits) = (program.kernel(symbol)?, LaunchLimits::default());
        let most_threads = kernel.ask::<usize>(CL_KERNEL_WORK_GROUP_SIZE)?.min(1024) as u32;
        limits.threads_per_block = info.most_threads.map_or(most_threads, |bound| bound.min(most_threads));
        let mut own_bytes = kernel.ask::<u64>(CL_KERNEL_LOCAL_MEM_SIZE)? as usize;
        own_bytes +=
            info.hidden.iter().map(|&hidden| board_bytes(hidden, limits.threads_per_block)).sum::<usize>();
        let Some(left) = self.local_bytes().checked_sub(own_bytes) else {
            let what = format!(
                "the kernel {symbol:?}: it needs {own_bytes} bytes of shared memory, of {}",
                self.local_bytes()
            );
            return Err(DriverError::new(Failure::Unsupported, what));
        };
        limits.shared_bytes = left.min(self.shared_bytes()) as u32;
        let function = Arc::new(Function { kernel: Mutex::new(kernel), info, limits, own_bytes });
        Ok(functions.entry(symbol.into()).or_insert(function).clone())
    }
}

fn board_bytes(hidden: Hidden, threads: u32) -> usize {
    match hidden {
        Hidden::Board => BOARD_FLAGS,
        Hidden::BoardForWarps => BOARD_FLAGS + BOARD_WORDS * threads as usize,
        _ => 0,
    }
}

fn read(spirv: &[u8], abilities: Abilities) -> DriverResult<Image> {
    Image::read(spirv, abilities).map_err(|cause| DriverError::new(Failure::Call, cause))
}

fn split(image: &[u8]) -> Option<(&[u8], &[u8])> {
    let (both, len) = image.strip_suffix(WITH_BINARY)?.split_last_chunk()?;
    both.split_at_checked(both.len().checked_sub(u64::from_le_bytes(*len) as usize)?)
}

pub(crate) struct Module {
    /// `None` if the device can run none of its kernels.
    program: Option<Program>,
    kernels: HashMap<String, Result<KernelInfo, String>>,
    functions: Mutex<HashMap<String, Arc<Function>>>,
}

pub(crate) struct Function {
    kernel: Mutex<Kernel>,
    info: KernelInfo,
    limits: LaunchLimits,
    /// Its static shared memory, and its board.
    own_bytes: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub(crate) blocks: [u32; 3],
    pub(crate) threads: [u32; 3],
    pub(crate) shared_bytes: u32,
}

impl Function {
    /// Queues a launch, or adds it to the queue's capture.
    ///
    /// # Safety
    /// As for [`KernelDriver::launch`]. The function must outlive a graph that has the launch.
    pub(crate) unsafe fn launch<'a>(
        &'static self,
        queue: &'static Queue,
        grid: Grid,
        arguments: impl Iterator<Item = &'a [u8]>,
    ) -> DriverResult {
        // SAFETY: passed on to the caller.
        unsafe {
            let Some(recording) = queue.capture.recording() else {
                return self.enqueue(queue, grid, arguments);
            };
            let kept: Vec<Vec<u8>> = arguments.map(Into::into).collect();
            recording.push(Box::new(move |queue| self.enqueue(queue, grid, kept.iter().map(Vec::as_slice))));
        }
        Ok(())
    }

    unsafe fn enqueue<'a>(
        &self,
        queue: &Queue,
        grid: Grid,
        arguments: impl Iterator<Item = &'a [u8]>,
    ) -> DriverResult {
        let (mut threads, mut shape) = (grid.threads, 0);
        if let [x, y, z] = threads
            && self.info.has_subgroups
            && y * z > 1
        {
            (threads, shape) = ([x * y * z, 1, 1], x | y << 11 | z << 22);
        }
        let mut kernel = self.kernel.lock();
        for (index, (bytes, parameter)) in (0..).zip(arguments.zip(&self.info.parameters)) {
            match bytes.try_into() {
                Ok(address) if parameter.is_pointer => kernel.set_pointer(index, u64::from_ne_bytes(address)),
                _ => kernel.set_value(index, bytes),
            }?;
        }
        for (index, hidden) in (self.info.parameters.len() as u32..).zip(&self.info.hidden) {
            match hidden {
                Hidden::Shape => kernel.set_value(index, &shape.to_ne_bytes()),
                Hidden::Report => {
                    kernel.set_value(index, &queue.context.health.report_address().to_ne_bytes())
                }
                // OpenCL refuses none.
                Hidden::DynamicShared => kernel.set_shared(index, grid.shared_bytes.max(1) as usize),
                Hidden::Board | Hidden::BoardForWarps => {
                    kernel.set_shared(index, board_bytes(*hidden, threads.iter().product()))
                }
            }?;
        }
        // SAFETY: passed on to the caller.
        unsafe { kernel.enqueue(queue, grid.blocks, threads) }
    }
}

// SAFETY: a module is a box of ours, and a function points into it. Core keeps it loaded for launches and graphs.
unsafe impl KernelDriver for Kernels {
    fn compiler(&self) -> DriverResult<&dyn Compiler> {
        if let Some(compiler) = self.compiler.get() {
            return Ok(compiler);
        }
        let Self { context, abilities, .. } = *self;
        let spirv = SpirvCompiler { clang: Clang::find(&self.settings)?, has_subgroups: abilities.subgroups };
        Ok(self.compiler.get_or_init(|| DeviceCompiler { spirv, context, abilities }))
    }

    unsafe fn load_module(&self, image: &[u8]) -> DriverResult<RawModule> {
        // SAFETY: the caller vouches for the image.
        let module = unsafe { self.load(image.strip_suffix(&[0]).unwrap_or(image)) }?;
        Ok(RawModule::from_ptr(Box::into_raw(Box::new(module))))
    }

    unsafe fn unload_module(&self, module: RawModule) -> DriverResult {
        // SAFETY: the caller vouches for the module, and is done with it.
        drop(unsafe { Box::from_raw(module.as_ptr::<Module>()) });
        Ok(())
    }

    unsafe fn function(&self, module: RawModule, name: &str) -> DriverResult<(RawFunction, LaunchLimits)> {
        // SAFETY: the caller vouches for the module.
        let function = self.find(unsafe { &*module.as_ptr() }, name)?;
        Ok((RawFunction::from_ptr(Arc::as_ptr(&function).cast_mut()), function.limits))
    }

    unsafe fn parameter_sizes(&self, function: RawFunction) -> DriverResult<Option<Vec<usize>>> {
        // SAFETY: the caller vouches for the function.
        let function = unsafe { &*function.as_ptr::<Function>() };
        Ok(Some(function.info.parameters.iter().map(|parameter| parameter.size).collect()))
    }

    /// OpenCL does not tell, so this is as many as fit into the kernel's largest block and the shared memory.
    unsafe fn occupancy(&self, function: RawFunction, threads: u32, shared_bytes: u32) -> DriverResult<u32> {
        // SAFETY: the caller vouches for the function.
        let function = unsafe { &*function.as_ptr::<Function>() };
        let by_memory = self.local_bytes() / (function.own_bytes + shared_bytes as usize).max(1);
        let by_threads =
            if self.context.device.info.is_host { 1 } else { function.limits.threads_per_block / threads };
        Ok(by_threads.min(by_memory as u32).max(1))
    }

    unsafe fn launch(&self, stream: RawStream, launch: &Launch<'_>) -> DriverResult {
        let grid = Grid { blocks: launch.blocks, threads: launch.threads, shared_bytes: launch.shared_bytes };
        let arguments = launch.arguments().map(|argument| argument.bytes);
        // SAFETY: the caller vouches for the handles and the launch.
        unsafe { Function::launch(&*launch.function.as_ptr(), Queue::from_raw(stream), grid, arguments) }
    }
}

/// Adds the runtime's binary to the SPIR-V, so that core's cache spares a second start both compilers.
struct DeviceCompiler {
    spirv: SpirvCompiler,
    context: &'static Context,
    abilities: Abilities,
}

impl Compiler for DeviceCompiler {
    fn identity(&self) -> String {
        let device = &self.context.device;
        format!("{} {} {:?} {}", device.runtime, device.info.name, self.abilities, self.spirv.identity())
    }

    fn compile(&self, source: &Source) -> DriverResult<Compiled> {
        let mut compiled = self.spirv.compile(source)?;
        // PoCL has a cache of its own, and for a binary would compile every kernel, which it otherwise does on first use.
        if !self.abilities.is_pocl
            && let Some(words) = read(&compiled.image, self.abilities)?.words
        {
            // SAFETY: the module is our compiler's.
            let binary = unsafe { Program::from_spirv(self.context, &words) }?.binary()?;
            compiled.image.extend([&binary[..], &(binary.len() as u64).to_le_bytes(), WITH_BINARY].concat());
        }
        Ok(compiled)
    }
}
