//! A part with few rows. Reading `b` takes most of the time, so it is read once, in the order in which it is stored.

use crate::element::is_sum;
use crate::kernel::{Cells, Instruction, Kernel, Rows, Sum};
use crate::output::{Terms, finish};
use crate::pack::{Block, pack_cells, pack_left};
use crate::product::Product;
use crate::scratch::Scratch;
use crate::split::{Costs, Part, pieces};
use crate::vector::{LINE, MOST_LANES, Vector, prefetch};

/// The most bytes of `a`, or of sums, that are used again and again. They fit the core's first cache.
const REUSED_BYTES: usize = 24 << 10;
/// The processor prefetches longer pieces of rows by itself, and asking for those too would slow it down.
const SHORT_BYTES: usize = 1024;
const BYTES_AHEAD: usize = 8 << 10;
/// A larger `b` does not stay in the cores' own caches from one product to the next.
const CACHED_BYTES: usize = 16 << 20;

/// Whether the columns of `b` are stored in one piece, so that each sum is a dot product.
pub(crate) fn has_whole_columns(product: &Product) -> bool {
    product.b.row_step == 1 && (product.b.column_step != 1 || product.sizes[1] == 1)
}

/// Whether this is the faster way for a product.
pub(crate) fn suits(product: &Product) -> bool {
    let [m, n, k] = product.sizes;
    if has_whole_columns(product) {
        // A dot product must be long enough to pay for adding up its lanes.
        return m <= 16 && k >= 8 * m;
    }
    // A tile that is one vector wide has too few sums to keep the processor busy.
    m <= 12 || m <= 16 && n <= MOST_LANES && k >= 256
}

pub(crate) fn costs<K: Kernel>(product: &Product) -> Costs {
    let [m, n, k] = product.sizes;
    let is_cached = n.saturating_mul(k) <= CACHED_BYTES / size_of::<K::Input>();
    Costs {
        units: [m, MOST_LANES, 16],
        panel: 1,
        most_rows: m,
        most_columns: REUSED_BYTES / size_of::<Sum<K>>() / m,
        multiplication: 2.0 / K::SPEED as f64,
        left: 0.5,
        right: 0.1 * size_of::<K::Input>() as f64,
        // Memory is slow to deliver a short piece of each row.
        step: if has_whole_columns(product) {
            0.0
        } else if is_cached {
            30.0
        } else {
            100.0
        },
    }
}

/// Computes a part. Its sums go to `kept` if that is given, which has room for whole vectors, or else to the output.
pub(crate) unsafe fn compute<K: Kernel, I: Instruction<K::Vector>>(
    product: &Product,
    part: &Part,
    kept: Option<Rows<Sum<K>>>,
) {
    let (m, width) = (part.rows.len(), part.columns.len().next_multiple_of(K::Vector::LANES));
    let height = m.next_multiple_of(K::Vector::LANES);
    // A transposed `a` is packed in whole vectors of rows.
    let packed_rows = if product.a.column_step == 1 || has_whole_columns(product) { m } else { height };
    let depth = (REUSED_BYTES / size_of::<Sum<K>>() / packed_rows)
        .min(part.depth.len().div_ceil(K::CELL))
        .next_multiple_of(MOST_LANES);
    let left_len = height * depth;
    let scratch = Scratch::<Sum<K>>::new(left_len + m * width);
    let left = Rows { start: scratch.start, step: depth };
    let sums = kept.unwrap_or(Rows { start: scratch.start.wrapping_add(left_len), step: width });
    // SAFETY: passed on to the caller, and the scratch has room for the rows of `a` and for the sums.
    unsafe {
        for row in 0..m {
            sums.address(row, 0).write_bytes(0, width);
        }
        for range in pieces(&part.depth, depth * K::CELL) {
            let block = Block::new(&product.a, part.batch, &part.rows, &range);
            let start = product.b.at::<K::Input>(part.batch, range.start, part.columns.start);
            let sizes = [m, part.columns.len(), range.len()];
            if has_whole_columns(product) {
                pack_left::<K>(block, left);
                add_columns::<K, I>(sizes, left, Rows { start, step: product.b.column_step }, sums);
                continue;
            }
            let a = if is_sum::<K::Vector, K::Input>() {
                let start = product.a.at::<K::Input>(part.batch, part.rows.start, range.start);
                Cells::new(start, product.a.row_step, product.a.column_step)
            } else {
                pack_cells::<K>(block, left, false)
            };
            add_rows::<K, I>(sizes, a, Rows { start, step: product.b.row_step }, sums);
        }
        if kept.is_none() {
            finish::<K::Vector, K::Input>(product, part, Terms::one(sums));
        }
    }
}

