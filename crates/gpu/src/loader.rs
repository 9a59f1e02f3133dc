//! Asking the system's loader.

use std::ffi::c_void;
use std::path::PathBuf;

/// The file of the library that holds a function.
#[cfg(unix)]
#[allow(clippy::not_unsafe_ptr_arg_deref, reason = "the address is only looked up")]
pub fn file_of(function: *const c_void) -> Option<PathBuf> {
    // SAFETY: zeros are a valid `Dl_info`, and the loader stores a string that lives as long as the library.
    unsafe {
        let mut info = std::mem::zeroed();
        (libc::dladdr(function, &mut info) != 0)
            .then(|| crate::static_text(info.dli_fname))?
            .map(PathBuf::from)
    }
}

/// The file of the library that holds a function.
#[cfg(not(unix))]
pub fn file_of(_: *const c_void) -> Option<PathBuf> {
    None
}
