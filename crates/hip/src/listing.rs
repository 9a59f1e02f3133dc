//! Listing devices through the runtime, which starts it but uses no device.

use std::ffi::c_int;

use anyaccel_core::driver::{DeviceInfo, DriverError, DriverResult, Failure};
use anyaccel_gpu::{Failed, Listing, Outcome, call, text};

use crate::library::Api;
use crate::table::{ARCHITECTURE_AT, Properties};
use crate::visibility::Masks;

const NO_GPU: &str =
    "the runtime sees no GPU; check that rocminfo does, and that this user may open /dev/kfd";

impl Api {
    /// Lists the devices, in the form that [`Startup::start`](anyaccel_gpu::Startup::start) takes.
    pub fn start(&self) -> DriverResult<Listing> {
        let (masks, unavailable) = (Masks::read(), |reason| DriverError::new(Failure::Unavailable, reason));
        match self.devices() {
            Ok(mut devices) if !devices.is_empty() => {
                masks.label(&mut devices);
                Ok(Ok(devices))
            }
            Ok(_) | Err(Failed { status: Failed::NO_DEVICE, .. }) => {
                self.forget_failure();
                Ok(Err(unavailable(masks.leave_nothing().unwrap_or(NO_GPU.into()))))
            }
            Err(failed) => Err(unavailable(self.describe(failed))),
        }
    }

    /// The full name of a device's architecture, such as `gfx942:sramecc+:xnack-`.
    pub fn target(&self, device: c_int) -> Outcome<Option<String>> {
        let (call, read, at) =
            match (self.table.hipGetDevicePropertiesR0600, self.table.hipGetDeviceProperties) {
                (Some(read), _) => ("hipGetDevicePropertiesR0600", read, ARCHITECTURE_AT[1]),
                (None, Some(read)) => ("hipGetDeviceProperties", read, ARCHITECTURE_AT[0]),
                (None, None) => return Ok(None),
            };
        let mut properties = Properties([0; size_of::<Properties>()]);
        // SAFETY: the buffer is larger than any version's structure.
        Failed::check(call, unsafe { read(&mut properties, device) })?;
        Ok(Some(text(&properties.0[at..])).filter(|target| !target.is_empty()))
    }

    fn devices(&self) -> Outcome<Vec<DeviceInfo>> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self.table, hipGetDeviceCount(&mut count)) }?;
        (0..count).map(|device| self.info(device)).collect()
    }

    fn info(&self, device: c_int) -> Outcome<DeviceInfo> {
        let (mut name, mut address, mut uuid, mut memory) = ([0u8; 256], [0u8; 32], [0; 16], 0);
        // SAFETY: the pointers are to locals of the stated size.
        let has_uuid = unsafe {
            call!(self.table, hipDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, device))?;
            call!(
                self.table,
                hipDeviceGetPCIBusId(address.as_mut_ptr().cast(), address.len() as c_int, device)
            )?;
            call!(self.table, hipDeviceTotalMem(&mut memory, device))?;
            self.table.hipDeviceGetUuid.is_some_and(|read| self.succeeded(read(&mut uuid, device)))
        };
        let mut info = DeviceInfo::default();
        info.name = text(&name);
        info.total_memory = memory as u64;
        info.architecture = self.target(device)?.map(|target| architecture(&target).into());
        // The UUID is text already. A card that has none gives "XX".
        info.uuid =
            (has_uuid && uuid.iter().all(u8::is_ascii_hexdigit)).then(|| format!("GPU-{}", text(&uuid)));
        info.pci_address = Some(text(&address).to_lowercase());
        Ok(info)
    }
}

/// A target without its features: `gfx942`.
pub(crate) fn architecture(target: &str) -> &str {
    target.split_once(':').map_or(target, |(architecture, _)| architecture)
}
