//! The devices of all platforms: which are ours, and in what order.

use std::ptr::null_mut;

use anyaccel_core::driver::DeviceInfo;
use bytemuck::Pod;
use parking_lot::Mutex;

use crate::api::*;

/// The PCI vendors whose GPUs have a backend of their own.
const NATIVE: [(u32, &str); 2] = [(0x10de, "cuda"), (0x1002, "hip")];

/// One device as its platform describes it.
#[derive(Clone, Default)]
pub(crate) struct Listed {
    pub(crate) platform: cl_platform_id,
    pub(crate) id: cl_device_id,
    pub(crate) info: DeviceInfo,
    /// Its platform's name and its driver's version.
    pub(crate) runtime: String,
    /// Its own and its platform's.
    extensions: Vec<String>,
    vendor: u32,
    is_integrated: bool,
    takes_spirv: bool,
}

impl Listed {
    fn read(api: &Api, platform: cl_platform_id, id: cl_device_id) -> Self {
        // SAFETY: both handles are the loader's, and `text` gives a buffer with its size.
        let (of_platform, of_device) = unsafe {
            (
                |what| text(|size, value, len| (api.clGetPlatformInfo)(platform, what, size, value, len)),
                |what| text(|size, value, len| (api.clGetDeviceInfo)(id, what, size, value, len)),
            )
        };
        let extensions =
            format!("{} {}", of_device(CL_DEVICE_EXTENSIONS), of_platform(CL_PLATFORM_EXTENSIONS));
        let mut device = Self {
            platform,
            id,
            runtime: format!("{} {}", of_platform(CL_PLATFORM_NAME), of_device(CL_DRIVER_VERSION)),
            extensions: extensions.split_whitespace().map(Into::into).collect(),
            takes_spirv: of_device(CL_DEVICE_IL_VERSION).contains("SPIR-V"),
            ..Self::default()
        };
        device.vendor = device.ask(api, CL_DEVICE_VENDOR_ID);
        device.is_integrated = device.ask::<u32>(api, CL_DEVICE_HOST_UNIFIED_MEMORY) != 0;
        device.info.name = of_device(CL_DEVICE_NAME);
        device.info.total_memory = device.ask(api, CL_DEVICE_GLOBAL_MEM_SIZE);
        device.info.architecture = Some("spirv".into());
        device.info.is_host = device.ask::<u64>(api, CL_DEVICE_TYPE) & CL_DEVICE_TYPE_CPU != 0;
        if device.has("cl_khr_device_uuid") && !device.info.is_host {
            let uuid = uuid::Uuid::from_bytes(device.ask(api, CL_DEVICE_UUID_KHR));
            device.info.uuid = (!uuid.is_nil()).then(|| uuid.to_string());
        }
        if device.has("cl_khr_pci_bus_info") {
            let [domain, bus, slot, function]: [u32; 4] = device.ask(api, CL_DEVICE_PCI_BUS_INFO_KHR);
            let is_known = [domain, bus, slot] != [0; 3];
            device.info.pci_address =
                is_known.then(|| format!("{domain:04x}:{bus:02x}:{slot:02x}.{function:x}"));
        }
        device
    }

    /// A property, or zero if the runtime does not know it.
    pub(crate) fn ask<T: Pod>(&self, api: &Api, what: u32) -> T {
        // SAFETY: the device is the loader's, and `info` gives a buffer with its size.
        let value =
            info(|size, value, len| unsafe { call!(api, clGetDeviceInfo(self.id, what, size, value, len)) });
        value.unwrap_or(T::zeroed())
    }

    pub(crate) fn has(&self, extension: &str) -> bool {
        self.extensions.iter().any(|own| own == extension)
    }

    /// Why it is not one of this backend's devices, which so far are `listed`.
    fn objection(&self, listed: &[Self]) -> Option<String> {
        let same = |a: &Option<String>, b: &Option<String>| a.is_some() && a == b;
        // The tiles of one card have one address on one platform. An ICD file that is there twice repeats the handle.
        let is_same_card = |other: &Self| {
            other.id == self.id
                || (other.platform != self.platform
                    && (same(&other.info.pci_address, &self.info.pci_address)
                        || same(&other.info.uuid, &self.info.uuid)))
        };
        if let Some((_, backend)) = NATIVE.iter().find(|native| native.0 == self.vendor && !self.info.is_host)
        {
            Some(format!("it is for the backend {backend}"))
        } else if !self.has("cl_intel_unified_shared_memory") {
            Some("it lacks cl_intel_unified_shared_memory".into())
        } else if !self.takes_spirv {
            Some("it takes no SPIR-V".into())
        } else {
            listed
                .iter()
                .find(|other| is_same_card(other))
                .map(|other| format!("{} has it too", other.runtime))
        }
    }
}

