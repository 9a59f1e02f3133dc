//! A part with few rows. Reading `b` takes most of the time, so it is read once, in the order in which it is stored.

use crate::element::Element;
use crate::kernel::{Plain, Rows};
use crate::output::{Terms, finish};
use crate::pack::{Block, pack_left};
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
fn has_whole_columns(product: &Product) -> bool {
    product.b.row_step == 1 && (product.b.column_step != 1 || product.sizes[1] == 1)
}

/// Whether this is the faster way for a product.
pub(crate) fn suits(product: &Product) -> bool {
    let [m, _, k] = product.sizes;
    // A dot product must be long enough to pay for adding up its lanes.
    if has_whole_columns(product) { m <= 16 && k >= 8 * m } else { m <= 12 }
}

pub(crate) fn costs<V: Vector, T>(product: &Product) -> Costs {
    let [m, n, k] = product.sizes;
    let is_cached = n.saturating_mul(k) <= CACHED_BYTES / size_of::<T>();
    Costs {
        units: [m, MOST_LANES, 16],
        panel: 1,
        most_rows: m,
        most_columns: REUSED_BYTES / size_of::<V::Scalar>() / m,
        multiplication: 1.0 / V::LANES as f64,
        left: 0.5,
        right: 0.1 * size_of::<T>() as f64,
        // Memory is slow to deliver a short piece of each row.
        step: if has_whole_columns(product) {
            0.0
        } else if is_cached {
            10.0
        } else {
            100.0
        },
    }
}

/// Computes a part. Its sums go to `kept` if that is given, which has room for whole vectors, or else to the output.
pub(crate) unsafe fn compute<V: Vector, T: Element<V>>(
    product: &Product,
    part: &Part,
    kept: Option<Rows<V::Scalar>>,
) where
    V::Scalar: Element<V>,
{
    let (m, width) = (part.rows.len(), part.columns.len().next_multiple_of(V::LANES));
    let depth =
        (REUSED_BYTES / size_of::<V::Scalar>() / m).min(part.depth.len()).next_multiple_of(MOST_LANES);
    let left_len = m.next_multiple_of(V::LANES) * depth;
    let scratch = Scratch::<V::Scalar>::new(left_len + m * width);
    let left = Rows { start: scratch.start, step: depth };
    let sums = kept.unwrap_or(Rows { start: scratch.start.wrapping_add(left_len), step: width });
    // SAFETY: passed on to the caller, and the scratch has room for the rows of `a` and for the sums.
    unsafe {
        for row in 0..m {
            sums.address(row, 0).write_bytes(0, width);
        }
        for range in pieces(&part.depth, depth) {
            pack_left::<Plain<V, T>>(Block::new(&product.a, part.batch, &part.rows, &range), left);
            let start = product.b.at::<T>(part.batch, range.start, part.columns.start);
            let sizes = [m, part.columns.len(), range.len()];
            if has_whole_columns(product) {
                add_columns::<V, T>(sizes, left, Rows { start, step: product.b.column_step }, sums);
            } else {
                add_rows::<V, T>(sizes, left, Rows { start, step: product.b.row_step }, sums);
            }
        }
        if kept.is_none() {
            finish::<V, T>(product, part, Terms::one(sums));
        }
    }
}

/// Adds multiples of the rows of `b` to the sums.
unsafe fn add_rows<V: Vector, T: Element<V>>(
    [m, n, k]: [usize; 3],
    a: Rows<V::Scalar>,
    b: Rows<T>,
    sums: Rows<V::Scalar>,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        V::enabled(
            #[inline(always)]
            move || {
                let mut row = 0;
                while row < k {
                    let (a, b) = (a.at(0, row), b.at(row, 0));
                    row += match k - row {
                        8.. if V::HAS_MANY => add_some_rows::<V, T, 8>([m, n], a, b, sums),
                        4.. => add_some_rows::<V, T, 4>([m, n], a, b, sums),
                        _ => add_some_rows::<V, T, 1>([m, n], a, b, sums),
                    };
                }
            },
        );
    }
}

/// Returns `COUNT`.
#[inline(always)]
unsafe fn add_some_rows<V: Vector, T: Element<V>, const COUNT: usize>(
    [m, n]: [usize; 2],
    a: Rows<V::Scalar>,
    b: Rows<T>,
    sums: Rows<V::Scalar>,
) -> usize {
    if n * size_of::<T>() <= SHORT_BYTES && n < b.step {
        let ahead = (BYTES_AHEAD / (n * size_of::<T>()).max(LINE)).max(COUNT);
        for row in ahead..ahead + COUNT {
            (0..n).step_by(LINE / size_of::<T>()).for_each(|column| prefetch(b.address(row, column)));
        }
    }
    let mut column = 0;
    // SAFETY: passed on to the caller.
    unsafe {
        while column + 2 * V::LANES <= n {
            add_patch::<V, T, COUNT, 2>([m, V::LANES], a, b.at(0, column), sums.at(0, column));
            column += 2 * V::LANES;
        }
        while column < n {
            add_patch::<V, T, COUNT, 1>([m, n - column], a, b.at(0, column), sums.at(0, column));
            column += V::LANES;
        }
    }
    COUNT
}

