//! The innermost loop: a tile of sums that stays in registers.

use std::marker::PhantomData;

use crate::element::Element;
use crate::vector::{LINE, Vector, prefetch, prefetch_near};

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
    /// Whether it computes whole tiles whatever their size, with a depth of whole vectors, and does not scale.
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

    unsafe fn multiply(tile: &Tile<Sum<Self>>);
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

    /// The rows that start there.
    #[inline(always)]
    pub fn at(&self, row: usize, column: usize) -> Self {
        Self { start: self.address(row, column), step: self.step }
    }
}

/// Rows whose cells are `step` apart. For a rigid kernel that is 1.
#[derive(Clone, Copy)]
pub(crate) struct Cells<T> {
    pub rows: Rows<T>,
    pub step: usize,
}

/// `sums = scale · a · b + terms`.
pub(crate) struct Tile<'a, T> {
    pub rows: usize,
    pub columns: usize,
    /// In cells.
    pub depth: usize,
    pub a: Cells<T>,
    /// A panel: `depth` rows of the kernel's `COLUMNS` cells.
    pub b: *const T,
    pub scale: T,
    pub terms: Option<Rows<T>>,
    pub sums: Rows<T>,
    /// Lines that later tiles need, to prefetch meanwhile. At most one for each [`CELLS_PER_PREFETCH`] of the depth.
    pub ahead: &'a [*const u8],
}

pub(crate) const CELLS_PER_PREFETCH: usize = 2;

/// The instruction that multiplies cells and adds them to sums.
pub(crate) trait Instruction<V: Vector> {
    /// As [`Vector::enabled`].
    unsafe fn enabled(work: impl FnOnce());
    unsafe fn apply(a: V, b: V, sums: V) -> V;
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

/// The kernel that every processor has, for elements of type `T`.
pub(crate) struct Plain<V, T>(PhantomData<(V, T)>);

impl<V: Vector<Scalar: Element<V>>, T: Element<V>> Kernel for Plain<V, T> {
    type Vector = V;
    type Input = T;

    unsafe fn multiply(tile: &Tile<V::Scalar>) {
        // SAFETY: passed on to the caller.
        unsafe { in_registers::<V, V>(tile) }
    }
}

/// Multiplies a tile of a kernel that has the default `ROWS` and `COLUMNS`.
pub(crate) unsafe fn in_registers<V: Vector, I: Instruction<V>>(tile: &Tile<V::Scalar>) {
    unsafe fn with_rows<V: Vector, I: Instruction<V>, const ROWS: usize>(tile: &Tile<V::Scalar>) {
        // SAFETY: passed on to the caller.
        unsafe {
            match tile.columns.div_ceil(V::LANES) {
                4 if V::HAS_MANY => sized::<V, I, ROWS, 4>(tile),
                3 if V::HAS_MANY => sized::<V, I, ROWS, 3>(tile),
                2 => sized::<V, I, ROWS, 2>(tile),
                _ => sized::<V, I, ROWS, 1>(tile),
            }
        }
    }
    // SAFETY: passed on to the caller.
    unsafe {
        match tile.rows {
            6 => with_rows::<V, I, 6>(tile),
            5 => with_rows::<V, I, 5>(tile),
            4 => with_rows::<V, I, 4>(tile),
            3 => with_rows::<V, I, 3>(tile),
            2 => with_rows::<V, I, 2>(tile),
            _ => with_rows::<V, I, 1>(tile),
        }
    }
}

#[allow(clippy::needless_range_loop, reason = "the indices also give addresses")]
unsafe fn sized<V: Vector, I: Instruction<V>, const ROWS: usize, const VECTORS: usize>(
    tile: &Tile<V::Scalar>,
) {
    const UNROLLED: usize = 2 * CELLS_PER_PREFETCH;
    // SAFETY: passed on to the caller.
    unsafe {
        I::enabled(
            #[inline(always)]
            || {
                let Tile { columns, depth, a, b, scale, terms, sums: out, ahead, .. } = *tile;
                let mut sums = [[V::zero(); VECTORS]; ROWS];
                let rounds = depth / UNROLLED;
                for round in 0..rounds {
                    // The second is used only when there are many, so that few are spread out.
                    for index in [round, round + rounds] {
                        if let Some(&line) = ahead.get(index) {
                            prefetch(line);
                        }
                    }
                    add_cell::<V, I, ROWS, VECTORS>(&mut sums, a, b, UNROLLED * round);
                    add_cell::<V, I, ROWS, VECTORS>(&mut sums, a, b, UNROLLED * round + 1);
                    add_cell::<V, I, ROWS, VECTORS>(&mut sums, a, b, UNROLLED * round + 2);
                    add_cell::<V, I, ROWS, VECTORS>(&mut sums, a, b, UNROLLED * round + 3);
                }
                for cell in UNROLLED * rounds..depth {
                    add_cell::<V, I, ROWS, VECTORS>(&mut sums, a, b, cell);
                }
                let zeros = [V::zero(); VECTORS];
                let terms = terms.unwrap_or(Rows { start: zeros.as_ptr().cast_mut().cast(), step: 0 });
                let last = columns - (VECTORS - 1) * V::LANES;
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        let (term, out) =
                            (terms.address(row, vector * V::LANES), out.address(row, vector * V::LANES));
                        let sum = sums[row][vector];
                        if vector + 1 < VECTORS || last == V::LANES {
                            sum.mul_add(V::splat(scale), V::load(term)).store(out);
                        } else {
                            sum.mul_add(V::splat(scale), V::load_first(term, last)).store_first(out, last);
                        }
                    }
                }
            },
        );
    }
}

#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "the indices also give addresses")]
unsafe fn add_cell<V: Vector, I: Instruction<V>, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [[V; VECTORS]; ROWS],
    a: Cells<V::Scalar>,
    b: *const V::Scalar,
    cell: usize,
) {
    // SAFETY: passed on to the caller.
    unsafe {
        let b = b.add(cell * panel_width::<V>());
        if size_of::<V>() == LINE {
            // Four lines for each cell are more than the processor fetches in time by itself.
            for vector in 0..VECTORS {
                prefetch_near(b.wrapping_add((16 + vector) * V::LANES));
            }
        }
        let b = b.cast::<[V; VECTORS]>().read();
        for row in 0..ROWS {
            let a = V::splat(a.rows.address(row, cell * a.step).read());
            for vector in 0..VECTORS {
                sums[row][vector] = I::apply(a, b[vector], sums[row][vector]);
            }
        }
    }
}
