//! A part with many rows. A *block* of `b` stays in the core's second cache while the rows of `a` pass by it.
//!
//! Those rows are packed and prefetched in *groups*, and multiplied in *strips* that are one tile high.

use std::ops::Range;
use std::slice::Chunks;

use crate::element::{Element, is_sum};
use crate::kernel::{CELLS_PER_PREFETCH, Cells, Kernel, Rows, Sum, Tile};
use crate::output::{Terms, finish};
use crate::pack::{Block, pack_cells, pack_right};
use crate::product::Product;
use crate::scratch::Scratch;
use crate::split::{Costs, Part, pieces};
use crate::vector::{LINE, Scalar, Vector};

/// The cells along `k` in a block, if there are that many. Each block reads and writes all of the part's sums.
const DEPTHS: Range<usize> = 192..512;
/// With the width of a block, it limits the sums that a thread keeps.
const MOST_ROWS: usize = 1536;
/// More rows than these repay packing `b`.
const MOST_ROWS_IN_PLACE: usize = 256;
const PAGE: usize = 4096;

/// The cells of a block. The next one is prefetched beside it, and processors with few registers have small caches.
fn block_cells<K: Kernel>() -> usize {
    (if K::Vector::HAS_MANY { 384 << 10 } else { 192 << 10 }) / size_of::<Sum<K>>()
}

/// Whole tiles and whole vectors.
fn group_rows<K: Kernel>() -> usize {
    if K::IS_RIGID { 2 * K::ROWS } else { 8 * K::ROWS }
}

/// Whether so few columns use each element of `a` that rearranging it does not pay.
fn is_narrow<K: Kernel>(part: &Part) -> bool {
    part.columns.len() <= 2 * K::COLUMNS
}

/// Whether a kernel reads `a` where it lies, at least where that has whole cells and tiles.
fn reads_in_place<K: Kernel>(product: &Product, part: &Part) -> bool {
    let is_along = product.a.column_step == 1;
    match K::CELL {
        1 => is_sum::<K::Vector, K::Input>() && (is_along || is_narrow::<K>(part)),
        // Tiles are slow to load from rows that are not aligned, and the odd end of a row costs another block.
        _ if K::IS_RIGID => is_along && is_narrow::<K>(part) && part.depth.len() >= 256,
        _ => is_along,
    }
}

/// Whether a kernel is about as fast on `b` as on a packed block. Only with vectors as wide as a line does it prefetch
/// its panel. Rows that are a page apart can fall into one set of the cache.
fn can_read_right_in_place<K: Kernel>(Product { b, .. }: &Product) -> bool {
    let is_near = b.column_step == 1 && b.row_step < PAGE / size_of::<K::Input>();
    is_near && is_sum::<K::Vector, K::Input>() && size_of::<K::Vector>() == LINE
}

/// How many of a part's first columns a kernel reads where they lie.
fn columns_in_place<K: Kernel>(product: &Product, part: &Part) -> usize {
    let columns = part.columns.len();
    if !can_read_right_in_place::<K>(product) || part.rows.len() > MOST_ROWS_IN_PLACE {
        0
    } else if columns.is_multiple_of(K::Vector::LANES) {
        columns
    } else {
        // A kernel would read beyond the last panel's end.
        columns / K::COLUMNS * K::COLUMNS
    }
}

/// The rows and the elements along `k` that a kernel reads at once.
fn grain<K: Kernel>() -> [usize; 2] {
    if K::IS_RIGID { [K::Vector::LANES, K::Vector::LANES * K::CELL] } else { [1, K::CELL] }
}

/// How many of a strip's columns are finished together, while their sums are still in the first cache.
fn finished_columns<K: Kernel>() -> usize {
    ((16 << 10) / size_of::<Sum<K>>() / K::ROWS).next_multiple_of(K::COLUMNS)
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
        right: bytes
            * match product.b.column_step {
                1 if can_read_right_in_place::<K>(product) => 0.08,
                1 => 0.15,
                _ => 0.2,
            },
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
    /// In the scratch, a piece of one strip at a time, as there is only one block.
    Strip(Rows<T>),
}

