//! The CPU backend of anyaccel: a real asynchronous device whose streams are threads.
//!
//! `ANYACCEL_CPU_DEVICES` sets how many devices it shows, and `ANYACCEL_CPU_DELAY_SEED` delays their work at
//! random, to shake out ordering bugs. A kernel runs its Rust body, or else its GPU source through the machine's
//! C++ compiler. A body that panics, and source that traps or deadlocks, is a fatal device fault.

#[cfg(feature = "blas")]
mod blas;
#[cfg(feature = "collectives")]
mod collective;
mod copy;
mod device;
mod driver;
mod event;
mod graph;
mod host_memory;
#[cfg(feature = "kernels")]
mod kernel;
mod manager;
mod queue;
mod strided;
#[cfg(unix)]
mod virtual_memory;
mod work;

#[doc(hidden)]
pub use driver::open_private_device;
pub use manager::CpuManager;
