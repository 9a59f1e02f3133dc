//! Listing devices through the driver, which starts it but opens no context.

use std::ffi::c_int;

use anyaccel_core::driver::{DeviceInfo, DriverError, DriverResult, Failure};
use anyaccel_gpu::mask::Mask;
use anyaccel_gpu::{Failed, Listing, Outcome, Startup, call, text};
use cudarc::driver::sys::CUdevice_attribute::{
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
};
use cudarc::driver::sys::{CUdevice, CUuuid};

use crate::library::Api;
use crate::visibility;

/// Why there is no device.
pub(crate) fn nothing_visible(mask: Option<&Mask>) -> DriverError {
    let reason = match mask.filter(|mask| mask.can_hide_all()) {
        None => {
            "the driver sees no GPU; check that nvidia-smi does, and that a container was given one".into()
        }
        Some(mask) => mask.leaves_nothing(),
    };
    DriverError::new(Failure::Unavailable, reason)
}

impl Api {
    /// Whether anyone in this process has started the driver.
    pub fn has_started(&self) -> bool {
        // SAFETY: the pointer is to a local.
        unsafe { (self.table.cuDeviceGetCount)(&mut 0) == 0 }
    }

    /// Starts the driver and lists its devices, in the form that [`Startup::start`] takes.
    pub fn start(&self) -> DriverResult<Listing> {
        let mask = visibility::mask();
        let unavailable = |reason| DriverError::new(Failure::Unavailable, reason);
        // SAFETY: it takes no pointer.
        match (unsafe { call!(self.table, cuInit(0)) }.and_then(|()| self.devices()), &mask) {
            (Ok(mut devices), _) if !devices.is_empty() => {
                visibility::label(&mut devices, mask.as_ref());
                Ok(Ok(devices))
            }
            (Ok(_) | Err(Failed { status: Failed::NO_DEVICE, .. }), _) => {
                Ok(Err(nothing_visible(mask.as_ref())))
            }
            (Err(failed @ Failed { status: Failed::INVALID_DEVICE, .. }), Some(mask)) => {
                Ok(Err(unavailable(format!("{}; list each GPU only once in {mask}", self.describe(failed)))))
            }
            (Err(Failed { status: Failed::NOT_INITIALIZED, .. }), _) if Startup::is_fork() => {
                Err(Startup::forked())
            }
            (Err(failed), _) => Err(unavailable(self.describe(failed))),
        }
    }

    /// The handle of the device with this index.
    pub fn device(&self, index: c_int) -> Outcome<CUdevice> {
        let mut device = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.table, cuDeviceGet(&mut device, index)) }.map(|()| device)
    }

    /// The compute capability: 90 for `sm_90`.
    pub fn architecture(&self, device: CUdevice) -> Outcome<c_int> {
        let (table, mut major, mut minor) = (&self.table, 0, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            call!(
                table,
                cuDeviceGetAttribute(&mut major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)
            )?;
            call!(
                table,
                cuDeviceGetAttribute(&mut minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)
            )?;
        }
        Ok(major * 10 + minor)
    }

    fn devices(&self) -> Outcome<Vec<DeviceInfo>> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.table, cuDeviceGetCount(&mut count)) }?;
        (0..count).map(|index| self.info(self.device(index)?)).collect()
    }

    fn info(&self, device: CUdevice) -> Outcome<DeviceInfo> {
        let (mut name, mut address, mut uuid, mut memory) =
            ([0u8; 256], [0u8; 32], CUuuid { bytes: [0; 16] }, 0);
        // SAFETY: the pointers are to locals of the stated size.
        unsafe {
            call!(self.table, cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device))?;
            call!(
                self.table,
                cuDeviceGetPCIBusId(address.as_mut_ptr().cast(), address.len() as c_int, device)
            )?;
            call!(self.table, cuDeviceGetUuid_v2(&mut uuid, device))?;
            call!(self.table, cuDeviceTotalMem_v2(&mut memory, device))?;
        }
        let mut info = DeviceInfo::default();
        info.name = text(&name);
        info.total_memory = memory as u64;
        info.architecture = Some(format!("sm_{}", self.architecture(device)?));
        let hex = |part: std::ops::Range<usize>| {
            uuid.bytes[part].iter().map(|byte| format!("{byte:02x}")).collect::<String>()
        };
        // Only an instance has "MIG" in its name, as in "NVIDIA A100 MIG 1g.5gb".
        let prefix = if info.name.contains(" MIG ") { "MIG" } else { "GPU" };
        info.uuid = Some(format!("{prefix}-{}", [0..4, 4..6, 6..8, 8..10, 10..16].map(hex).join("-")));
        info.pci_address = Some(text(&address).to_lowercase());
        Ok(info)
    }
}
