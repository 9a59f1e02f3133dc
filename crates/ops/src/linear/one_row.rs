//! The forward pass of a single row, as in decoding. For a small matrix the libraries leave most of a GPU idle.

use anyaccel_core::driver::{DataType, Kind};
use anyaccel_core::{Device, DeviceManager, Grid, Kernel, Optional, Result, Stream, View, ViewMut};

use super::{Activation, Linear};
use crate::Float;
use crate::kernels::{Kernels, PACK_BYTES, program, starts_a_pack};

// Measured against cuBLASLt on an H200. Past each of these it fills the GPU too, or splits the long sums.
const MOST_INPUTS: usize = 3072;
const MOST_WEIGHTS: usize = 3 << 20;
const MOST_16_BIT_OUTPUTS: usize = 1024;

/// As in `one_row.cu`, whose blocks also need a thread for each output.
const MOST_ACROSS: usize = 8;
const THREADS: [usize; 2] = [64, 1024];
const LOADS: usize = 6;

/// Gives `false`, and queues nothing, if the layer is better left to the library.
pub(super) fn try_run<T: Float>(
    Linear { rows, inputs, outputs, is_transposed, .. }: Linear,
    [x, weights]: [View<'_, T>; 2],
    bias: Option<View<'_, T>>,
    (activation, mut before): (Option<Activation>, Option<ViewMut<'_, T>>),
    mut y: ViewMut<'_, T>,
    stream: Option<&Stream>,
) -> Result<bool> {
    let (device, bytes) = (y.device(), outputs.saturating_mul(size_of::<T>()));
    let suits = rows == 1
        && !is_transposed
        && inputs <= MOST_INPUTS
        && (1..=MOST_WEIGHTS).contains(&outputs.saturating_mul(inputs))
        && (size_of::<T>() > 2 || outputs <= MOST_16_BIT_OUTPUTS)
        && bytes.is_multiple_of(PACK_BYTES)
        && starts_a_pack(weights);
    if !suits {
        return Ok(false);
    }
    let fits = |operand: View<'_, T>, len| operand.device() == device && operand.len() >= len;
    let all_fit = fits(x, inputs)
        && fits(weights, inputs * outputs)
        && bias.is_none_or(|bias| fits(bias, outputs))
        && y.len() >= outputs;
    // The product says what does not fit.
    if !all_fit {
        return Ok(false);
    }
    let Some(kernel) = kernel::<T>(activation, device)? else { return Ok(false) };
    let (x, weights) = (x.slice(..inputs)?, weights.slice(..inputs * outputs)?);
    let bias = bias.map(|bias| bias.slice(..outputs)).transpose()?;
    let before = before.as_mut().map(|before| before.slice_mut(..outputs)).transpose()?;

    // Blocks are as wide as they can be while most processors have one.
    let (packs, processors) = (bytes / PACK_BYTES, device.properties()?.processors);
    let across = 1 << (packs * 3 / 2 / processors).clamp(2, MOST_ACROSS).ilog2();
    let most_threads = THREADS[1].min(1 << kernel.limits().threads_per_block.ilog2());
    let threads = (inputs * across / LOADS).next_power_of_two().max(THREADS[0]).min(most_threads);
    let y = y.slice_mut(..outputs)?;
    let arguments =
        (x, weights, Optional(bias), Optional(before), y, inputs as u32, outputs as u32, across as u32);
    // SAFETY: every operand fits, and the matrix is whole, aligned packs that 32 bits can count.
    unsafe { kernel.launch(Grid::new([packs.div_ceil(across)], [threads]), arguments, stream) }.map(|()| true)
}

/// `None` for the CPU backend, whose products have a path for one row, and where it cannot be compiled.
fn kernel<T: Float>(activation: Option<Activation>, device: Device) -> Result<Option<&'static Kernel>> {
    static KERNELS: Kernels<(DataType, Option<Activation>), Option<Kernel>> = Kernels::new();
    let load = || {
        if device.manager().capabilities().kind == Kind::Cpu {
            return Ok(None);
        }
        let function = activation.map_or("Identity".into(), |activation| format!("{activation:?}"));
        let program = program("one_row.cu", include_str!("one_row.cu")).define("Real", T::C_NAME);
        let kernel = Kernel::from_source(&program.define("Activation", function), "one_row", device);
        Ok(kernel.inspect_err(|cause| tracing::warn!("{device}: layers of one row are slower: {cause}")).ok())
    };
    KERNELS.get(device, (T::TYPE, activation), load).map(Option::as_ref)
}
