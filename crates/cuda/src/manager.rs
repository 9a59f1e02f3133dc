//! The backend's [`DeviceManager`].

use std::sync::LazyLock;

use anyaccel_core::{Backend, DeviceManager};

use crate::driver::CudaDriver;

/// The manager of NVIDIA GPUs.
///
/// ```
/// use anyaccel_core::DeviceManager;
///
/// match anyaccel_cuda::CudaManager::new().devices() {
///     Ok(devices) => println!("found {devices:?}"),
///     Err(reason) => println!("{reason}"),
/// }
/// ```
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct CudaManager;

impl CudaManager {
    /// The process's manager. Loads nothing.
    pub fn new() -> Self {
        Self
    }
}

impl DeviceManager for CudaManager {
    #[inline]
    fn backend(&self) -> Backend {
        static BACKEND: LazyLock<Backend> = LazyLock::new(|| Backend::new(CudaDriver::new()));
        *BACKEND
    }
}
