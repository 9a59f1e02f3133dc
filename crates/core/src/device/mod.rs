//! Backends and their devices.

mod backend;
#[allow(dead_code)]
mod numa;
mod state;

pub(crate) use backend::OpenDevice;
pub use backend::{Backend, Device};
pub(crate) use numa::NumaNode;
