//! Copies between strided slices of N-dimensional arrays.

use std::ops::RangeBounds;

use smallvec::SmallVec;

use super::device::strided_driver;
use crate::driver::{Axis, CopyKind, DeviceDriver, DriverResult, RawStream, Rows, StridedCopy};
use crate::memory::{View, ViewMut};
use crate::order::{Access, Extent};
use crate::stream::{Stream, Work};
use crate::{Error, Result};

/// A slice of a buffer that is seen as a row-major array, like `a[1:3, ::2]` in NumPy, with its axes in any order.
///
/// ```
/// # use anyaccel_core::Layout;
/// let slice = Layout::new(&[4, 6])?.slice(0, 1..3, 1)?.slice(1, .., 2)?;
/// assert_eq!(slice.shape(), [2, 3]);
/// assert_eq!(slice.permute(&[1, 0])?.shape(), [3, 2]);
/// # Ok::<(), anyaccel_core::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Layout {
    /// Elements in the whole array.
    total: usize,
    offset: usize,
    shape: Vec<usize>,
    strides: Vec<usize>,
}

impl Layout {
    /// The whole of an array of this shape.
    pub fn new(shape: &[usize]) -> Result<Self> {
        let mut strides = vec![0; shape.len()];
        let total = shape.iter().zip(&mut strides).rev().try_fold(1usize, |inner, (&len, stride)| {
            *stride = inner;
            inner.checked_mul(len)
        });
        let total =
            total.ok_or_else(|| Error::invalid(format!("the size of the shape {shape:?} overflows")))?;
        Ok(Self { total, offset: 0, shape: shape.to_vec(), strides })
    }

    /// Keeps every `step`th index of `range` along `axis`.
    pub fn slice(mut self, axis: usize, range: impl RangeBounds<usize>, step: usize) -> Result<Self> {
        let Some(&len) = self.shape.get(axis).filter(|_| step > 0) else {
            return Err(Error::invalid(format!(
                "cannot slice axis {axis} of {:?} with step {step}",
                self.shape
            )));
        };
        let range = crate::memory::resolve(range, len)?;
        self.shape[axis] = range.len().div_ceil(step);
        if !range.is_empty() {
            self.offset += range.start * self.strides[axis];
            self.strides[axis] *= if step < range.len() { step } else { 1 };
        }
        Ok(self)
    }

    /// Reorders the axes, so that axis `n` is the one that was `axes[n]`. `permute(&[1, 0])` transposes a matrix.
    pub fn permute(self, axes: &[usize]) -> Result<Self> {
        let rank = self.shape.len();
        if axes.len() != rank || !(0..rank).all(|axis| axes.contains(&axis)) {
            return Err(Error::invalid(format!("{axes:?} does not name each axis of {:?} once", self.shape)));
        }
        let reorder = |sizes: &[usize]| axes.iter().map(|&axis| sizes[axis]).collect();
        Ok(Self { shape: reorder(&self.shape), strides: reorder(&self.strides), ..self })
    }

    /// The number of indices kept along each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// From its first element to its last, in an array at `address`, and whether it has all between. It is not empty.
    fn extent<T>(&self, address: u64) -> (Extent, bool) {
        let span = 1 + self.axes().map(|(len, stride)| (len - 1) * stride).sum::<usize>();
        let start = address + (self.offset * size_of::<T>()) as u64;
        (Extent::of::<T>(start, span), span == self.shape.iter().product::<usize>())
    }

    /// Length and stride of each axis that has more than one index.
    fn axes(&self) -> impl Iterator<Item = (usize, usize)> {
        self.shape.iter().copied().zip(self.strides.iter().copied()).filter(|&(len, _)| len != 1)
    }
}

pub(super) fn copy<T>(
    dst: ViewMut<'_, T>,
    to: &Layout,
    src: View<'_, T>,
    from: &Layout,
    stream: &Stream,
) -> Result<()> {
    dst.device().own("the source", src.device())?;
    Error::same_length(to.total, dst.len)?;
    Error::same_length(from.total, src.len)?;
    if !to.axes().map(|axis| axis.0).eq(from.axes().map(|axis| axis.0)) {
        return Err(Error::invalid(format!("cannot copy the shape {:?} into {:?}", from.shape, to.shape)));
    }
    let size = size_of::<T>();
    if size == 0 || to.shape.contains(&0) {
        return stream.open().check();
    }
    let ((written, is_dense), (read, _)) = (to.extent::<T>(dst.address), from.extent::<T>(src.address));
    let in_bytes = |((len, dst), (_, src))| Axis { len, dst_step: dst * size, src_step: src * size };
    let copy = simplest(written.start, read.start, size, to.axes().zip(from.axes()).map(in_bytes).collect());
    // The gaps in a slice keep their contents.
    let output = if is_dense {
        Access::Replace(dst.allocation, written)
    } else {
        Access::Write(dst.allocation, written)
    };
    let strided = if copy.axes.is_empty() { None } else { strided_driver(stream.open()) };
    stream.submit(Work::Device("strided copy"), &[output, Access::Read(src.allocation, read)], |raw| {
        // SAFETY: a layout's indices are distinct and within its total, which is the buffer's length.
        stream.open().call(|driver| unsafe {
            match strided {
                Some(strided) => strided.copy_strided(raw, &copy),
                None => copy_by_rows(driver, raw, copy),
            }
        })
    })
}

/// Sorts the axes, and joins those that continue each other on both sides.
fn simplest(dst: u64, src: u64, size: usize, mut given: SmallVec<[Axis; 8]>) -> StridedCopy {
    given.sort_unstable_by_key(|axis| axis.dst_step);
    let mut copy = StridedCopy { dst, src, width: size, axes: SmallVec::new() };
    for axis in given {
        let steps = (axis.dst_step, axis.src_step);
        match copy.axes.last_mut() {
            None if steps == (copy.width, copy.width) => copy.width *= axis.len,
            Some(inner) if steps == (inner.len * inner.dst_step, inner.len * inner.src_step) => {
                inner.len *= axis.len;
            }
            _ => copy.axes.push(axis),
        }
    }
    copy
}

/// Gives the longest axis to the driver as rows, and loops over the others.
///
/// # Safety
/// As for [`StridedDriver::copy_strided`](crate::driver::StridedDriver::copy_strided).
unsafe fn copy_by_rows(driver: &dyn DeviceDriver, stream: RawStream, copy: StridedCopy) -> DriverResult {
    let StridedCopy { dst, src, width, mut axes } = copy;
    axes.sort_by_key(|axis| axis.len);
    let Some(longest) = axes.pop() else {
        // SAFETY: passed on to the caller.
        return unsafe { driver.copy(stream, CopyKind::OnDevice, dst, src, width) };
    };
    let rows = Rows { width, count: longest.len, dst_pitch: longest.dst_step, src_pitch: longest.src_step };
    for mut rest in 0..axes.iter().map(|axis| axis.len).product() {
        let (mut dst, mut src) = (dst, src);
        for axis in &axes {
            dst += (rest % axis.len * axis.dst_step) as u64;
            src += (rest % axis.len * axis.src_step) as u64;
            rest /= axis.len;
        }
        // SAFETY: passed on to the caller.
        unsafe { driver.copy_rows(stream, dst, src, rows) }?;
    }
    Ok(())
}
