//! The exported functions, one module for each family of libraries.

mod gpu;
