//! Capturing a step once and replaying it with one call.

mod buffers;
mod collectives;
mod executable;
mod replay;
mod survivors;

pub(crate) use collectives::{Collectives, QueueGraph, attach};
pub(crate) use executable::Executable;
pub use replay::Graph;
