//! Kernels that multiply pairs of `bf16` as they are: AVX-512's dot product, and AMX's tiles.
//! Both take subnormal numbers for zero.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use half::bf16;

use crate::kernel::{Instruction, Kernel, Tile, in_registers};
use crate::vector::x86::{has_avx512, methods};
use crate::vector::{Vector, prefetch};

/// A processor with tiles is left out, as its dot product is no faster than converting.
pub(crate) fn has_dot() -> bool {
    has_avx512() && is_x86_feature_detected!("avx512bf16") && !*LISTS_TILES
}

/// The first call asks Linux to save the tiles for this process.
pub(crate) fn has_tiles() -> bool {
    #[cfg(target_os = "linux")]
    {
        const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
        const XFEATURE_XTILEDATA: libc::c_long = 18;
        static IS_ALLOWED: LazyLock<bool> = LazyLock::new(|| {
            // SAFETY: it takes no address.
            unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0 }
        });
        *LISTS_TILES && *IS_ALLOWED
    }
    #[cfg(not(target_os = "linux"))]
    false
}

static LISTS_TILES: LazyLock<bool> = LazyLock::new(|| {
    const AMX_BF16_AND_TILE: u32 = 1 << 22 | 1 << 24;
    #[allow(unused_unsafe, reason = "newer versions of Rust call it safe")]
    // SAFETY: a processor with AVX-512 has this leaf.
    let features = || unsafe { __cpuid_count(7, 0) }.edx;
    has_avx512() && features() & AMX_BF16_AND_TILE == AMX_BF16_AND_TILE
});

/// The mask for the first `count` of 32 lanes.
#[inline(always)]
fn first_lanes(count: usize) -> u32 {
    ((1u64 << count.min(32)) - 1) as u32
}

/// The items that make a kernel's cells pairs of `bf16`.
macro_rules! takes_pairs {
    () => {
        type Vector = __m512;
        type Input = bf16;
        const CELL: usize = 2;

        methods! {
            fn load_along(from: *const bf16, count: usize) -> __m512 {
                _mm512_castsi512_ps(_mm512_maskz_loadu_epi16(first_lanes(count), from.cast()))
            }
            fn load_across(from: *const bf16, next: Option<*const bf16>, count: usize) -> __m512 {
                let mask = first_lanes(count) as u16;
                let (next_mask, next) = next.map_or((0, from), |next| (mask, next));
                let low = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(mask, from.cast()));
                let high = _mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16(next_mask, next.cast()));
                _mm512_castsi512_ps(_mm512_or_si512(low, _mm512_slli_epi32::<16>(high)))
            }
        }
    };
}

pub(crate) struct Dot;

impl Instruction<__m512> for Dot {
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
    unsafe fn enabled(work: impl FnOnce()) {
        work();
    }

    methods! {
        fn apply(a: __m512, b: __m512, sums: __m512) -> __m512 {
            _mm512_dpbf16_ps(sums, transmute::<__m512, __m512bh>(b), transmute::<__m512, __m512bh>(a))
        }
    }
}

impl Kernel for Dot {
    takes_pairs!();

    methods! {
        fn multiply(tile: &Tile<f32>) { in_registers::<__m512, Self>(tile) }
    }
}

/// Four of AMX's tiles hold the sums, two hold `a` and two `b`. Each has 16 rows of 16 cells.
pub(crate) struct Tiles;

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

impl Kernel for Tiles {
    takes_pairs!();
    const ROWS: usize = 32;
    const COLUMNS: usize = 32;
    const IS_RIGID: bool = true;
    const SPEED: usize = 128;

    unsafe fn prepared(work: impl FnOnce()) {
        // SAFETY: passed on to the caller. The compiler never uses the tiles, so they last from one block to the next.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) &raw const CONFIGURATION, options(nostack, readonly));
            work();
            asm!("tilerelease", options(nostack, nomem));
        }
    }

    unsafe fn multiply(tile: &Tile<f32>) {
        let rounds = tile.depth.div_ceil(__m512::LANES);
        let mut ahead = tile.ahead.chunks(tile.ahead.len().div_ceil(rounds).max(1));
        // SAFETY: passed on to the caller, who has prepared the tiles and has room for whole ones.
        unsafe {
            match tile.terms {
                None => {
                    asm!("tilezero tmm0", "tilezero tmm1", "tilezero tmm2", "tilezero tmm3", options(nostack))
                }
                Some(terms) => asm!(
                    "tileloadd tmm0, [{top} + {step}]",
                    "tileloadd tmm1, [{top} + {step} + 64]",
                    "tileloadd tmm2, [{bottom} + {step}]",
                    "tileloadd tmm3, [{bottom} + {step} + 64]",
                    top = in(reg) terms.start,
                    bottom = in(reg) terms.address(16, 0),
                    step = in(reg) terms.step * 4,
                    options(nostack),
                ),
            }
            for round in 0..rounds {
                asm!(
                    "tileloadd tmm4, [{top} + {a_step}]",
                    "tileloaddt1 tmm6, [{b} + {b_step}]",
                    "tdpbf16ps tmm0, tmm4, tmm6",
                    "tileloaddt1 tmm7, [{b} + {b_step} + 64]",
                    "tdpbf16ps tmm1, tmm4, tmm7",
                    "tileloadd tmm5, [{bottom} + {a_step}]",
                    "tdpbf16ps tmm2, tmm5, tmm6",
                    "tdpbf16ps tmm3, tmm5, tmm7",
                    top = in(reg) tile.a.rows.address(0, 16 * round),
                    bottom = in(reg) tile.a.rows.address(16, 16 * round),
                    a_step = in(reg) tile.a.rows.step * 4,
                    b = in(reg) tile.b.add(16 * round * Self::COLUMNS),
                    b_step = in(reg) Self::COLUMNS * 4,
                    options(nostack),
                );
                ahead.next().unwrap_or_default().iter().for_each(|&line| prefetch(line));
            }
            asm!(
                "tilestored [{top} + {step}], tmm0",
                "tilestored [{top} + {step} + 64], tmm1",
                "tilestored [{bottom} + {step}], tmm2",
                "tilestored [{bottom} + {step} + 64], tmm3",
                top = in(reg) tile.sums.start,
                bottom = in(reg) tile.sums.address(16, 0),
                step = in(reg) tile.sums.step * 4,
                options(nostack),
            );
        }
    }
}
