//! Arrays, for any processor. The compiler vectorizes them as far as its target allows.

use std::array::from_fn;
use std::ops::Mul;

use super::{Scalar, Single, Vector};

impl<T: Scalar + Mul<Output = T>, const LANES: usize> Vector for [T; LANES] {
    type Scalar = T;
    const HAS_MANY: bool = false;

    #[inline(never)]
    unsafe fn enabled(work: impl FnOnce()) {
        work();
    }

    #[inline(always)]
    unsafe fn splat(value: T) -> Self {
        [value; LANES]
    }

    #[inline(always)]
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self {
        from_fn(|lane| self[lane] * factor[lane] + term[lane])
    }

    #[inline(always)]
    unsafe fn zip(self, other: Self) -> [Self; 2] {
        from_fn(|half| from_fn(|lane| [self, other][lane % 2][(half * LANES + lane) / 2]))
    }

    #[inline(always)]
    unsafe fn sum(self) -> T {
        self.into_iter().fold(T::default(), T::add)
    }
}

impl Single for [f32; 4] {}
