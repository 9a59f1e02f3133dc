//! Ranges of a buffer.

use std::any::type_name;
use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;

use bytemuck::Pod;

use super::Buffer;
use crate::device::Device;
use crate::order::{Access, Allocation, Extent};
use crate::{Error, Result};

/// A range of a [`Buffer`], for reading. Work on it is ordered only with work that overlaps it.
pub struct View<'a, T> {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) allocation: &'a Arc<Allocation>,
    elements: PhantomData<fn() -> T>,
}

/// A range of a [`Buffer`], for writing. Work on it is ordered only with work that overlaps it.
///
/// ```
/// use anyaccel::{Buffer, DeviceManager};
///
/// let device = anyaccel::manager()?.assigned_device()?;
/// let mut data = Buffer::<u32>::zeroed(4, device)?;
/// let [mut front, mut back] = data.slices_mut([0..1, 2..4])?;
/// front.fill(1, None)?;
/// back.upload(&[2, 3], None)?;
/// assert_eq!(data.slice(..3)?.to_vec(None)?, [1, 0, 2]);
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub struct ViewMut<'a, T> {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) allocation: &'a Arc<Allocation>,
    elements: PhantomData<fn() -> T>,
}

impl<'a, T> View<'a, T> {
    pub(super) fn at(address: u64, len: usize, allocation: &'a Arc<Allocation>) -> Self {
        Self { address, len, allocation, elements: PhantomData }
    }

    /// The access of work that reads the range.
    #[inline]
    pub(crate) fn read(self) -> Access<'a> {
        Access::Read(self.allocation, self.extent())
    }
}

impl<'a, T> ViewMut<'a, T> {
    pub(super) fn at(address: u64, len: usize, allocation: &'a Arc<Allocation>) -> Self {
        Self { address, len, allocation, elements: PhantomData }
    }

    /// The access of work that only reads the range.
    pub(crate) fn into_read(self) -> Access<'a> {
        Access::Read(self.allocation, self.extent())
    }

    /// The access of work that may read and write the range.
    #[inline]
    pub(crate) fn into_write(self) -> Access<'a> {
        Access::Write(self.allocation, self.extent())
    }

    /// The access of work that sets every element of the range and reads none.
    #[inline]
    pub(crate) fn into_overwrite(self) -> Access<'a> {
        Access::Replace(self.allocation, self.extent())
    }
}

/// The address and length of `range` within `len` elements at `address`.
fn locate<T>(address: u64, len: usize, range: impl RangeBounds<usize>) -> Result<(u64, usize)> {
    resolve(range, len).map(|range| (address + (range.start * size_of::<T>()) as u64, range.len()))
}

/// How many `U` the `len` elements at `address` make.
pub(crate) fn cast_len<T, U>(address: u64, len: usize) -> Result<usize> {
    let (bytes, from, to) = (len * size_of::<T>(), type_name::<T>(), type_name::<U>());
    if bytes.checked_rem(size_of::<U>()) != Some(0) {
        return Err(Error::invalid(format!("{len} elements of {from} are not a whole number of {to}")));
    }
    if !address.is_multiple_of(align_of::<U>() as u64) {
        return Err(Error::invalid(format!("this range of {from} does not start where a {to} can")));
    }
    Ok(bytes / size_of::<U>())
}

/// Checks that `range` lies within `len`.
pub(crate) fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => Some(start),
        Bound::Excluded(before) => before.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let end = match range.end_bound() {
        Bound::Included(last) => last.checked_add(1),
        Bound::Excluded(&end) => Some(end),
        Bound::Unbounded => Some(len),
    };
    match (start, end) {
        (Some(start), Some(end)) if start <= end && end <= len => Ok(start..end),
        _ => Err(Error::OutOfBounds {
            start: start.unwrap_or(usize::MAX),
            end: end.unwrap_or(usize::MAX),
            len,
        }),
    }
}

