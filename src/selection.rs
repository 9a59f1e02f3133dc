//! Which backends the program has, and which one it uses.

use std::sync::OnceLock;

use anyaccel_core::registry::{Registration, choose, find};
use anyaccel_core::{Device, DeviceManager, Requirements, Result, Selector, Settings};

use crate::Manager;

/// Every backend in the program, available or not, in the order of choice. Loads nothing.
pub fn managers() -> Vec<Manager> {
    let built_in = [
        #[cfg(feature = "cuda")]
        (100, crate::CudaManager::new().into()),
        #[cfg(feature = "hip")]
        (200, crate::HipManager::new().into()),
        #[cfg(feature = "hpu")]
        (300, crate::HpuManager::new().into()),
        #[cfg(feature = "opencl")]
        (400, crate::OpenClManager::new().into()),
        (1000, crate::CpuManager::new().into()),
    ];
    let registered = Registration::all().map(|(order, backend)| (order, Manager::Registered(backend)));
    let mut managers: Vec<(i32, Manager)> = built_in.into_iter().chain(registered).collect();
    managers.sort_by_key(|(order, manager)| (*order, manager.name()));
    managers.into_iter().map(|(_, manager)| manager).collect()
}

/// The backend that `ANYACCEL_DEVICE` names, or else the first that is available: CUDA, HIP, HPU, OpenCL, the CPU.
///
/// A backend that was asked for by name never falls back. A card that is present but unusable is a warning,
/// and in a job of several ranks an error.
pub fn manager() -> Result<Manager> {
    static CHOSEN: OnceLock<Manager> = OnceLock::new();
    if let Some(&chosen) = CHOSEN.get() {
        return Ok(chosen);
    }
    let chosen = choose(&managers(), &Settings::current()?.device, Requirements::NONE)?;
    Ok(*CHOSEN.get_or_init(|| chosen))
}

/// The backend with this name, such as `"hpu"` or `"rocm"`, whether or not it is available.
pub fn manager_for(name: &str) -> Result<Manager> {
    find(&managers(), name)
}

/// The device that `name` selects, or with `None` the one that `ANYACCEL_DEVICE` does, among the backends that meet `needs`.
///
/// A name without an index gives the device meant for this rank.
///
/// ```
/// use anyaccel::Requirements;
///
/// let device = anyaccel::select_device(Some("cpu"), Requirements::KERNELS)?;
/// assert_eq!(device.to_string(), "cpu:0");
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub fn select_device(name: Option<&str>, needs: Requirements) -> Result<Device> {
    let selector: Selector = name.map_or_else(|| Ok(Settings::current()?.device.clone()), str::parse)?;
    choose(&managers(), &selector, needs)?.find_device(&selector)
}
