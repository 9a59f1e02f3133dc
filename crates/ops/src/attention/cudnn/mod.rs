//! Attention by cuDNN, for 16-bit elements on NVIDIA's cards from Ampere on.
//!
//! cuDNN trusts the lengths, may read the padding, and does not always write it. So with lengths it is given clamped
//! ones and copies of its inputs, and the padding of its outputs is cleared afterwards.

mod graph;
mod library;
mod patterns;
mod plans;

use anyaccel_core::driver::DataType;
use anyaccel_core::{Buffer, Optional, RawStream, Result, View, ViewMut};
use graph::{BFLOAT16, Form, HALF};
use patterns::{Id, Pattern};
use plans::Planner;

use super::layout::Heads;
use super::padding::{Packing, settle};
use super::problem::{PACK, Problem, is_aligned};
use super::{Backward, Qkv, Strides};
use crate::Float;
use crate::kernels::starts_a_pack;

const MOST_SIZE: u32 = 256;
const MOST_ELEMENTS: u128 = i32::MAX as u128;
/// Up to this version, the backward pass needs lengths unless the keys are whole tiles of 128.
const LAST_WITH_WHOLE_TILES: usize = 91500;

/// A call that cuDNN has a plan for.
struct Call<'a> {
    problem: &'a Problem<'a>,
    planner: &'static Planner,
    pattern: Pattern,
    workspace: usize,
}

/// A tensor that cuDNN reads: the caller's own, or a copy with zeros for padding.
struct Input<'a, T> {
    given: View<'a, T>,
    copy: Option<Buffer<T>>,
}

impl<T: Float> Input<'_, T> {
    fn view(&self) -> View<'_, T> {
        self.copy.as_ref().map_or(self.given, View::from)
    }
}

/// `index` is 0 for the queries and their like.
fn needs_copy(problem: &Problem, index: usize) -> bool {
    let has_unseeing_queries = problem.key_lengths.0.is_some() || problem.shape.queries > problem.shape.keys;
    problem.query_lengths.0.is_some()
        || if index == 0 { has_unseeing_queries } else { problem.key_lengths.0.is_some() }
}

fn form(heads: Heads) -> Form {
    // The stride of an axis with one step may be anything, but cuDNN checks it.
    let whole = (heads.end() as usize - heads.strides.start).next_multiple_of(PACK);
    let [sequence, token, head] = heads.axes().map(|(count, stride)| if count > 1 { stride } else { whole });
    let sizes = [heads.batch, heads.heads, heads.tokens, heads.size];
    Form {
        sizes: sizes.map(|size| size as i64),
        strides: [sequence, head, token, 1].map(|stride| stride as i64),
    }
}

impl<'a> Call<'a> {
    /// `tensors` are all that it would read or write.
    fn new<T: Float>(
        problem: &'a Problem,
        tensors: &[(View<T>, Heads)],
        is_backward: bool,
    ) -> Result<Option<Self>> {
        let shape = problem.shape;
        let element = match T::TYPE {
            DataType::F16 => HALF,
            DataType::Bf16 => BFLOAT16,
            _ => return Ok(None),
        };
        let takes = |(buffer, heads): &(View<T>, Heads)| {
            let elements = (heads.batch * heads.tokens * heads.heads) as u128 * heads.size as u128;
            heads.tokens > 1
                && heads.end().max(elements) <= MOST_ELEMENTS
                && heads.axes().iter().all(|&(count, stride)| count == 1 || stride > 0)
                && is_aligned(*buffer, heads)
        };
        let suits = problem.is_on_ampere_or_later()? && shape.size <= MOST_SIZE;
        // Its kernels scale the largest score, which is then no longer the largest.
        if !(suits && shape.scale > 0.0 && tensors.iter().all(takes)) {
            return Ok(None);
        }
        let Some(planner) = Planner::of(&problem.stream)? else { return Ok(None) };

        let read = |heads: Heads, index| match needs_copy(problem, index) {
            true => {
                form(Heads { strides: Strides::heads_first(heads.tokens, heads.heads, heads.size), ..heads })
            }
            false => form(heads),
        };
        let [queries, keys, values] = problem.qkv;
        let pattern = Pattern {
            element,
            is_causal: shape.is_causal != 0,
            has_lengths: problem.query_lengths.0.or(problem.key_lengths.0).is_some()
                || (shape.is_causal != 0 && shape.queries != shape.keys)
                || (is_backward
                    && planner.cudnn.version() <= LAST_WITH_WHOLE_TILES
                    && !shape.keys.is_multiple_of(128)),
            qkv: [read(queries, 0), read(keys, 1), read(values, 2)],
            output: form(problem.output),
            gradients: is_backward
                .then(|| [form(queries), form(keys), form(values), read(problem.output, 0)]),
        };
        let workspace = planner.prepare(&pattern, &problem.stream)?;
        Ok(workspace.map(|workspace| Self { problem, planner, pattern, workspace }))
    }

