//! The portable version: matrix products around a softmax, for one tile of queries at a time.
//!
//! Each device's own library does the products, on its matrix cores if it has any. Only one tile's scores exist at
//! once, and the backward pass computes them again.

use anyaccel_core::{Buffer, Grid, MatMul, MatMulElement, Result, View, ViewMut};
use bytemuck::{Pod, Zeroable};

use super::padding::Packing;
use super::problem::{PACK, Problem, Source};
use super::{Backward, Qkv};
use crate::Float;

const SOURCE: Source = Source { file: "tiles.cu", text: include_str!("tiles.cu"), team: [0; 2] };
/// The most scores at once. On the CPU they should stay in its caches.
const MOST_SCORES: usize = 1 << 26;
const MOST_SCORES_ON_CPU: usize = 1 << 21;
const MOST_MATRICES: usize = 65_535;
/// What the kernels multiply the weights by.
const GAIN: f32 = (1 << 14) as f32;

/// Some rows of some matrices of queries, and the keys that any of them can see.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Tile {
    first_matrix: u32,
    first_row: u32,
    rows: u32,
    columns: u32,
}

/// A tile's place among the packed matrices.
struct Part<'a> {
    problem: &'a Problem<'a>,
    tile: Tile,
    matrices: usize,
    /// Where it starts among the queries or their like, and the stride of their matrices.
    queries: (usize, usize),
    keys: (usize, usize),
}

impl<'a> Part<'a> {
    fn all(problem: &'a Problem) -> Vec<Self> {
        let (shape, width) = (problem.shape, problem.shape.width());
        let (queries, keys, group) = (shape.queries as usize, shape.keys as usize, shape.group());
        let [query_rows, key_rows] = [0, 1].map(|index| Packing::by_key_head(problem, index).rows());
        let all_matrices = shape.batch as usize * shape.key_heads as usize;
        let most = if problem.is_on_cpu() { MOST_SCORES_ON_CPU } else { MOST_SCORES };
        // Small tiles skip more of what a causal mask hides, and large ones multiply faster.
        let tokens = (queries / 4).next_power_of_two().clamp(64, 512);
        let tile_rows = (tokens * group).min((most / key_rows.max(1)).max(64));

        let mut parts = Vec::new();
        for first_row in (0..query_rows).step_by(tile_rows) {
            let rows = tile_rows.min(query_rows - first_row);
            let later = queries - (first_row + rows).div_ceil(group);
            let visible = if shape.is_causal == 0 { keys } else { keys.saturating_sub(later) };
            let columns = visible.next_multiple_of(PACK);
            let step = (most / (rows * columns.max(PACK))).clamp(1, MOST_MATRICES);
            for first_matrix in (0..all_matrices).step_by(step) {
                parts.push(Self {
                    problem,
                    tile: bytemuck::cast([first_matrix, first_row, rows, columns].map(|count| count as u32)),
                    matrices: step.min(all_matrices - first_matrix),
                    queries: ((first_matrix * query_rows + first_row) * width, query_rows * width),
                    keys: (first_matrix * key_rows * width, key_rows * width),
                });
            }
        }
        // A query that sees no key is padding.
        parts.retain(|part| part.tile.columns > 0);
        parts
    }

    /// The rows, the columns, and the width of a head.
    fn sizes(&self) -> [usize; 3] {
        [self.tile.rows as usize, self.tile.columns as usize, self.problem.shape.width()]
    }

    /// Room for the scores of any of them.
    fn scores<U: Pod>(parts: &[Self], problem: &Problem) -> Result<Buffer<U>> {
        let lens = parts.iter().map(|part| part.matrices * part.sizes()[0] * part.sizes()[1]);
        Buffer::new(lens.max().unwrap_or(0), &problem.stream)
    }

    fn grid(&self) -> Grid {
        let [rows, columns, _] = self.sizes();
        let threads = (columns / (4 * PACK)).next_power_of_two().clamp(32, 256);
        Grid::new([rows, self.matrices], [self.problem.threads(threads)])
    }

    /// `scores = scale · queries · keysᵀ`
    fn compare<T: MatMulElement<f32>>(
        &self,
        [queries, keys]: [&Buffer<T>; 2],
        scale: f32,
        scores: &mut Buffer<f32>,
    ) -> Result<()> {
        let [rows, columns, width] = self.sizes();
        MatMul::new(rows, columns, width)
            .transpose_b()
            .alpha(scale.into())
            .batches(self.matrices, [self.queries.1, self.keys.1, rows * columns])
            .run(queries.slice(self.queries.0..)?, keys.slice(self.keys.0..)?, scores, &self.problem.stream)
    }

