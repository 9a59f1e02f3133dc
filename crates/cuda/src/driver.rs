//! Finding and opening NVIDIA GPUs.

use std::env;
use std::ffi::CStr;
use std::sync::OnceLock;

use anyaccel_core::Settings;
use anyaccel_core::driver::{
    Availability, Capabilities, Compiler, DeviceDriver, DeviceInfo, DeviceState, Diagnosis, Driver,
    DriverError, DriverResult, Failure, LibraryReport, PciCard,
};
use anyaccel_gpu::mask::{Mask, Numbers};
use anyaccel_gpu::{LazyCompiler, Startup, Vendor, stream_overlap, unavailability};

use crate::compiler::{Architecture, Nvrtc, Target};
use crate::device::Cuda;
use crate::library::Api;
use crate::listing::nothing_visible;
use crate::nvml::Machine;
use crate::nvtx::Nvtx;
use crate::state::Monitor;
use crate::visibility;

const PCI_VENDOR: u16 = 0x10de;

pub(crate) struct CudaDriver {
    api: OnceLock<(Option<Api>, LibraryReport)>,
    machine: OnceLock<(Option<Machine>, LibraryReport)>,
    monitor: OnceLock<Option<Monitor>>,
    startup: Startup,
    nvtx: Nvtx,
}

impl CudaDriver {
    pub fn new() -> Self {
        Self {
            api: OnceLock::new(),
            machine: OnceLock::new(),
            monitor: OnceLock::new(),
            startup: Startup::new(visibility::VARIABLES),
            nvtx: Nvtx::default(),
        }
    }

    fn library(&self, settings: &Settings) -> &(Option<Api>, LibraryReport) {
        self.api.get_or_init(|| Api::load(settings))
    }

    fn api(&self, settings: &Settings) -> DriverResult<&Api> {
        let (api, report) = self.library(settings);
        api.as_ref().ok_or_else(|| {
            // The container toolkit mounts NVML for the capability `utility`, and the driver only for `compute`.
            let advice = match self.nvml(settings).0 {
                Some(_) => "; NVML works, so in a container, add `compute` to NVIDIA_DRIVER_CAPABILITIES",
                None => "",
            };
            DriverError::new(Failure::Unavailable, report.failure() + advice)
        })
    }

    fn monitor(&self, settings: &Settings) -> Option<&Monitor> {
        self.monitor.get_or_init(|| Monitor::start(settings)).as_ref()
    }

    fn nvml(&self, settings: &Settings) -> &(Option<Machine>, LibraryReport) {
        self.machine.get_or_init(|| Machine::read(settings))
    }

    /// The cards' PCI addresses. NVML's come first: a container's sysfs also shows cards that it was not given.
    fn cards(&self, settings: &Settings) -> Vec<String> {
        match &self.nvml(settings).0 {
            Some(machine) => machine.cards.iter().filter_map(|card| card.pci_address.clone()).collect(),
            None => PciCard::of_vendor(PCI_VENDOR, settings).into_iter().map(|card| card.address).collect(),
        }
    }
}

// SAFETY: every device is opened by the one CUDA driver that it has loaded.
unsafe impl Driver for CudaDriver {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn capabilities(&self) -> Capabilities {
        anyaccel_gpu::capabilities()
    }

    fn narrow(&self, device: &DeviceInfo, wanted: &mut Capabilities, settings: &Settings) -> Vec<String> {
        let mut reasons = Vec::from_iter(Cuda::nccl().narrow(wanted, settings));
        if wanted.matmul
            && let Ok(api) = self.api(settings)
            && let (None, report) = crate::blas::load(settings, api.version, architecture(device))
        {
            wanted.matmul = false;
            reasons.push(format!("matrix products need cuBLASLt: {}", report.failure()));
        }
        reasons
    }

    fn availability(&self, settings: &Settings) -> Availability {
        let Err(error) = self.devices(settings) else { return Availability::Available };
        // The container toolkit's variable hides the driver too.
        let container = Mask::read("NVIDIA_VISIBLE_DEVICES", Numbers::Whole)
            .filter(|_| self.library(settings).0.is_none());
        unavailability(&error, visibility::mask().into_iter().chain(container), &self.cards(settings))
    }

    fn devices(&self, settings: &Settings) -> DriverResult<Vec<DeviceInfo>> {
        if let Some(listing) = self.startup.listing() {
            return listing;
        }
        let (api, mask) = (self.api(settings)?, visibility::mask());
        let machine = if api.has_started() { None } else { self.nvml(settings).0.as_ref() };
        // Where the versions differ, the library is not the installed driver's, and may not start.
        let machine = machine.filter(|machine| machine.cuda_version == api.version);
        match machine.and_then(|machine| visibility::predict(machine, mask.as_ref())) {
            Some(devices) if devices.is_empty() => Err(nothing_visible(mask.as_ref())),
            Some(devices) => Ok(devices),
            None => self.startup.start(|| api.start()),
        }
    }

