//! The backend's [`DeviceManager`].

use std::sync::LazyLock;

use anyaccel_core::{Backend, DeviceManager};

use crate::driver::HpuDriver;

/// The manager of Gaudi cards.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct HpuManager;

impl HpuManager {
    /// The process's manager. Loads nothing.
    pub fn new() -> Self {
        Self
    }
}

impl DeviceManager for HpuManager {
    #[inline]
    fn backend(&self) -> Backend {
        static BACKEND: LazyLock<Backend> = LazyLock::new(|| Backend::new(HpuDriver::default()));
        *BACKEND
    }
}