/// Holds `COUNT` rows of `b` in registers, each as `VECTORS` vectors of up to `lanes` elements.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices also give addresses")]
unsafe fn add_patch<V: Vector, T: Element<V>, const COUNT: usize, const VECTORS: usize>(
    [m, lanes]: [usize; 2],
    a: Rows<V::Scalar>,
    b: Rows<T>,
    sums: Rows<V::Scalar>,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        let mut patch = [[V::zero(); VECTORS]; COUNT];
        for index in 0..COUNT {
            for vector in 0..VECTORS {
                patch[index][vector] = T::load_up_to(b.address(index, vector * V::LANES), lanes);
            }
        }
        for row in 0..m {
            let place = sums.address(row, 0).cast::<[V; VECTORS]>();
            let mut sums = place.read();
            for index in 0..COUNT {
                let factor = V::splat(a.address(row, index).read());
                for vector in 0..VECTORS {
                    sums[vector] = factor.mul_add(patch[index][vector], sums[vector]);
                }
            }
            place.write(sums);
        }
    }
}

/// Adds the dot products of the rows of `a` and the columns of `b`, which are the rows of `columns`.
unsafe fn add_columns<V: Vector, T: Element<V>>(
    [m, n, k]: [usize; 3],
    a: Rows<V::Scalar>,
    columns: Rows<T>,
    sums: Rows<V::Scalar>,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        V::enabled(
            #[inline(always)]
            move || {
                let mut column = 0;
                while column < n {
                    let (columns, sums) = (columns.at(column, 0), sums.at(0, column));
                    column += match n - column {
                        4.. => add_some_columns::<V, T, 4>([m, k], a, columns, sums),
                        _ => add_some_columns::<V, T, 1>([m, k], a, columns, sums),
                    };
                }
            },
        );
    }
}

/// Returns `COUNT`.
#[inline(always)]
unsafe fn add_some_columns<V: Vector, T: Element<V>, const COUNT: usize>(
    [m, k]: [usize; 2],
    a: Rows<V::Scalar>,
    columns: Rows<T>,
    sums: Rows<V::Scalar>,
) -> usize {
    let mut row = 0;
    while row < m {
        let (a, sums) = (a.at(row, 0), sums.at(row, 0));
        // SAFETY: passed on to the caller.
        row += unsafe {
            match m - row {
                4.. if V::HAS_MANY => add_dots::<V, T, 4, COUNT>(k, a, columns, sums),
                3.. if V::HAS_MANY => add_dots::<V, T, 3, COUNT>(k, a, columns, sums),
                2.. => add_dots::<V, T, 2, COUNT>(k, a, columns, sums),
                _ => add_dots::<V, T, 1, COUNT>(k, a, columns, sums),
            }
        };
    }
    COUNT
}

/// Returns `ROWS`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices also give addresses")]
unsafe fn add_dots<V: Vector, T: Element<V>, const ROWS: usize, const COUNT: usize>(
    k: usize,
    a: Rows<V::Scalar>,
    columns: Rows<T>,
    sums: Rows<V::Scalar>,
) -> usize {
    // SAFETY: passed on to the caller. The rows of `a` end in zeros.
    unsafe {
        let mut dots = [[V::zero(); COUNT]; ROWS];
        let whole = k / V::LANES * V::LANES;
        for at in (0..whole).step_by(V::LANES) {
            add_lanes(&mut dots, a.at(0, at), columns.at(0, at), V::LANES);
        }
        if whole < k {
            add_lanes(&mut dots, a.at(0, whole), columns.at(0, whole), k - whole);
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
unsafe fn add_lanes<V: Vector, T: Element<V>, const ROWS: usize, const COUNT: usize>(
    dots: &mut [[V; COUNT]; ROWS],
    a: Rows<V::Scalar>,
    columns: Rows<T>,
    lanes: usize,
) {
    for column in 0..COUNT {
        // SAFETY: passed on to the caller.
        unsafe {
            let b = T::load_up_to(columns.address(column, 0), lanes);
            for row in 0..ROWS {
                dots[row][column] = V::load(a.address(row, 0)).mul_add(b, dots[row][column]);
            }
        }
    }
}
