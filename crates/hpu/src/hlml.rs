//! Intel's management library, which describes cards without acquiring one.

use std::ffi::{c_char, c_int, c_uint, c_void};

use anyaccel_core::driver::{DeviceInfo, LibraryReport, Search};
use anyaccel_core::{Settings, function_table};

use crate::ModuleId;
use crate::table::{FOLDERS, text};

const ALREADY_INITIALIZED: c_int = 5;
const DRIVER_NOT_LOADED: c_int = 9;

#[derive(Default)]
#[repr(C)]
pub(crate) struct Memory {
    free: u64,
    total: u64,
    pub(crate) used: u64,
}

function_table! {
    struct Hlml {
        required {
            fn hlml_init() -> c_int;
            fn hlml_device_get_count(*mut c_uint) -> c_int;
            fn hlml_device_get_handle_by_index(c_uint, *mut *mut c_void) -> c_int;
            fn hlml_device_get_module_id(*mut c_void, *mut c_uint) -> c_int;
            fn hlml_device_get_name(*mut c_void, *mut c_char, c_uint) -> c_int;
            fn hlml_device_get_uuid(*mut c_void, *mut c_char, c_uint) -> c_int;
            fn hlml_device_get_memory_info(*mut c_void, *mut Memory) -> c_int;
        }
        optional {
            fn hlml_get_driver_version(*mut c_char, c_uint) -> c_int;
        }
    }
}

pub(crate) type Cards = Vec<(ModuleId, DeviceInfo)>;

pub(crate) fn search() -> Search {
    Search::new("HLML", ["libhlml.so.1", "libhlml.so"]).folders(FOLDERS)
}

/// The cards that HLML sees, or why it cannot tell.
pub(crate) fn cards(settings: &Settings) -> (Result<Cards, String>, LibraryReport) {
    // SAFETY: these are HLML's file names, and the table declares its signatures.
    let (hlml, mut report) = unsafe { search().load(settings, |library| Hlml::load(library)) };
    let Some(hlml) = hlml else { return (Err(report.failure()), report) };
    let cards = hlml.cards();
    if let (Ok(_), Some(get)) = (&cards, hlml.hlml_get_driver_version) {
        // SAFETY: the library has started, and `text` passes a buffer of that length.
        report.version = text(|buffer, length| unsafe { get(buffer, length as c_uint) } == 0);
    }
    (cards, report)
}

fn check(function: &str, status: c_int) -> Result<(), String> {
    match status {
        0 | ALREADY_INITIALIZED => Ok(()),
        DRIVER_NOT_LOADED => Err("the habanalabs kernel driver is not loaded; install or load it".into()),
        _ => Err(format!("{function} failed with status {status}; see whether hl-smi works")),
    }
}

impl Hlml {
    /// Leaves the library started: other code in the process may be using it.
    fn cards(&self) -> Result<Cards, String> {
        let mut count = 0;
        // SAFETY: the library is started first, and `count` is a local.
        unsafe {
            check("hlml_init", (self.hlml_init)())?;
            check("hlml_device_get_count", (self.hlml_device_get_count)(&mut count))?;
        }
        (0..count).map(|index| self.card(index)).collect()
    }

    fn card(&self, index: c_uint) -> Result<(ModuleId, DeviceInfo), String> {
        let (mut card, mut module, mut memory) = (std::ptr::null_mut(), 0, Memory::default());
        let mut info = DeviceInfo::default();
        // SAFETY: `card` comes from the first call, the outputs are locals, and `text` passes a buffer of that length.
        unsafe {
            check(
                "hlml_device_get_handle_by_index",
                (self.hlml_device_get_handle_by_index)(index, &mut card),
            )?;
            check("hlml_device_get_module_id", (self.hlml_device_get_module_id)(card, &mut module))?;
            // A card that is being reset answers none of the rest, and must not hide the others.
            if (self.hlml_device_get_memory_info)(card, &mut memory) == 0 {
                info.total_memory = memory.total;
            }
            info.name = text(|to, length| (self.hlml_device_get_name)(card, to, length as c_uint) == 0)
                .unwrap_or_default();
            info.uuid = text(|to, length| (self.hlml_device_get_uuid)(card, to, length as c_uint) == 0);
        }
        Ok((ModuleId::new(module), info))
    }
}
