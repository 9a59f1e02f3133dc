//! Listing the CPU's devices.

use anyaccel_core::Settings;
use anyaccel_core::driver::{
    Availability, Capabilities, DeviceDriver, DeviceInfo, Driver, DriverResult, Kind,
};

use crate::device::CpuDevice;

pub(crate) struct CpuDriver;

impl Driver for CpuDriver {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.kind = Kind::Cpu;
        (capabilities.streams, capabilities.kernels, capabilities.graphs) = (true, true, true);
        capabilities.collectives = crate::collective::support();
        capabilities
    }

    fn availability(&self, _: &Settings) -> Availability {
        Availability::Available
    }

    fn devices(&self, settings: &Settings) -> DriverResult<Vec<DeviceInfo>> {
        let mut info = DeviceInfo::default();
        info.name = "host processor".into();
        info.total_memory = host_memory();
        info.architecture = Some(std::env::consts::ARCH.into());
        Ok(vec![info; settings.cpu_devices as usize])
    }

    fn open(&self, index: u32, settings: &Settings) -> DriverResult<Box<dyn DeviceDriver>> {
        Ok(Box::new(CpuDevice::new(index, settings.cpu_delay_seed, host_memory())))
    }
}

/// The machine's memory in bytes, or 0 where that is not known.
fn host_memory() -> u64 {
    cfg_if::cfg_if! {
        if #[cfg(unix)] {
            // SAFETY: `sysconf` has no preconditions.
            let factors = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE].map(|name| unsafe { libc::sysconf(name) });
            factors.into_iter().map(|factor| u64::try_from(factor).unwrap_or(0)).product()
        } else {
            0
        }
    }
}
