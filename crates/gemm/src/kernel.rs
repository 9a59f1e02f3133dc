//! The innermost loop: a tile of sums that stays in registers.

use std::marker::PhantomData;

use crate::element::{Element, is_sum};
use crate::vector::{LINE, Scalar, Vector, prefetch, prefetch_near};

/// The type of a kernel's sums.
pub(crate) type Sum<K> = <<K as Kernel>::Vector as Vector>::Scalar;

/// A way to multiply. It takes its factors as *cells*: one lane's worth of elements that follow each other along `k`.
pub(crate) trait Kernel: 'static {
    type Vector: Vector<Scalar: Element<Self::Vector>>;
    type Input: Element<Self::Vector>;
    /// The elements in a cell.
    const CELL: usize = 1;
    /// The most rows of a tile, and its most columns, which make one panel of `b`.
    const ROWS: usize = 6;
    const COLUMNS: usize = panel_width::<Self::Vector>();
    /// Whether it rounds a tile's rows, columns and depth up to whole vectors, and neither scales nor converts its sums.
    const IS_RIGID: bool = false;
    /// Its multiplications in a cycle, roughly.
    const SPEED: usize = 2 * <Self::Vector>::LANES * Self::CELL;

    /// A vector of cells from up to `count` elements that follow each other along `k`.
    #[inline(always)]
    unsafe fn load_along(from: *const Self::Input, count: usize) -> Self::Vector {
        // SAFETY: passed on to the caller.
        unsafe { Self::Input::load_up_to(from, count) }
    }

    /// A vector of cells from up to `count` elements that lie across `k`, and from those that come `_next` along it.
    #[inline(always)]
    unsafe fn load_across(
        from: *const Self::Input,
        _next: Option<*const Self::Input>,
        count: usize,
    ) -> Self::Vector {
        // SAFETY: passed on to the caller.
        unsafe { Self::Input::load_up_to(from, count) }
    }

    /// Calls `work`, which calls `multiply`.
    unsafe fn prepared(work: impl FnOnce()) {
        work();
    }

    unsafe fn multiply<U: Element<Self::Vector>>(tile: &Tile<Sum<Self>, U>);
}

/// With six rows, this many sums take three quarters of the registers.
const fn panel_width<V: Vector>() -> usize {
    V::LANES * if V::HAS_MANY { 4 } else { 2 }
}

/// Rows that are `step` elements apart.
#[derive(Clone, Copy)]
pub(crate) struct Rows<T> {
    pub start: *mut T,
    pub step: usize,
}

impl<T> Rows<T> {
    #[inline(always)]
    pub fn address(&self, row: usize, column: usize) -> *mut T {
        self.start.wrapping_add(row.wrapping_mul(self.step)).wrapping_add(column)
    }

    #[inline(always)]
    pub fn bytes(&self) -> Rows<u8> {
        Rows { start: self.start.cast(), step: self.step.wrapping_mul(size_of::<T>()) }
    }

    /// The rows that start there.
    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> Self {
        Self { start: self.address(row, column), step: self.step }
    }
}

/// Rows of cells, which need not be aligned. Steps count bytes, and a rigid kernel's cells follow each other.
#[derive(Clone, Copy)]
pub(crate) struct Cells {
    pub rows: Rows<u8>,
    pub step: usize,
}

impl Cells {
    #[inline(always)]
    pub fn at(&self, row: usize, cell: usize) -> Self {
        Self { rows: self.rows.at(row, cell.wrapping_mul(self.step)), step: self.step }
    }

    /// A cell in every lane.
    #[inline(always)]
    pub unsafe fn splat<V: Vector>(&self, row: usize, cell: usize) -> V {
        // SAFETY: passed on to the caller.
        unsafe { V::splat(self.at(row, cell).rows.start.cast::<V::Scalar>().read_unaligned()) }
    }

    /// The steps count elements of type `T`.
    pub fn new<T>(start: *mut T, row_step: usize, cell_step: usize) -> Self {
        Self { rows: Rows { start, step: row_step }.bytes(), step: cell_step.wrapping_mul(size_of::<T>()) }
    }
}

