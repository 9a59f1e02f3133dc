//! SynapseAI's functions, and finding its library.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;

use anyaccel_core::driver::{LibraryReport, RawEvent, RawStream, Search};
use anyaccel_core::{Settings, function_table};

use crate::status::Status;

/// Where Intel's packages put the libraries.
pub(crate) const FOLDERS: [&str; 2] = ["/usr/lib/habanalabs", "/usr/lib64/habanalabs"];

function_table! {
    /// Devices are `u32` ids, device addresses and sizes are `u64`, and a trailing `u32` is flags.
    pub(crate) struct Synapse {
        required {
            fn synInitialize() -> Status;
            fn synStatusGetBriefDescription(Status, *mut c_char, usize) -> Status;
            fn synDeviceAcquireByModuleId(*mut u32, u32) -> Status;
            fn synDeviceRelease(u32) -> Status;
            fn synDeviceGetMemoryInfo(u32, *mut u64, *mut u64) -> Status;
            fn synStreamCreateGeneric(*mut RawStream, u32, u32) -> Status;
            fn synStreamDestroy(RawStream) -> Status;
            fn synStreamQuery(RawStream) -> Status;
            fn synStreamWaitEvent(RawStream, RawEvent, u32) -> Status;
            fn synEventCreate(*mut RawEvent, u32, u32) -> Status;
            fn synEventDestroy(RawEvent) -> Status;
            fn synEventRecord(RawEvent, RawStream) -> Status;
            fn synEventQuery(RawEvent) -> Status;
            fn synEventElapsedTime(*mut u64, RawEvent, RawEvent) -> Status;
            fn synDeviceMalloc(u32, u64, u64, u32, *mut u64) -> Status;
            fn synDeviceFree(u32, u64, u32) -> Status;
            fn synHostMalloc(u32, u64, u32, *mut *mut c_void) -> Status;
            fn synHostFree(u32, *const c_void, u32) -> Status;
            fn synMemCopyAsync(RawStream, u64, u64, u64, c_int) -> Status;
            fn synMemCopyAsyncMultiple(RawStream, *const u64, *const u64, *const u64, c_int, u64) -> Status;
            fn synMemsetD8Async(u64, u8, usize, RawStream) -> Status;
            fn synMemsetD16Async(u64, u16, usize, RawStream) -> Status;
            fn synMemsetD32Async(u64, u32, usize, RawStream) -> Status;
        }
        optional {
            fn synDriverGetVersion(*mut c_char, c_int) -> Status;
        }
    }
}

impl Synapse {
    pub(crate) fn search() -> Search {
        Search::new("SYNAPSE", ["libSynapse.so.1", "libSynapse.so"]).folders(FOLDERS)
    }

    /// Loads the library once, without starting it.
    pub(crate) fn get(settings: &Settings) -> &'static (Option<Self>, LibraryReport) {
        static LOADED: OnceLock<(Option<Synapse>, LibraryReport)> = OnceLock::new();
        LOADED.get_or_init(|| {
            // SAFETY: these are SynapseAI's file names, and the table declares its signatures.
            unsafe { Self::search().load(settings, |library| Self::load(library)) }
        })
    }

    /// Known before `synInitialize`.
    pub(crate) fn version(&self) -> Option<String> {
        let get = self.synDriverGetVersion?;
        // SAFETY: `text` passes a buffer of that length.
        text(|buffer, length| unsafe { get(buffer, length as c_int) } == Status::SUCCESS)
    }
}

/// The text that `fill` writes into a buffer, given its length, if it succeeds.
pub(crate) fn text(fill: impl FnOnce(*mut c_char, usize) -> bool) -> Option<String> {
    let mut buffer = [0u8; 257];
    if !fill(buffer.as_mut_ptr().cast(), buffer.len() - 1) {
        return None;
    }
    let text = CStr::from_bytes_until_nul(&buffer).ok()?.to_string_lossy();
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}
