//! Backends and their devices.

mod backend;
mod numa;
mod state;

pub(crate) use backend::OpenDevice;
pub use backend::{Backend, Device};
pub(crate) use numa::NumaNode;
