//! What anyaccel's CUDA and ROCm backends share. It is an implementation detail of both, and may
//! change in any release.
//!
//! The two vendors' interfaces differ mostly in spelling. So [`Gpu`] implements the driver contract
//! once, over a [`Vendor`] that supplies the functions both have ([`Calls`]) and the few that differ.

mod blas;
mod calls;
mod capture;
mod compiler;
mod device;
mod diagnosis;
mod graph;
mod graph_editor;
mod kernel;
mod loader;
pub mod mask;
mod nccl;
mod peer;
mod pip;
mod ptx;
mod startup;
mod status;
mod turns;
mod vendor;
mod virtual_memory;

pub use blas::{Dialect, Lt};
pub use calls::{Calls, Named};
pub use compiler::{Compile, LazyCompiler, Output, Rtc, Toolchain};
pub use device::Gpu;
pub use diagnosis::{stream_overlap, unavailability};
pub use kernel::values_of;
pub use loader::file_of;
pub use nccl::Nccl;
pub use pip::{pip_folders, pip_packages};
pub use startup::{Listing, Startup};
pub use status::{Failed, Outcome, Status, static_text, text};
pub use vendor::{FunctionLimit, Graphs, PropertyCodes, Vendor};
pub use virtual_memory::MappingCalls;

use anyaccel_core::driver::{Capabilities, Kind};

/// What a backend built on [`Gpu`] can do.
pub fn capabilities() -> Capabilities {
    let mut capabilities = Capabilities::default();
    capabilities.kind = Kind::Gpu;
    capabilities.streams = true;
    capabilities.kernels = true;
    capabilities.graphs = true;
    capabilities.matmul = true;
    capabilities.f64 = true;
    capabilities.collectives = nccl::support();
    capabilities
}