    fn open(&self, index: u32, settings: &Settings) -> DriverResult<Box<dyn DeviceDriver>> {
        let api = self.api(settings)?;
        self.startup.start(|| api.start())?;
        Ok(Box::new(Cuda::open(*api, index, settings)?))
    }

    fn compiler(&self, architecture: &str, settings: &Settings) -> DriverResult<Box<dyn Compiler>> {
        let architecture = Architecture::Named(architecture.into());
        Ok(Box::new(LazyCompiler::new(Target { settings: settings.clone(), driver: i32::MAX, architecture })))
    }

    fn library_folders(&self) -> Vec<std::path::PathBuf> {
        crate::compiler::folders()
    }

    fn visibility(&self) -> Vec<(String, String)> {
        visibility::mask().into_iter().map(|mask| (mask.variable.into(), mask.value)).collect()
    }

    fn state(&self, device: &DeviceInfo, settings: &Settings) -> DeviceState {
        self.monitor(settings).and_then(|monitor| monitor.state(device)).unwrap_or_default()
    }

    fn has_direct_link(&self, from: &DeviceInfo, to: &DeviceInfo, settings: &Settings) -> Option<bool> {
        self.monitor(settings)?.has_nvlink(from, to)
    }

    fn begin_range(&self, name: &CStr, settings: &Settings) -> Option<u64> {
        self.nvtx.begin(name, settings)
    }

    fn end_range(&self, id: u64) {
        self.nvtx.end(id);
    }

    fn diagnose(&self, settings: &Settings) -> Diagnosis {
        let ((api, driver), (machine, nvml)) = (self.library(settings), self.nvml(settings));
        let (compiler, nvrtc) = Nvrtc::load(settings, api.map_or(i32::MAX, |api| api.version), None);
        let oldest = self.devices(settings).iter().flatten().map(architecture).min().unwrap_or(i32::MAX);
        let (blas, cublaslt) = crate::blas::load(settings, api.map_or(i32::MAX, |api| api.version), oldest);
        let mut diagnosis = Diagnosis::default();
        diagnosis.libraries = vec![
            driver.clone(),
            nvml.clone(),
            nvrtc,
            Cuda::nccl().report(settings),
            self.nvtx.report(settings),
            cublaslt,
        ];
        diagnosis.cards = self.cards(settings);
        let cards = machine.as_ref().filter(|machine| !machine.mig).map(|machine| machine.cards.len());
        diagnosis.masks.extend(visibility::mask().map(|mask| mask.explain(cards)));
        diagnosis.notes = self.startup.changes();
        let Some(api) = api else { return diagnosis };
        stream_overlap(&mut diagnosis, "CUDA_DEVICE_MAX_CONNECTIONS", 8, 32);
        // Listing may not have started the driver, so only this shows one that cannot start.
        if let (Ok(_), Err(error)) = (self.devices(settings), self.startup.start(|| api.start())) {
            diagnosis.warnings.push(format!("the driver does not start: {error}"));
            diagnosis.notes.extend(diagnosis.warnings.clone());
        }
        let findings = [
            (
                blas.is_none(),
                Some("matrix products need cuBLASLt: install the CUDA toolkit, or NVIDIA's cublas package from pip".into()),
            ),
            (
                compiler.is_none(),
                Some("kernel source needs NVRTC: install the CUDA toolkit, or NVIDIA's nvrtc package from pip".into()),
            ),
            (
                machine.as_ref().is_some_and(|machine| machine.mig),
                Some("MIG is on: choose an instance by the MIG- id that `nvidia-smi -L` prints".into()),
            ),
            (
                machine.as_ref().is_some_and(|machine| !visibility::is_in_pci_order(machine)),
                Some("the cards differ, so CUDA may not number them as nvidia-smi does; set CUDA_DEVICE_ORDER=PCI_BUS_ID".into()),
            ),
            (
                env::var_os("CUDA_LAUNCH_BLOCKING").is_some_and(|value| value == "1"),
                Some("CUDA_LAUNCH_BLOCKING=1 makes every launch wait, so no kernels overlap".into()),
            ),
        ];
        diagnosis.notes.extend(findings.into_iter().filter_map(|(applies, note)| note.filter(|_| applies)));
        diagnosis
    }
}

/// The 90 of `sm_90`.
fn architecture(device: &DeviceInfo) -> i32 {
    let number = device.architecture.as_deref().and_then(|name| name.strip_prefix("sm_")?.parse().ok());
    number.unwrap_or(i32::MAX)
}