/// Adds multiples of the rows of `b` to the sums.
unsafe fn add_rows<K: Kernel, I: Instruction<K::Vector>>(
    [m, n, k]: [usize; 3],
    a: Cells,
    b: Rows<K::Input>,
    sums: Rows<Sum<K>>,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        I::enabled(
            #[inline(always)]
            move || {
                let mut row = 0;
                while row < k {
                    let (a, b) = (a.at(0, row / K::CELL), b.at(row, 0));
                    row += match (k - row) / K::CELL {
                        8.. if K::Vector::HAS_MANY && K::CELL == 1 => {
                            add_some_rows::<K, I, 8>([m, n, 8], a, b, sums)
                        }
                        4.. => add_some_rows::<K, I, 4>([m, n, 4 * K::CELL], a, b, sums),
                        _ => add_some_rows::<K, I, 1>([m, n, K::CELL.min(k - row)], a, b, sums),
                    };
                }
            },
        );
    }
}

/// Returns `k`: the number of rows, which make `COUNT` cells.
#[inline(always)]
unsafe fn add_some_rows<K: Kernel, I: Instruction<K::Vector>, const COUNT: usize>(
    [m, n, k]: [usize; 3],
    a: Cells,
    b: Rows<K::Input>,
    sums: Rows<Sum<K>>,
) -> usize {
    if n * size_of::<K::Input>() <= SHORT_BYTES && n < b.step {
        let ahead = (BYTES_AHEAD / (n * size_of::<K::Input>()).max(LINE)).max(k);
        for row in ahead..ahead + k {
            (0..n).step_by(LINE / size_of::<K::Input>()).for_each(|column| prefetch(b.address(row, column)));
        }
    }
    let mut column = 0;
    // SAFETY: passed on to the caller.
    unsafe {
        while column + 2 * K::Vector::LANES <= n {
            add_patch::<K, I, COUNT, 2>([m, K::Vector::LANES, k], a, b.at(0, column), sums.at(0, column));
            column += 2 * K::Vector::LANES;
        }
        while column < n {
            add_patch::<K, I, COUNT, 1>([m, n - column, k], a, b.at(0, column), sums.at(0, column));
            column += K::Vector::LANES;
        }
    }
    k
}

/// Holds `k` rows of `b` in registers, as `COUNT` times `VECTORS` vectors of up to `lanes` cells.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices also give addresses")]
unsafe fn add_patch<K: Kernel, I: Instruction<K::Vector>, const COUNT: usize, const VECTORS: usize>(
    [m, lanes, k]: [usize; 3],
    a: Cells,
    b: Rows<K::Input>,
    sums: Rows<Sum<K>>,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        let mut patch = [[K::Vector::zero(); VECTORS]; COUNT];
        for index in 0..COUNT {
            for vector in 0..VECTORS {
                let (row, column) = (index * K::CELL, vector * K::Vector::LANES);
                let next = (row + 1 < k).then_some(b.address(row + 1, column).cast_const());
                patch[index][vector] = K::load_across(b.address(row, column), next, lanes);
            }
        }
        for row in 0..m {
            let place = sums.address(row, 0).cast::<[K::Vector; VECTORS]>();
            let mut sums = place.read();
            for index in 0..COUNT {
                let factor = a.splat(row, index);
                for vector in 0..VECTORS {
                    sums[vector] = I::apply(factor, patch[index][vector], sums[vector]);
                }
            }
            place.write(sums);
        }
    }
}

