//! anyaccel's backend for Intel's GPUs, over OpenCL.
//!
//! Nothing is linked: the OpenCL loader is found at run time. A device needs Intel's unified shared memory and SPIR-V,
//! which Intel's runtimes and PoCL have. Kernels are the same CUDA C++ as everywhere, compiled by a clang on `PATH`.
//!
//! - Each device has a context of its own, since devices may be of different platforms. Where a stream waits for
//!   another device or for the host, it waits for a user event.
//! - The host replays graphs, and collectives pass through the CPU backend's engine.
//! - It has run on two real runtimes for the CPU, and on no GPU of Intel's.

mod api;
mod blas;
mod collective;
mod compiler;
mod context;
mod device;
mod driver;
mod event;
mod health;
mod kernel;
mod listing;
mod manager;
mod program;
mod queue;
mod spirv;
mod subgroups;

pub use manager::OpenClManager;