impl<T> Buffer<T> {
    /// A range to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        View::from(self).slice(range)
    }

    /// A range to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        ViewMut::from(self).narrow(range)
    }

    /// One of the parts that it was [joined](Self::join) from, to read. Any other buffer is its own part 0.
    pub fn part(&self, index: usize) -> Result<View<'_, T>> {
        self.locate_part(index).map(|(address, len)| View::at(address, len, &self.allocation))
    }

    /// One of the parts that it was [joined](Self::join) from, to write.
    pub fn part_mut(&mut self, index: usize) -> Result<ViewMut<'_, T>> {
        self.parts_mut([index]).map(|[part]| part)
    }

    /// Several different parts at once, as a kernel that writes several tensors needs them.
    pub fn parts_mut<const N: usize>(&mut self, indices: [usize; N]) -> Result<[ViewMut<'_, T>; N]> {
        let mut places = [(0, 0); N];
        for (nth, &index) in indices.iter().enumerate() {
            places[nth] = self.locate_part(index)?;
            if indices[..nth].contains(&index) {
                return Err(Error::invalid(format!("the parts {indices:?} are not all different")));
            }
        }
        Ok(places.map(|(address, len)| ViewMut::at(address, len, &self.allocation)))
    }

    /// A part's address and length.
    fn locate_part(&self, index: usize) -> Result<(u64, usize)> {
        let (whole, count) = (View::from(self).extent(), self.seams.len() + 1);
        if index >= count {
            return Err(Error::invalid(format!("there is no part {index} in a buffer of {count} parts")));
        } else if count == 1 {
            return Ok((self.address, self.len));
        }
        let start = index.checked_sub(1).map_or(whole.start, |before| self.seams[before]);
        let end = self.seams.get(index).copied().unwrap_or(whole.end);
        // After a cast, a part may start or end within an element.
        cast_len::<u8, T>(start, (end - start) as usize).map(|len| (start, len))
    }
}

impl<'a, T> View<'a, T> {
    /// A range of this range.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'a, T>> {
        locate::<T>(self.address, self.len, range).map(|(address, len)| View { address, len, ..*self })
    }
}

impl<T> ViewMut<'_, T> {
    /// A range of this range, to read.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<View<'_, T>> {
        View::from(self).slice(range)
    }

    /// A range of this range, to write.
    pub fn slice_mut(&mut self, range: impl RangeBounds<usize>) -> Result<ViewMut<'_, T>> {
        ViewMut::from(self).narrow(range)
    }

    pub(super) fn narrow(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (address, len) = locate::<T>(self.address, self.len, range)?;
        Ok(Self { address, len, ..self })
    }
}

macro_rules! range_facts {
    ($($view:ident),*) => {$(
        impl<T> $view<'_, T> {
            /// The number of elements.
            pub fn len(&self) -> usize {
                self.len
            }

            /// Whether it has no elements.
            pub fn is_empty(&self) -> bool {
                self.len == 0
            }

            /// The device that holds it.
            #[inline]
            pub fn device(&self) -> Device {
                self.allocation.open.device
            }

            #[inline]
            pub(crate) fn bytes(&self) -> usize {
                self.len * size_of::<T>()
            }

            #[inline]
            pub(crate) fn extent(&self) -> Extent {
                Extent::of::<T>(self.address, self.len)
            }
        }

        impl<'a, T: Pod> $view<'a, T> {
            /// The same bytes as elements of another type. It is an error if they are too few for a whole number
            /// of those, or not aligned for them.
            pub fn cast<U: Pod>(self) -> Result<$view<'a, U>> {
                Ok($view::at(self.address, cast_len::<T, U>(self.address, self.len)?, self.allocation))
            }
        }

        impl<T> fmt::Debug for $view<'_, T> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}<{}>[{}] on {}", stringify!($view), type_name::<T>(), self.len, self.device())
            }
        }

        impl<'a, T> From<&'a $view<'_, T>> for View<'a, T> {
            #[inline]
            fn from(view: &'a $view<'_, T>) -> Self {
                Self { address: view.address, len: view.len, allocation: view.allocation, elements: PhantomData }
            }
        }
    )*};
}

range_facts!(View, ViewMut);

impl<T> Clone for View<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for View<'_, T> {}

impl<'a, T> From<&'a Buffer<T>> for View<'a, T> {
    #[inline]
    fn from(buffer: &'a Buffer<T>) -> Self {
        Self {
            address: buffer.address,
            len: buffer.len,
            allocation: &buffer.allocation,
            elements: PhantomData,
        }
    }
}

impl<'a, T> From<&'a mut Buffer<T>> for ViewMut<'a, T> {
    #[inline]
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        Self {
            address: buffer.address,
            len: buffer.len,
            allocation: &buffer.allocation,
            elements: PhantomData,
        }
    }
}

impl<'a, T> From<&'a mut ViewMut<'_, T>> for ViewMut<'a, T> {
    #[inline]
    fn from(view: &'a mut ViewMut<'_, T>) -> Self {
        Self { address: view.address, len: view.len, allocation: view.allocation, elements: PhantomData }
    }
}
