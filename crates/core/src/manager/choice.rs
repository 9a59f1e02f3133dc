//! The ways to name a device.
//!
//! The trait's own `set_device` takes only a `Device`, because a generic method cannot be called on `dyn DeviceManager`.

use super::DeviceManager;
use crate::device::{Backend, Device};
use crate::{Error, Result, Selector};

impl Backend {
    /// [`DeviceManager::set_device`] for a device, an index or a name. `None` and `"none"` change nothing.
    pub fn set_device(&self, choice: impl DeviceChoice) -> Result<()> {
        choice.resolve(self)?.map_or(Ok(()), |device| DeviceManager::set_device(self, device))
    }
}

/// A way to name a manager's device: a [`Device`], an index, a [`Selector`], a string, or an `Option` of one.
pub trait DeviceChoice {
    /// The device, or `None` for no change.
    fn resolve(self, manager: &dyn DeviceManager) -> Result<Option<Device>>;
}

macro_rules! resolve {
    (|$choice:ident, $manager:pat_param| $device:expr) => {
        fn resolve(self, $manager: &dyn DeviceManager) -> Result<Option<Device>> {
            let $choice = self;
            $device
        }
    };
}

impl DeviceChoice for Device {
    resolve!(|device, _| Ok(Some(device)));
}

impl DeviceChoice for u32 {
    resolve!(|index, manager| manager.device(index).map(Some));
}

impl DeviceChoice for &Selector {
    resolve!(|selector, manager| manager.find_device(selector).map(Some));
}

impl DeviceChoice for Selector {
    resolve!(|selector, manager| (&selector).resolve(manager));
}

impl DeviceChoice for &str {
    resolve!(|text, manager| match text.trim() {
        none if none.eq_ignore_ascii_case("none") => Ok(None),
        index if index.bytes().all(|byte| byte.is_ascii_digit()) => {
            index.parse::<u32>().map_err(|_| Error::DeviceName { text: text.into() })?.resolve(manager)
        }
        _ => text.parse::<Selector>()?.resolve(manager),
    });
}

impl DeviceChoice for &String {
    resolve!(|text, manager| text.as_str().resolve(manager));
}

impl DeviceChoice for String {
    resolve!(|text, manager| text.as_str().resolve(manager));
}

impl<C: DeviceChoice> DeviceChoice for Option<C> {
    resolve!(|choice, manager| choice.map_or(Ok(None), |choice| choice.resolve(manager)));
}
