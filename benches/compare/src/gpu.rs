//! The GPU under test, and anyaccel's side of the work that several rows share.

use anyaccel::{Buffer, CudaManager, Device, DeviceManager, Grid, Kernel, Priority, Program, Stream};

use crate::Result;
use crate::measure::each;

pub const KERNELS: &str = include_str!("kernels.cu");
/// The length of `add`'s arrays.
pub const LANES: usize = 32;

/// Opens the first GPU and makes it current, for the peers too.
pub fn open() -> Result<Device> {
    let device = CudaManager::new().device(0)?;
    CudaManager::new().set_device(device)?;
    Ok(device)
}

pub fn describe() -> Result<String> {
    let gpu =
        CudaManager::new().device(0).and_then(Device::info).map_or("no NVIDIA GPU".into(), |info| info.name);
    let cores = std::thread::available_parallelism()?;
    Ok(format!("{gpu}; {cores} cores of {}", processor().as_deref().unwrap_or("an unknown processor")))
}

#[cfg(target_os = "linux")]
fn processor() -> Option<String> {
    Some(<procfs::CpuInfo as procfs::Current>::current().ok()?.model_name(0)?.into())
}

#[cfg(not(target_os = "linux"))]
fn processor() -> Option<String> {
    None
}

pub fn is_present() -> bool {
    CudaManager::new().device(0).is_ok()
}

pub fn stream(device: Device) -> anyaccel::Result<Stream> {
    device.manager().create_stream(device, Priority::NORMAL)
}

/// The host's seconds for one of `count` calls that queue work. The stream is drained afterwards, untimed.
#[inline]
pub fn queueing<E>(
    stream: &Stream,
    count: usize,
    work: impl FnMut() -> std::result::Result<(), E>,
) -> Result<f64>
where
    Box<dyn std::error::Error + Send + Sync>: From<E>,
{
    let seconds = each(count, work);
    stream.synchronize()?;
    seconds
}

/// The Rust body of [`Add`].
pub fn add(a: &[f32], b: &[f32], sum: &mut [f32]) {
    (0..LANES).for_each(|lane| sum[lane] = a[lane] + b[lane]);
}

/// A tiny kernel that reads two buffers and writes a third.
pub struct Add {
    kernel: Kernel,
    pub inputs: [Buffer<f32>; 2],
}

impl Add {
    pub fn new(stream: &Stream) -> Result<Self> {
        // With a Rust body, the types of each launch's arguments are checked.
        let kernel = Kernel::new(&Program::source(KERNELS), "add", add, stream.device())?;
        let inputs = [Buffer::from_slice(&[1.0; LANES], stream)?, Buffer::from_slice(&[2.0; LANES], stream)?];
        stream.synchronize()?;
        Ok(Self { kernel, inputs })
    }

    #[inline]
    pub fn launch(&self, sum: &mut Buffer<f32>, stream: &Stream) -> anyaccel::Result<()> {
        self.launch_on([&self.inputs[0], &self.inputs[1]], sum, stream)
    }

    #[inline]
    pub fn launch_on(
        &self,
        [a, b]: [&Buffer<f32>; 2],
        sum: &mut Buffer<f32>,
        stream: &Stream,
    ) -> anyaccel::Result<()> {
        assert!(a.len().min(b.len()).min(sum.len()) >= LANES);
        // SAFETY: each buffer has an element for each thread.
        unsafe { self.kernel.launch(Grid::new([1], [LANES]), (a, b, sum), stream) }
    }
}

/// A kernel whose blocks last for a chosen time.
pub struct Spin {
    kernel: Kernel,
    pub output: Buffer<f32>,
    cycles_per_second: f64,
}

impl Spin {
    pub fn new(stream: &Stream) -> Result<Self> {
        let kernel = Kernel::from_source(&Program::source(KERNELS), "spin", stream.device())?;
        let mut spin = Self { kernel, output: Buffer::new(1, stream)?, cycles_per_second: 1e9 };
        let input = Buffer::zeroed(1, stream)?;
        // The first round also brings the clock up to speed.
        for _ in 0..2 {
            let took = each(1, || {
                spin.launch(Grid::new([1], [1]), &input, 0.02, stream)?;
                stream.synchronize()
            })?;
            spin.cycles_per_second *= 0.02 / took;
        }
        Ok(spin)
    }

    pub fn cycles(&self, seconds: f64) -> i64 {
        (seconds * self.cycles_per_second) as i64
    }

    pub fn launch(
        &mut self,
        grid: Grid,
        input: &Buffer<u8>,
        seconds: f64,
        stream: &Stream,
    ) -> anyaccel::Result<()> {
        assert!(!input.is_empty());
        let cycles = self.cycles(seconds);
        // SAFETY: the kernel touches only the first element of each buffer.
        unsafe { self.kernel.launch(grid, (input, &mut self.output, cycles), stream) }
    }
}
