//! The backend's [`DeviceManager`].

use std::sync::LazyLock;

use anyaccel_core::{Backend, DeviceManager, Result, Settings};

use crate::driver::CpuDriver;

/// The manager of the CPU's devices. It is always available.
///
/// ```
/// use anyaccel_core::{DeviceManager, Settings};
/// use anyaccel_cpu::CpuManager;
///
/// let mut settings = Settings::default();
/// settings.cpu_devices = 4;
/// assert_eq!(CpuManager::isolated(settings)?.devices()?.len(), 4);
/// # Ok::<(), anyaccel_core::Error>(())
/// ```
#[derive(Debug, Clone, Copy)]
pub struct CpuManager(Backend);

impl CpuManager {
    /// The process's CPU backend.
    pub fn new() -> Self {
        static BACKEND: LazyLock<Backend> = LazyLock::new(|| Backend::new(CpuDriver::default()));
        Self(*BACKEND)
    }

    /// A separate CPU backend, with devices, settings and faults of its own, for tests. Its state is never freed.
    pub fn isolated(settings: Settings) -> Result<Self> {
        Backend::with_settings(CpuDriver::default(), settings).map(Self)
    }
}

impl Default for CpuManager {
    fn default() -> Self {
        Self::new()
    }
}

impl DeviceManager for CpuManager {
    #[inline]
    fn backend(&self) -> Backend {
        self.0
    }
}
