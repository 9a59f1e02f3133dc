//! The implementer's side: the contract that a backend fulfils, and tools to load a vendor's library.
//!
//! A backend implements [`Driver`] to find devices and [`DeviceDriver`] to work on one. Everything
//! else (validation, ordering, pools, caches, staging) is done once, above this contract. Optional
//! abilities are traits of their own, reached through methods that default to `None`.

mod blas;
mod collective;
mod compiler;
mod contract;
mod failure;
mod graph;
mod handle;
mod headers;
mod host_body;
mod info;
mod library;
mod output;
mod pci;
mod replay;
mod stamp;
mod state;
mod strided;
mod tokens;
mod virtual_memory;
mod watch;

pub use blas::{BlasDriver, BlasHandle, Epilogue, Gemm, HAS_MATMUL, Matrix};
pub use collective::{
    Call, CollectiveDriver, CollectiveSupport, Connection, DataType, Member, Operation, Plan, Reduction,
};
pub use compiler::{Compiled, Compiler, Source};
pub use contract::{DeviceDriver, Driver, KernelDriver, PeerDriver};
pub use failure::{DriverError, DriverResult, Failure};
pub use graph::{CaptureMark, GraphDriver, InsertedCopy};
pub(crate) use handle::Param;
pub use handle::{
    Argument, Bounds, CopyKind, Launch, LaunchLimits, RawEvent, RawFunction, RawGraph, RawModule, RawStream,
    Rows,
};
pub use headers::{PRELUDE, portable_headers, standard_headers};
pub use host_body::HostBody;
pub(crate) use host_body::{ErasedBody, NamedBody, PackedArgs};
pub use info::{
    Availability, Capabilities, DeviceInfo, DeviceTraits, Diagnosis, LibraryReport, MaskReport, MemoryInfo,
};
pub use library::{Library, Search};
#[cfg(feature = "kernels")]
pub(crate) use output::kernels_in;
pub use output::{CONSTANTS_APART, MOST_OUTPUT, compile_error, dependencies, has_variables};
pub use pci::PciCard;
pub use replay::{CaptureSlot, HostReplay, Recording};
pub(crate) use stamp::stamp;
pub use state::{DeviceProcess, DeviceState, Link, Throttle};
pub use strided::{Axis, StridedCopy, StridedDriver};
pub use tokens::{first_token, is_word};
pub use virtual_memory::VirtualMemoryDriver;
pub use watch::MaskWatch;

pub use crate::config::{Kind, PhysicalId};
pub use crate::process::{DefaultFloatMode, Worker, parallel, parallel_for, poll_until};
