//! One device layer for NVIDIA, AMD, Intel, Gaudi and the CPU. Pick backends by cargo feature, ask which accelerators are here,
//! and run the same code on any of them. Vendors' libraries are loaded at run time, so building needs only Rust.
//!
//! ```
//! use anyaccel::{Buffer, DeviceManager, Priority};
//!
//! println!("accelerators: {:?}", anyaccel::accelerators()?);
//!
//! let manager = anyaccel::manager()?; // the best backend here, or else the CPU
//! let device = manager.assigned_device()?;
//! let stream = manager.create_stream(device, Priority::NORMAL)?;
//! let batch = Buffer::from_slice(&[1.0f32, 2.0, 3.0], &stream)?;
//! assert_eq!(batch.to_vec(None)?, [1.0, 2.0, 3.0]); // another stream, which waits for the upload
//! # Ok::<(), anyaccel::Error>(())
//! ```
//!
//! If you are new here, start with the [tutorial](manual::tutorial). The rest of the [`manual`] has a page for each topic,
//! and lists the [cargo features](manual::devices#cargo-features).
//!
//! # By task
//!
//! | To | Start from | Manual |
//! |---|---|---|
//! | Find and choose devices | [`accelerators()`], [`manager()`], [`select_device`], [`DeviceManager`], [`Device`] | [Devices](manual::devices) |
//! | Queue work on streams | [`Stream`], [`Priority`], [`Context`] | [Streams](manual::streams) |
//! | Wait for work | [`Wait`], [`Event`], [`Group`], [`Request`] | [Waiting](manual::streams#waiting) |
//! | Allocate and copy | [`Buffer`], [`ViewMut`], [`PinnedBuffer`], [`Transfer`], [`MemoryStats`] | [Memory](manual::memory) |
//! | Feed batches | [`Prefetcher`], [`Batch`] | [Prefetching](manual::memory#prefetching) |
//! | Launch kernels | [`Program`], [`Kernel`], [`Grid`] | [Kernels](manual::kernels) |
//! | Record a step and replay it | [`Graph`], [`GraphPool`] | [Graphs](manual::kernels#graphs) |
//! | Multiply matrices (feature `blas`) | [`MatMul`] | [Matrix products](manual::products) |
//! | Use ready-made operations (feature `ops`) | [`ops`] | [Operations](manual::ops), [Attention](manual::attention) |
//! | Train on several devices | [`Communicator`], [`Mesh`], [`Launcher`] | [Distributed training](manual::distributed) |
//! | Work with another library | [`Stream::lend`], [`Stream::adopt`], [`Buffer::adopt`] | [Other libraries](manual::interop) |
//! | Exchange arrays with Python (feature `dlpack`) | [`DlpackTensor`] | [Python](manual::python) |
//! | Configure, and handle failures | [`Settings`], [`Error`] | [Settings](manual::settings) |
//!
//! # Only for those who extend anyaccel
//!
//! A program needs none of these. To [write a backend](manual::writing_a_backend), implement the contract in [`driver`], wrap
//! it in a [`Backend`], and call [`register_backend!`], which uses [`registry`]. [`replicas`] has helpers for an adapter to a
//! tensor library.

// The table above names items of every feature.
#![cfg_attr(
    not(all(feature = "collectives", feature = "dlpack", feature = "ops")),
    allow(rustdoc::broken_intra_doc_links)
)]

mod accelerators;
mod manager;
#[cfg(feature = "collectives")]
pub mod replicas;
mod selection;

pub use accelerators::accelerators;
pub use anyaccel_core::*;
// Named again, so that the compiler tells a program which feature it lacks.
#[cfg(feature = "kernels")]
pub use anyaccel_core::{ArgList, Body, Grid, Kernel, Program};
#[cfg(feature = "collectives")]
pub use anyaccel_core::{CollectiveGroup, Communicator, CommunicatorId, CommunicatorOptions, Mesh};
#[cfg(feature = "dlpack")]
pub use anyaccel_core::{DlpackFormat, DlpackTensor};
#[cfg(feature = "blas")]
pub use anyaccel_core::{MatMul, MatMulElement};
#[cfg(any(feature = "kernels", feature = "collectives", feature = "dlpack"))]
pub use anyaccel_core::{Number, bf16, f16};
pub use anyaccel_cpu::CpuManager;
#[cfg(feature = "cuda")]
pub use anyaccel_cuda::CudaManager;
#[cfg(feature = "hip")]
pub use anyaccel_hip::HipManager;
#[cfg(feature = "hpu")]
pub use anyaccel_hpu::{HpuManager, ModuleId};
#[cfg(feature = "opencl")]
pub use anyaccel_opencl::OpenClManager;
#[cfg(feature = "ops")]
#[doc(inline)]
pub use anyaccel_ops as ops;
pub use manager::Manager;
pub use selection::{manager, manager_for, managers, select_device};

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
mod readme {}

/// The manual, which is also the folder `docs` of the repository. Start with the [tutorial](manual::tutorial).
#[cfg(doc)]
pub mod manual {
    /// Makes each page a module, so that rustdoc shows it and tests its code.
    macro_rules! pages {
        ($($name:ident = $path:literal,)*) => {$(
            #[doc = include_str!($path)]
            #[doc = concat!("\n<script>\n", include_str!("manual_links.js"), "</script>")]
            pub mod $name {}
        )*};
    }

    pages! {
        architecture = "../docs/architecture.md",
        backends = "../docs/backends.md",
        burn = "../docs/burn.md",
        clusters = "../docs/clusters.md",
        debugging = "../docs/debugging.md",
        devices = "../docs/devices.md",
        distributed = "../docs/distributed.md",
        gaudi = "../docs/gaudi.md",
        opencl = "../docs/opencl.md",
        gpt = "../docs/gpt.md",
        interop = "../docs/interop.md",
        kernel_source = "../docs/kernel-source.md",
        kernels = "../docs/kernels.md",
        memory = "../docs/memory.md",
        performance = "../docs/performance.md",
        porting = "../docs/porting.md",
        python = "../docs/python.md",
        settings = "../docs/settings.md",
        sharding = "../docs/sharding.md",
        streams = "../docs/streams.md",
        timeline = "../docs/timeline.md",
        tutorial = "../docs/tutorial.md",
        writing_a_backend = "../docs/writing-a-backend.md",
    }
    // Its own crate tests it.
    #[cfg(not(doctest))]
    pages! { candle = "../docs/candle.md", }
    #[cfg(any(not(doctest), feature = "blas"))]
    pages! { products = "../docs/products.md", }
    #[cfg(any(not(doctest), all(feature = "ops", feature = "collectives")))]
    pages! { ops = "../docs/ops.md", attention = "../docs/attention.md", }
}
