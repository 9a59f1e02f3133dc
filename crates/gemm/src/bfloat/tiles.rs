//! AMX's tiles.

use std::arch::asm;
use std::arch::x86_64::*;
use std::marker::PhantomData;

use half::bf16;

use super::{first_lanes, has_tiles};
use crate::element::Element;
use crate::kernel::{Kernel, Rows, Tile};
use crate::vector::prefetch;
use crate::vector::x86::{methods, table};

/// Eight tiles, each with 16 rows of 16 cells. It is a trait so that tests can run without the hardware.
pub(crate) trait TileUnit: 'static {
    fn is_available() -> bool;
    /// As [`Kernel::prepared`].
    unsafe fn prepared(work: impl FnOnce());
    unsafe fn zero<const TILE: usize>();
    /// `KEEP` says whether the rows should stay in the first cache.
    unsafe fn load<const TILE: usize, const KEEP: bool>(from: Rows<u8>);
    unsafe fn store<const TILE: usize>(to: Rows<u8>);
    unsafe fn add_product<const SUMS: usize, const A: usize, const B: usize>();
}

pub(crate) struct Amx;

#[repr(C, align(64))]
struct Configuration {
    palette: u8,
    reserved: [u8; 15],
    row_bytes: [u16; 16],
    rows: [u8; 16],
}

static CONFIGURATION: Configuration = Configuration {
    palette: 1,
    reserved: [0; 15],
    row_bytes: [64, 64, 64, 64, 64, 64, 64, 64, 0, 0, 0, 0, 0, 0, 0, 0],
    rows: [16, 16, 16, 16, 16, 16, 16, 16, 0, 0, 0, 0, 0, 0, 0, 0],
};

impl TileUnit for Amx {
    fn is_available() -> bool {
        has_tiles()
    }

    unsafe fn prepared(work: impl FnOnce()) {
        // SAFETY: passed on to the caller. The compiler never uses the tiles, so they last from one block to the next.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) &raw const CONFIGURATION, options(nostack, readonly));
            work();
            asm!("tilerelease", options(nostack, nomem));
        }
    }

    #[inline(always)]
    unsafe fn zero<const TILE: usize>() {
        // SAFETY: passed on to the caller.
        unsafe { asm!("tilezero tmm{}", const TILE, options(nostack)) }
    }

    #[inline(always)]
    unsafe fn load<const TILE: usize, const KEEP: bool>(from: Rows<u8>) {
        let Rows { start, step } = from;
        // SAFETY: passed on to the caller.
        unsafe {
            if KEEP {
                asm!("tileloadd tmm{}, [{} + {}]", const TILE, in(reg) start, in(reg) step, options(nostack));
            } else {
                asm!("tileloaddt1 tmm{}, [{} + {}]", const TILE, in(reg) start, in(reg) step, options(nostack));
            }
        }
    }

    #[inline(always)]
    unsafe fn store<const TILE: usize>(to: Rows<u8>) {
        let Rows { start, step } = to;
        // SAFETY: passed on to the caller.
        unsafe {
            asm!("tilestored [{} + {}], tmm{}", in(reg) start, in(reg) step, const TILE, options(nostack))
        }
    }

    #[inline(always)]
    unsafe fn add_product<const SUMS: usize, const A: usize, const B: usize>() {
        // SAFETY: passed on to the caller.
        unsafe { asm!("tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const A, const B, options(nostack)) }
    }
}

/// Tiles 0 to 3 hold the sums, 4 and 5 hold `a`, and 6 and 7 hold `b`.
pub(crate) struct Tiles<T>(PhantomData<T>);

impl<T: TileUnit> Kernel for Tiles<T> {
    takes_pairs!();
    const ROWS: usize = 32;
    const COLUMNS: usize = 32;
    const IS_RIGID: bool = true;
    const SPEED: usize = 128;

    unsafe fn prepared(work: impl FnOnce()) {
        // SAFETY: passed on to the caller.
        unsafe { T::prepared(work) }
    }

    unsafe fn multiply<U: Element<__m512>>(tile: &Tile<f32, U>) {
        let (is_tall, is_wide) = (tile.rows > 16, tile.columns > 16);
        let rounds = tile.depth.div_ceil(16);
        let mut ahead = tile.ahead.chunks(tile.ahead.len().div_ceil(rounds).max(1));
        // SAFETY: passed on to the caller, who has prepared the tiles and has room for whole ones.
        unsafe {
            Self::start::<0, U>(tile, 0, 0);
            Self::start::<1, U>(tile, 0, 16);
            Self::start::<2, U>(tile, 16, 0);
            Self::start::<3, U>(tile, 16, 16);
            for round in 0..rounds {
                let a = tile.a.rows.at(0, round * size_of::<__m512>());
                let b = tile.b.at(16 * round, 0);
                T::load::<4, true>(a);
                T::load::<6, false>(b.bytes());
                T::add_product::<0, 4, 6>();
                if is_wide {
                    T::load::<7, false>(b.at(0, 16).bytes());
                    T::add_product::<1, 4, 7>();
                }
                if is_tall {
                    T::load::<5, true>(a.at(16, 0));
                    T::add_product::<2, 5, 6>();
                }
                if is_tall && is_wide {
                    T::add_product::<3, 5, 7>();
                }
                ahead.next().unwrap_or_default().iter().for_each(|&line| prefetch(line));
            }
            Self::end::<0, U>(tile, 0, 0);
            Self::end::<1, U>(tile, 0, 16);
            Self::end::<2, U>(tile, 16, 0);
            Self::end::<3, U>(tile, 16, 16);
        }
    }
}

impl<T: TileUnit> Tiles<T> {
    /// Sets the sums that begin at a row and a column, if there are any.
    #[inline(always)]
    unsafe fn start<const TILE: usize, U>(tile: &Tile<f32, U>, row: usize, column: usize) {
        // SAFETY: passed on to the caller.
        unsafe {
            match &tile.terms {
                _ if row >= tile.rows || column >= tile.columns => {}
                Some(terms) => T::load::<TILE, true>(terms.at(row, column).bytes()),
                None => T::zero::<TILE>(),
            }
        }
    }

    /// Stores them.
    #[inline(always)]
    unsafe fn end<const TILE: usize, U>(tile: &Tile<f32, U>, row: usize, column: usize) {
        if row < tile.rows && column < tile.columns {
            // SAFETY: passed on to the caller.
            unsafe { T::store::<TILE>(tile.sums.at(row, column).bytes()) }
        }
    }
}
