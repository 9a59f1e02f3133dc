//! Kernels for x86 processors that have instructions for `bf16`, all of which take subnormal numbers for zero.
//!
//! The limits by which one is chosen are from a sweep of some thousand shapes on a Xeon with 16 cores.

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
                let first = _mm512_castsi256_si512(_mm256_maskz_loadu_epi16(mask, from.cast()));
                let both = _mm512_inserti64x4::<1>(first, _mm256_maskz_loadu_epi16(next_mask, next.cast()));
                let places = table!(__m512i, |at| at / 2 + at % 2 * 16);
                _mm512_castsi512_ps(_mm512_permutexvar_epi16(places, both))
            }
        }
    };
}

mod dot;
pub(crate) mod tiles;

use std::arch::x86_64::{__cpuid_count, __m512};
use std::sync::LazyLock;

use crate::plan::{Plan, as_thin, blocked_plan, register_plan};
use crate::product::{Float, Product};
use crate::thin::has_whole_columns;
use crate::vector::Vector;
use crate::vector::x86::has_avx512;
use dot::{Dot, Widening};
use tiles::{TileUnit, Tiles};

/// A plan for tiles, unless registers are faster.
pub(crate) fn tiles_plan<T: TileUnit>(product: &Product, threads: usize) -> Option<Plan> {
    /// What it costs to get a vector of sums out of the tiles, and to start them, in multiplications of vectors.
    const EACH_VECTOR: usize = 14;
    const START: usize = 1300;

    let [m, n, k] = product.sizes;
    let vectors = m.saturating_mul(n.div_ceil(__m512::LANES));
    let saved = vectors.saturating_mul(k.saturating_sub(EACH_VECTOR));
    let few = m.min(n);
    // With the fewest rows or columns, packing takes longer than multiplying.
    if product.input != Float::Bf16 || saved < START || few <= 4 || !T::is_available() {
        return None;
    }
    // With a few more, the tiles save less than it takes to start them on every thread, unless the other factor is large.
    let least_large =
        if as_thin(product).is_some_and(|thin| has_whole_columns(&thin)) { 500_000 } else { 170_000 };
    if few <= 8 && m.max(n).saturating_mul(k) < least_large {
        return None;
    }
    let large = if m < n { product.b } else { product.a };
    if large.column_step != 1 {
        // Turning the product spares transposing that factor, but its output is written an element at a time.
        if few <= 16 && k >= 48 * few {
            return Some(blocked_plan::<Tiles<T>>(&product.transposed(), threads));
        }
        if n <= 8 {
            return None;
        }
    }
    Some(blocked_plan::<Tiles<T>>(product, threads))
}

/// On a processor with tiles, a dot product takes as long as four multiplications. It then pays only where a product
/// is so thin that widening its large factor would take longer.
pub(crate) fn dot_plan(product: &Product, threads: usize) -> Option<Plan> {
    let is_thinnest = |thin: Product| thin.sizes[0] <= if has_whole_columns(&thin) { 4 } else { 2 };
    let serves = product.input == Float::Bf16 && has_dot();
    (serves && (!*LISTS_TILES || as_thin(product).is_some_and(is_thinnest)))
        .then(|| register_plan::<Dot, Dot>(product, threads))
}

pub(crate) fn widening_plan(product: &Product, threads: usize) -> Option<Plan> {
    (product.input == Float::Bf16 && has_dot()).then(|| register_plan::<Widening, __m512>(product, threads))
}

fn has_dot() -> bool {
    has_avx512() && is_x86_feature_detected!("avx512bf16")
}

/// The first call asks Linux to save the tiles for this process.
fn has_tiles() -> bool {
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
    has_dot() && features() & AMX_BF16_AND_TILE == AMX_BF16_AND_TILE
});

/// The mask for the first `count` of 32 lanes.
#[inline(always)]
fn first_lanes(count: usize) -> u32 {
    ((1u64 << count.min(32)) - 1) as u32
}
