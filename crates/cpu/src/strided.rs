//! Strided copies, tile by tile.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut as pointer;

use anyaccel_core::driver::{Axis, StridedCopy};
use smallvec::SmallVec;

use crate::copy::share;

/// Both sides of a tile of this many bytes fit in a core's first cache.
const TILE: usize = 16 << 10;
/// How many neighbouring bytes a transposition takes from a place before it moves on.
const RUN: usize = 256;
/// An inner loop of fewer elements spends most of its time starting.
const SHORT: usize = 16;
/// Moving an element takes at least as long as copying this many bytes of a long range.
const LEAST_COST: usize = 8;

/// A copy as tiles of two axes, each of which is two nested loops.
pub(crate) struct Tiles {
    dst: usize,
    src: usize,
    width: usize,
    /// The copy's axes, but that those of the loops count tiles.
    axes: SmallVec<[Axis; 6]>,
    /// The inner one, and the outer.
    loops: [Loop; 2],
}

#[derive(Clone, Copy)]
struct Loop {
    /// Its place among the axes.
    place: usize,
    whole: Axis,
    /// How many of its indices a tile has.
    side: usize,
}

impl Tiles {
    pub(crate) fn new(copy: &StridedCopy) -> Self {
        let (mut axes, mut width) = (SmallVec::<[Axis; 6]>::from_slice(copy.axes()), copy.width);
        let mut transposed = copy.transposed_axis().filter(|_| width < RUN);
        // Long rows must be cut too, for the threads to share a few of them.
        if width > TILE {
            axes.insert(0, Axis { len: width, dst_step: 1, src_step: 1 });
            (width, transposed) = (1, None);
        }
        if axes.len() == 1 {
            axes.push(Axis { len: 1, dst_step: usize::MAX, src_step: usize::MAX });
        }
        let longest = (0..axes.len()).max_by_key(|&place| axes[place].len).unwrap_or(0);
        let is_long = |&place: &usize| axes[place].len >= SHORT || width >= RUN;
        let inner = [0].into_iter().chain(transposed).find(is_long).unwrap_or(longest);
        let outer = if inner == 0 { transposed.unwrap_or(1) } else { 0 };

        // If the outer loop has the shorter step on one side, it must come back to the inner one's cache lines.
        let (along, across) = (axes[inner], axes[outer]);
        let shares_lines = across.dst_step < along.dst_step || across.src_step < along.src_step;
        let least_outer = if shares_lines { (RUN / width).clamp(1, across.len) } else { 1 };
        let inner_side = (TILE / (width * least_outer)).clamp(1, along.len);
        let outer_side = (TILE / (width * inner_side)).clamp(1, across.len);
        let loops = [(inner, inner_side), (outer, outer_side)].map(|(place, side)| {
            let whole = axes[place];
            let (dst_step, src_step) = (whole.dst_step * side, whole.src_step * side);
            axes[place] = Axis { len: whole.len.div_ceil(side), dst_step, src_step };
            Loop { place, whole, side }
        });
        Self { dst: copy.dst as usize, src: copy.src as usize, width, axes, loops }
    }

    fn count(&self) -> usize {
        self.axes.iter().map(|axis| axis.len).product()
    }

    /// How many bytes of a long range take about as long to copy.
    pub(crate) fn cost(&self) -> usize {
        let [inner, outer] = self.loops;
        let each = if is_dense(inner.whole, self.width) { self.width } else { self.width.max(LEAST_COST) };
        (inner.side * outer.side * each).saturating_mul(self.count())
    }

    /// # Safety
    /// Both sides are allocated and apart. Nothing else writes either, or reads the destination.
    pub(crate) unsafe fn copy(&self, threads: usize) {
        // SAFETY: passed on to the caller, and no two tiles write the same byte.
        share(self.count(), self.cost(), threads, |tiles| unsafe { self.copy_some(tiles) });
    }

    unsafe fn copy_some(&self, tiles: Range<usize>) {
        let (mut dst, mut src, mut rest) = (self.dst, self.src, tiles.start);
        let mut index = SmallVec::<[usize; 6]>::new();
        for axis in &self.axes {
            let at = rest % axis.len;
            (dst, src, rest) = (dst + at * axis.dst_step, src + at * axis.src_step, rest / axis.len);
            index.push(at);
        }
        let copy_tile = for_width(self.width, is_dense(self.loops[0].whole, self.width));
        for _ in tiles {
            let [inner, outer] = self.loops.map(|Loop { place, whole, side }| Axis {
                len: side.min(whole.len - index[place] * side),
                ..whole
            });
            // SAFETY: the tile is a part of the copy.
            unsafe { copy_tile(dst, src, self.width, inner, outer) };
            for (at, axis) in index.iter_mut().zip(&self.axes) {
                if *at + 1 < axis.len {
                    (*at, dst, src) = (*at + 1, dst + axis.dst_step, src + axis.src_step);
                    break;
                }
                (*at, dst, src) = (0, dst - *at * axis.dst_step, src - *at * axis.src_step);
            }
        }
    }
}

fn is_dense(axis: Axis, width: usize) -> bool {
    axis.dst_step == width && axis.src_step == width
}

type CopyTile = unsafe fn(usize, usize, usize, Axis, Axis);

fn for_width(width: usize, is_dense: bool) -> CopyTile {
    match width {
        // SAFETY: the inner loop's elements make one row.
        _ if is_dense => |dst, src, width, inner, outer| unsafe {
            copy_tile::<0, false>(dst, src, width * inner.len, Axis { len: 1, ..inner }, outer)
        },
        1 => copy_tile::<1, false>,
        2 => copy_tile::<2, false>,
        3 => copy_tile::<2, true>,
        4 => copy_tile::<4, false>,
        5..8 => copy_tile::<4, true>,
        8 => copy_tile::<8, false>,
        9..16 => copy_tile::<8, true>,
        16 => copy_tile::<16, false>,
        17..=32 => copy_tile::<16, true>,
        33..=64 => copy_tile::<32, true>,
        65..=128 => copy_tile::<64, true>,
        _ => copy_tile::<0, false>,
    }
}

/// Moves each element as `N` bytes, or if `TWICE`, as its first `N` and its last. With 0, `memcpy` moves it.
///
/// # Safety
/// As for [`Tiles::copy`], for this tile. Those moves cover `width` exactly.
unsafe fn copy_tile<const N: usize, const TWICE: bool>(
    dst: usize,
    src: usize,
    width: usize,
    inner: Axis,
    outer: Axis,
) {
    for line in 0..outer.len {
        let (dst, src) =
            (pointer::<u8>(dst + line * outer.dst_step), pointer::<u8>(src + line * outer.src_step));
        for at in 0..inner.len {
            // SAFETY: the element is in the tile.
            unsafe {
                let (to, from) = (dst.add(at * inner.dst_step), src.add(at * inner.src_step));
                to.copy_from_nonoverlapping(from, if N == 0 { width } else { N });
                if TWICE {
                    to.add(width - N).copy_from_nonoverlapping(from.add(width - N), N);
                }
            }
        }
    }
}
