//! An owned DLPack tensor, and its two forms in C.

use std::ffi::c_void;
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{NonNull, null_mut};

use parking_lot::Mutex;

use super::abi::{self, Deleter, Description, DlDataType, Legacy, Versioned};
use crate::driver::DataType;
use crate::{Error, Result};

/// The most that NumPy and PyTorch work with.
const MOST_AXES: usize = 64;

/// The C struct in which a [`DlpackTensor`] travels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum DlpackFormat {
    /// `DLManagedTensorVersioned`, of DLPack 1. Its Python capsule is named `dltensor_versioned`.
    Versioned,
    /// `DLManagedTensor`, from before that. Its Python capsule is named `dltensor`.
    Legacy,
}

/// A contiguous, writable array on its way to or from another library. Dropping it calls its deleter.
///
/// [`Buffer::into_dlpack`](crate::Buffer::into_dlpack) and [`from_raw`](Self::from_raw) make one;
/// [`Buffer::from_dlpack`](crate::Buffer::from_dlpack) and [`into_raw`](Self::into_raw) take one.
///
/// ```
/// use anyaccel::{Buffer, DeviceManager, DlpackFormat, DlpackTensor, Stream};
///
/// let device = anyaccel::manager()?.assigned_device()?;
/// let buffer = Buffer::from_slice(&[1.0f32; 6], device)?;
///
/// // As a producer, within `__dlpack__(stream=None)`. SAFETY: `None` is the default stream.
/// let theirs = unsafe { Stream::from_dlpack(device, None) }?;
/// let raw = buffer.into_dlpack(&[2, 3], &theirs)?.into_raw(DlpackFormat::Versioned);
///
/// // As a consumer, having passed `ours.to_dlpack()?` as that `stream`.
/// let ours = device.manager().default_stream(device)?;
/// // SAFETY: `raw` is a struct of this format, and nobody else owns it.
/// let tensor = unsafe { DlpackTensor::from_raw(raw, DlpackFormat::Versioned) }?;
/// assert_eq!(tensor.shape(), [2, 3]);
/// // SAFETY: the producer has made `ours` wait, and does not use the memory any more.
/// let buffer = unsafe { Buffer::<f32>::from_dlpack(tensor, &ours) }?;
/// assert_eq!(buffer.to_vec(None)?, [1.0; 6]);
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub struct DlpackTensor {
    /// 0 if it is empty.
    pub(super) address: u64,
    pub(super) device: (i32, i32),
    pub(super) data_type: DataType,
    /// It has passed [`count`].
    pub(super) shape: Vec<usize>,
    #[allow(dead_code, reason = "dropping it deletes the tensor")]
    pub(super) owner: Box<Mutex<dyn Send>>,
}

/// An owner that calls a function when it is dropped.
pub(super) fn on_drop(delete: impl FnOnce() + Send + 'static) -> Box<Mutex<dyn Send>> {
    struct Guard<F: FnOnce()>(Option<F>);
    impl<F: FnOnce()> Drop for Guard<F> {
        fn drop(&mut self) {
            self.0.take().into_iter().for_each(|delete| delete());
        }
    }
    Box::new(Mutex::new(Guard(Some(delete))))
}

fn check_axes(axes: i64) -> Result<usize> {
    let fitting = usize::try_from(axes).ok().filter(|&axes| axes <= MOST_AXES);
    fitting.ok_or_else(|| Error::invalid(format!("a DLPack tensor has 0 to {MOST_AXES} axes, not {axes}")))
}

/// The number of elements in a shape whose lengths and strides fit DLPack's integers.
pub(super) fn count(shape: &[usize]) -> Result<usize> {
    check_axes(shape.len() as i64)?;
    let span = shape.iter().try_fold(1isize, |span, &len| span.checked_mul(len.max(1).try_into().ok()?));
    span.map(|_| shape.iter().product())
        .ok_or_else(|| Error::invalid(format!("the size of the shape {shape:?} overflows")))
}

fn row_major_strides(shape: &[usize]) -> Vec<i64> {
    let stride = |axis: usize| shape[axis + 1..].iter().map(|&len| len.max(1) as i64).product();
    (0..shape.len()).map(stride).collect()
}

impl DlpackTensor {
    /// Takes over another library's tensor.
    ///
    /// It fails for what no buffer can hold: a tensor that is read-only, not contiguous in row-major order, not of a
    /// [`Number`](crate::Number) type, or of a later major version. The tensor is then still the caller's.
    ///
    /// # Safety
    /// `raw` must point to a valid struct of this format, which the caller owns. Its deleter must work on any thread.
    pub unsafe fn from_raw(raw: NonNull<c_void>, format: DlpackFormat) -> Result<Self> {
        // SAFETY: the caller vouches for the struct.
        let (description, deleter) = unsafe { open(raw, format) }?;
        let Description { data, device_type, device_id, element, byte_offset, .. } = description;
        let data_type = element.data_type().ok_or_else(|| {
            Error::invalid(format!("no buffer has the DLPack type {element}; view the tensor as integers"))
        })?;
        // SAFETY: as above.
        let shape = unsafe { contiguous_shape(&description) }?;
        let start = data.expose_provenance() as u64;
        let address = match start.checked_add(byte_offset) {
            _ if shape.contains(&0) => 0,
            Some(address) if start != 0 => address,
            _ => {
                return Err(Error::invalid(format!(
                    "the DLPack tensor has no data at {start:#x} + {byte_offset}"
                )));
            }
        };
        let raw = raw.as_ptr().expose_provenance();
        let owner = on_drop(move || {
            if let Some(deleter) = deleter {
                // SAFETY: the struct is ours now, and this runs once.
                unsafe { deleter(std::ptr::with_exposed_provenance_mut(raw)) }
            }
        });
        Ok(Self { address, device: (device_type, device_id), data_type, shape, owner })
    }

