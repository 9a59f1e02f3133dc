//! A kernel that is loaded on a device, and launching it.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering};

use smallvec::SmallVec;

use super::args::check_device;
use super::body::Erased;
use super::check::Expected;
use super::code::Code;
use super::guard::{Guard, Guards};
use super::module::Loader;
use super::program::{Text, check_name};
use super::{ArgList, Args, Body, Grid, Program};
use crate::device::{Device, OpenDevice};
use crate::driver::{
    Bounds, DeviceTraits, DriverResult, KernelDriver, Launch, LaunchLimits, NamedBody, Param, RawFunction,
    RawStream, Source,
};
use crate::order::Access;
use crate::stream::{KernelName, LaunchLog, Launched, LogEntry, Stream, Work, capture};
use crate::{Error, Result};

/// One kernel, ready to launch on one device. Clones are cheap.
///
/// ```
/// use anyaccel::{Buffer, Grid, Kernel, Program, Requirements};
///
/// let program = Program::source(
///     r#"extern "C" __global__ void scale(float* x, float by, unsigned len) {
///         unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
///         if (i < len) x[i] *= by;
///     }"#,
/// );
/// let body = |x: &mut [f32], by: f32, _len: u32| x.iter_mut().for_each(|x| *x *= by);
///
/// let device = anyaccel::select_device(None, Requirements::KERNELS)?;
/// let scale = Kernel::new(&program, "scale", body, device)?;
/// let mut x = Buffer::from_slice(&[1.0f32, 2.0], device)?;
/// // SAFETY: the kernel takes these arguments, and stays below `len`.
/// unsafe { scale.launch(Grid::linear(2), (&mut x, 3.0f32, 2u32), None) }?;
/// assert_eq!(x.to_vec(None)?, [3.0, 6.0]);
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Clone)]
pub struct Kernel(Arc<Loaded>);

struct Loaded {
    open: &'static OpenDevice,
    kernels: &'static dyn KernelDriver,
    name: KernelName,
    function: RawFunction,
    /// Keeps the function loaded. A Rust body that runs in its place has none.
    code: Option<Arc<Code>>,
    limits: LaunchLimits,
    body: Option<Arc<NamedBody>>,
    expected: Expected,
    /// That of the stream on which it was last launched, and for which its code is therefore kept.
    last_log: AtomicPtr<LaunchLog>,
    checker: Option<&'static Guards>,
    /// Whether the host waits for each launch.
    blocks: bool,
}

impl Loaded {
    fn source(&self) -> Option<&Source> {
        self.code.as_ref()?.source.get()
    }

