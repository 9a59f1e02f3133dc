//! AMX's tiles in plain Rust, so that any processor with AVX-512 tests the code around them.

use std::cell::RefCell;

use half::bf16;

use crate::bfloat::tiles::TileUnit;
use crate::kernel::Rows;
use crate::vector::x86::has_avx512;

type Row = [u32; 16];

thread_local! {
    /// Empty unless they are prepared.
    static TILES: RefCell<Vec<[Row; 16]>> = const { RefCell::new(Vec::new()) };
}

pub struct Simulated;

fn row(rows: &Rows<u8>, index: usize) -> *mut Row {
    rows.address(index, 0).cast()
}

impl TileUnit for Simulated {
    fn is_available() -> bool {
        has_avx512()
    }

    unsafe fn prepared(work: impl FnOnce()) {
        TILES.set(vec![[[!0; 16]; 16]; 8]);
        work();
        TILES.take();
    }

    unsafe fn zero<const TILE: usize>() {
        TILES.with_borrow_mut(|tiles| tiles[TILE] = Default::default());
    }

    unsafe fn load<const TILE: usize, const KEEP: bool>(from: Rows<u8>) {
        // SAFETY: passed on to the caller.
        let tile: [Row; 16] = std::array::from_fn(|index| unsafe { row(&from, index).read_unaligned() });
        let gap = u32::from(bf16::NAN.to_bits()) * 0x1_0001;
        assert!(!tile.as_flattened().contains(&gap), "a tile reaches beyond its matrix");
        TILES.with_borrow_mut(|tiles| tiles[TILE] = tile);
    }

    unsafe fn store<const TILE: usize>(to: Rows<u8>) {
        for (index, cells) in TILES.with_borrow(|tiles| tiles[TILE]).into_iter().enumerate() {
            // SAFETY: passed on to the caller.
            unsafe { row(&to, index).write_unaligned(cells) }
        }
    }

    unsafe fn add_product<const SUMS: usize, const A: usize, const B: usize>() {
        let pair = |cell: u32| [cell << 16, cell & 0xffff_0000].map(f32::from_bits);
        TILES.with_borrow_mut(|tiles| {
            let (a, b) = (tiles[A], tiles[B]);
            for (sums, a) in tiles[SUMS].iter_mut().zip(a) {
                for (a, b) in a.map(pair).into_iter().zip(b) {
                    for (sum, b) in sums.iter_mut().zip(b.map(pair)) {
                        *sum = (f32::from_bits(*sum) + a[0] * b[0] + a[1] * b[1]).to_bits();
                    }
                }
            }
        });
    }
}
