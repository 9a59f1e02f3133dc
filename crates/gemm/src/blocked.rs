//! A part with many rows. A *block* of `b` stays in the core's second cache while the rows of `a` pass by it.
//!
//! Those rows are packed and prefetched in *groups*, and multiplied in *strips* that are one tile high.

use std::ops::Range;
use std::slice::Chunks;

use crate::element::is_sum;
use crate::kernel::{CELLS_PER_PREFETCH, Cells, Kernel, Rows, Sum, Tile};
use crate::output::{Terms, finish};
use crate::pack::{Block, pack_left, pack_right};
use crate::product::Product;
use crate::scratch::Scratch;
use crate::split::{Costs, Part, pieces};
use crate::vector::{Scalar, Vector};

/// The cells along `k` in a block, if there are that many. Each block reads and writes all of the part's sums.
const DEPTHS: Range<usize> = 192..512;
/// With the width of a block, it limits the sums that a thread keeps.
const MOST_ROWS: usize = 1536;

/// The cells of a block. The next one is prefetched beside it, and processors with few registers have small caches.
fn block_cells<K: Kernel>() -> usize {
    (if K::Vector::HAS_MANY { 384 << 10 } else { 192 << 10 }) / size_of::<Sum<K>>()
}

/// Whole tiles and whole vectors.
fn group_rows<K: Kernel>() -> usize {
    if K::IS_RIGID { 2 * K::ROWS } else { 8 * K::ROWS }
}

/// Whether a kernel reads `a` where it lies. Transposing it first pays only if many columns then use it.
fn reads_in_place<K: Kernel>(product: &Product, columns: usize) -> bool {
    is_sum::<K::Vector, K::Input>() && (product.a.column_step == 1 || columns <= 2 * K::COLUMNS)
}

pub(crate) fn costs<K: Kernel>(product: &Product) -> Costs {
    let bytes = size_of::<K::Input>() as f64;
    Costs {
        units: [K::ROWS, 2 * K::Vector::LANES, 64],
        panel: K::COLUMNS,
        most_rows: MOST_ROWS,
        most_columns: block_cells::<K>() / product.sizes[2].div_ceil(K::CELL).clamp(32, DEPTHS.start),
        multiplication: 1.0 / K::SPEED as f64,
        left: bytes * if product.a.column_step == 1 && is_sum::<K::Vector, K::Input>() { 0.06 } else { 0.15 },
        right: bytes * if product.b.column_step == 1 { 0.15 } else { 0.2 },
        step: 0.0,
    }
}

/// Where a part's sums are until their last block is added.
#[derive(Clone, Copy)]
enum Sums<T> {
    /// In the output, which is then finished.
    Direct,
    /// Where the caller keeps them.
    Kept(Rows<T>),
    /// In the scratch.
    Own(Rows<T>),
    /// In the scratch, one strip at a time, as there is only one block.
    Strip(Rows<T>),
}

/// Computes a part. Its sums go to `kept` if that is given, which has room for whole tiles, or else to the output.
pub(crate) unsafe fn compute<K: Kernel>(product: &Product, part: &Part, kept: Option<Rows<Sum<K>>>) {
    let (lanes, width) = (K::Vector::LANES, part.columns.len().next_multiple_of(K::COLUMNS));
    let cells = part.depth.len().div_ceil(K::CELL);
    let blocks = cells.div_ceil((block_cells::<K>() / width).clamp(DEPTHS.start, DEPTHS.end));
    let depth = cells.div_ceil(blocks).next_multiple_of(lanes);

    let is_direct = can_sum_in_output::<K>(product);
    let own_rows = match blocks {
        _ if is_direct || kept.is_some() => 0,
        1 => K::ROWS,
        _ => part.rows.len().next_multiple_of(K::ROWS),
    };
    // The spare vectors keep rows out of each other's sets of the cache.
    let (panel, left_step, own_step) = (depth * K::COLUMNS + lanes, depth + lanes, width + lanes);
    let (right_len, left_len) = (width / K::COLUMNS * panel, group_rows::<K>() * left_step);
    let scratch = Scratch::<Sum<K>>::new(right_len + left_len + own_rows * own_step);
    let right = Rows { start: scratch.start, step: panel };
    let left = Rows { start: right.start.wrapping_add(right_len), step: left_step };
    let own = Rows { start: left.start.wrapping_add(left_len), step: own_step };
    let sums = match kept {
        Some(kept) => Sums::Kept(kept),
        None if is_direct => Sums::Direct,
        None if blocks == 1 => Sums::Strip(own),
        None => Sums::Own(own),
    };

    let (work, mut lines) = (Work::<K> { product, part, left, right, sums }, Vec::new());
    // SAFETY: passed on to the caller, and the scratch has room for a block, a group and the sums.
    unsafe {
        K::prepared(|| {
            for depth in pieces(&part.depth, depth * K::CELL) {
                pack_right::<K>(Block::new(&product.b, part.batch, &depth, &part.columns), right);
                for rows in pieces(&part.rows, group_rows::<K>()) {
                    work.multiply_group(&rows, &depth, &mut lines);
                }
            }
        });
    }
}

/// Whether a tile's own scale and terms make the whole of the result.
fn can_sum_in_output<K: Kernel>(product: &Product) -> bool {
    !K::IS_RIGID
        && product.output.size() == size_of::<Sum<K>>()
        && (product.beta == 0.0 || product.beta == 1.0 && product.bias.is_none())
}