/// Computes a part. Its sums go to `kept` if that is given, which has room for whole tiles, or else to the output.
pub(crate) unsafe fn compute<K: Kernel>(product: &Product, part: &Part, kept: Option<Rows<Sum<K>>>) {
    let (lanes, width) = (K::Vector::LANES, part.columns.len().next_multiple_of(K::COLUMNS));
    let cells = part.depth.len().div_ceil(K::CELL);
    let blocks = cells.div_ceil((block_cells::<K>() / width).clamp(DEPTHS.start, DEPTHS.end));
    let depth = cells.div_ceil(blocks).next_multiple_of(lanes);

    // What does not fill a tile is a block of its own, so that only that much of `a` is packed.
    let rest = if K::IS_RIGID && reads_in_place::<K>(product, part) {
        part.depth.len() % grain::<K>()[1]
    } else {
        0
    };
    let (whole, is_one_block) = (part.depth.start..part.depth.end - rest, blocks == 1 && rest == 0);

    let is_direct = can_sum_in_output::<K>(product, is_one_block);
    let (own_rows, own_columns) = match is_one_block {
        _ if is_direct || kept.is_some() => (0, 0),
        true => (K::ROWS, width.min(finished_columns::<K>())),
        false => (part.rows.len().next_multiple_of(K::ROWS), width),
    };
    // The spare vectors keep rows out of each other's sets of the cache.
    let (panel, left_step, own_step) = (depth * K::COLUMNS + lanes, depth + lanes, own_columns + lanes);
    let (right_len, left_len) = (width / K::COLUMNS * panel, group_rows::<K>() * left_step);
    let scratch = Scratch::<Sum<K>>::new(right_len + left_len + own_rows * own_step);
    let right = Rows { start: scratch.start, step: panel };
    let left = Rows { start: right.start.wrapping_add(right_len), step: left_step };
    let own = Rows { start: left.start.wrapping_add(left_len), step: own_step };
    let sums = match kept {
        Some(kept) => Sums::Kept(kept),
        None if is_direct => Sums::Direct,
        None if is_one_block => Sums::Strip(own),
        None => Sums::Own(own),
    };

    let packed = part.columns.start + columns_in_place::<K>(product, part)..part.columns.end;
    let (work, mut lines) =
        (Work::<K> { product, part, left, right, first_packed: packed.start, sums }, Vec::new());
    // SAFETY: passed on to the caller, and the scratch has room for a block, a group and the sums.
    unsafe {
        K::prepared(|| {
            let size = depth * K::CELL;
            for depth in pieces(&whole, size).chain(pieces(&(whole.end..part.depth.end), size)) {
                if !packed.is_empty() {
                    pack_right::<K>(Block::new(&product.b, part.batch, &depth, &packed), right);
                }
                for rows in pieces(&part.rows, group_rows::<K>()) {
                    work.multiply_group(&rows, &depth, &mut lines);
                }
            }
        });
    }
}

/// Whether a tile's own scale and terms make the whole of the result. A narrower output must be rounded only once.
fn can_sum_in_output<K: Kernel>(product: &Product, is_one_block: bool) -> bool {
    !K::IS_RIGID
        && (is_one_block || product.output.size() == size_of::<Sum<K>>())
        && (product.beta == 0.0 || product.beta == 1.0 && product.bias.is_none())
}

struct Work<'a, K: Kernel> {
    product: &'a Product,
    part: &'a Part,
    /// The packed group of `a`, and the panels of the packed block of `b`.
    left: Rows<Sum<K>>,
    right: Rows<Sum<K>>,
    /// The columns of `b` before this one are read where they lie.
    first_packed: usize,
    sums: Sums<Sum<K>>,
}

