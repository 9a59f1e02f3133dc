//! Backends and their devices.

mod backend;

pub(crate) use backend::OpenDevice;
pub use backend::{Backend, Device};