    fn input<'t, T: Float>(&self, tensor: View<'t, T>, heads: Heads, index: usize) -> Result<Input<'t, T>> {
        let copy = needs_copy(self.problem, index)
            .then(|| Packing::by_head(&heads, index).pack(self.problem, tensor, heads));
        Ok(Input { given: tensor.slice(heads.strides.start..)?, copy: copy.transpose()? })
    }

    fn inputs<'t, T: Float>(&self, qkv: [View<'t, T>; 3]) -> Result<[Input<'t, T>; 3]> {
        let one = |index| self.input(qkv[index], self.problem.qkv[index], index);
        Ok([one(0)?, one(1)?, one(2)?])
    }

    fn lengths<T: Float>(&self) -> Result<[Option<Buffer<i32>>; 2]> {
        Ok(if self.pattern.has_lengths { settle::<T>(self.problem)?.map(Some) } else { [None, None] })
    }

    /// Queues it. `addresses` are those of the tensors in the order of [`Id`].
    ///
    /// # Safety
    /// It is called within `lend`, which gave the stream and every address that the pattern needs.
    unsafe fn run(&self, stream: RawStream, addresses: &[u64], workspace: u64) -> Result<()> {
        let scalars = [self.problem.shape.scale, 1.0, f32::NEG_INFINITY, f32::NEG_INFINITY].map(Scalar);
        let address = |id: i64| match usize::try_from(id - Id::Scale as i64) {
            Ok(nth) => std::ptr::from_ref(&scalars[nth].0) as u64,
            Err(_) => addresses[(id - Id::Queries as i64) as usize],
        };
        // SAFETY: passed on to the caller. The scalars are read before this returns.
        unsafe { self.planner.run(&self.pattern, stream, address, workspace) }
    }

    fn clear_padding<T: Float>(
        &self,
        tensor: (&mut ViewMut<T>, Heads),
        index: usize,
        log_sums: Option<&mut Buffer<f32>>,
    ) -> Result<()> {
        match self.pattern.has_lengths {
            true => Packing::by_head(&tensor.1, index).unpack(self.problem, None, tensor, log_sums),
            false => Ok(()),
        }
    }
}

/// Aligned as every tensor is declared to be.
#[repr(align(16))]
struct Scalar(f32);

/// Gives `false`, and queues nothing, if cuDNN cannot do it.
pub(super) fn forward<T: Float>(
    problem: &Problem,
    qkv: [View<T>; 3],
    output: &mut ViewMut<T>,
    log_sums: &mut Buffer<f32>,
) -> Result<bool> {
    let tensors = problem.forward_tensors(qkv, (&*output).into());
    let Some(call) = Call::new(problem, &tensors, false)? else { return Ok(false) };
    let ([queries, keys, values], [query_lengths, key_lengths]) = (call.inputs(qkv)?, call.lengths::<T>()?);
    let mut workspace = Buffer::<u8>::new(call.workspace, &problem.stream)?;
    let buffers = (
        queries.view(),
        keys.view(),
        values.view(),
        output.slice_mut(problem.output.strides.start..)?,
        &mut *log_sums,
        Optional(query_lengths.as_ref()),
        Optional(key_lengths.as_ref()),
        &mut workspace,
    );
    // SAFETY: these are the tensors of the forward pattern, whose forms were checked to lie within them.
    problem.stream.lend(buffers, |stream, [tensors @ .., workspace]| unsafe {
        call.run(stream, &tensors, workspace)
    })??;
    call.clear_padding((output, problem.output), 0, Some(log_sums))?;
    Ok(true)
}

/// As [`forward`].
pub(super) fn backward<T: Float>(
    problem: &Problem,
    given: &Backward<T>,
    gradients: &mut Qkv<ViewMut<T>>,
) -> Result<bool> {
    let tensors = problem.backward_tensors(given, gradients);
    let Some(call) = Call::new(problem, &tensors, true)? else { return Ok(false) };
    let ([queries, keys, values], [query_lengths, key_lengths]) =
        (call.inputs(given.qkv)?, call.lengths::<T>()?);
    let d_output = call.input(given.output_gradient, problem.output, 0)?;
    let (stream, rows) = (&problem.stream, problem.shape.query_rows());
    // The caller's log sums may be a range at any address.
    let copy = (!starts_a_pack(given.log_sums)).then(|| given.log_sums.clone_to(stream)).transpose()?;
    let log_sums = Input { given: given.log_sums, copy };

    let (mut expected, mut workspace) =
        (Buffer::<f32>::new(rows, stream)?, Buffer::<u8>::new(call.workspace, stream)?);
    let mut query_sums = Buffer::<f32>::new(rows * problem.shape.width(), stream)?;
    let (d_queries, [d_keys, d_values]) = gradients.first_and_others();
    let is_packed = d_keys.is_none();
    let buffers = (
        queries.view(),
        keys.view(),
        values.view(),
        given.output.slice(problem.output.strides.start..)?,
        log_sums.view(),
        Optional(query_lengths.as_ref()),
        Optional(key_lengths.as_ref()),
        d_output.view(),
        d_queries,
        Optional(d_keys),
        Optional(d_values),
        &mut expected,
        &mut query_sums,
        &mut workspace,
    );
    stream.lend(buffers, |stream, [mut tensors @ .., workspace]| {
        let gradients = &mut tensors[Id::QueryGradient as usize - Id::Queries as usize..][..3];
        if is_packed {
            gradients.fill(gradients[0]);
        }
        for (address, heads) in gradients.iter_mut().zip(problem.qkv) {
            *address += (heads.strides.start * size_of::<T>()) as u64;
        }
        // SAFETY: these are the tensors of the backward pattern, whose forms were checked to lie within them.
        unsafe { call.run(stream, &tensors, workspace) }
    })??;
    for (index, &heads) in problem.qkv.iter().enumerate() {
        call.clear_padding((gradients.get_mut(index), heads), index, None)?;
    }
    Ok(true)
}
