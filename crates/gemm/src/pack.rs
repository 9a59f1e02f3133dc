//! Copying a block of a factor into the order in which a kernel reads it.

use std::ops::Range;

use crate::kernel::{Cells, Kernel, Rows, Sum};
use crate::product::Matrix;
use crate::vector::{LINE, MOST_LANES, Vector, prefetch, transpose};

/// How far ahead a plain copy prefetches. The processor does not see that one short run follows another.
const RUNS_AHEAD: usize = 8;
/// A block with no more cells stays in the first cache, in whichever order it is copied.
const SMALL_CELLS: usize = 4096;

/// A block of a matrix as it is stored: runs of elements that follow each other.
#[derive(Clone, Copy)]
pub(crate) struct Block<T> {
    start: *const T,
    runs: usize,
    length: usize,
    step: usize,
    /// Whether the runs are the matrix's columns.
    is_transposed: bool,
}

impl<T> Block<T> {
    pub fn new(matrix: &Matrix, batch: usize, rows: &Range<usize>, columns: &Range<usize>) -> Self {
        let start = matrix.at::<T>(batch, rows.start, columns.start).cast_const();
        if matrix.column_step == 1 {
            Self {
                start,
                runs: rows.len(),
                length: columns.len(),
                step: matrix.row_step,
                is_transposed: false,
            }
        } else {
            Self {
                start,
                runs: columns.len(),
                length: rows.len(),
                step: matrix.column_step,
                is_transposed: true,
            }
        }
    }

    /// The share of its runs that `range` is of `whole`.
    pub fn share(self, range: Range<usize>, whole: usize) -> Self {
        let (first, end) = (self.runs * range.start / whole, self.runs * range.end / whole);
        Self { start: self.at(first, 0), runs: end - first, ..self }
    }

    /// Adds the addresses of its lines to `lines`, until that has `most`.
    pub fn list_lines(&self, lines: &mut Vec<*const u8>, most: usize) {
        lines.reserve(most.saturating_sub(lines.len()));
        for run in 0..self.runs {
            let start = self.at(run, 0).cast::<u8>();
            let count = (start.addr() % LINE + self.length * size_of::<T>()).div_ceil(LINE);
            if lines.len() + count > most {
                break;
            }
            lines.extend((0..count).map(|line| start.wrapping_add(line * LINE)));
        }
    }

    #[inline(always)]
    fn at(&self, run: usize, index: usize) -> *const T {
        self.start.wrapping_add(run.wrapping_mul(self.step)).wrapping_add(index)
    }
}

/// Lays out a block of `a` as rows of cells. `to` has room for whole vectors in both directions.
pub(crate) unsafe fn pack_left<K: Kernel>(block: Block<K::Input>, to: Rows<Sum<K>>) {
    let place = move |row, cell| to.address(row, cell);
    // SAFETY: passed on to the caller.
    unsafe {
        if block.is_transposed { turn::<K, false>(block, place) } else { copy::<K, true>(block, place) }
    }
}

/// Like `pack_left`, in the same room, but in the layout that is quickest to make. A transposed block stays so, unless
/// the caller `wants_rows`.
pub(crate) unsafe fn pack_cells<K: Kernel>(
    block: Block<K::Input>,
    to: Rows<Sum<K>>,
    wants_rows: bool,
) -> Cells {
    let is_turned = block.is_transposed && wants_rows;
    // SAFETY: passed on to the caller.
    unsafe {
        if K::CELL == 1 && block.step == block.length && !is_turned {
            // Runs without gaps are converted as one, in whole vectors however short they are.
            let all = Block { runs: 1, length: block.runs * block.length, ..block };
            copy::<K, true>(all, move |_, index| to.address(0, index));
            let (row_step, cell_step) = if block.is_transposed { (1, block.step) } else { (block.step, 1) };
            Cells::new(to.start, row_step, cell_step)
        } else if block.is_transposed && !is_turned {
            let to = Rows { step: block.length.next_multiple_of(K::Vector::LANES), ..to };
            copy::<K, false>(block, move |cell, row| to.address(cell, row));
            Cells::new(to.start, 1, to.step)
        } else {
            pack_left::<K>(block, to);
            Cells::new(to.start, to.step, 1)
        }
    }
}

