//! Which of burn's devices is which of ours.

use anyaccel::{DeviceManager, Error, Result};
use burn::tensor::Device;

/// The burn device meant for this rank, by `ANYACCEL_DEVICE`, the scheduler and the launcher. Call
/// [`autodiff`](Device::autodiff) on it to train.
pub fn assigned_device() -> Result<Device> {
    device_for(anyaccel::manager()?.assigned_device()?)
}

/// The burn device for one of anyaccel's.
///
/// It is an error if this crate lacks the feature for it: `flex` for the CPU, `cuda` or `rocm`.
pub fn device_for(device: anyaccel::Device) -> Result<Device> {
    let lacking = |feature: &str| {
        Error::host(format!(
            "burn needs anyaccel-burn's `{feature}` feature to run on {device}; \
             enable it, or choose another device with ANYACCEL_DEVICE"
        ))
    };
    // anyaccel opens a GPU first, as burn panics where it cannot.
    match device.manager().name() {
        #[cfg(feature = "flex")]
        "cpu" => Ok(Device::flex()),
        #[cfg(feature = "cuda")]
        "cuda" => device.raw().map(|_| Device::cuda(device.index())),
        #[cfg(feature = "rocm")]
        "hip" => device.raw().map(|_| Device::rocm(device.index())),
        name => Err(match name {
            "cpu" => lacking("flex"),
            "cuda" => lacking("cuda"),
            "hip" => lacking("rocm"),
            _ => Error::host(format!(
                "burn cannot run on {device}; use a CUDA or ROCm device, or set ANYACCEL_DEVICE=cpu"
            )),
        }),
    }
}

/// Our backend and index for a device of burn's, if we can reach its memory.
pub(crate) fn gpu_of(device: &Device) -> Option<(&'static str, u32)> {
    match device.clone().without_autodiff().as_dispatch() {
        #[cfg(feature = "cuda")]
        burn::backend::DispatchDevice::Cube(burn_cubecl::CubeDevice::Cuda(gpu)) => {
            Some(("cuda", gpu.index.try_into().ok()?))
        }
        #[cfg(feature = "rocm")]
        burn::backend::DispatchDevice::Cube(burn_cubecl::CubeDevice::Hip(gpu)) => {
            Some(("hip", gpu.index.try_into().ok()?))
        }
        _ => None,
    }
}
