//! Each pass as one kernel of ours, for 16-bit elements on NVIDIA's cards from Ampere on.

use anyaccel_core::driver::DataType;
use anyaccel_core::{Buffer, Device, Error, Grid, Kernel, Optional, Program, Result, View, ViewMut};

use super::layout::Heads;
use super::problem::{Problem, Shape, Source, Steps, is_aligned};
use super::{Backward, Qkv};
use crate::Float;
use crate::kernels::Kernels;

const SOURCE: Source = Source { file: "fused.cu", text: include_str!("fused.cu"), team: [0; 2] };
/// Larger heads do not fit in the registers.
const MOST_SIZE: u32 = 128;
/// As in `warps.h`.
const TILE: usize = 64;
/// Each is a layer of a grid.
const MOST_TILES: usize = 65_535;
/// Up to this many tokens streaming past a block, cuDNN is slower on Hopper, with its two to four launches for a pass.
const FEW_TOKENS: usize = 512;

/// One kind of a pass's blocks: how many there are, and how many tokens stream past each.
#[derive(Clone, Copy)]
struct Blocks {
    count: usize,
    tokens: usize,
}

/// The blocks that own queries, which are all of a forward pass, and those that own keys.
fn blocks(shape: &Shape) -> [Blocks; 2] {
    let [batch, queries, keys] = [shape.batch, shape.queries, shape.keys].map(|count| count as usize);
    [(shape.heads, queries, keys), (shape.key_heads, keys, queries * shape.group())]
        .map(|(heads, own, tokens)| Blocks { count: batch * heads as usize * own.div_ceil(TILE), tokens })
}

pub(super) fn beats_cudnn_forward(shape: &Shape) -> bool {
    blocks(shape)[0].tokens <= FEW_TOKENS
}

/// The queries of a whole group stream past a block of keys. That pays if a mask spares it half of them, and there is
/// such a block for about every processor.
pub(super) fn beats_cudnn_backward(problem: &Problem) -> Result<bool> {
    let shape = &problem.shape;
    let [_, of_keys] = blocks(shape);
    let fills_the_device = of_keys.count >= problem.device().properties()?.processors * 15 / 16;
    let is_short = shape.queries.max(shape.keys) as usize <= FEW_TOKENS;
    Ok(is_short && (of_keys.tokens <= FEW_TOKENS || shape.is_causal != 0 && fills_the_device))
}

/// `None` unless the kernel suits `blocks` and `tensors`, which are all that the pass reads or writes.
fn kernel<T: Float>(
    problem: &Problem,
    blocks: &[Blocks],
    tensors: &[(View<T>, Heads)],
    name: &'static str,
) -> Result<Option<&'static Kernel>> {
    static KERNELS: Kernels<(&str, DataType, u32), Option<Kernel>> = Kernels::new();
    let device = problem.device();
    // Products keep all of a GPU busy, and so beat a few blocks with much work each.
    let fewest_blocks = device.properties()?.processors / 4;
    let suits = size_of::<T>() == 2
        && problem.shape.size <= MOST_SIZE
        && problem.shape.queries.max(problem.shape.keys) as usize <= MOST_TILES * TILE
        && problem.shape.scale >= f32::MIN_POSITIVE
        && problem.is_on_ampere_or_later()?
        && blocks.iter().all(|blocks| blocks.count >= fewest_blocks || blocks.tokens <= 4 * FEW_TOKENS)
        && tensors.iter().all(|(buffer, heads)| is_aligned(*buffer, heads));
    if !suits {
        return Ok(None);
    }
    let compile = || match load(problem.program::<T>(SOURCE), name, device) {
        Err(cause @ Error::Compile { .. }) => {
            tracing::warn!("{device}: attention is slower without its fused kernel: {cause}");
            Ok(None)
        }
        loaded => loaded.map(Some),
    };
    KERNELS.get(device, (name, T::TYPE, problem.shape.size), compile).map(Option::as_ref)
}

/// Hopper's own instructions need a target that NVRTC has from version 12 on.
fn load(program: Program, name: &str, device: Device) -> Result<Kernel> {
    if device.info()?.architecture.as_deref() == Some("sm_90") {
        match Kernel::from_source(&program.clone().flag("cuda", "-arch=sm_90a"), name, device) {
            Err(cause) if cause.to_string().contains("--gpu-architecture") => {
                tracing::warn!("{device}: attention is slower with an NVRTC before 12: {cause}");
            }
            loaded => return loaded,
        }
    }
    Kernel::from_source(&program, name, device)
}

/// A block for each tile of `tokens`, in `heads` heads of each sequence.
fn grid(shape: &Shape, tokens: u32, heads: u32) -> Grid {
    let blocks = [heads as usize, shape.batch as usize, (tokens as usize).div_ceil(TILE)];
    let columns = (shape.size as usize).next_multiple_of(64);
    let shared_bytes = TILE * (5 * columns * size_of::<u16>() + 4 * size_of::<f32>());
    Grid::new(blocks, [2 * TILE]).with_shared_bytes(shared_bytes)
}

fn layout(problem: &Problem) -> [Steps; 4] {
    let [queries, keys, values] = problem.qkv;
    [queries, keys, values, problem.output].map(Steps::from)
}

/// Gives `false`, and queues nothing, if the kernel cannot do it.
pub(super) fn forward<T: Float>(
    problem: &Problem,
    qkv: [View<T>; 3],
    output: &mut ViewMut<T>,
    log_sums: &mut Buffer<f32>,
) -> Result<bool> {
    let tensors = problem.forward_tensors(qkv, (&*output).into());
    let blocks = &blocks(&problem.shape)[..1];
    let Some(kernel) = kernel(problem, blocks, &tensors, "forward")? else { return Ok(false) };
    let (Problem { shape, query_lengths, key_lengths, stream, .. }, [queries, keys, values]) = (problem, qkv);
    let arguments =
        (queries, keys, values, output, log_sums, *shape, *query_lengths, *key_lengths, layout(problem));
    // SAFETY: the problem was checked, its heads are aligned, and lengths are clamped on the device.
    unsafe { kernel.launch(grid(shape, shape.queries, shape.heads), arguments, stream) }.map(|()| true)
}

/// As [`forward`].
pub(super) fn backward<T: Float>(
    problem: &Problem,
    given: &Backward<T>,
    gradients: &mut Qkv<ViewMut<T>>,
) -> Result<bool> {
    let tensors = problem.backward_tensors(given, gradients);
    let blocks = &blocks(&problem.shape);
    let Some(kernel) = kernel(problem, blocks, &tensors, "backward")? else { return Ok(false) };
    let Problem { shape, query_lengths, key_lengths, stream, .. } = problem;
    let Backward { qkv: [queries, keys, values], output, log_sums, output_gradient } = *given;
    let (d_queries, [d_keys, d_values]) = gradients.first_and_others();
    let arguments = (
        queries,
        keys,
        values,
        output,
        log_sums,
        output_gradient,
        d_queries,
        Optional(d_keys),
        Optional(d_values),
        *shape,
        *query_lengths,
        *key_lengths,
        layout(problem),
    );
    let grid = grid(shape, shape.queries.max(shape.keys), shape.heads + shape.key_heads);
    // SAFETY: as in `forward`, and the gradients' heads are apart.
    unsafe { kernel.launch(grid, arguments, stream) }.map(|()| true)
}
