//! Copies between the caller's heads and dense matrices, with zeros for padding.
//!
//! A product would turn a NaN in the padding into a NaN in the result, even with a weight of zero.

use anyaccel_core::{Buffer, Grid, Optional, Result, View, ViewMut};
use bytemuck::{Pod, Zeroable};

use super::layout::Heads;
use super::problem::{PACK, Problem, Source, Steps};
use crate::Float;

const SOURCE: Source = Source { file: "padding.cu", text: include_str!("padding.cu"), team: [0; 2] };
const BLOCK_ROWS: u32 = 64;

/// A tensor as dense matrices, each row of which is a head.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Packing {
    /// For each sequence.
    matrices: u32,
    /// The places for tokens in a matrix.
    slots: u32,
    /// The heads of each token in a matrix.
    group: u32,
    is_queries: u32,
    /// Whether a sequence's last query takes the last slot, so that the padding comes first.
    is_flush_right: u32,
    block_rows: u32,
}

impl Packing {
    /// A matrix for each head. `index` is 0 for the queries and their like, and more for the keys and values.
    pub fn by_head(heads: &Heads, index: usize) -> Self {
        Self {
            matrices: heads.heads as u32,
            slots: heads.tokens as u32,
            group: 1,
            is_queries: (index == 0).into(),
            is_flush_right: 0,
            block_rows: BLOCK_ROWS,
        }
    }

    /// A matrix for each key head. Keys are padded to whole packs. Queries are flush right, so that whatever the
    /// lengths, a causal mask hides at least what it would with none.
    pub fn by_key_head(problem: &Problem, index: usize) -> Self {
        let (plain, shape) = (Self::by_head(&problem.qkv[index], index), problem.shape);
        match index {
            0 => Self { matrices: shape.key_heads, group: shape.group() as u32, is_flush_right: 1, ..plain },
            _ => Self { slots: plain.slots.next_multiple_of(PACK as u32), ..plain },
        }
    }

    pub fn rows(&self) -> usize {
        self.slots as usize * self.group as usize
    }

    /// The elements of all matrices.
    pub fn len(&self, problem: &Problem) -> usize {
        problem.shape.batch as usize * self.matrices as usize * self.rows() * problem.shape.width()
    }

    fn grid(&self, problem: &Problem) -> Grid {
        let blocks =
            problem.shape.batch as usize * self.matrices as usize * self.rows().div_ceil(BLOCK_ROWS as usize);
        let across = (problem.shape.width() / PACK).min(32);
        Grid::new([blocks], [across, (256 / across).min(self.rows())].map(|threads| problem.threads(threads)))
    }

    pub fn pack<T: Float>(self, problem: &Problem, tensor: View<T>, heads: Heads) -> Result<Buffer<T>> {
        let Problem { shape, query_lengths, key_lengths, stream, .. } = problem;
        let mut matrices = Buffer::new(self.len(problem), stream)?;
        if !matrices.is_empty() {
            let arguments =
                (tensor, &mut matrices, *shape, *query_lengths, *key_lengths, Steps::from(heads), self);
            // SAFETY: the problem was checked, so the heads lie in the tensor, and the matrices were made to fit.
            unsafe { problem.kernel::<T>(SOURCE, "pack")?.launch(self.grid(problem), arguments, stream) }?;
        }
        Ok(matrices)
    }

    /// Writes the heads that count from `matrices`, if there are any, and zeros in the others and their `log_sums`.
    pub fn unpack<T: Float>(
        self,
        problem: &Problem,
        matrices: Option<&Buffer<f32>>,
        (tensor, heads): (&mut ViewMut<T>, Heads),
        log_sums: Option<&mut Buffer<f32>>,
    ) -> Result<()> {
        let Problem { shape, query_lengths, key_lengths, stream, .. } = problem;
        if self.len(problem) == 0 {
            return Ok(());
        }
        let (matrices, log_sums, steps) = (Optional(matrices), Optional(log_sums), Steps::from(heads));
        let arguments = (matrices, tensor, log_sums, *shape, *query_lengths, *key_lengths, steps, self);
        // SAFETY: as in `pack`, and the heads of an output were checked to be apart.
        unsafe { problem.kernel::<T>(SOURCE, "unpack")?.launch(self.grid(problem), arguments, stream) }
    }
}

/// The number of queries and of keys in each sequence, for a library that trusts them.
pub(super) fn settle<T: Float>(problem: &Problem) -> Result<[Buffer<i32>; 2]> {
    let Problem { shape, query_lengths, key_lengths, stream, .. } = problem;
    let batch = shape.batch as usize;
    let (mut queries, mut keys) = (Buffer::new(batch, stream)?, Buffer::new(batch, stream)?);
    let arguments = (&mut queries, &mut keys, *shape, *query_lengths, *key_lengths);
    // SAFETY: all four have an element for each sequence.
    unsafe { problem.kernel::<T>(SOURCE, "settle")?.launch(Grid::linear(batch), arguments, stream) }?;
    Ok([queries, keys])
}
