//! The forward pass for a few queries, whose time is that of reading the keys and values.

use anyaccel_core::{Buffer, Grid, Result, View, ViewMut};

use super::problem::{PACK, Problem, Shape, Source, Steps, is_aligned};
use crate::Float;

const MOST_QUERIES: u32 = 8;
const MOST_SIZE: u32 = 256;
const THREADS: usize = 128;
/// The lanes and the rows of a team on NVIDIA's matrix cores, and the fewest keys that are worth one.
const MATRIX_TEAM: ([usize; 2], usize) = ([THREADS, 8], 64);

pub(super) fn suits(shape: &Shape) -> bool {
    shape.queries <= MOST_QUERIES && shape.size <= MOST_SIZE
}

pub(super) fn forward<T: Float>(
    problem: &Problem,
    qkv: [View<T>; 3],
    output: ViewMut<T>,
    log_sums: &mut Buffer<f32>,
) -> Result<()> {
    let Problem { shape, query_lengths, key_lengths, stream, .. } = problem;
    let (properties, packs) = (problem.device().properties()?, shape.width() / PACK);
    let rows = shape.queries as usize * shape.group();
    let has_matrix_cores = size_of::<T>() == 2
        && problem.is_on_ampere_or_later()?
        && qkv.iter().zip(&problem.qkv).all(|(&buffer, heads)| is_aligned(buffer, heads));
    let (team @ [lanes, team_rows], fewest_keys) = match has_matrix_cores {
        true => MATRIX_TEAM,
        false => (
            [problem.threads(packs.next_power_of_two()), if rows > 1 { 4 } else { 1 }],
            if problem.is_on_cpu() { 64 } else { 8 },
        ),
    };
    let source = Source { file: "decode.cu", text: include_str!("decode.cu"), team };
    let (decode, combine) = (problem.kernel::<T>(source, "decode")?, problem.kernel::<T>(source, "combine")?);

    let (batch, threads) = (shape.batch as usize, problem.threads(THREADS));
    let at_once = properties.processors * decode.occupancy(threads, 0)?.max(1) * threads / lanes;
    let teams = rows.div_ceil(team_rows) * shape.key_heads as usize;
    let splits = splits(batch * teams, at_once).min(shape.keys as usize / fewest_keys).max(1);

    let mut partials = Buffer::<[f32; 2]>::new(log_sums.len() * splits, stream)?;
    let mut sums = Buffer::<f32>::new(partials.len() * shape.width(), stream)?;
    let ([queries, keys, values], [of_queries, of_keys, of_values]) = (qkv, problem.qkv.map(Steps::from));
    let arguments = (
        queries,
        keys,
        values,
        &mut sums,
        &mut partials,
        *shape,
        *query_lengths,
        *key_lengths,
        of_queries,
        of_keys,
        of_values,
        splits as u32,
    );
    let grid = Grid::new([(teams * splits * lanes).div_ceil(threads), batch], [threads]);
    // SAFETY: the problem was checked, lengths are clamped on the device, and each split of each query has its room.
    unsafe { decode.launch(grid, arguments, stream) }?;

    let lanes = problem.threads(splits.next_power_of_two().min(properties.warp_size));
    let grid = Grid::new([(log_sums.len() * packs * lanes).div_ceil(threads)], [threads]);
    let of_output = Steps::from(problem.output);
    let arguments = (&sums, &partials, output, log_sums, *shape, of_output, splits as u32, lanes as u32);
    // SAFETY: the same, and the output's heads are apart.
    unsafe { combine.launch(grid, arguments, stream) }
}

/// The fewest splits of the keys that keep most of the device busy, in each round of `at_once` teams.
fn splits(teams: usize, at_once: usize) -> usize {
    let fills = |rounds: usize| (rounds * at_once) % teams <= rounds * at_once / 8;
    (1..=4).find(|&rounds| fills(rounds)).unwrap_or(4) * at_once / teams
}