    #[inline(always)]
    fn describe<'a>(&'a self, grid: &Grid, values: &'a [*mut c_void], params: &'a [Param]) -> Launch<'a> {
        Launch {
            function: self.function,
            blocks: grid.blocks,
            threads: grid.threads,
            shared_bytes: grid.shared_bytes,
            cooperative: grid.cooperative,
            values,
            buffers: &[],
            params,
            name: self.name.as_str(),
            body: self.body.as_ref(),
        }
    }

    /// Has `call` queue the launch, which is noted for the message of a fault.
    #[inline(always)]
    fn submit(
        &self,
        launch: &Launch<'_>,
        accesses: &[Access<'_>],
        stream: &Stream,
        call: impl FnOnce(RawStream) -> DriverResult,
    ) -> Result<()> {
        let ([x, y, z], [width, height, depth]) = (launch.blocks, launch.threads);
        let launched = Launched { name: self.name, sizes: [x, y, z, width, height, depth] };
        // SAFETY: it is null, or a log that is never freed.
        let last = unsafe { self.last_log.load(Ordering::Acquire).as_ref() };
        let entry = match last.filter(|log| log.is_of(stream) && !capture::is_active()) {
            Some(log) => Some(log.open(launched)),
            None => self.note_elsewhere(launched, stream)?,
        };
        let queued = stream.submit(Work::Device(launch.name), accesses, |raw| self.open.call(|_| call(raw)));
        entry.inspect(|entry| entry.close(stream.sequence()));
        queued
    }

    /// Keeps the code for a launch in a graph, or on another stream than the last, and notes the launch there.
    #[inline(never)]
    fn note_elsewhere(&self, launched: Launched, stream: &Stream) -> Result<Option<&'static LogEntry>> {
        self.code.as_ref().map_or(Ok(()), |code| code.keep_for(stream))?;
        if capture::is_active() {
            return capture::note_launch(launched).map(|()| None);
        }
        let log = LaunchLog::of(stream);
        self.last_log.store(std::ptr::from_ref(log).cast_mut(), Ordering::Release);
        Ok(Some(log.open(launched)))
    }

    /// Queues any launch, also one that is cooperative, sanitized or blocking, or that may write a `&` buffer.
    /// `indices` has the argument of each access, unless each argument has one.
    ///
    /// # Safety
    /// As for [`Kernel::launch`], whose checks of the grid, the devices and the types have passed.
    #[inline(never)]
    unsafe fn queue(
        &self,
        grid: &Grid,
        launch: &Launch<'_>,
        given: &[Access<'_>],
        indices: Option<&[usize]>,
        stream: &Stream,
    ) -> Result<()> {
        if grid.cooperative {
            self.check_cooperative(grid)?;
        }
        let (mut accesses, mut buffers, mut guards) = (SmallVec::<[_; 16]>::new(), Vec::new(), Vec::new());
        for (at, &access) in given.iter().enumerate() {
            let Some((allocation, own)) = access.target() else { continue };
            let argument = indices.map_or(at, |indices| indices[at]);
            let is_shared_write = !access.writes() && self.expected.may_write(argument);
            let access = if is_shared_write { Access::SharedWrite(allocation, own) } else { access };
            accesses.push(access);
            if self.checker.is_some() {
                guards.extend(Guard::beside(access, argument));
            } else if self.open.settings.sanitize {
                let allocation = allocation.extent.start..allocation.extent.end;
                buffers.push(Bounds { argument, own: own.start..own.end, allocation });
            }
        }
        accesses.extend(guards.iter().map(|guard| guard.access));
        let launch = &Launch { buffers: &buffers, ..*launch };
        // SAFETY: passed on to the caller, and the accesses cover the guards.
        self.submit(launch, &accesses, stream, |raw| unsafe {
            self.checker
                .map_or_else(|| self.kernels.launch(raw, launch), |it| it.launch(raw, launch, &guards))
        })?;
        if self.blocks && !capture::is_active() { stream.synchronize() } else { Ok(()) }
    }

    fn occupancy(&self, grid: &Grid) -> Result<usize> {
        let threads = grid.threads.iter().product();
        // SAFETY: the function is this device's, and the grid is within its limits.
        let blocks = self
            .open
            .call(|_| unsafe { self.kernels.occupancy(self.function, threads, grid.shared_bytes) })?;
        Ok(blocks as usize)
    }

    /// Blocks that wait for one that cannot start would wait for ever.
    #[cold]
    fn check_cooperative(&self, grid: &Grid) -> Result<()> {
        if !self.open.traits.cooperative_launch {
            return Err(self.open.device.unsupported("cooperative launches on this device"));
        }
        let most = (self.occupancy(grid)? * self.open.traits.processors) as u64;
        let blocks = grid.blocks.iter().fold(1, |product: u64, &size| product.saturating_mul(size.into()));
        if blocks > most {
            let name = self.name.as_str();
            return Err(Error::invalid(format!(
                "kernel {name:?} can run {most} such blocks at once, not {blocks}"
            )));
        }
        Ok(())
    }
}

impl Device {
    /// What a kernel's author needs to size its work. Opens the device.
    pub fn properties(self) -> Result<DeviceTraits> {
        Ok(Loader::of(self)?.open.traits.clone())
    }
}

impl Kernel {
    /// Loads the kernel `name` of `program`, on any backend that has kernels. The CPU backend compiles the source
    /// with the machine's C++ compiler.
    ///
    /// The name is as in C++: `scale`, `ops::scale` or `scale<float>`. Each launch's arguments are checked
    /// against the kernel's parameters.
    pub fn from_source(program: &Program, name: &str, device: Device) -> Result<Self> {
        let loader = Loader::of(device)?;
        if loader.kernels.runs_host_bodies() && matches!(program.text(), Text::Binary(_)) {
            return Err(device.unsupported(format!("the kernel {name:?}, which has no source to compile")));
        }
        Self::load(loader, program, name, None)
    }

    /// Loads a kernel that has a Rust body too. The CPU backend runs `body` in its place, and compiles nothing,
    /// unless `ANYACCEL_SANITIZE` is to check the source.
    ///
    /// On every backend, the arguments of each launch are checked against the body's parameters.
    pub fn new<Signature>(
        program: &Program,
        name: &str,
        body: impl Body<Signature>,
        device: Device,
    ) -> Result<Self> {
        Self::load(Loader::of(device)?, program, name, Some(body.erase()))
    }

