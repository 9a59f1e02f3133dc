//! The backend's [`DeviceManager`].

use std::sync::LazyLock;

use anyaccel_core::{Backend, Device, DeviceChoice, DeviceManager, PhysicalId, Result};

use crate::ModuleId;
use crate::driver::HpuDriver;

/// The manager of Gaudi cards.
///
/// ```no_run
/// use anyaccel_core::DeviceManager;
/// use anyaccel_hpu::{HpuManager, ModuleId};
///
/// HpuManager::new().backend().set_device(ModuleId::new(5))?;
/// # Ok::<(), anyaccel_core::Error>(())
/// ```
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

/// `set_device` takes a module id, if that module is visible.
impl DeviceChoice for ModuleId {
    fn resolve(self, _: &dyn DeviceManager) -> Result<Option<Device>> {
        HpuManager.device_with_id(&PhysicalId::new(self)).map(Some)
    }
}
