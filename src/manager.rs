//! A manager of any backend in the build.

use std::fmt;

use anyaccel_core::registry::Registration;
use anyaccel_core::{Backend, DeviceChoice, DeviceManager, Result, forward_manager};
use enum_dispatch::enum_dispatch;

/// `enum_dispatch` works only within one crate, so it forwards this one method, and `variant!` the rest.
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
    #[cfg(feature = "opencl")]
    crate::OpenClManager,
    crate::CpuManager,
    Backend
);

/// The [`DeviceManager`] of one of the backends in this program. It prints as its name.
///
/// ```
/// use std::sync::Arc;
/// use anyaccel::DeviceManager;
///
/// let cpu = anyaccel::manager_for("cpu")?;
/// assert!(anyaccel::managers().contains(&cpu));
/// assert_eq!(cpu.to_string(), "cpu");
///
/// let option = Some(String::from("cpu:0")); // as from a command line
/// cpu.set_device(option)?;
///
/// let shared: Arc<dyn DeviceManager> = Arc::new(cpu);
/// assert_eq!(format!("{shared:?}"), "cpu");
/// assert_eq!(DeviceManager::current_device(&shared)?, cpu.device(0)?);
/// # Ok::<(), anyaccel::Error>(())
/// ```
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
    /// Intel's GPUs, through OpenCL.
    #[cfg(feature = "opencl")]
    OpenCl(crate::OpenClManager),
    /// The host's processor.
    Cpu(crate::CpuManager),
    /// A backend that another crate [registered](crate::register_backend).
    Registered(Backend),
}

impl Manager {
    /// [`DeviceManager::set_device`] for a device, an index or a name. `None` and `"none"` change nothing.
    pub fn set_device(&self, choice: impl DeviceChoice) -> Result<()> {
        choice.resolve(self)?.map_or(Ok(()), |device| DeviceManager::set_device(self, device))
    }
}

/// The built-in managers have no methods of their own, so they share one path, which keeps it short enough to inline.
macro_rules! variant {
    ($this:ident, backend()) => {
        $this.shared()
    };
    ($this:ident, $method:ident($($argument:ident),*)) => {
        if let Manager::Registered(backend) = $this {
            *registered(*backend, move |manager| manager.$method($($argument),*))
        } else {
            DeviceManager::$method(&$this.shared(), $($argument),*)
        }
    };
}

/// The result is boxed, or the other path would have to pass its own through memory as well.
#[cold]
#[inline(never)]
fn registered<R>(backend: Backend, call: impl Fn(&dyn DeviceManager) -> R) -> Box<R> {
    Box::new(Registration::with_manager_of(backend, call))
}

#[deny(clippy::missing_trait_methods)]
impl DeviceManager for Manager {
    forward_manager!(variant);
}

impl PartialEq for Manager {
    fn eq(&self, other: &Self) -> bool {
        self.backend() == other.backend()
    }
}

impl Eq for Manager {}

impl fmt::Display for Manager {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
