//! The accelerators of all backends.

use anyaccel_core::driver::Kind;
use anyaccel_core::{Availability, Device, DeviceManager, Result, Settings};

use crate::managers;

/// The usable accelerators of every backend in the program, without the CPU. It opens none of them.
///
/// The list is empty on a machine that has none. It respects visibility variables such as `CUDA_VISIBLE_DEVICES`, but
/// not `ANYACCEL_DEVICE`, which only chooses among devices. A card that is present but unusable is left out, with a
/// warning through `tracing`; [`DeviceManager::availability`] gives the reason. A setting that cannot be read is an error.
///
/// ```
/// for device in anyaccel::accelerators()? {
///     println!("{device}: {}", device.info()?.name);
/// }
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub fn accelerators() -> Result<Vec<Device>> {
    // A bad setting makes every backend unusable, which must not look like a machine with no cards.
    Settings::current()?;
    let mut devices = Vec::new();
    for manager in managers() {
        if manager.capabilities().kind == Kind::Cpu {
            continue;
        }
        match manager.availability() {
            Availability::Available => {
                for device in manager.devices()? {
                    if !device.info()?.is_host {
                        devices.push(device);
                    }
                }
            }
            Availability::Unusable(reason) => tracing::warn!("{manager} is not available: {reason}"),
            _ => {}
        }
    }
    Ok(devices)
}
