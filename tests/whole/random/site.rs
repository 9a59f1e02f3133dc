//! One device as a program sees it: some streams, a kernel, and a way to stall a stream.

use anyaccel::{
    Buffer, Device, DeviceManager, Grid, Kernel, Priority, Program, Result, Stream, View, ViewMut,
};
use fastrand::Rng;

use crate::support::{Gate, stream};

/// On a GPU it dawdles before it reads, so that a missing wait shows.
const MIX: &str = r#"
extern "C" __global__ void mix(unsigned* dst, const unsigned* src, unsigned len, unsigned pause) {
#ifndef ANYACCEL_OPENCL
    for (long long start = clock64(); clock64() - start < pause;) {}
#endif
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) dst[i] = dst[i] * 3 + src[i];
}"#;

pub fn mix(dst: &mut [u32], src: &[u32], _len: u32, _pause: u32) {
    dst.iter_mut().zip(src).for_each(|(dst, src)| *dst = dst.wrapping_mul(3).wrapping_add(*src));
}

/// What the devices are.
#[derive(Clone)]
pub enum Machine {
    Real,
    #[cfg(all(target_os = "linux", feature = "cuda", feature = "hip", feature = "hpu"))]
    Simulated(anyaccel_harness::Control),
}

pub struct Site {
    pub device: Device,
    streams: Vec<Stream>,
    /// `None` on a backend without kernels.
    mix: Option<Kernel>,
    machine: Machine,
}

impl Site {
    pub fn new(device: Device, machine: &Machine) -> Self {
        let manager = device.manager();
        let urgent = manager.create_stream(device, Priority::HIGH).unwrap();
        let streams = vec![manager.default_stream(device).unwrap(), urgent, stream(device), stream(device)];
        let load = || Kernel::new(&Program::source(MIX), "mix", mix, device).unwrap();
        Self { device, streams, mix: manager.capabilities().kernels.then(load), machine: machine.clone() }
    }

    pub fn any(&self, random: &mut Rng) -> &Stream {
        &self.streams[random.usize(..self.streams.len())]
    }

    pub fn has_kernels(&self) -> bool {
        self.mix.is_some()
    }

    /// Both ranges have the same length.
    pub fn mix(&self, dst: ViewMut<'_, u32>, src: View<'_, u32>, random: &mut Rng) -> Result<()> {
        // A simulation has delays of its own.
        let pause =
            random.u32(..300_000) * random.u32(..2) * u32::from(matches!(self.machine, Machine::Real));
        self.launch(dst, src, pause, self.any(random))
    }

    fn launch(&self, dst: ViewMut<'_, u32>, src: View<'_, u32>, pause: u32, stream: &Stream) -> Result<()> {
        let (kernel, len) = (self.mix.as_ref().expect("the backend has kernels"), dst.len());
        // SAFETY: the kernel stays below `len`.
        unsafe { kernel.launch(Grid::linear(len), (dst, src, len as u32, pause), stream) }
    }

    /// Holds `stream` until the result is dropped. A real GPU holds it for some milliseconds.
    pub fn stall(&self, stream: &Stream) -> Result<Box<dyn Send>> {
        Ok(match &self.machine {
            _ if self.device.manager().name() == "cpu" => Box::new(Gate::close(stream)),
            #[cfg(feature = "opencl")]
            _ if self.device.manager().name() == "opencl" => Box::new(anyaccel::OpenClManager::hold(stream)?),
            #[cfg(all(target_os = "linux", feature = "cuda", feature = "hip", feature = "hpu"))]
            Machine::Simulated(sim) => Box::new(sim.hold_on(self.device.index() as usize, stream.raw().0)),
            Machine::Real => {
                let (mut dst, src) = (Buffer::new(1, stream)?, Buffer::new(1, stream)?);
                Box::new(self.launch((&mut dst).into(), (&src).into(), 10_000_000, stream)?)
            }
        })
    }
}
