//! GPU kernels, compiled for the host and run one thread after another.

mod compiler;
mod grid;
mod program;

pub use compiler::{Source, compile};
pub use grid::{MAX_BLOCK, MAX_GRID, MAX_SHARED_BYTES, MAX_THREADS, Shape};
pub use program::{Kernel, Parameter, Program};
