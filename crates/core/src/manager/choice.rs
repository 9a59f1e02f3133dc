//! The ways to name a device.

use super::DeviceManager;
use crate::device::{Backend, Device};
use crate::{Error, Result, Selector};

impl Backend {
    /// [`DeviceManager::set_device`] for a device, an index or a name. `None` and `"none"` change nothing.
    pub fn set_device(&self, choice: impl DeviceChoice) -> Result<()> {
        choice.resolve(*self)?.map_or(Ok(()), |device| DeviceManager::set_device(self, device))
    }
}

/// A way to name a manager's device: a [`Device`], an index, a [`Selector`], a string, or an `Option` of one.
pub trait DeviceChoice {
    /// The device, or `None` for no change.
    fn resolve(self, manager: Backend) -> Result<Option<Device>>;
}

impl DeviceChoice for Device {
    fn resolve(self, _: Backend) -> Result<Option<Device>> {
        Ok(Some(self))
    }
}

impl DeviceChoice for u32 {
    fn resolve(self, manager: Backend) -> Result<Option<Device>> {
        manager.device(self).map(Some)
    }
}

impl DeviceChoice for &Selector {
    fn resolve(self, manager: Backend) -> Result<Option<Device>> {
        manager.find_device(self).map(Some)
    }
}

impl DeviceChoice for Selector {
    fn resolve(self, manager: Backend) -> Result<Option<Device>> {
        (&self).resolve(manager)
    }
}

impl DeviceChoice for &str {
    fn resolve(self, manager: Backend) -> Result<Option<Device>> {
        match self.trim() {
            none if none.eq_ignore_ascii_case("none") => Ok(None),
            index if index.bytes().all(|byte| byte.is_ascii_digit()) => {
                index.parse::<u32>().map_err(|_| Error::DeviceName { text: self.into() })?.resolve(manager)
            }
            _ => self.parse::<Selector>()?.resolve(manager),
        }
    }
}

impl DeviceChoice for &String {
    fn resolve(self, manager: Backend) -> Result<Option<Device>> {
        self.as_str().resolve(manager)
    }
}

impl DeviceChoice for String {
    fn resolve(self, manager: Backend) -> Result<Option<Device>> {
        self.as_str().resolve(manager)
    }
}

impl<C: DeviceChoice> DeviceChoice for Option<C> {
    fn resolve(self, manager: Backend) -> Result<Option<Device>> {
        self.map_or(Ok(None), |choice| choice.resolve(manager))
    }
}
