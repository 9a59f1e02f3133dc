//! The CPU backend of anyaccel: a real asynchronous device whose streams are threads.
//!
//! `ANYACCEL_CPU_DEVICES` sets how many devices it shows, and `ANYACCEL_CPU_DELAY_SEED` delays their work at
//! random, to shake out ordering bugs. A kernel runs its Rust body; one that panics is a fatal device fault.

mod collective;
mod device;
mod driver;
mod event;
mod host_memory;
mod manager;
mod queue;
#[cfg(unix)]
mod virtual_memory;
mod work;

pub use manager::CpuManager;