/// `sums = scale · a · b + terms`, rounded to `U`.
pub(crate) struct Tile<'a, T, U> {
    pub rows: usize,
    pub columns: usize,
    /// In cells.
    pub depth: usize,
    pub a: Cells,
    /// A panel: `depth` rows of cells, in whole vectors.
    pub b: Rows<T>,
    pub scale: T,
    pub terms: Option<Rows<U>>,
    pub sums: Rows<U>,
    /// Lines that later tiles need, to prefetch meanwhile. At most one for each [`CELLS_PER_PREFETCH`] of the depth.
    pub ahead: &'a [*const u8],
}

pub(crate) const CELLS_PER_PREFETCH: usize = 2;

/// The instruction that multiplies cells and adds them to sums.
pub(crate) trait Instruction<V: Vector>: 'static {
    /// As [`Vector::enabled`].
    unsafe fn enabled(work: impl FnOnce());
    unsafe fn apply(a: V, b: V, sums: V) -> V;

    /// Stores a row of a tile, whose last vector has `last` lanes in use.
    #[inline(always)]
    unsafe fn store_row<U: Element<V>, const VECTORS: usize>(sums: [V; VECTORS], to: *mut U, last: usize) {
        for (vector, sum) in sums.into_iter().enumerate() {
            let count = if vector + 1 < VECTORS { V::LANES } else { last };
            // SAFETY: passed on to the caller.
            unsafe { U::store_spaced(sum, to.add(vector * V::LANES), 1, count) }
        }
    }
}

impl<V: Vector> Instruction<V> for V {
    #[inline(always)]
    unsafe fn enabled(work: impl FnOnce()) {
        // SAFETY: passed on to the caller.
        unsafe { <V as Vector>::enabled(work) }
    }

    #[inline(always)]
    unsafe fn apply(a: V, b: V, sums: V) -> V {
        // SAFETY: passed on to the caller.
        unsafe { a.mul_add(b, sums) }
    }
}

/// The kernel that every processor has, for elements of type `T`. Its cells are sums.
pub(crate) struct Plain<V, T, I = V>(PhantomData<(V, T, I)>);

impl<V: Vector<Scalar: Element<V>>, T: Element<V>, I: Instruction<V>> Kernel for Plain<V, T, I> {
    type Vector = V;
    type Input = T;

    unsafe fn multiply<U: Element<V>>(tile: &Tile<V::Scalar, U>) {
        // SAFETY: passed on to the caller. Only rounding depends on `I`, so the other tiles are compiled once.
        unsafe {
            if const { is_sum::<V, U>() } {
                in_registers::<V, V, U>(tile)
            } else {
                in_registers::<V, I, U>(tile)
            }
        }
    }
}

/// Multiplies a tile of a kernel that has the default `ROWS` and `COLUMNS`.
pub(crate) unsafe fn in_registers<V: Vector, I: Instruction<V>, U: Element<V>>(tile: &Tile<V::Scalar, U>) {
    unsafe fn with_rows<V: Vector, I: Instruction<V>, U: Element<V>, const ROWS: usize>(
        tile: &Tile<V::Scalar, U>,
    ) {
        // SAFETY: passed on to the caller.
        unsafe {
            match tile.columns.div_ceil(V::LANES) {
                4 if V::HAS_MANY => sized::<V, I, U, ROWS, 4>(tile),
                3 if V::HAS_MANY => sized::<V, I, U, ROWS, 3>(tile),
                2 => sized::<V, I, U, ROWS, 2>(tile),
                _ => sized::<V, I, U, ROWS, 1>(tile),
            }
        }
    }
    // SAFETY: passed on to the caller.
    unsafe {
        match tile.rows {
            6 => with_rows::<V, I, U, 6>(tile),
            5 => with_rows::<V, I, U, 5>(tile),
            4 => with_rows::<V, I, U, 4>(tile),
            3 => with_rows::<V, I, U, 3>(tile),
            2 => with_rows::<V, I, U, 2>(tile),
            _ => with_rows::<V, I, U, 1>(tile),
        }
    }
}