    /// `queries = scale · weights · keys`
    fn mix_keys<T: MatMulElement<f32>>(
        &self,
        [weights, keys]: [&Buffer<T>; 2],
        scale: f32,
        queries: &mut Buffer<f32>,
    ) -> Result<()> {
        let [rows, columns, width] = self.sizes();
        MatMul::new(rows, width, columns)
            .alpha(scale.into())
            .batches(self.matrices, [rows * columns, self.keys.1, self.queries.1])
            .run(
                weights,
                keys.slice(self.keys.0..)?,
                queries.slice_mut(self.queries.0..)?,
                &self.problem.stream,
            )
    }

    /// `keys += scale · weightsᵀ · queries`
    fn mix_queries<T: MatMulElement<f32>>(
        &self,
        [weights, queries]: [&Buffer<T>; 2],
        scale: f32,
        keys: &mut Buffer<f32>,
    ) -> Result<()> {
        let [rows, columns, width] = self.sizes();
        MatMul::new(columns, width, rows)
            .transpose_a()
            .alpha(scale.into())
            .beta(1.0)
            .batches(self.matrices, [rows * columns, self.queries.1, self.keys.1])
            .run(
                weights,
                queries.slice(self.queries.0..)?,
                keys.slice_mut(self.keys.0..)?,
                &self.problem.stream,
            )
    }
}

fn pack<T: Float>(problem: &Problem, qkv: [View<T>; 3]) -> Result<[Buffer<T>; 3]> {
    let one = |index| Packing::by_key_head(problem, index).pack(problem, qkv[index], problem.qkv[index]);
    Ok([one(0)?, one(1)?, one(2)?])
}

pub(super) fn forward<T: Float>(
    problem: &Problem,
    qkv: [View<T>; 3],
    mut output: ViewMut<T>,
    log_sums: &mut Buffer<f32>,
) -> Result<()> {
    let Problem { shape, query_lengths, key_lengths, stream, .. } = problem;
    let (softmax, parts) = (problem.kernel::<T>(SOURCE, "softmax")?, Part::all(problem));
    let [queries, keys, values] = pack(problem, qkv)?;
    let (mut scores, mut weights) = (Part::scores(&parts, problem)?, Part::scores::<T>(&parts, problem)?);
    let mut mixed = Buffer::new(queries.len(), stream)?;
    for part in &parts {
        part.compare([&queries, &keys], shape.scale, &mut scores)?;
        let arguments =
            (&mut scores, &mut weights, &mut *log_sums, *shape, *query_lengths, *key_lengths, part.tile);
        // SAFETY: both matrices have room for the tile, which has every key that its rows can see.
        unsafe { softmax.launch(part.grid(), arguments, stream) }?;
        part.mix_keys([&weights, &values], 1.0 / GAIN, &mut mixed)?;
    }
    Packing::by_key_head(problem, 0).unpack(
        problem,
        Some(&mixed),
        (&mut output, problem.output),
        Some(log_sums),
    )
}

pub(super) fn backward<T: Float>(
    problem: &Problem,
    given: &Backward<T>,
    gradients: &mut Qkv<ViewMut<T>>,
) -> Result<()> {
    let Problem { shape, query_lengths, key_lengths, stream, .. } = problem;
    let (softmax_backward, parts) = (problem.kernel::<T>(SOURCE, "softmax_backward")?, Part::all(problem));
    let [queries, keys, values] = pack(problem, given.qkv)?;
    let d_output = Packing::by_key_head(problem, 0).pack(problem, given.output_gradient, problem.output)?;
    let (mut scores, mut d_weights) = (Part::scores(&parts, problem)?, Part::scores(&parts, problem)?);
    let (mut weights, mut d_scores) =
        (Part::scores::<T>(&parts, problem)?, Part::scores::<T>(&parts, problem)?);
    let mut d_queries = Buffer::new(queries.len(), stream)?;
    let (mut d_keys, mut d_values) =
        (Buffer::zeroed(keys.len(), stream)?, Buffer::zeroed(keys.len(), stream)?);
    for part in &parts {
        part.compare([&queries, &keys], shape.scale, &mut scores)?;
        part.compare([&d_output, &values], 1.0, &mut d_weights)?;
        let arguments = (
            &mut scores,
            &d_weights,
            given.log_sums,
            &mut weights,
            &mut d_scores,
            *shape,
            *query_lengths,
            *key_lengths,
            part.tile,
        );
        // SAFETY: as in `forward`, and there is a log sum for each query.
        unsafe { softmax_backward.launch(part.grid(), arguments, stream) }?;
        part.mix_queries([&weights, &d_output], 1.0 / GAIN, &mut d_values)?;
        part.mix_queries([&d_scores, &queries], shape.scale, &mut d_keys)?;
        part.mix_keys([&d_scores, &keys], shape.scale, &mut d_queries)?;
    }
    for (index, sums) in [d_queries, d_keys, d_values].iter().enumerate() {
        let tensor = (gradients.get_mut(index), problem.qkv[index]);
        Packing::by_key_head(problem, index).unpack(problem, Some(sums), tensor, None)?;
    }
    Ok(())
}
