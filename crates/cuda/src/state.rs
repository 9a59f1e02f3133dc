//! A card's condition and links, through NVML.

use std::ffi::{CString, c_char, c_int, c_uint};
use std::ptr::null_mut;

use anyaccel_core::driver::{DeviceInfo, DeviceProcess, DeviceState, Throttle};
use anyaccel_core::{Settings, function_table};
use anyaccel_gpu::Status;

use crate::nvml::{self, Handle, Memory};

const INSUFFICIENT_SIZE: Status = 7;
const CHIP_SENSOR: c_int = 0;
const CORRECTED: c_int = 0;
const UNCORRECTED: c_int = 1;
const SINCE_DRIVER_LOAD: c_int = 0;
const NVLINK: c_int = 2;
const PEER_OK: c_int = 0;
const PEER_UNKNOWN: c_int = 6;
/// The other reasons are idleness and clocks that someone has set.
const THROTTLES: [(u64, Throttle); 3] =
    [(0x04, Throttle::Power), (0x20 | 0x40, Throttle::Thermal), (0x08 | 0x80, Throttle::Hardware)];

/// `nvmlProcessInfo_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Process {
    id: c_uint,
    memory: u64,
    instances: [c_uint; 2],
}

function_table! {
    pub(crate) struct Monitor {
        required {
            fn nvmlInit_v2() -> Status;
            fn nvmlDeviceGetHandleByUUID(*const c_char, *mut Handle) -> Status;
        }
        optional {
            fn nvmlDeviceGetMemoryInfo_v2(Handle, *mut Memory) -> Status;
            fn nvmlDeviceGetUtilizationRates(Handle, *mut [c_uint; 2]) -> Status;
            fn nvmlDeviceGetTemperature(Handle, c_int, *mut c_uint) -> Status;
            fn nvmlDeviceGetPowerUsage(Handle, *mut c_uint) -> Status;
            fn nvmlDeviceGetEnforcedPowerLimit(Handle, *mut c_uint) -> Status;
            fn nvmlDeviceGetCurrentClocksEventReasons(Handle, *mut u64) -> Status;
            fn nvmlDeviceGetCurrentClocksThrottleReasons(Handle, *mut u64) -> Status;
            fn nvmlDeviceGetTotalEccErrors(Handle, c_int, c_int, *mut u64) -> Status;
            fn nvmlDeviceGetComputeRunningProcesses_v3(Handle, *mut c_uint, *mut Process) -> Status;
            fn nvmlDeviceGetP2PStatus(Handle, Handle, c_int, *mut c_int) -> Status;
        }
    }
}

/// What `call` writes, if the library has the function and the card an answer.
fn read<T: Default>(call: impl FnOnce(&mut T) -> Option<Status>) -> Option<T> {
    let mut value = T::default();
    (call(&mut value)? == 0).then_some(value)
}

impl Monitor {
    /// Starts NVML and leaves it started, since that takes far longer than any question.
    pub fn start(settings: &Settings) -> Option<Self> {
        // SAFETY: the name is NVML's, whose signatures the table declares.
        unsafe {
            let monitor = nvml::search().load(settings, |library| Self::load(library)).0?;
            ((monitor.nvmlInit_v2)() == 0).then_some(monitor)
        }
    }

    /// By UUID, since NVML and CUDA may number the cards differently.
    fn card(&self, info: &DeviceInfo) -> Option<Handle> {
        let (uuid, mut card) = (CString::new(info.uuid.as_deref()?).ok()?, null_mut());
        // SAFETY: the pointers are to locals.
        (unsafe { (self.nvmlDeviceGetHandleByUUID)(uuid.as_ptr(), &mut card) } == 0).then_some(card)
    }

    pub fn state(&self, info: &DeviceInfo) -> Option<DeviceState> {
        let (card, mut state) = (self.card(info)?, DeviceState::default());
        let reasons =
            self.nvmlDeviceGetCurrentClocksEventReasons.or(self.nvmlDeviceGetCurrentClocksThrottleReasons);
        let watts = |milliwatts: c_uint| f64::from(milliwatts) / 1000.0;
        // SAFETY: the handle is NVML's, which stays started, and each pointer is to a local of the declared type.
        unsafe {
            state.memory_used = read(|to: &mut Memory| Some(self.nvmlDeviceGetMemoryInfo_v2?(card, to)))
                .map(|memory| memory.used);
            state.utilization =
                read(|to: &mut [c_uint; 2]| Some(self.nvmlDeviceGetUtilizationRates?(card, to)))
                    .map(|[cores, _]| cores);
            state.temperature =
                read(|to: &mut c_uint| Some(self.nvmlDeviceGetTemperature?(card, CHIP_SENSOR, to)))
                    .map(f64::from);
            [state.power, state.power_limit] =
                [self.nvmlDeviceGetPowerUsage, self.nvmlDeviceGetEnforcedPowerLimit]
                    .map(|get| read(|to: &mut c_uint| Some(get?(card, to))).map(watts));
            state.throttling = read(|to: &mut u64| Some(reasons?(card, to)))
                .map(|flags| Throttle::from_bits(flags, &THROTTLES));
            [state.corrected_errors, state.uncorrected_errors] = [CORRECTED, UNCORRECTED].map(|kind| {
                read(|to: &mut u64| {
                    Some(self.nvmlDeviceGetTotalEccErrors?(card, kind, SINCE_DRIVER_LOAD, to))
                })
            });
        }
        state.other_processes = self.processes(card);
        Some(state)
    }

    fn processes(&self, card: Handle) -> Option<Vec<DeviceProcess>> {
        const SPARE: c_uint = 64;
        let (list, mut count) = (self.nvmlDeviceGetComputeRunningProcesses_v3?, 0);
        let convert = |entry: &Process| {
            let mut process = DeviceProcess::default();
            (process.id, process.memory) = (entry.id, Some(entry.memory).filter(|&bytes| bytes != u64::MAX));
            process
        };
        // A list that is too short is told the length that it needs.
        for _ in 0..2 {
            count = SPARE.saturating_add(count);
            let mut entries = vec![Process::default(); count as usize];
            // SAFETY: the handle is NVML's, and `entries` has room for `count`.
            match unsafe { list(card, &mut count, entries.as_mut_ptr()) } {
                0 => return Some(entries.iter().take(count as usize).map(convert).collect()),
                INSUFFICIENT_SIZE => {}
                _ => break,
            }
        }
        None
    }

    pub fn has_nvlink(&self, first: &DeviceInfo, second: &DeviceInfo) -> Option<bool> {
        let (first, second) = (self.card(first)?, self.card(second)?);
        // SAFETY: the handles are NVML's, and the pointer is to a local.
        let status =
            read(|to: &mut c_int| Some(unsafe { self.nvmlDeviceGetP2PStatus?(first, second, NVLINK, to) }))?;
        (status != PEER_UNKNOWN).then_some(status == PEER_OK)
    }
}