#[derive(Default)]
pub(crate) struct Listing {
    /// Cards, then integrated GPUs, then the host's processor.
    pub(crate) devices: Vec<Listed>,
    /// A sentence on each device that is not among them.
    pub(crate) left_out: Vec<String>,
}

impl Listing {
    /// A platform that fails has no devices.
    pub(crate) fn read(api: &Api) -> Self {
        // While one thread starts PoCL, it tells another that it has no devices.
        static TURN: Mutex<()> = Mutex::new(());
        let (_turn, mut found) = (TURN.lock(), Vec::new());
        // SAFETY: `handles` gives a buffer with its length.
        for platform in handles(|most, ids, count| unsafe { (api.clGetPlatformIDs)(most, ids, count) }) {
            // SAFETY: as above, and the platform is the loader's.
            let ids = handles(|most, ids, count| unsafe {
                (api.clGetDeviceIDs)(platform, CL_DEVICE_TYPE_ALL, most, ids, count)
            });
            found.extend(ids.into_iter().map(|id| Listed::read(api, platform, id)));
        }
        Self::choose(found)
    }

    fn choose(mut found: Vec<Listed>) -> Self {
        // The loader's order of platforms may be a folder's, and ranks must agree on the indices.
        found.sort_by_key(|device| (device.info.is_host, device.is_integrated, device.runtime.clone()));
        let mut listing = Self::default();
        for device in found {
            match device.objection(&listing.devices) {
                Some(why) => listing
                    .left_out
                    .push(format!("{} of {} is left out: {why}", device.info.name, device.runtime)),
                None => listing.devices.push(device),
            }
        }
        listing
    }
}

fn handles(list: impl Fn(u32, *mut Handle, *mut u32) -> i32) -> Vec<Handle> {
    let mut count = 0;
    list(0, null_mut(), &mut count);
    let mut handles = vec![Handle::default(); count as usize];
    if count > 0 && list(count, handles.as_mut_ptr(), null_mut()) != 0 {
        handles.clear();
    }
    handles
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cards_come_first_and_once_and_those_of_other_backends_not_at_all() {
        let mut found = Vec::new();
        for (id, (platform, name, vendor, address)) in (1..).zip([
            (1, "processor", 0x1002, None),
            (2, "integrated", 0x8086, Some("0000:00:02.0")),
            (3, "tile 0", 0x8086, Some("0000:03:00.0")),
            (3, "tile 1", 0x8086, Some("0000:03:00.0")),
            (4, "tile 0 again", 0x8086, Some("0000:03:00.0")),
            (5, "geforce", 0x10de, Some("0000:04:00.0")),
            (6, "radeon", 0x1002, Some("0000:05:00.0")),
            (7, "old", 0x8086, None),
        ]) {
            let (platform, id, runtime) = (Handle(platform), Handle(id), platform.to_string());
            let mut device =
                Listed { platform, id, runtime, vendor, takes_spirv: name != "old", ..Listed::default() };
            device.extensions.push("cl_intel_unified_shared_memory".into());
            (device.info.is_host, device.is_integrated) = (name == "processor", name == "integrated");
            (device.info.name, device.info.pci_address) = (name.into(), address.map(Into::into));
            found.push(device);
        }
        found.push(found[0].clone());
        let listing = Listing::choose(found);
        let names: Vec<_> = listing.devices.iter().map(|device| device.info.name.as_str()).collect();
        assert_eq!(names, ["tile 0", "tile 1", "integrated", "processor"]);
        let reasons = ["3 has it too", "backend cuda", "backend hip", "no SPIR-V", "1 has it too"];
        assert_eq!(listing.left_out.len(), reasons.len());
        for (sentence, reason) in listing.left_out.iter().zip(reasons) {
            assert!(sentence.ends_with(reason), "{sentence}");
        }
    }
}
