//! GPU source beyond the conformance suite: how the CPU runs it, source in files, and the cache.
#![cfg(target_os = "linux")]

#[cfg(all(feature = "cuda", feature = "hip"))]
mod cache;
mod candle;
mod cpu;
mod files;
mod limits;
mod maths;
#[cfg(all(feature = "cuda", feature = "hip"))]
mod mistakes;
mod real;
mod sanitize;
mod sharing;
mod split;
#[cfg(all(feature = "cuda", feature = "hip"))]
mod unloading;

use anyaccel::{Buffer, CpuManager, Device, DeviceManager, Grid, Kernel, Program, Result, Settings};

/// A CPU device of its own, whose compiled code is kept in the target folder.
fn cpu(change: impl FnOnce(&mut Settings)) -> Device {
    let mut settings = Settings::default();
    settings.kernel_cache_dir = Some(env!("CARGO_TARGET_TMPDIR").into());
    change(&mut settings);
    CpuManager::isolated(settings).unwrap().device(0).unwrap()
}

/// Runs a kernel whose one parameter is a pointer to at most `len` words, which start as zeros.
fn words(program: &Program, name: &str, grid: Grid, len: usize, device: Device) -> Result<Vec<u32>> {
    let (kernel, mut out) = (Kernel::from_source(program, name, device)?, Buffer::zeroed(len, device)?);
    // SAFETY: each caller's kernel stays within `len` words, or is meant to fault on a device of its own.
    unsafe { kernel.launch(grid, (&mut out,), None) }?;
    out.to_vec(None)
}

fn word(program: &Program, name: &str, device: Device) -> Result<u32> {
    Ok(words(program, name, Grid::new([1], [1]), 1, device)?[0])
}
