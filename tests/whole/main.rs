//! The whole product, on the CPU and on simulated libraries.
//!
//! Tests that need more are ignored, and named by it: `with_a_compiler` run in CI, and `on_a_gpu` in `scripts/gpu`.

#[cfg(all(target_os = "linux", feature = "cuda"))]
mod calls;
mod edges;
#[cfg(all(target_os = "linux", feature = "cuda"))]
mod faults;
#[cfg(all(target_os = "linux", feature = "cuda"))]
mod fork;
mod memory;
mod ordering;
mod support;
mod trace;
#[cfg(all(target_os = "linux", feature = "cuda"))]
mod trainer;
