//! An error that hands back what the call took.

use std::fmt;

use crate::Error;

/// The error of a call that took ownership of something, with that thing. `?` turns it into an [`Error`].
pub struct Returned<T>(Box<(Error, Option<T>)>);

impl<T> Returned<T> {
    pub(crate) fn new(error: Error, value: T) -> Self {
        Self(Box::new((error, Some(value))))
    }

    /// For a call that no longer has what was taken.
    pub(crate) fn without_value(error: Error) -> Self {
        Self(Box::new((error, None)))
    }

    /// What went wrong.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// What the call took.
    ///
    /// # Panics
    /// If [`try_into_inner`](Self::try_into_inner) would fail.
    pub fn into_inner(self) -> T {
        self.try_into_inner().unwrap_or_else(|error| panic!("there is nothing to give back: {error}"))
    }

    /// What the call took, or else the error. Only a [`Transfer`](crate::Transfer) can have nothing to give back:
    /// one that has already done so, or whose copy was running when this process was forked.
    pub fn try_into_inner(self) -> Result<T, Error> {
        let (error, value) = *self.0;
        value.ok_or(error)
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
