//! Listing the CPU's devices.

use std::sync::OnceLock;

use anyaccel_core::Settings;
use anyaccel_core::driver::{
    Availability, Capabilities, DeviceDriver, DeviceInfo, Driver, DriverResult, Kind,
};
#[cfg(feature = "kernels")]
use {anyaccel_core::driver::Compiler, anyaccel_emulator::HostCompiler};

use crate::device::CpuDevice;
use crate::host_memory::HostMemory;

#[derive(Default)]
pub(crate) struct CpuDriver {
    memory: OnceLock<HostMemory>,
}

impl CpuDriver {
    fn memory(&self, settings: &Settings) -> &HostMemory {
        self.memory.get_or_init(|| HostMemory::read(&settings.sysfs))
    }
}

// SAFETY: its devices share the host's memory, and one type of event.
unsafe impl Driver for CpuDriver {
    fn name(&self) -> &'static str {
        "cpu"
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.kind = Kind::Cpu;
        (capabilities.streams, capabilities.graphs) = (true, true);
        capabilities.kernels = cfg!(feature = "kernels");
        capabilities.f64 = true;
        capabilities.matmul = cfg!(feature = "blas");
        #[cfg(feature = "collectives")]
        {
            capabilities.collectives = crate::collective::support();
        }
        capabilities
    }

    fn availability(&self, _: &Settings) -> Availability {
        Availability::Available
    }

    fn devices(&self, settings: &Settings) -> DriverResult<Vec<DeviceInfo>> {
        let mut info = DeviceInfo::default();
        info.name = "host processor".into();
        info.total_memory = self.memory(settings).total;
        info.architecture = Some(std::env::consts::ARCH.into());
        Ok(vec![info; settings.cpu_devices as usize])
    }

    #[cfg(feature = "kernels")]
    fn compiler(&self, _architecture: &str, settings: &Settings) -> DriverResult<Box<dyn Compiler>> {
        Ok(Box::new(HostCompiler::find(settings.cpu_compiler.as_deref(), settings.cpu_warp_size)?))
    }

    fn open(&self, index: u32, settings: &Settings) -> DriverResult<Box<dyn DeviceDriver>> {
        Ok(Box::new(CpuDevice::new(index, settings, self.memory(settings).clone())))
    }
}

/// A device that no manager lists, for a backend whose collectives pass through this one's engine.
pub fn open_private_device(settings: &Settings) -> Box<dyn DeviceDriver> {
    Box::new(CpuDevice::new(0, settings, HostMemory::read(&settings.sysfs)))
}
