//! NEON, which every 64-bit Arm processor has.

use std::arch::aarch64::*;

use super::{Single, Vector};

macro_rules! vector {
    ($vector:ty, $scalar:ty, $splat:ident, $mul_add:ident, $first:ident, $second:ident, $sum:ident) => {
        impl Vector for $vector {
            type Scalar = $scalar;
            const HAS_MANY: bool = true;

            #[inline(never)]
            unsafe fn enabled(work: impl FnOnce()) {
                work();
            }

            #[inline(always)]
            unsafe fn splat(value: $scalar) -> Self {
                // SAFETY: the target has NEON.
                unsafe { $splat(value) }
            }

            #[inline(always)]
            unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
                // SAFETY: the target has NEON.
                unsafe { $mul_add(term, self, factor) }
            }

            #[inline(always)]
            unsafe fn zip(self, other: Self) -> [Self; 2] {
                // SAFETY: the target has NEON.
                unsafe { [$first(self, other), $second(self, other)] }
            }

            #[inline(always)]
            unsafe fn sum(self) -> $scalar {
                // SAFETY: the target has NEON.
                unsafe { $sum(self) }
            }
        }
    };
}

vector!(float32x4_t, f32, vdupq_n_f32, vfmaq_f32, vzip1q_f32, vzip2q_f32, vaddvq_f32);
vector!(float64x2_t, f64, vdupq_n_f64, vfmaq_f64, vzip1q_f64, vzip2q_f64, vaddvq_f64);

impl Single for float32x4_t {}