/// Adds the dot products of the rows of `a` and the columns of `b`, which are the rows of `columns`.
unsafe fn add_columns<K: Kernel, I: Instruction<K::Vector>>(
    [m, n, k]: [usize; 3],
    a: Rows<Sum<K>>,
    columns: Rows<K::Input>,
    sums: Rows<Sum<K>>,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        I::enabled(
            #[inline(always)]
            move || {
                let mut column = 0;
                while column < n {
                    let (columns, sums) = (columns.at(column, 0), sums.at(0, column));
                    column += match n - column {
                        4.. => add_some_columns::<K, I, 4>([m, k], a, columns, sums),
                        _ => add_some_columns::<K, I, 1>([m, k], a, columns, sums),
                    };
                }
            },
        );
    }
}

/// Returns `COUNT`.
#[inline(always)]
unsafe fn add_some_columns<K: Kernel, I: Instruction<K::Vector>, const COUNT: usize>(
    [m, k]: [usize; 2],
    a: Rows<Sum<K>>,
    columns: Rows<K::Input>,
    sums: Rows<Sum<K>>,
) -> usize {
    let mut row = 0;
    while row < m {
        let (a, sums) = (a.at(row, 0), sums.at(row, 0));
        // SAFETY: passed on to the caller.
        row += unsafe {
            match m - row {
                4.. if K::Vector::HAS_MANY => add_dots::<K, I, 4, COUNT>(k, a, columns, sums),
                3.. if K::Vector::HAS_MANY => add_dots::<K, I, 3, COUNT>(k, a, columns, sums),
                2.. => add_dots::<K, I, 2, COUNT>(k, a, columns, sums),
                _ => add_dots::<K, I, 1, COUNT>(k, a, columns, sums),
            }
        };
    }
    COUNT
}

/// Returns `ROWS`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices also give addresses")]
unsafe fn add_dots<K: Kernel, I: Instruction<K::Vector>, const ROWS: usize, const COUNT: usize>(
    k: usize,
    a: Rows<Sum<K>>,
    columns: Rows<K::Input>,
    sums: Rows<Sum<K>>,
) -> usize {
    // SAFETY: passed on to the caller. The rows of `a` end in zeros.
    unsafe {
        let mut dots = [[K::Vector::zero(); COUNT]; ROWS];
        let step = K::Vector::LANES * K::CELL;
        let whole = k / step * step;
        for at in (0..whole).step_by(step) {
            add_lanes::<K, I, ROWS, COUNT>(&mut dots, a.at(0, at / K::CELL), columns.at(0, at), step);
        }
        if whole < k {
            add_lanes::<K, I, ROWS, COUNT>(
                &mut dots,
                a.at(0, whole / K::CELL),
                columns.at(0, whole),
                k - whole,
            );
        }
        for row in 0..ROWS {
            for column in 0..COUNT {
                let sum = sums.address(row, column);
                sum.write(sum.read() + dots[row][column].sum());
            }
        }
    }
    ROWS
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices also give addresses")]
unsafe fn add_lanes<K: Kernel, I: Instruction<K::Vector>, const ROWS: usize, const COUNT: usize>(
    dots: &mut [[K::Vector; COUNT]; ROWS],
    a: Rows<Sum<K>>,
    columns: Rows<K::Input>,
    count: usize,
) {
    for column in 0..COUNT {
        // SAFETY: passed on to the caller.
        unsafe {
            let b = K::load_along(columns.address(column, 0), count);
            for row in 0..ROWS {
                dots[row][column] = I::apply(K::Vector::load(a.address(row, 0)), b, dots[row][column]);
            }
        }
    }
}
