//! Strided copies, and fills with elements of any size.

use smallvec::SmallVec;

use super::{DriverResult, RawStream};

/// One axis of a [`StridedCopy`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Axis {
    /// How many indices it has.
    pub len: usize,
    /// The distance in the destination from one to the next.
    pub dst_step: usize,
    /// The same in the source.
    pub src_step: usize,
}

/// A copy of `width` bytes for each combination of its axes' indices. No byte is written twice.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct StridedCopy {
    /// Where the first byte goes.
    pub dst: u64,
    /// Where it comes from.
    pub src: u64,
    /// The bytes that follow each other on both sides.
    pub width: usize,
    pub(crate) axes: SmallVec<[Axis; 4]>,
}

impl StridedCopy {
    /// Its axes, in bytes, from the shortest step in the destination to the longest. Each has several indices.
    pub fn axes(&self) -> &[Axis] {
        &self.axes
    }

    /// The axis with the shortest step in the source, unless that is the first. The copy then transposes the two, and
    /// uses whole cache lines on both sides only if it goes tile by tile.
    pub fn transposed_axis(&self) -> Option<usize> {
        (0..self.axes.len()).min_by_key(|&axis| self.axes[axis].src_step).filter(|&axis| axis > 0)
    }
}

/// Does in one operation what would take many copies and fills.
///
/// # Safety
/// As for [`DeviceDriver`](super::DeviceDriver).
#[allow(clippy::missing_safety_doc, reason = "stated once, on DeviceDriver")]
pub unsafe trait StridedDriver: Send + Sync {
    /// Queues a copy within the device. It has at least one axis.
    unsafe fn copy_strided(&self, stream: RawStream, copy: &StridedCopy) -> DriverResult;

    /// Queues `count` repeats of `element`. Neither its size nor `dst` need be aligned.
    unsafe fn fill_elements(&self, stream: RawStream, dst: u64, element: &[u8], count: usize)
    -> DriverResult;
}
