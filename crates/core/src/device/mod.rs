//! Backends, their devices, and which device is meant for a rank.

mod assign;
mod backend;

pub(crate) use backend::OpenDevice;
pub use backend::{Backend, Device};