#[allow(clippy::needless_range_loop, reason = "the indices also give addresses")]
unsafe fn sized<V: Vector, I: Instruction<V>, U: Element<V>, const ROWS: usize, const VECTORS: usize>(
    tile: &Tile<V::Scalar, U>,
) {
    const UNROLLED: usize = 2 * CELLS_PER_PREFETCH;
    // SAFETY: passed on to the caller.
    unsafe {
        I::enabled(
            #[inline(always)]
            || {
                let Tile { columns, depth, mut a, mut b, scale, terms, sums: out, ahead, .. } = *tile;
                let mut sums = [[V::zero(); VECTORS]; ROWS];
                if depth <= UNROLLED {
                    // Such short sums wait for their stores, and a Xeon is slow to store across two lines that it lacks.
                    for row in 0..ROWS {
                        let next = out.address(row, VECTORS * V::LANES).cast::<u8>();
                        for line in 1..=(VECTORS * V::LANES * size_of::<U>()).div_ceil(LINE) {
                            prefetch_near(next.wrapping_add(line * LINE - 1));
                        }
                    }
                }
                let rounds = depth / UNROLLED;
                for round in 0..rounds {
                    // The second is used only when there are many, so that few are spread out.
                    for index in [round, round + rounds] {
                        if let Some(&line) = ahead.get(index) {
                            prefetch(line);
                        }
                    }
                    add_cell::<V, I, ROWS, VECTORS>(&mut sums, &mut a, &mut b);
                    add_cell::<V, I, ROWS, VECTORS>(&mut sums, &mut a, &mut b);
                    add_cell::<V, I, ROWS, VECTORS>(&mut sums, &mut a, &mut b);
                    add_cell::<V, I, ROWS, VECTORS>(&mut sums, &mut a, &mut b);
                }
                for _ in UNROLLED * rounds..depth {
                    add_cell::<V, I, ROWS, VECTORS>(&mut sums, &mut a, &mut b);
                }
                // A constant lets the compiler drop the masks.
                match columns - (VECTORS - 1) * V::LANES {
                    last if last < V::LANES => write::<V, I, U, ROWS, VECTORS>(sums, scale, terms, out, last),
                    _ => write::<V, I, U, ROWS, VECTORS>(sums, scale, terms, out, V::LANES),
                }
            },
        );
    }
}

/// Ends a tile, whose last vectors have `last` lanes in use.
///
/// All loads come first, as one would wait for a masked store that it overlaps. Short loops are also unrolled, which
/// keeps the sums in registers.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices also give addresses")]
unsafe fn write<V: Vector, I: Instruction<V>, U: Element<V>, const ROWS: usize, const VECTORS: usize>(
    mut sums: [[V; VECTORS]; ROWS],
    scale: V::Scalar,
    terms: Option<Rows<U>>,
    to: Rows<U>,
    last: usize,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        if terms.is_some() || scale != Scalar::from_f64(1.0) {
            for vector in 0..VECTORS {
                let (count, mut term) = (if vector + 1 < VECTORS { V::LANES } else { last }, V::zero());
                for row in 0..ROWS {
                    // A bias is converted only once.
                    if let Some(terms) = terms
                        && (row == 0 || terms.step != 0)
                    {
                        term = U::load_up_to(terms.address(row, vector * V::LANES), count);
                    }
                    sums[row][vector] = sums[row][vector].mul_add(V::splat(scale), term);
                }
            }
        }
        for row in 0..ROWS {
            I::store_row(sums[row], to.address(row, 0), last);
        }
    }
}

/// Moves `a` and `b` on to their next cells.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices also give addresses")]
unsafe fn add_cell<V: Vector, I: Instruction<V>, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    a: &mut Cells,
    b: &mut Rows<V::Scalar>,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        if size_of::<V>() == LINE {
            // Four lines for each cell are more than the processor fetches in time by itself.
            for vector in 0..VECTORS {
                prefetch_near(b.address(4, vector * V::LANES));
            }
        }
        let cells = b.start.cast::<[V; VECTORS]>().read_unaligned();
        for row in 0..ROWS {
            let a = a.splat(row, 0);
            for vector in 0..VECTORS {
                sums[row][vector] = I::apply(a, cells[vector], sums[row][vector]);
            }
        }
        (*a, *b) = (a.at(0, 1), b.at(1, 0));
    }
}
