//! Finding OpenCL's devices, and opening one.

use std::sync::OnceLock;

use anyaccel_core::Settings;
use anyaccel_core::driver::{
    Availability, Capabilities, Compiler, DeviceDriver, DeviceInfo, Diagnosis, Driver, DriverError,
    DriverResult, Failure, Kind, LibraryReport, PciCard, Search,
};

use crate::api::Api;
use crate::compiler::{Clang, SpirvCompiler};
use crate::context::Context;
use crate::device::OpenClDevice;
use crate::listing::Listing;

const INTEL: u16 = 0x8086;
const FILES: &[&str] = if cfg!(windows) { &["OpenCL.dll"] } else { &["libOpenCL.so.1", "libOpenCL.so"] };
const ADVICE: &str =
    "Intel's GPUs need its compute runtime (`apt install intel-opencl-icd`), and access to /dev/dri";

#[derive(Default)]
pub(crate) struct OpenClDriver {
    loaded: OnceLock<Loaded>,
}

struct Loaded {
    api: Option<Api>,
    report: LibraryReport,
    listing: Listing,
    /// Listing starts the runtimes, whose threads a forked child lacks.
    process: u32,
}

impl OpenClDriver {
    fn loaded(&self, settings: &Settings) -> &Loaded {
        self.loaded.get_or_init(|| {
            // SAFETY: these are the names of OpenCL's loader, whose signatures the table has.
            let (api, report) = unsafe {
                Search::new("OPENCL", FILES.iter().copied()).load(settings, |library| Api::load(library))
            };
            let listing = api.as_ref().map(Listing::read).unwrap_or_default();
            Loaded { api, report, listing, process: std::process::id() }
        })
    }
}

impl Loaded {
    /// The error says why there is no device.
    fn api(&self) -> DriverResult<Api> {
        let reason = match (self.api, &self.listing.left_out[..]) {
            (Some(api), _) if !self.listing.devices.is_empty() => return Ok(api),
            (Some(_), []) => format!("no OpenCL platform has a device; {ADVICE}"),
            (Some(_), left_out) => left_out.join("; "),
            (None, _) => self.report.failure(),
        };
        Err(DriverError::new(Failure::Unavailable, reason))
    }
}

// SAFETY: a stream waits for another context's event through the host, to a copy another context's pinned memory is
// ordinary memory, `shares_pinned` keeps that from kernels, and there are no peers.
unsafe impl Driver for OpenClDriver {
    fn name(&self) -> &'static str {
        "opencl"
    }

    fn capabilities(&self) -> Capabilities {
        let mut capabilities = Capabilities::default();
        capabilities.kind = Kind::Gpu;
        (capabilities.streams, capabilities.kernels, capabilities.graphs) = (true, true, true);
        (capabilities.matmul, capabilities.f64) = (true, true);
        capabilities.collectives = crate::collective::support();
        capabilities
    }

    fn narrow(&self, device: &DeviceInfo, wanted: &mut Capabilities, settings: &Settings) -> Vec<String> {
        let mut reasons = Vec::new();
        let listed = self.loaded(settings).listing.devices.iter().find(|listed| listed.info == *device);
        if wanted.f64 && !listed.is_some_and(|listed| listed.has("cl_khr_fp64")) {
            wanted.f64 = false;
            reasons.push(format!("{} has no f64", device.name));
        }
        if (wanted.kernels || wanted.matmul)
            && let Err(lack) = Clang::find(settings)
        {
            (wanted.kernels, wanted.matmul) = (false, false);
            reasons.push(format!("it cannot compile {lack}"));
        }
        reasons
    }

    /// Most processors of Intel's have a GPU, and a machine is not broken for lacking its runtime.
    fn availability(&self, settings: &Settings) -> Availability {
        match self.loaded(settings).api() {
            Ok(_) => Availability::Available,
            Err(reason) => Availability::Absent(reason.to_string()),
        }
    }

    fn devices(&self, settings: &Settings) -> DriverResult<Vec<DeviceInfo>> {
        let loaded = self.loaded(settings);
        loaded.api().map(|_| loaded.listing.devices.iter().map(|device| device.info.clone()).collect())
    }

    fn open(&self, index: u32, settings: &Settings) -> DriverResult<Box<dyn DeviceDriver>> {
        let loaded = self.loaded(settings);
        if loaded.process != std::process::id() {
            return Err(DriverError::new(
                Failure::Forked,
                "OpenCL was started before this process was forked",
            ));
        }
        let context = Context::open(loaded.api()?, loaded.listing.devices[index as usize].clone())?;
        Ok(Box::new(OpenClDevice::new(context, settings)?))
    }

    fn compiler(&self, architecture: &str, settings: &Settings) -> DriverResult<Box<dyn Compiler>> {
        let has_subgroups = match architecture {
            "spirv" => true,
            "spirv:subgroups-" => false,
            _ => {
                let what = format!("the architecture {architecture:?}, but only spirv and spirv:subgroups-");
                return Err(DriverError::new(Failure::Unsupported, what));
            }
        };
        Ok(Box::new(SpirvCompiler { clang: Clang::find(settings)?, has_subgroups }))
    }

    fn diagnose(&self, settings: &Settings) -> Diagnosis {
        let (loaded, mut diagnosis) = (self.loaded(settings), Diagnosis::default());
        let devices = &loaded.listing.devices;
        diagnosis.libraries.push(loaded.report.clone());
        // Gaudi cards have another vendor id.
        diagnosis.cards = PciCard::of_vendor(INTEL, settings).into_iter().map(|card| card.address).collect();
        if !diagnosis.cards.is_empty() && devices.iter().all(|device| device.info.is_host) {
            diagnosis.notes.push(ADVICE.into());
        }
        for (index, device) in devices.iter().enumerate() {
            let f64 = if device.has("cl_khr_fp64") { "" } else { ", with no f64" };
            let host = if device.info.is_host {
                ", and is the host's processor, which auto passes over"
            } else {
                ""
            };
            diagnosis.notes.push(format!("opencl:{index} runs on {}{f64}{host}", device.runtime));
        }
        if !devices.is_empty() {
            diagnosis.notes.extend(loaded.listing.left_out.iter().cloned());
            diagnosis.notes.push(match Clang::find(settings) {
                Ok(clang) => format!("kernels are compiled by {:?}, {}", clang.program, clang.version),
                Err(lack) => format!("it cannot compile {lack}"),
            });
        }
        diagnosis
    }
}
