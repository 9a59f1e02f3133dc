//! Moving a matrix's elements to and from vectors of sums.

use half::{bf16, f16};

use crate::vector::{MOST_LANES, Single, Vector, gather};

pub(crate) trait Element<V: Vector>: Copy + Default + 'static {
    unsafe fn load(from: *const Self) -> V;
    unsafe fn store(vector: V, to: *mut Self);

    /// Loads `count` elements, or a whole vector if that has no more. The other lanes are zero.
    #[inline(always)]
    unsafe fn load_up_to(from: *const Self, count: usize) -> V {
        // SAFETY: passed on to the caller. An element is a sum, or else has 16 bits.
        unsafe {
            if count >= V::LANES {
                Self::load(from)
            } else if is_sum::<V, Self>() {
                V::load_first(from.cast(), count)
            } else {
                Self::load(V::read_halves(from.cast(), count).as_ptr().cast())
            }
        }
    }

    /// Like `load_up_to`, for elements that are `step` apart.
    #[inline(always)]
    unsafe fn load_spaced(from: *const Self, step: usize, count: usize) -> V {
        // SAFETY: passed on to the caller.
        unsafe {
            match step {
                1 => Self::load_up_to(from, count),
                _ => Self::load(gather(from, step, count.min(V::LANES)).as_ptr()),
            }
        }
    }

    /// Stores `count` elements, or the whole vector if that has no more, `step` apart.
    #[inline(always)]
    unsafe fn store_spaced(vector: V, to: *mut Self, step: usize, count: usize) {
        // SAFETY: passed on to the caller. An element is a sum, or else has 16 bits.
        unsafe {
            if step == 1 && count >= V::LANES {
                Self::store(vector, to);
            } else if step == 1 && is_sum::<V, Self>() {
                vector.store_first(to.cast(), count);
            } else if step == 1 {
                let mut halves = [0; MOST_LANES];
                Self::store(vector, halves.as_mut_ptr().cast());
                V::write_halves(halves, to.cast(), count);
            } else {
                let mut lanes = [Self::default(); MOST_LANES];
                Self::store(vector, lanes.as_mut_ptr());
                for (index, &lane) in lanes[..count.min(V::LANES)].iter().enumerate() {
                    to.add(index * step).write(lane);
                }
            }
        }
    }
}

/// Whether elements of type `T` need no conversion.
pub(crate) const fn is_sum<V: Vector, T>() -> bool {
    size_of::<T>() == size_of::<V::Scalar>()
}

macro_rules! element {
    ($element:ty, $bound:path, $load:ident, $store:ident) => {
        impl<V: $bound> Element<V> for $element {
            #[inline(always)]
            unsafe fn load(from: *const Self) -> V {
                // SAFETY: passed on to the caller.
                unsafe { V::$load(from) }
            }

            #[inline(always)]
            unsafe fn store(vector: V, to: *mut Self) {
                // SAFETY: passed on to the caller.
                unsafe { vector.$store(to) }
            }
        }
    };
}

element!(f64, Vector<Scalar = f64>, load, store);
element!(f32, Single, load, store);
element!(f16, Single, load_f16, store_f16);
element!(bf16, Single, load_bf16, store_bf16);
