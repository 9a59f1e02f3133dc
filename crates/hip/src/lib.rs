//! anyaccel's backend for AMD GPUs, through ROCm 5, 6 or 7.
//!
//! Nothing is linked and ROCm is not needed to build: HIP and hipRTC are loaded at run time.

mod blas;
mod compiler;
mod device;
mod driver;
mod library;
mod listing;
mod manager;
mod search;
mod state;
mod table;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod visibility;

use anyaccel_core::function_table;

pub use manager::HipManager;
