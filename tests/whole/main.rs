//! The whole product, on the CPU and on simulated libraries.
//!
//! Tests named `on_a_gpu` are ignored here, and run in `scripts/gpu`.

#[cfg(all(target_os = "linux", feature = "cuda"))]
mod calls;
mod edges;
#[cfg(all(target_os = "linux", feature = "cuda"))]
mod faults;
#[cfg(all(target_os = "linux", feature = "cuda"))]
mod fork;
#[cfg(all(target_os = "linux", feature = "cuda", feature = "blas"))]
mod long_products;
mod memory;
mod random;
mod ranges;
#[cfg(all(target_os = "linux", feature = "cuda", feature = "hip"))]
mod strided;
mod support;
mod threads;
mod trace;
mod trace_files;
#[cfg(all(target_os = "linux", feature = "cuda"))]
mod trainer;
