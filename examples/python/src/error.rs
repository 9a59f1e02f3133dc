//! anyaccel's errors as Python's.

use anyaccel::Error;
use pyo3::PyErr;
use pyo3::exceptions::{PyBufferError, PyMemoryError, PyRuntimeError, PyValueError};

pub fn raise(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
        Error::InvalidArgument { .. } | Error::DeviceName { .. } | Error::UnknownBackend { .. } => {
            PyValueError::new_err(message)
        }
        _ => PyRuntimeError::new_err(message),
    }
}

/// The array API asks for a `BufferError` when an array cannot be exchanged.
pub fn refuse(error: impl Into<Error>) -> PyErr {
    match error.into() {
        error @ (Error::InvalidArgument { .. } | Error::WrongDevice { .. } | Error::Unsupported { .. }) => {
            PyBufferError::new_err(error.to_string())
        }
        error => raise(error),
    }
}
