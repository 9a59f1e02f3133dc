//! NVTX, through which profilers see named ranges. Without its library, ranges reach only anyaccel's own timeline.

use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use anyaccel_core::driver::{LibraryReport, Search};
use anyaccel_core::{Settings, function_table};

const FILES: &[&str] = if cfg!(windows) {
    &["nvtx3interop.dll", "nvToolsExt64_1.dll"]
} else {
    &["libnvtx3interop.so.1", "libnvToolsExt.so.1"]
};

function_table! {
    struct Table {
        required {
            fn nvtxRangeStartA(*const c_char) -> u64;
            fn nvtxRangeEnd(u64);
        }
    }
}

#[derive(Default)]
pub(crate) struct Nvtx(OnceLock<(Option<Table>, LibraryReport)>);

impl Nvtx {
    fn library(&self, settings: &Settings) -> &(Option<Table>, LibraryReport) {
        self.0.get_or_init(|| {
            let search = Search::new("NVTX", FILES.iter().copied()).folders(crate::compiler::folders());
            // SAFETY: the names are NVTX's, whose signatures the table declares.
            unsafe { search.load(settings, |library| Table::load(library)) }
        })
    }

    pub fn report(&self, settings: &Settings) -> LibraryReport {
        self.library(settings).1.clone()
    }

    pub fn begin(&self, name: &CStr, settings: &Settings) -> Option<u64> {
        // SAFETY: the name is terminated, and is copied by the call.
        self.library(settings).0.map(|table| unsafe { (table.nvtxRangeStartA)(name.as_ptr()) })
    }

    pub fn end(&self, id: u64) {
        if let Some((Some(table), _)) = self.0.get() {
            // SAFETY: any id may be passed, from any thread.
            unsafe { (table.nvtxRangeEnd)(id) }
        }
    }
}
