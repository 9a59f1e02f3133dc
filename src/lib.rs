//! One device manager for CUDA, ROCm, Gaudi and the CPU.
//!
//! A program asks which devices exist, takes the one meant for its rank, and overlaps copies, kernels and
//! collectives on streams. Cargo features (`cuda`, `hip`, `hpu`) pick the backends in the build; the choice
//! among them is made at run time, and nothing is linked. The feature `blas` adds matrix products (`MatMul`),
//! and `dlpack` passes buffers to and from PyTorch, CuPy and NumPy (`DlpackTensor`).
//!
//! ```
//! use anyaccel::{Buffer, DeviceManager, Priority};
//!
//! let manager = anyaccel::manager()?; // ANYACCEL_DEVICE, else the best available backend
//! let device = manager.assigned_device()?; // the one meant for this rank
//! manager.set_device(device)?;
//!
//! let copies = manager.create_stream(device, Priority::HIGH)?;
//! let batch = Buffer::from_slice(&[1.0f32, 2.0, 3.0], &copies)?;
//! // Read on the current stream. It waits for the upload by itself.
//! assert_eq!(batch.to_vec(None)?, [1.0, 2.0, 3.0]);
//! # Ok::<(), anyaccel::Error>(())
//! ```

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
#[cfg(feature = "ops")]
#[doc(inline)]
pub use anyaccel_ops as ops;
pub use manager::Manager;
pub use selection::{manager, manager_for, managers, select_device};

/// Runs the code in the README and the manual.
#[cfg(doctest)]
mod manual {
    macro_rules! pages {
        ($($name:ident = $path:literal,)*) => {$(
            #[doc = include_str!($path)]
            mod $name {}
        )*};
    }

    pages! {
        readme = "../README.md",
        clusters = "../docs/clusters.md",
        devices = "../docs/devices.md",
        distributed = "../docs/distributed.md",
        gaudi = "../docs/gaudi.md",
        interop = "../docs/interop.md",
        kernels = "../docs/kernels.md",
        memory = "../docs/memory.md",
        memory_use = "../docs/memory-use.md",
        settings = "../docs/settings.md",
        sharding = "../docs/sharding.md",
        streams = "../docs/streams.md",
        timeline = "../docs/timeline.md",
        writing_a_backend = "../docs/writing-a-backend.md",
    }
    #[cfg(feature = "dlpack")]
    pages! { python = "../docs/python.md", }
    #[cfg(feature = "blas")]
    pages! { products = "../docs/products.md", }
}
