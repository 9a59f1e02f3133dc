//! A kernel that is loaded on a device, and launching it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::args::{Shape, Shapes};
use super::body::Erased;
use super::{Args, Body, Grid, Program};
use crate::device::{Device, OpenDevice};
use crate::driver::{KernelDriver, Launch, LaunchLimits, RawFunction};
use crate::stream::{Stream, Work};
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
    name: Arc<str>,
    function: RawFunction,
    limits: LaunchLimits,
    body: Option<Erased>,
    /// The address of the last `shapes` that was accepted. Functions at one address give the same shapes.
    accepted: AtomicUsize,
}

impl Loaded {
    #[inline]
    fn check_types(&self, shapes: Shapes) -> Result<()> {
        if self.body.is_none() || self.accepted.load(Ordering::Relaxed) == shapes as usize {
            return Ok(());
        }
        self.accept(&shapes()).map(|()| self.accepted.store(shapes as usize, Ordering::Relaxed))
    }

    #[cold]
    fn accept(&self, given: &[Shape]) -> Result<()> {
        let wanted = self.body.as_ref().map_or(given, |body| &body.shapes);
        if wanted.len() == given.len()
            && wanted.iter().zip(given).all(|(wanted, given)| wanted.accepts(given))
        {
            return Ok(());
        }
        Err(Error::invalid(format!("kernel {:?} takes {wanted:?}, not {given:?}", self.name)))
    }
}

impl Kernel {
    /// Loads the kernel `name` of `program`. The CPU backend runs `body` in its place.
    ///
    /// On every backend, the arguments of each launch are checked against the body's parameters.
    pub fn new<Signature>(
        program: &Program,
        name: &str,
        body: impl Body<Signature>,
        device: Device,
    ) -> Result<Self> {
        Self::load(program, name, Some(body.erase()), device)
    }

    /// Loads a kernel that has no Rust body. The CPU backend refuses it, and argument types go unchecked.
    pub fn gpu_only(program: &Program, name: &str, device: Device) -> Result<Self> {
        Self::load(program, name, None, device)
    }

    fn load(program: &Program, name: &str, body: Option<Erased>, device: Device) -> Result<Self> {
        if name.is_empty() || name.contains('\0') {
            return Err(Error::invalid(format!("{name:?} is not the name of a kernel")));
        }
        let unsupported = || device.unsupported("kernel launches");
        let open =
            if device.manager().abilities().kernels { device.open()? } else { return Err(unsupported()) };
        let kernels = open.driver.kernels().ok_or_else(unsupported)?;
        if kernels.runs_host_bodies() && body.is_none() {
            return Err(device.unsupported(format!("the kernel {name:?}, which has no Rust body")));
        }
        let module = program.load(open, kernels)?;
        // SAFETY: the module is this device's, and is never unloaded.
        let (function, limits) = open.call(|_| unsafe { kernels.function(module, name) })?;
        Ok(Self(Arc::new(Loaded {
            open,
            kernels,
            name: name.into(),
            function,
            limits,
            body,
            accepted: AtomicUsize::new(0),
        })))
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The device that it is loaded on.
    #[inline]
    pub fn device(&self) -> Device {
        self.0.open.device
    }

    /// Queues a launch on `stream`, or with `None` on the device's current stream.
    ///
    /// It is ordered with all other work on its buffers, which stay allocated until it has run. A bad grid, a
    /// buffer of another device and arguments that the Rust body does not take are errors.
    ///
    /// # Safety
    /// The GPU kernel must take these arguments, stay within its buffers with this grid, and write only
    /// those given by `&mut`.
    #[inline]
    pub unsafe fn launch<'s, const N: usize>(
        &self,
        grid: Grid,
        mut args: impl Args<N>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        let (kernel, shapes, mut list) = (&*self.0, args.shapes(), args.bind());
        grid.check(&kernel.limits, &kernel.name)?;
        list.check_device(self.device())?;
        kernel.check_types(shapes)?;
        let launch = Launch {
            function: kernel.function,
            blocks: grid.blocks,
            threads: grid.threads,
            shared_bytes: grid.shared_bytes,
            values: &list.values,
            params: &list.params,
            name: &kernel.name,
            body: kernel.body.as_ref().map(|body| &body.call),
        };
        Stream::or_current(stream.into(), self.device(), |stream| {
            stream.submit(Work::Device(&kernel.name), &mut list.accesses, |raw| {
                // SAFETY: the grid is within the limits, the buffers are tracked, and the caller vouches for the rest.
                kernel.open.call(|_| unsafe { kernel.kernels.launch(raw, &launch) })
            })
        })
    }
}

impl std::fmt::Debug for Kernel {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Kernel({:?}) on {}", self.name(), self.device())
    }
}