impl<K: Kernel> Work<'_, K> {
    unsafe fn multiply_group(&self, rows: &Range<usize>, depth: &Range<usize>, lines: &mut Vec<*const u8>) {
        let Self { product, part, .. } = *self;
        let finishes = depth.end == part.depth.end && matches!(self.sums, Sums::Own(_) | Sums::Strip(_));
        let tiles = rows.len().div_ceil(K::ROWS) * part.columns.len().div_ceil(K::COLUMNS);
        let most = tiles * (depth.len() / K::CELL / CELLS_PER_PREFETCH);
        self.list_ahead(rows, depth, finishes || matches!(self.sums, Sums::Direct), lines, most);
        let mut ahead = lines.chunks(lines.len().div_ceil(tiles).max(1));
        // SAFETY: passed on to the caller.
        unsafe {
            let left = self.left_cells(rows, depth);
            for strip in pieces(rows, K::ROWS) {
                let left = left.at(strip.start - rows.start, 0);
                let strip = Part { rows: strip, depth: depth.clone(), ..part.clone() };
                match self.sums {
                    Sums::Direct if product.output == product.input => {
                        self.multiply_into_output::<K::Input>(left, &strip, &mut ahead);
                    }
                    Sums::Direct => self.multiply_into_output::<Sum<K>>(left, &strip, &mut ahead),
                    Sums::Kept(sums) | Sums::Own(sums) | Sums::Strip(sums) => {
                        self.multiply_into_scratch(left, &strip, sums, finishes, &mut ahead);
                    }
                }
            }
        }
    }

    /// A group of `a`, which it packs unless the kernel can read it where it lies.
    unsafe fn left_cells(&self, rows: &Range<usize>, depth: &Range<usize>) -> Cells {
        let Self { product: product @ Product { a, .. }, part, left, .. } = *self;
        let [row_grain, depth_grain] = grain::<K>();
        let is_whole = rows.len().is_multiple_of(row_grain) && depth.len().is_multiple_of(depth_grain);
        if is_whole && reads_in_place::<K>(product, part) {
            let start = a.at::<K::Input>(part.batch, rows.start, depth.start);
            return Cells::new(start, a.row_step, a.column_step.wrapping_mul(K::CELL));
        }
        let block = Block::new(a, part.batch, rows, depth);
        // SAFETY: passed on to the caller. A group is whole vectors high.
        unsafe { pack_cells::<K>(block, left, K::IS_RIGID || !is_narrow::<K>(part)) }
    }

    /// `U` is the output's type.
    unsafe fn multiply_into_output<U: Element<K::Vector>>(
        &self,
        a: Cells,
        strip: &Part,
        ahead: &mut Chunks<*const u8>,
    ) {
        let Product { c, bias, beta, .. } = *self.product;
        let sums =
            Rows::<U> { start: c.at(strip.batch, strip.rows.start, strip.columns.start), step: c.row_step };
        let terms = if beta != 0.0 || strip.depth.start > self.part.depth.start {
            Some(sums)
        } else {
            bias.map(|bias| Rows { start: bias.at(0, 0, strip.columns.start), step: 0 })
        };
        let [alpha, _] = self.product.factors();
        // SAFETY: passed on to the caller.
        unsafe { self.multiply(a, strip, alpha, terms, sums, ahead) }
    }

    unsafe fn multiply_into_scratch(
        &self,
        a: Cells,
        strip: &Part,
        scratch: Rows<Sum<K>>,
        finishes: bool,
        ahead: &mut Chunks<*const u8>,
    ) {
        let part = self.part;
        for columns in pieces(&strip.columns, finished_columns::<K>()) {
            let sums = match self.sums {
                Sums::Strip(_) => scratch,
                _ => scratch.at(strip.rows.start - part.rows.start, columns.start - part.columns.start),
            };
            let terms = (strip.depth.start > part.depth.start).then_some(sums);
            // Whole vectors are written, as they will be read.
            let padded = columns.start..columns.start + columns.len().next_multiple_of(K::Vector::LANES);
            // SAFETY: passed on to the caller.
            unsafe {
                self.multiply(
                    a,
                    &Part { columns: padded, ..strip.clone() },
                    Scalar::from_f64(1.0),
                    terms,
                    sums,
                    ahead,
                );
                if finishes {
                    finish::<K::Vector, K::Input>(
                        self.product,
                        &Part { columns, ..strip.clone() },
                        Terms::one(sums),
                    );
                }
            }
        }
    }

    /// Multiplies a piece of a strip, with the arguments of a [`Tile`].
    #[inline(always)]
    unsafe fn multiply<U: Element<K::Vector>>(
        &self,
        a: Cells,
        piece: &Part,
        scale: Sum<K>,
        terms: Option<Rows<U>>,
        sums: Rows<U>,
        ahead: &mut Chunks<*const u8>,
    ) {
        for columns in pieces(&(0..piece.columns.len()), K::COLUMNS) {
            let tile = Tile {
                rows: piece.rows.len(),
                columns: columns.len(),
                depth: piece.depth.len().div_ceil(K::CELL),
                a,
                b: self.panel(piece.depth.start, piece.columns.start + columns.start),
                scale,
                terms: terms.map(|terms| terms.at(0, columns.start)),
                sums: sums.at(0, columns.start),
                ahead: ahead.next().unwrap_or_default(),
            };
            // SAFETY: passed on to the caller.
            unsafe { K::multiply(&tile) }
        }
    }

    /// The panel of `b` that starts at a column, in the block that starts at a row.
    #[inline(always)]
    fn panel(&self, row: usize, column: usize) -> Rows<Sum<K>> {
        let b = &self.product.b;
        match column.checked_sub(self.first_packed) {
            Some(column) => Rows { start: self.right.address(column / K::COLUMNS, 0), step: K::COLUMNS },
            None => Rows { start: b.at(self.part.batch, row, column), step: b.row_step },
        }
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
