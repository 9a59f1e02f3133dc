//! AVX-512's dot product of `bf16`, and its rounding to that type.

use std::arch::x86_64::*;
use std::mem::transmute;

use half::bf16;

use super::first_lanes;
use crate::element::{Element, is_sum};
use crate::kernel::{Instruction, Kernel, Plain, Tile, in_registers};
use crate::vector::Vector;
use crate::vector::x86::{methods, table};

/// With `PAIRS` it is the dot product, and otherwise it multiplies `f32`. Either way the processor rounds to `bf16`.
pub(crate) struct Native<const PAIRS: bool>;

pub(crate) type Dot = Native<true>;
/// For processors whose dot product is slower than widening its factors.
pub(crate) type Widening = Plain<__m512, bf16, Native<false>>;

impl<const PAIRS: bool> Instruction<__m512> for Native<PAIRS> {
    #[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512bf16")]
    unsafe fn enabled(work: impl FnOnce()) {
        work();
    }

    methods! {
        fn apply(a: __m512, b: __m512, sums: __m512) -> __m512 {
            if PAIRS {
                _mm512_dpbf16_ps(sums, transmute::<__m512, __m512bh>(b), transmute::<__m512, __m512bh>(a))
            } else {
                a.mul_add(b, sums)
            }
        }
    }

    #[inline(always)]
    unsafe fn store_row<U: Element<__m512>, const VECTORS: usize>(
        sums: [__m512; VECTORS],
        to: *mut U,
        last: usize,
    ) {
        // SAFETY: passed on to the caller. The output is `f32` or `bf16`.
        unsafe {
            if is_sum::<__m512, U>() {
                return __m512::store_row(sums, to, last);
            }
            for pair in 0..VECTORS / 2 {
                let rounded =
                    transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(sums[2 * pair + 1], sums[2 * pair]));
                let count = if 2 * pair + 2 < VECTORS { 32 } else { 16 + last };
                _mm512_mask_storeu_epi16(to.add(32 * pair).cast(), first_lanes(count), rounded);
            }
            if VECTORS % 2 == 1 {
                let rounded = transmute::<__m256bh, __m256i>(_mm512_cvtneps_pbh(sums[VECTORS - 1]));
                _mm256_mask_storeu_epi16(
                    to.add(16 * (VECTORS - 1)).cast(),
                    first_lanes(last) as u16,
                    rounded,
                );
            }
        }
    }
}

impl Kernel for Dot {
    takes_pairs!();

    unsafe fn multiply<U: Element<__m512>>(tile: &Tile<f32, U>) {
        // SAFETY: passed on to the caller.
        unsafe { in_registers::<__m512, Self, U>(tile) }
    }
}
