//! A manager of any backend in the build.

use anyaccel_core::{Backend, DeviceChoice, DeviceManager, Result};
use enum_dispatch::enum_dispatch;

/// `enum_dispatch` works only within one crate, so it forwards this one method and the rest follows from it.
#[enum_dispatch]
trait Variant {
    fn shared(&self) -> Backend;
}

macro_rules! variants {
    ($($(#[$gate:meta])* $manager:ty),*) => {$(
        $(#[$gate])*
        impl Variant for $manager {
            #[inline]
            fn shared(&self) -> Backend {
                self.backend()
            }
        }
    )*};
}

variants!(
    #[cfg(feature = "cuda")]
    crate::CudaManager,
    #[cfg(feature = "hip")]
    crate::HipManager,
    #[cfg(feature = "hpu")]
    crate::HpuManager,
    crate::CpuManager,
    Backend
);

/// The [`DeviceManager`] of one of the backends in this program.
#[enum_dispatch(Variant)]
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Manager {
    /// NVIDIA GPUs.
    #[cfg(feature = "cuda")]
    Cuda(crate::CudaManager),
    /// AMD GPUs.
    #[cfg(feature = "hip")]
    Hip(crate::HipManager),
    /// Intel Gaudi.
    #[cfg(feature = "hpu")]
    Hpu(crate::HpuManager),
    /// The host's processor.
    Cpu(crate::CpuManager),
    /// A backend that another crate [registered](crate::register_backend).
    Registered(Backend),
}

impl Manager {
    /// [`DeviceManager::set_device`] for a device, an index or a name. `None` and `"none"` change nothing.
    pub fn set_device(&self, choice: impl DeviceChoice) -> Result<()> {
        self.backend().set_device(choice)
    }
}

impl DeviceManager for Manager {
    #[inline]
    fn backend(&self) -> Backend {
        self.shared()
    }
}
