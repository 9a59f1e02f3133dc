//! The kernels that several cases share. Their GPU source is `kernels.cu`.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyaccel_core::{Buffer, Device, DeviceManager, Error, Grid, Kernel, Program, Result, Stream};

use crate::verdict::{Stop, Verdict, require};

/// At least 10 s on a GPU's clock, and 30 s where a tick is a nanosecond.
const MOST_TICKS: i64 = 30_000_000_000;

#[derive(Clone)]
pub(crate) struct Kernels {
    pub(crate) program: Program,
    pub(crate) copy_words: Kernel,
    scale_and_add: Kernel,
}

impl Kernels {
    pub(crate) fn load(device: Device) -> Verdict<Self> {
        require(device.manager().capabilities().kernels, "the backend has no kernels")?;
        let program = Program::source(include_str!("kernels.cu"));
        let copy_words = match Kernel::new(&program, "copy_words", copy_words, device) {
            // The machine has no compiler library.
            Err(error @ (Error::Unavailable { .. } | Error::Unsupported { .. })) => {
                return Err(Stop::Unsupported(error.to_string()));
            }
            loaded => loaded?,
        };
        let scale_and_add = Kernel::new(&program, "scale_and_add", scale_and_add, device)?;
        Ok(Self { program, copy_words, scale_and_add })
    }

    /// Gives a function that holds a stream until a flag, which is in pinned memory, is set.
    pub(crate) fn holder(&self) -> Result<impl Fn(&'static AtomicU32, &Stream) -> Result<()> + use<>> {
        let kernel = Kernel::new(&self.program, "hold", hold, self.copy_words.device())?;
        Ok(move |flag: &'static AtomicU32, stream: &Stream| {
            let address = flag.as_ptr().expose_provenance() as u64;
            // SAFETY: the kernel only reads the flag, which is never freed.
            unsafe { kernel.launch(Grid::new([1], [1]), (address, MOST_TICKS), stream) }
        })
    }

    pub(crate) fn copy(&self, out: &mut Buffer<u32>, input: &Buffer<u32>, stream: &Stream) -> Result<()> {
        let len = out.len().min(input.len());
        // SAFETY: both buffers have `len` elements, and the kernel skips the rest.
        unsafe { self.copy_words.launch(Grid::linear(len), (out, input, len as u32), stream) }
    }

    /// Sets each element `x` to `x * scale + addend`, which gives another result in another order.
    pub(crate) fn scale_and_add<'s>(
        &self,
        data: &mut Buffer<u32>,
        [scale, addend]: [u32; 2],
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        let len = data.len();
        // SAFETY: the buffer has `len` elements, and the kernel skips the rest.
        unsafe { self.scale_and_add.launch(Grid::linear(len), (data, scale, addend, len as u32), stream) }
    }
}

fn hold(flag: u64, most_ticks: i64) {
    // SAFETY: `Kernels::holder` alone launches it, with the address of an atomic that is never freed.
    let flag = unsafe { &*std::ptr::with_exposed_provenance::<AtomicU32>(flag as usize) };
    let start = Instant::now();
    while flag.load(Ordering::Acquire) == 0 && start.elapsed() < Duration::from_nanos(most_ticks as u64) {
        std::thread::sleep(Duration::from_micros(200));
    }
}

fn copy_words(out: &mut [u32], input: &[u32], len: u32) {
    out[..len as usize].copy_from_slice(&input[..len as usize]);
}

pub(crate) fn scale_and_add(data: &mut [u32], scale: u32, addend: u32, len: u32) {
    for element in &mut data[..len as usize] {
        *element = element.wrapping_mul(scale).wrapping_add(addend);
    }
}
