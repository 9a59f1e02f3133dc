//! The instructions that a product needs of a processor.

#[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
pub(crate) mod neon;
pub(crate) mod portable;
#[cfg(target_arch = "x86_64")]
pub(crate) mod x86;

use std::ops::Add;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

pub(crate) const MOST_LANES: usize = 16;
/// The bytes in a line of the cache.
pub(crate) const LINE: usize = 64;

/// The bit that keeps a NaN one when it loses its lower half.
const QUIET: u32 = 1 << 22;

/// The type of sums.
pub(crate) trait Scalar: Copy + Default + PartialEq + Add<Output = Self> + 'static {
    fn from_f64(value: f64) -> Self;
}

impl Scalar for f32 {
    fn from_f64(value: f64) -> Self {
        value as f32
    }
}

impl Scalar for f64 {
    fn from_f64(value: f64) -> Self {
        value
    }
}

/// A register of sums. No address needs to be aligned to more than an element.
pub(crate) trait Vector: Copy + 'static {
    type Scalar: Scalar;
    const LANES: usize = size_of::<Self>() / size_of::<Self::Scalar>();
    /// Whether the processor has 32 of them, and not 16.
    const HAS_MANY: bool;

    /// Calls `work` in a function that may use these instructions. So that it does, `work` and all that it calls
    /// must be `#[inline(always)]`.
    unsafe fn enabled(work: impl FnOnce());
    unsafe fn splat(value: Self::Scalar) -> Self;
    /// `self · factor + term`.
    unsafe fn mul_add(self, factor: Self, term: Self) -> Self;
    /// The lanes of both in turns: their first halves, and their second halves.
    unsafe fn zip(self, other: Self) -> [Self; 2];
    unsafe fn sum(self) -> Self::Scalar;

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: passed on to the caller.
        unsafe { Self::splat(Self::Scalar::default()) }
    }

    #[inline(always)]
    unsafe fn load(from: *const Self::Scalar) -> Self {
        // SAFETY: passed on to the caller.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut Self::Scalar) {
        // SAFETY: passed on to the caller.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }

    /// Loads fewer elements than there are lanes. The other lanes are zero.
    #[inline(always)]
    unsafe fn load_first(from: *const Self::Scalar, count: usize) -> Self {
        // SAFETY: passed on to the caller.
        unsafe { Self::load(gather(from, 1, count).as_ptr()) }
    }

    /// Stores fewer elements than there are lanes.
    #[inline(always)]
    unsafe fn store_first(self, to: *mut Self::Scalar, count: usize) {
        // SAFETY: passed on to the caller.
        unsafe { to.copy_from_nonoverlapping((&raw const self).cast(), count) }
    }

    /// Fewer 16-bit elements than there are lanes but at least one, and then zeros.
    #[inline(always)]
    unsafe fn read_halves(from: *const u16, count: usize) -> [u16; MOST_LANES] {
        // SAFETY: passed on to the caller.
        unsafe { gather(from, 1, count) }
    }

    /// Writes fewer 16-bit elements than there are lanes, but at least one.
    #[inline(always)]
    unsafe fn write_halves(halves: [u16; MOST_LANES], to: *mut u16, count: usize) {
        // SAFETY: passed on to the caller.
        unsafe { to.copy_from_nonoverlapping(halves.as_ptr(), count) }
    }
}

/// A vector of `f32`.
pub(crate) trait Single: Vector<Scalar = f32> {
    /// A `bf16` is the upper half of an `f32`. `half`'s conversions have branches that are not vectorized.
    #[inline(always)]
    unsafe fn load_bf16(from: *const bf16) -> Self {
        let mut wide = [0u32; MOST_LANES];
        // SAFETY: passed on to the caller.
        unsafe {
            for (lane, wide) in wide[..Self::LANES].iter_mut().enumerate() {
                *wide = u32::from(from.add(lane).read().to_bits()) << 16;
            }
            Self::load(wide.as_ptr().cast())
        }
    }

    /// It rounds to the nearest, and a tie to the even one. On x86, the lower half of a NaN must be zero, as it is in
    /// those that the processor makes or passes on from a `bf16`.
    #[inline(always)]
    unsafe fn store_bf16(self, to: *mut bf16) {
        let mut wide = [0.0; MOST_LANES];
        // SAFETY: passed on to the caller.
        unsafe {
            self.store(wide.as_mut_ptr());
            for (lane, value) in wide[..Self::LANES].iter().enumerate() {
                let bits = value.to_bits();
                let rounded =
                    if value.is_nan() { bits | QUIET } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
                to.add(lane).write(bf16::from_bits((rounded >> 16) as u16));
            }
        }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const f16) -> Self {
        let mut wide = [0.0; MOST_LANES];
        // SAFETY: passed on to the caller.
        unsafe {
            std::slice::from_raw_parts(from, Self::LANES).convert_to_f32_slice(&mut wide[..Self::LANES]);
            Self::load(wide.as_ptr())
        }
    }

    #[inline(always)]
    unsafe fn store_f16(self, to: *mut f16) {
        let mut wide = [0.0; MOST_LANES];
        // SAFETY: passed on to the caller.
        unsafe {
            self.store(wide.as_mut_ptr());
            std::slice::from_raw_parts_mut(to, Self::LANES).convert_from_f32_slice(&wide[..Self::LANES]);
        }
    }
}

/// `count` elements that are `step` apart, and then zeros.
#[inline(never)]
pub(crate) unsafe fn gather<T: Copy + Default>(from: *const T, step: usize, count: usize) -> [T; MOST_LANES] {
    let mut lanes = [T::default(); MOST_LANES];
    for (index, lane) in lanes[..count].iter_mut().enumerate() {
        // SAFETY: passed on to the caller.
        *lane = unsafe { from.add(index * step).read() };
    }
    lanes
}

/// Transposes the square that the first `V::LANES` vectors make.
#[inline(always)]
pub(crate) unsafe fn transpose<V: Vector>(square: &mut [V; MOST_LANES]) {
    #[inline(always)]
    unsafe fn shuffle<V: Vector>(square: &mut [V; MOST_LANES], least_lanes: usize) {
        if V::LANES >= least_lanes {
            let old = *square;
            for index in 0..V::LANES / 2 {
                // SAFETY: passed on to the caller.
                [square[2 * index], square[2 * index + 1]] =
                    unsafe { old[index].zip(old[index + V::LANES / 2]) };
            }
        }
    }
    // SAFETY: passed on to the caller. A loop would not be unrolled, and would keep the square in memory.
    unsafe {
        shuffle(square, 2);
        shuffle(square, 4);
        shuffle(square, 8);
        shuffle(square, 16);
    }
}

/// Starts to bring a line into the core's second cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it never faults, and every x86-64 processor has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: it never faults, and changes nothing that a program can see.
    unsafe {
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// Like [`prefetch`], into the first cache, on x86.
#[inline(always)]
pub(crate) fn prefetch_near<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it never faults, and every x86-64 processor has it.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast());
    }
}
