//! Kernels from source: a second start against the first, and the CPU against a loop in Rust.

use std::process::Command;

use anyaccel::{Buffer, CpuManager, Device, DeviceManager, Grid, Kernel, Program, Settings};

use crate::Result;
use crate::gpu::{self, KERNELS};
use crate::measure::{Row, each};

const AXPY: &str = "__global__ void axpy(float a, const float* x, float* y, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) y[i] += a * x[i];
}";
const GELU: &str = "__global__ void gelu(float a, const float* x, float* y, unsigned len) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < len) y[i] = x[i] / (1 + expf(-a * x[i]));
}";

type Body = fn(f32, &[f32], &mut [f32], u32);

fn axpy(a: f32, x: &[f32], y: &mut [f32], _len: u32) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y += a * x);
}

fn gelu(a: f32, x: &[f32], y: &mut [f32], _len: u32) {
    y.iter_mut().zip(x).for_each(|(y, x)| *y = x / (1.0 + (-a * x).exp()));
}

/// The seconds that a process with an open device takes to get its first kernel.
pub fn first_kernel() -> Result<f64> {
    let device = gpu::open()?;
    each(1, || Kernel::from_source(&Program::source(KERNELS), "add", device).map(drop))
}

/// Each pair has new folders, for our cache and for NVRTC's own.
pub fn starts() -> Result {
    let pair = |_| {
        let folder = tempfile::tempdir()?;
        let start = || -> Result<f64> {
            let mut command = Command::new(std::env::current_exe()?);
            command
                .env("ANYACCEL_KERNEL_CACHE", folder.path())
                .env("CUDA_CACHE_PATH", folder.path().join("nvidia"));
            super::listing::trial(command, "kernel")
        };
        let first = start()?;
        Ok((start()?, first))
    };
    Row::new("First kernel of a second start", "the first start", 0.1)
        .print(&(0..3).map(pair).collect::<Result<Vec<_>>>()?)
}

fn cpu(cores: Option<usize>) -> Result<Device> {
    let mut settings = Settings::from_env()?;
    settings.cpu_threads = cores;
    Ok(CpuManager::isolated(settings)?.device(0)?)
}

/// Times one launch among several, to its end.
fn launches(kernel: Kernel, len: usize) -> Result<impl FnMut() -> Result<f64>> {
    let device = kernel.device();
    let values: Vec<_> = (0..len).map(|index| (index % 100) as f32 / 25.0 - 2.0).collect();
    let (x, mut y) = (Buffer::from_slice(&values, device)?, Buffer::<f32>::zeroed(len, device)?);
    let count = ((1 << 23) / len).max(1);
    Ok(move || {
        let all = each(1, || {
            // SAFETY: both buffers have `len` elements, and the kernel skips the rest.
            (0..count).try_for_each(|_| unsafe {
                kernel.launch(Grid::linear(len), (1.7f32, &x, &mut y, len as u32), None)
            })?;
            device.manager().synchronize(device)
        });
        Ok(all? / count as f64)
    })
}

/// Both sides are launches on the CPU backend: one of the source, and one of a Rust body.
pub fn on_the_cpu() -> Result {
    let (one, all) = (cpu(Some(1))?, cpu(None)?);
    let cores = all.properties()?.processors;
    for (name, source, body, len) in
        [("axpy", AXPY, axpy as Body, 1 << 24), ("axpy", AXPY, axpy, 1 << 16), ("gelu", GELU, gelu, 1 << 22)]
    {
        let program = Program::source(source);
        let compiled = |device| launches(Kernel::from_source(&program, name, device)?, len);
        let in_rust = launches(Kernel::new(&program, name, body, one)?, len)?;
        Row::new(format!("{name} of {len} floats on one core"), "a loop in Rust", 1.5).pairs(
            21,
            compiled(one)?,
            in_rust,
        )?;
        if cores > 1 && len > 1 << 20 {
            Row::new(format!("The same on {cores} cores"), "one core", 0.9).pairs(
                21,
                compiled(all)?,
                compiled(one)?,
            )?;
        }
    }
    Ok(())
}