    /// Gives it up as a C struct, whose deleter the receiver must call once, on any thread.
    #[must_use = "the memory is freed only by the struct's deleter"]
    pub fn into_raw(self, format: DlpackFormat) -> NonNull<c_void> {
        let mut shape: Vec<_> = self.shape.iter().map(|&len| len as i64).collect();
        let mut strides = row_major_strides(&self.shape);
        let description = Description {
            data: std::ptr::with_exposed_provenance_mut(self.address as usize),
            device_type: self.device.0,
            device_id: self.device.1,
            ndim: shape.len() as i32,
            element: DlDataType::of(self.data_type),
            shape: shape.as_mut_ptr(),
            strides: strides.as_mut_ptr(),
            byte_offset: 0,
        };
        let (kept, context) = ((shape, strides, self), null_mut());
        match format {
            DlpackFormat::Versioned => Managed::leak(kept, |deleter| Versioned {
                major: abi::MAJOR,
                minor: 0,
                context,
                deleter,
                flags: 0,
                description,
            }),
            DlpackFormat::Legacy => Managed::leak(kept, |deleter| Legacy { description, context, deleter }),
        }
    }

    /// The same array, with a deleter that hands the tensor as it is now to `delete`.
    ///
    /// `delete` can drop it before something that must outlive it, or forget it once its library has shut down.
    #[must_use = "dropping the result deletes the tensor"]
    pub fn delete_with(self, delete: impl FnOnce(Self) + Send + 'static) -> Self {
        let Self { address, device, data_type, .. } = self;
        Self { address, device, data_type, shape: self.shape.clone(), owner: on_drop(move || delete(self)) }
    }

    /// The length of each axis. A scalar has none.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of its elements.
    pub fn data_type(&self) -> DataType {
        self.data_type
    }

    /// DLPack's device type and id, as [`Device::to_dlpack`](crate::Device::to_dlpack) gives them.
    pub fn device(&self) -> (i32, i32) {
        self.device
    }
}

/// # Safety
/// `raw` points to a valid struct of this format.
unsafe fn open(raw: NonNull<c_void>, format: DlpackFormat) -> Result<(Description, Deleter)> {
    if format == DlpackFormat::Legacy {
        // SAFETY: passed on to the caller.
        let legacy = unsafe { raw.cast::<Legacy>().as_ref() };
        return Ok((legacy.description, legacy.deleter));
    }
    // SAFETY: every version starts with these two numbers.
    let [major, minor] = unsafe { raw.cast::<[u32; 2]>().read() };
    if major != abi::MAJOR {
        return Err(Error::invalid(format!(
            "the tensor is of DLPack {major}.{minor}, and only 1.x is known"
        )));
    }
    // SAFETY: minor versions have the same fields.
    let versioned = unsafe { raw.cast::<Versioned>().as_ref() };
    if versioned.flags & abi::READ_ONLY != 0 {
        return Err(Error::invalid(
            "the DLPack tensor is read-only, and a buffer can be written; pass a copy",
        ));
    }
    Ok((versioned.description, versioned.deleter))
}

/// # Safety
/// The description's shape and strides are null, or have an entry for each axis.
unsafe fn contiguous_shape(description: &Description) -> Result<Vec<usize>> {
    let axes = check_axes(description.ndim.into())?;
    let read = |list: *mut i64| match axes {
        0 => Some(&[][..]),
        // SAFETY: passed on to the caller.
        _ => (!list.is_null()).then(|| unsafe { std::slice::from_raw_parts(list, axes) }),
    };
    let lens = read(description.shape).ok_or_else(|| Error::invalid("the DLPack tensor has no shape"))?;
    let shape: Option<Vec<usize>> = lens.iter().map(|&len| len.try_into().ok()).collect();
    let shape = shape.ok_or_else(|| Error::invalid(format!("{lens:?} is not the shape of a tensor")))?;
    // No strides mean row-major order. Those that are never stepped along may be anything.
    let (1.., Some(strides)) = (count(&shape)?, read(description.strides)) else { return Ok(shape) };
    let expected = row_major_strides(&shape);
    if (0..axes).any(|axis| shape[axis] > 1 && strides[axis] != expected[axis]) {
        return Err(Error::invalid(format!(
            "the DLPack tensor is not contiguous: its shape {shape:?} has the strides {strides:?}, not {expected:?}; \
             pass a contiguous copy"
        )));
    }
    Ok(shape)
}

/// A C struct of ours, followed by what it points to.
#[repr(C)]
struct Managed<S, K> {
    header: S,
    kept: K,
}

impl<S, K: Send> Managed<S, K> {
    fn leak(kept: K, header: impl FnOnce(Deleter) -> S) -> NonNull<c_void> {
        NonNull::from(Box::leak(Box::new(Self { header: header(Some(Self::delete)), kept }))).cast()
    }

    unsafe extern "C" fn delete(raw: *mut c_void) {
        if !raw.is_null() {
            // SAFETY: the header starts the box from `leak`, and its receiver calls this once.
            let managed = unsafe { Box::from_raw(raw.cast::<Self>()) };
            // A panic in users' code has been reported by the hook, and must not reach C.
            let _ = catch_unwind(AssertUnwindSafe(|| drop(managed)));
        }
    }
}

impl fmt::Debug for DlpackTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = super::handshake::device_name(self.device);
        write!(f, "DlpackTensor<{}>{:?} on {place}", self.data_type, self.shape)
    }
}
