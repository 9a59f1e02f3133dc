//! Listing cards through NVML, which is ten times quicker than starting the driver and survives a fork.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use anyaccel_core::driver::{DeviceInfo, LibraryReport, Search};
use anyaccel_core::{Settings, function_table};
use anyaccel_gpu::{Failed, Outcome, Status, call, text};

use crate::library::FOLDERS;

const FILE: &str = if cfg!(windows) { "nvml.dll" } else { "libnvidia-ml.so.1" };
const NOT_SUPPORTED: Status = 3;
const TEXT_BYTES: usize = 96;

pub(crate) type Handle = *mut c_void;

/// `nvmlPciInfo_t`.
#[repr(C)]
#[derive(Default)]
struct Pci {
    short_address: [u8; 16],
    domain: c_uint,
    bus: c_uint,
    device: c_uint,
    product: [c_uint; 2],
    address: [u8; 32],
}

/// `nvmlMemory_v2_t`.
#[repr(C)]
pub(crate) struct Memory {
    version: c_uint,
    total: u64,
    reserved: u64,
    free: u64,
    pub used: u64,
}

impl Default for Memory {
    fn default() -> Self {
        Self { version: size_of::<Self>() as c_uint | 2 << 24, total: 0, reserved: 0, free: 0, used: 0 }
    }
}

pub(crate) fn search() -> Search {
    Search::new("NVML", [FILE]).folders(FOLDERS)
}

function_table! {
    struct Table {
        required {
            fn nvmlInit_v2() -> Status;
            fn nvmlShutdown() -> Status;
            fn nvmlSystemGetDriverVersion(*mut u8, c_uint) -> Status;
            fn nvmlSystemGetCudaDriverVersion(*mut c_int) -> Status;
            fn nvmlDeviceGetCount_v2(*mut c_uint) -> Status;
            fn nvmlDeviceGetHandleByIndex_v2(c_uint, *mut Handle) -> Status;
            fn nvmlDeviceGetName(Handle, *mut u8, c_uint) -> Status;
            fn nvmlDeviceGetUUID(Handle, *mut u8, c_uint) -> Status;
            fn nvmlDeviceGetPciInfo_v3(Handle, *mut Pci) -> Status;
            fn nvmlDeviceGetMemoryInfo_v2(Handle, *mut Memory) -> Status;
            fn nvmlDeviceGetCudaComputeCapability(Handle, *mut c_int, *mut c_int) -> Status;
            fn nvmlDeviceGetMigMode(Handle, *mut c_uint, *mut c_uint) -> Status;
        }
    }
}

/// What NVML sees, whatever `CUDA_VISIBLE_DEVICES` says.
pub(crate) struct Machine {
    /// By PCI address.
    pub cards: Vec<DeviceInfo>,
    /// Whether any card is split into MIG instances.
    pub mig: bool,
    /// The newest CUDA version that the installed driver supports.
    pub cuda_version: i32,
    driver_version: String,
}

impl Machine {
    pub fn read(settings: &Settings) -> (Option<Self>, LibraryReport) {
        // SAFETY: the name is NVML's, whose signatures the table declares.
        let (machine, mut report) = unsafe {
            search().load(settings, |library| {
                let machine = Table::load(library)?.session();
                machine.map_err(Failed::refusal)
            })
        };
        report.version = machine.as_ref().map(|machine| machine.driver_version.clone());
        (machine, report)
    }
}

impl Table {
    fn session(&self) -> Outcome<Machine> {
        // SAFETY: NVML counts its users, and we use it only between these two calls.
        unsafe {
            call!(self, nvmlInit_v2())?;
            let machine = self.machine();
            (self.nvmlShutdown)();
            machine
        }
    }

    fn machine(&self) -> Outcome<Machine> {
        let (mut count, mut cuda_version, mut version) = (0, 0, [0; TEXT_BYTES]);
        // SAFETY: the pointers are to locals of the stated size.
        unsafe {
            call!(self, nvmlDeviceGetCount_v2(&mut count))?;
            call!(self, nvmlSystemGetCudaDriverVersion(&mut cuda_version))?;
            call!(self, nvmlSystemGetDriverVersion(version.as_mut_ptr(), TEXT_BYTES as c_uint))?;
        }
        let (mut cards, migs): (Vec<_>, Vec<_>) =
            (0..count).map(|index| self.card(index)).collect::<Outcome<_>>()?;
        cards.sort_by(|a, b| a.pci_address.cmp(&b.pci_address));
        Ok(Machine { cards, mig: migs.contains(&true), cuda_version, driver_version: text(&version) })
    }

    /// A card, and whether MIG is on.
    fn card(&self, index: c_uint) -> Outcome<(DeviceInfo, bool)> {
        let (mut card, mut name, mut uuid) = (null_mut(), [0; TEXT_BYTES], [0; TEXT_BYTES]);
        let (mut pci, mut major, mut minor, mut mig, mut pending) = (Pci::default(), 0, 0, 0, 0);
        let mut memory = Memory::default();
        // SAFETY: the handle has just come from NVML, and the pointers are to locals of the stated size.
        unsafe {
            call!(self, nvmlDeviceGetHandleByIndex_v2(index, &mut card))?;
            call!(self, nvmlDeviceGetName(card, name.as_mut_ptr(), TEXT_BYTES as c_uint))?;
            call!(self, nvmlDeviceGetUUID(card, uuid.as_mut_ptr(), TEXT_BYTES as c_uint))?;
            call!(self, nvmlDeviceGetPciInfo_v3(card, &mut pci))?;
            call!(self, nvmlDeviceGetMemoryInfo_v2(card, &mut memory))?;
            call!(self, nvmlDeviceGetCudaComputeCapability(card, &mut major, &mut minor))?;
            match call!(self, nvmlDeviceGetMigMode(card, &mut mig, &mut pending)) {
                Err(Failed { status: NOT_SUPPORTED, .. }) => {}
                outcome => outcome?,
            }
        }
        let mut info = DeviceInfo::default();
        info.name = text(&name);
        // CUDA leaves out what the driver keeps for itself.
        info.total_memory = memory.total.saturating_sub(memory.reserved);
        info.architecture = Some(format!("sm_{major}{minor}"));
        info.uuid = Some(text(&uuid));
        info.pci_address = Some(format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device));
        Ok((info, mig != 0))
    }
}