struct Work<'a, K: Kernel> {
    product: &'a Product,
    part: &'a Part,
    /// The packed group of `a`, and the panels of the packed block of `b`.
    left: Rows<Sum<K>>,
    right: Rows<Sum<K>>,
    sums: Sums<Sum<K>>,
}

impl<K: Kernel> Work<'_, K> {
    unsafe fn multiply_group(&self, rows: &Range<usize>, depth: &Range<usize>, lines: &mut Vec<*const u8>) {
        let Self { product: product @ Product { a, .. }, part, .. } = *self;
        let finishes = depth.end == part.depth.end && matches!(self.sums, Sums::Own(_) | Sums::Strip(_));
        let tiles = rows.len().div_ceil(K::ROWS) * part.columns.len().div_ceil(K::COLUMNS);
        let most = tiles * (depth.len() / K::CELL / CELLS_PER_PREFETCH);
        self.list_ahead(rows, depth, finishes || matches!(self.sums, Sums::Direct), lines, most);
        let mut ahead = lines.chunks(lines.len().div_ceil(tiles).max(1));
        // SAFETY: passed on to the caller.
        unsafe {
            let left = if reads_in_place::<K>(product, part.columns.len()) {
                let rows = Rows { start: a.at(part.batch, rows.start, depth.start), step: a.row_step };
                Cells { rows, step: a.column_step }
            } else {
                pack_left::<K>(Block::new(a, part.batch, rows, depth), self.left);
                Cells { rows: self.left, step: 1 }
            };
            for strip in pieces(rows, K::ROWS) {
                let left = Cells { rows: left.rows.at(strip.start - rows.start, 0), ..left };
                let sums = self.multiply_strip(left, &strip, depth, &mut ahead);
                if finishes {
                    finish::<K::Vector, K::Input>(
                        product,
                        &Part { rows: strip, ..part.clone() },
                        Terms::one(sums),
                    );
                }
            }
        }
    }

    /// Gives the strip's sums.
    unsafe fn multiply_strip(
        &self,
        a: Cells<Sum<K>>,
        rows: &Range<usize>,
        depth: &Range<usize>,
        ahead: &mut Chunks<*const u8>,
    ) -> Rows<Sum<K>> {
        let (&Product { c, bias, alpha, beta, .. }, part) = (self.product, self.part);
        let (sums, scale) = match self.sums {
            Sums::Direct => {
                (Rows { start: c.at(part.batch, rows.start, part.columns.start), step: c.row_step }, alpha)
            }
            Sums::Kept(all) | Sums::Own(all) => (all.at(rows.start - part.rows.start, 0), 1.0),
            Sums::Strip(strip) => (strip, 1.0),
        };
        let terms = match self.sums {
            _ if depth.start > part.depth.start => Some(sums),
            Sums::Direct if beta != 0.0 => Some(sums),
            Sums::Direct => bias.map(|bias| Rows { start: bias.at(0, 0, part.columns.start), step: 0 }),
            _ => None,
        };
        // Elsewhere than in the output, whole vectors are written, as they will be read.
        let unit = if matches!(self.sums, Sums::Direct) { 1 } else { K::Vector::LANES };
        for columns in pieces(&(0..part.columns.len().next_multiple_of(unit)), K::COLUMNS) {
            let tile = Tile {
                rows: rows.len(),
                columns: columns.len(),
                depth: depth.len().div_ceil(K::CELL),
                a,
                b: self.right.address(columns.start / K::COLUMNS, 0),
                scale: Scalar::from_f64(scale),
                terms: terms.map(|terms| terms.at(0, columns.start)),
                sums: sums.at(0, columns.start),
                ahead: ahead.next().unwrap_or_default(),
            };
            // SAFETY: passed on to the caller.
            unsafe { K::multiply(&tile) }
        }
        sums
    }

    /// Lists up to `most` lines to prefetch during a group: those of the next group, and a share of the next block.
    /// It saves 5 to 15% when the operands are in no cache.
    fn list_ahead(
        &self,
        rows: &Range<usize>,
        depth: &Range<usize>,
        writes_output: bool,
        lines: &mut Vec<*const u8>,
        most: usize,
    ) {
        let Self { product: Product { a, b, c, output, .. }, part, .. } = *self;
        let next_rows = rows.end..part.rows.end.min(rows.end + rows.len());
        let next_depth = depth.end..part.depth.end.min(depth.end + depth.len());
        lines.clear();
        if !next_rows.is_empty() {
            Block::<K::Input>::new(a, part.batch, &next_rows, depth).list_lines(lines, most);
            if writes_output && output.size() == size_of::<Sum<K>>() {
                Block::<Sum<K>>::new(c, part.batch, &next_rows, &part.columns).list_lines(lines, most);
            } else if writes_output {
                Block::<K::Input>::new(c, part.batch, &next_rows, &part.columns).list_lines(lines, most);
            }
        } else if !next_depth.is_empty() {
            let first_rows = part.rows.start..part.rows.end.min(part.rows.start + group_rows::<K>());
            Block::<K::Input>::new(a, part.batch, &first_rows, &next_depth).list_lines(lines, most);
        }
        if !next_depth.is_empty() {
            let share = rows.start - part.rows.start..rows.end - part.rows.start;
            let block = Block::<K::Input>::new(b, part.batch, &next_depth, &part.columns);
            block.share(share, part.rows.len()).list_lines(lines, most);
        }
    }
}
