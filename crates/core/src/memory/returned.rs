//! An error that hands back what the call took.

use std::fmt;

use crate::Error;

/// The error of a call that took ownership of something, with that thing. `?` turns it into an [`Error`].
///
/// ```
/// use anyaccel::{Buffer, DeviceManager};
///
/// let buffer = Buffer::<u8>::zeroed(3, anyaccel::manager()?.assigned_device()?)?;
/// let buffer = buffer.cast::<u32>().unwrap_err().into_inner();
/// assert_eq!(buffer.len(), 3);
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub struct Returned<T>(Box<(Error, T)>);

impl<T> Returned<T> {
    pub(crate) fn new(error: Error, value: T) -> Self {
        Self(Box::new((error, value)))
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// What the call took.
    pub fn into_inner(self) -> T {
        self.0.1
    }
}

impl<T> From<Returned<T>> for Error {
    fn from(returned: Returned<T>) -> Self {
        returned.0.0
    }
}

impl<T> fmt::Debug for Returned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.error(), f)
    }
}

impl<T> fmt::Display for Returned<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self.error(), f)
    }
}

impl<T> std::error::Error for Returned<T> {}
