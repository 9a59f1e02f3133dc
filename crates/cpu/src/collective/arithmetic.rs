//! Reductions over raw memory. Types of fewer than 32 bits are combined as wider ones, and rounded once.

use anyaccel_core::driver::{DataType, Reduction};
use anyaccel_core::{bf16, f16};

/// Elements that are combined at once, in vector registers.
const BLOCK: usize = 16;

/// A type in which elements are combined.
trait Wide: Copy {
    fn add(self, other: Self) -> Self;
    fn multiply(self, other: Self) -> Self;
    fn least(self, other: Self) -> Self;
    fn most(self, other: Self) -> Self;
    fn divide(self, ranks: usize) -> Self;
}

macro_rules! wide {
    ($add:path, $multiply:path: $($number:ty),*) => {$(
        impl Wide for $number {
            fn add(self, other: Self) -> Self { $add(self, other) }
            fn multiply(self, other: Self) -> Self { $multiply(self, other) }
            fn least(self, other: Self) -> Self { self.min(other) }
            fn most(self, other: Self) -> Self { self.max(other) }
            fn divide(self, ranks: usize) -> Self { self / ranks as Self }
        }
    )*};
}

wide!(Self::wrapping_add, Self::wrapping_mul: i32, u32, i64, u64);
wide!(std::ops::Add::add, std::ops::Mul::mul: f32, f64);

/// Combines `bytes` bytes of each of the ranks' `parts` in order, so that every rank gets the same bits.
///
/// # Safety
/// The parts must be readable and `output` writable for `bytes`. A part is `output`, or does not overlap it.
pub(super) unsafe fn reduce(
    (data_type, reduction): (DataType, Reduction),
    parts: &[*const u8],
    output: *mut u8,
    bytes: usize,
) {
    let job = Job { parts, output, count: bytes / data_type.size() };
    // SAFETY: passed on to the caller. Each type has the size of its name.
    unsafe {
        match data_type {
            DataType::I8 => job.by::<i8, i32>(reduction, |x| x as i8),
            DataType::U8 => job.by::<u8, u32>(reduction, |x| x as u8),
            DataType::I16 => job.by::<i16, i32>(reduction, |x| x as i16),
            DataType::U16 => job.by::<u16, u32>(reduction, |x| x as u16),
            DataType::F16 => job.by(reduction, f16::from_f32),
            DataType::Bf16 => job.by(reduction, bf16::from_f32),
            DataType::I32 => job.by(reduction, |x: i32| x),
            DataType::U32 => job.by(reduction, |x: u32| x),
            DataType::I64 => job.by(reduction, |x: i64| x),
            DataType::U64 => job.by(reduction, |x: u64| x),
            DataType::F32 => job.by(reduction, |x: f32| x),
            _ => job.by(reduction, |x: f64| x),
        }
    }
}

/// The arguments of [`reduce`]. Its methods have the same conditions.
struct Job<'a> {
    parts: &'a [*const u8],
    output: *mut u8,
    count: usize,
}

impl Job<'_> {
    unsafe fn by<T: Copy, W: Wide + From<T>>(&self, reduction: Reduction, narrow: impl Fn(W) -> T + Copy) {
        // SAFETY: passed on to the caller.
        unsafe {
            match reduction {
                Reduction::Product => self.fold(W::multiply, narrow),
                Reduction::Min => self.fold(W::least, narrow),
                Reduction::Max => self.fold(W::most, narrow),
                Reduction::Average => self.fold(W::add, |sum: W| narrow(sum.divide(self.parts.len()))),
                _ => self.fold(W::add, narrow),
            }
        }
    }

    unsafe fn fold<T: Copy, W: Wide + From<T>>(&self, combine: impl Fn(W, W) -> W, finish: impl Fn(W) -> T) {
        let (parts, output, whole) = (self.parts, self.output, self.count - self.count % BLOCK);
        // SAFETY: both loops stay below `count`.
        unsafe {
            (0..whole)
                .step_by(BLOCK)
                .for_each(|at| block::<_, _, BLOCK>(parts, output, at, &combine, &finish));
            (whole..self.count).for_each(|at| block::<_, _, 1>(parts, output, at, &combine, &finish));
        }
    }
}

/// Combines `N` elements from index `at` on. It reads all parts before it writes.
#[inline(always)]
unsafe fn block<T: Copy, W: Wide + From<T>, const N: usize>(
    parts: &[*const u8],
    output: *mut u8,
    at: usize,
    combine: &impl Fn(W, W) -> W,
    finish: &impl Fn(W) -> T,
) {
    // SAFETY: the caller vouches for the range, and any bits are a number.
    let read = |part: *const u8| unsafe { part.cast::<T>().add(at).cast::<[T; N]>().read_unaligned() };
    let mut total = read(parts[0]).map(W::from);
    for &part in &parts[1..] {
        for (total, element) in total.iter_mut().zip(read(part)) {
            *total = combine(*total, element.into());
        }
    }
    // SAFETY: the caller vouches for the range.
    unsafe { output.cast::<T>().add(at).cast::<[T; N]>().write_unaligned(total.map(finish)) }
}
