//! The exported functions, one module for each family of libraries.

mod gaudi;
mod gpu;