/// Lays out a block of `b` as panels, each in a row of `to`, which has room for a depth of whole vectors.
pub(crate) unsafe fn pack_right<K: Kernel>(block: Block<K::Input>, to: Rows<Sum<K>>) {
    let place = move |cell, column| to.address(column / K::COLUMNS, cell * K::COLUMNS + column % K::COLUMNS);
    // SAFETY: passed on to the caller.
    unsafe {
        if block.is_transposed { turn::<K, true>(block, place) } else { copy::<K, false>(block, place) }
    }
}

/// The block's runs and their length, in cells. `ALONG` says whether the runs go along `k`.
fn cells<K: Kernel, const ALONG: bool>(block: &Block<K::Input>) -> (usize, usize) {
    if ALONG {
        (block.runs, block.length.div_ceil(K::CELL))
    } else {
        (block.runs.div_ceil(K::CELL), block.length)
    }
}

/// The vector that starts at a cell, with zeros beyond the block. It prefetches `ahead` runs further, unless that is 0.
#[inline(always)]
unsafe fn load<K: Kernel, const ALONG: bool>(
    block: &Block<K::Input>,
    run: usize,
    index: usize,
    ahead: usize,
) -> K::Vector {
    // SAFETY: passed on to the caller, for the elements that lie within the block.
    unsafe {
        let (run, index) = if ALONG { (run, index * K::CELL) } else { (run * K::CELL, index) };
        if run >= block.runs {
            return K::Vector::zero();
        }
        let (from, count) = (block.at(run, index), block.length - index);
        let later = from.wrapping_add(ahead.wrapping_mul(block.step));
        if ahead > 0 {
            prefetch(later);
        }
        if ALONG {
            return K::load_along(from, count);
        }
        if ahead > 0 && K::CELL > 1 {
            prefetch(later.wrapping_add(block.step));
        }
        K::load_across(from, (run + 1 < block.runs).then_some(from.wrapping_add(block.step)), count)
    }
}

unsafe fn copy<K: Kernel, const ALONG: bool>(
    block: Block<K::Input>,
    place: impl Fn(usize, usize) -> *mut Sum<K>,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        K::Vector::enabled(
            #[inline(always)]
            move || {
                // Copies of its own stay in registers, where stores cannot change them.
                let (block, place) = (block, place);
                let (runs, length) = cells::<K, ALONG>(&block);
                let runs = if K::IS_RIGID && !ALONG { runs.next_multiple_of(K::Vector::LANES) } else { runs };
                let (lanes, cell) = (K::Vector::LANES, if ALONG { K::CELL } else { 1 });
                if length <= runs * lanes && runs * length <= SMALL_CELLS {
                    // Starting a loop for each short run would take longer than copying it.
                    for index in (0..length).step_by(lanes) {
                        for run in 0..runs {
                            load::<K, ALONG>(&block, run, index, 0).store(place(run, index));
                        }
                    }
                    return;
                }
                let whole = block.length / (lanes * cell) * lanes;
                for run in 0..runs {
                    for vector in 0..whole / lanes {
                        // With a constant count of elements, the compiler drops the mask.
                        let index = vector * lanes;
                        let piece = Block { length: (index + lanes) * cell, ..block };
                        load::<K, ALONG>(&piece, run, index, RUNS_AHEAD).store(place(run, index));
                    }
                    if whole < length {
                        load::<K, ALONG>(&block, run, whole, RUNS_AHEAD).store(place(run, whole));
                    }
                }
            },
        );
    }
}

#[allow(clippy::needless_range_loop, reason = "the indices also give addresses")]
unsafe fn turn<K: Kernel, const ALONG: bool>(
    block: Block<K::Input>,
    place: impl Fn(usize, usize) -> *mut Sum<K>,
) {
    let (runs, length) = cells::<K, ALONG>(&block);
    // SAFETY: passed on to the caller.
    unsafe {
        K::Vector::enabled(
            #[inline(always)]
            move || {
                let (block, place, lanes) = (block, place, K::Vector::LANES);
                let ahead = if ALONG { lanes } else { lanes * K::CELL };
                for run in (0..runs).step_by(lanes) {
                    for index in (0..length).step_by(lanes) {
                        let mut square = [K::Vector::zero(); MOST_LANES];
                        for lane in 0..lanes {
                            square[lane] = load::<K, ALONG>(&block, run + lane, index, ahead);
                        }
                        transpose(&mut square);
                        for lane in 0..lanes {
                            square[lane].store(place(index + lane, run));
                        }
                    }
                }
            },
        );
    }
}
