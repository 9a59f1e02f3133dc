//! Kernels, with a GPU source and a Rust body, and lending buffers to foreign work.

mod args;
mod body;
mod grid;
mod launch;
mod lend;
mod program;

pub use args::{Arg, Args};
pub use body::Body;
pub use grid::Grid;
pub use launch::Kernel;
pub use program::Program;
