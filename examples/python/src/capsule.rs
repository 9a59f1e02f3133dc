//! DLPack's capsules. One owns its tensor until a consumer renames it.

use std::ffi::CStr;
use std::ptr::NonNull;

use anyaccel::{DlpackFormat, DlpackTensor};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use crate::error::refuse;

#[derive(Clone, Copy)]
pub struct Kind {
    format: DlpackFormat,
    name: &'static CStr,
    used_name: &'static CStr,
}

pub const VERSIONED: Kind = Kind {
    format: DlpackFormat::Versioned,
    name: c"dltensor_versioned",
    used_name: c"used_dltensor_versioned",
};
pub const LEGACY: Kind =
    Kind { format: DlpackFormat::Legacy, name: c"dltensor", used_name: c"used_dltensor" };

pub fn wrap(py: Python<'_>, tensor: DlpackTensor, kind: Kind) -> PyResult<Bound<'_, PyCapsule>> {
    let raw = tensor.into_raw(kind.format);
    // SAFETY: the name says what `raw` is. The capsule owns it, or else it is taken back here.
    unsafe {
        PyCapsule::new_with_pointer_and_destructor(py, raw, kind.name, Some(delete_if_unused))
            .inspect_err(|_| drop(DlpackTensor::from_raw(raw, kind.format)))
    }
}

/// Takes a capsule's tensor. If that is refused, the capsule keeps it.
pub fn take(capsule: &Bound<'_, PyAny>) -> PyResult<DlpackTensor> {
    // SAFETY: the object is alive, and this thread is attached.
    let (kind, tensor) = unsafe { claim(capsule.as_ptr()) }
        .ok_or_else(|| PyBufferError::new_err("`__dlpack__` gave no DLPack capsule, or one that was used"))?;
    let tensor = tensor.map_err(refuse)?;
    // SAFETY: the name is static. Renaming a valid capsule cannot fail.
    unsafe { ffi::PyCapsule_SetName(capsule.as_ptr(), kind.used_name.as_ptr()) };
    Ok(tensor)
}

unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: Python passes the capsule that it is destroying, on an attached thread.
    drop(unsafe { claim(capsule) });
}

/// The tensor in an unused capsule. It raises no exception, and leaves alone one that is being raised.
///
/// # Safety
/// The object is alive, and the thread attached. A capsule whose tensor is returned must be renamed or destroyed.
unsafe fn claim(object: *mut ffi::PyObject) -> Option<(Kind, anyaccel::Result<DlpackTensor>)> {
    // SAFETY: passed on to the caller. A capsule of such a name owns a struct of that format.
    unsafe {
        let has_name = |kind: &Kind| ffi::PyCapsule_IsValid(object, kind.name.as_ptr()) != 0;
        let kind = [VERSIONED, LEGACY].into_iter().find(has_name)?;
        let raw = NonNull::new(ffi::PyCapsule_GetPointer(object, kind.name.as_ptr()))?;
        Some((kind, DlpackTensor::from_raw(raw, kind.format)))
    }
}
