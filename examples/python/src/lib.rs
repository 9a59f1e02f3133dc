//! A Python extension in which a Rust data loader feeds PyTorch, CuPy or NumPy. See `docs/python.md`.

mod array;
mod capsule;
mod consumer;
mod dtype;
mod error;
mod exit;
mod loader;

/// Loads batches onto a device in the background, and exchanges arrays through DLPack.
#[pyo3::pymodule]
mod anyaccel_loader {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::array::{Array, from_dlpack};
    #[pymodule_export]
    use crate::loader::{Dataset, Loader};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::exit::watch(module.py())
    }
}