    fn load(loader: Loader, program: &Program, name: &str, body: Option<Erased>) -> Result<Self> {
        check_name(name)?;
        let Loader { open, kernels } = loader;
        let prefers_body = body.is_some() && kernels.runs_host_bodies();
        let found = match (prefers_body, open.settings.sanitize) {
            (false, _) => Some(loader.find(program, name)?),
            (true, false) => None,
            (true, true) => {
                let warn = |error: &Error| {
                    tracing::warn!("kernel {name:?} runs its Rust body, and is not sanitized: {error}")
                };
                loader.find(program, name).inspect_err(warn).ok()
            }
        };
        let (function, limits, parameters, code) = match found {
            Some((function, code)) => {
                (function.raw, function.limits, code.parameters(&function, name)?, Some(code))
            }
            None => {
                // Nothing is compiled, but options and grids that no GPU would take are refused here too.
                if let Text::Source(text, origin) = program.text() {
                    program.prepare(text, origin, open.device.manager())?;
                }
                let shared_bytes = open.traits.shared_bytes as u32;
                (RawFunction(0), LaunchLimits { shared_bytes, ..LaunchLimits::default() }, None, None)
            }
        };
        let (call, shapes) = body.map(|Erased { shapes, call }| (call, shapes)).unzip();
        let body =
            call.filter(|_| code.is_none()).map(|call| Arc::new(NamedBody { name: name.into(), call }));
        let blocks = open.launches_block();
        Ok(Self(Arc::new(Loaded {
            open,
            kernels,
            name: KernelName::new(name),
            function,
            code,
            limits,
            body,
            expected: Expected::new(shapes, parameters, blocks || open.settings.sanitize),
            last_log: AtomicPtr::default(),
            checker: Guards::of(loader)?,
            blocks,
        })))
    }

    /// The largest grid that it takes. Its registers and its own shared memory can make that less than the device's.
    pub fn limits(&self) -> LaunchLimits {
        self.0.limits
    }

    /// How many blocks of `threads`, each with `shared_bytes` of dynamic shared memory, one processor runs at once.
    pub fn occupancy(&self, threads: usize, shared_bytes: usize) -> Result<usize> {
        let grid = Grid::new([1], [threads]).with_shared_bytes(shared_bytes);
        grid.check(&self.0.limits, self.name())?;
        self.0.occupancy(&grid)
    }

    /// Its name.
    pub fn name(&self) -> &str {
        self.0.name.as_str()
    }

    /// The device that it is loaded on.
    #[inline]
    pub fn device(&self) -> Device {
        self.0.open.device
    }

    /// Queues a launch on `stream`, or with `None` on the device's current stream.
    ///
    /// It is ordered with all other work on its buffers, which stay allocated until it has run. A bad grid, a
    /// buffer of another device and arguments that the kernel is known not to take are errors.
    ///
    /// A `&` buffer for a pointer that is not `const` is ordered as a write.
    ///
    /// # Safety
    /// The GPU kernel must take these arguments, and stay within its buffers with this grid. It may write a `&` buffer
    /// only through such a pointer, and only if that is no pinned buffer and no other thread is reading it.
    #[inline]
    pub unsafe fn launch<'s, const N: usize>(
        &self,
        grid: Grid,
        mut args: impl Args<N>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        let (kernel, shapes, list) = (&*self.0, args.shapes(), args.bind());
        grid.check(&kernel.limits, self.name())?;
        check_device(&list.accesses, &list.are_pinned, self.device())?;
        let launch = kernel.describe(&grid, &list.values, &list.params);
        // SAFETY: the grid is within the limits, the buffers are tracked, and the caller vouches for the rest.
        Stream::or_current(stream.into(), self.device(), |stream| unsafe {
            if kernel.expected.is_plain(shapes) && !grid.cooperative {
                return kernel
                    .submit(&launch, &list.accesses, stream, |raw| kernel.kernels.launch(raw, &launch));
            }
            kernel.expected.learn(shapes, self.name(), kernel.source())?;
            kernel.queue(&grid, &launch, &list.accesses, None, stream)
        })
    }

    /// As [`launch`](Self::launch), with arguments that were gathered at run time.
    ///
    /// # Safety
    /// As for `launch`.
    pub unsafe fn launch_list<'s>(
        &self,
        grid: Grid,
        mut args: ArgList<'_>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        let (kernel, list) = (&*self.0, args.bind());
        grid.check(&kernel.limits, self.name())?;
        check_device(&list.accesses, &list.are_pinned, self.device())?;
        kernel.expected.check(&list.shapes, self.name(), kernel.source())?;
        let launch = kernel.describe(&grid, &list.values, &list.params);
        // SAFETY: the checks have passed, and the caller vouches for the rest.
        Stream::or_current(stream.into(), self.device(), |stream| unsafe {
            kernel.queue(&grid, &launch, &list.accesses, Some(&list.indices), stream)
        })
    }
}

impl std::fmt::Debug for Kernel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Kernel({:?}) on {}", self.name(), self.device())
    }
}
