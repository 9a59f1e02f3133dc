//! The backend's [`DeviceManager`].

use std::sync::LazyLock;

use anyaccel_core::{Backend, DeviceManager};

use crate::driver::HipDriver;

/// The manager of AMD GPUs.
///
/// ```
/// use anyaccel_core::DeviceManager;
///
/// match anyaccel_hip::HipManager::new().devices() {
///     Ok(devices) => println!("found {devices:?}"),
///     Err(reason) => println!("{reason}"),
/// }
/// ```
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct HipManager;

impl HipManager {
    /// The process's manager. Loads nothing.
    pub fn new() -> Self {
        Self
    }
}

impl DeviceManager for HipManager {
    #[inline]
    fn backend(&self) -> Backend {
        static BACKEND: LazyLock<Backend> = LazyLock::new(|| Backend::new(HipDriver::new()));
        *BACKEND
    }
}
