//! The layer that every anyaccel backend shares. Programs use the `anyaccel` crate, which adds the backends;
//! a library depends on this one alone and takes a [`DeviceManager`] or a [`Device`] from its caller.
//!
//! # Design
//!
//! - **Two layers.** [`driver`] is a thin, unsafe contract over raw handles. Everything else here validates,
//!   orders and pools, once for all backends.
//! - **Ordering is automatic.** A [`Buffer`] remembers the last write and reads of each range. `&` reads and `&mut` writes;
//!   use on the same stream is free, and use on another inserts one device-side wait.
//! - **Work in flight owns its memory.** Dropping, forgetting or cancelling anything never frees or exposes
//!   memory that a device still uses.
//! - **The current device and stream belong to the thread,** and every object works from any thread.
//! - **Errors name their cause.** Destructors never panic, and after a fatal fault every call names that fault.

// The plumbing that only kernels or collectives call is left to the linker to drop.
#![cfg_attr(
    not(all(feature = "kernels", feature = "collectives")),
    allow(dead_code, unused_imports, rustdoc::broken_intra_doc_links)
)]

#[cfg_attr(not(feature = "collectives"), path = "collective/absent.rs")]
mod collective;
mod config;
mod device;
#[cfg(feature = "dlpack")]
mod dlpack;
pub mod driver;
mod error;
mod graph;
mod job;
mod kernel;
mod manager;
#[cfg(feature = "blas")]
mod matmul;
mod memory;
mod order;
mod process;
mod stream;
mod trace;
mod transfer;
mod wait;

pub use bytemuck::Pod;
#[cfg(feature = "half")]
pub use collective::Number;
#[cfg(feature = "collectives")]
pub use collective::{CollectiveGroup, Communicator, CommunicatorId, CommunicatorOptions, Mesh};
pub use config::{Selector, Settings};
pub use device::{Backend, Device};
#[cfg(feature = "dlpack")]
pub use dlpack::{DlpackFormat, DlpackTensor};
#[cfg(feature = "blas")]
pub use driver::Epilogue;
pub use driver::{
    Availability, Capabilities, DeviceInfo, DeviceProcess, DeviceState, Link, PhysicalId, RawEvent,
    RawStream, Reduction, Throttle,
};
pub use error::{Error, Result};
pub use graph::{Graph, GraphPool};
#[cfg(feature = "half")]
pub use half::{bf16, f16};
pub use job::{Launcher, Rank};
// For a driver's own kernels. It is not in `driver`, which imports no later folder.
#[cfg(feature = "kernels")]
#[doc(hidden)]
pub use kernel::compile_cached;
pub use kernel::{Arg, Args, Optional};
#[cfg(feature = "kernels")]
pub use kernel::{ArgList, Body, Grid, Kernel, Program};
pub use manager::{DeviceChoice, DeviceManager, Requirements, registry};
#[cfg(feature = "blas")]
pub use matmul::{MatMul, MatMulElement};
pub use memory::{
    Buffer, MemoryHolder, MemoryStats, PinnedBuffer, PinnedView, PinnedViewMut, Returned, View, ViewMut,
};
pub use stream::{Context, NamedRange, Place, Priority, Stream};
pub use transfer::{AsyncPrefetcher, Batch, Layout, Prefetcher, Transfer};
pub use wait::{Completion, CompletionFuture, Event, Group, Request, Wait};
