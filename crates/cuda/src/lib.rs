//! anyaccel's backend for NVIDIA GPUs.
//!
//! Nothing is linked and no toolkit is needed to build: the driver, NVML and NVRTC are loaded at run
//! time. Devices use their primary context, so memory and streams can be shared with cudarc, cuBLAS
//! and PyTorch.

mod blas;
mod compiler;
mod device;
mod driver;
mod library;
mod listing;
mod manager;
mod nvml;
mod nvtx;
mod state;
mod table;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod toolkit;
mod visibility;

pub use manager::CudaManager;
