//! hipBLASLt, from ROCm 6.0. The numbers are those of its headers in 6.0, 6.2 and 7.

use std::ffi::c_void;

use anyaccel_core::Settings;
use anyaccel_core::driver::{Library, LibraryReport};
use anyaccel_gpu::{Dialect, Lt};

use crate::library::Api;
use crate::search::search;

const FILES: &[&str] = if cfg!(windows) {
    &["libhipblaslt.dll", "hipblaslt.dll"]
} else {
    &["libhipblaslt.so.1", "libhipblaslt.so.0", "libhipblaslt.so"]
};

static DIALECT: Dialect = Dialect {
    prefix: "hipblasLt",
    transposes: [0, 1],
    operations: [111, 112],
    epilogue: 2,
    bias: 3,
    bias_type: Some(4),
    auxiliary: [10, 11],
    processors: None,
    batch: [0, 1],
    // Its kernels take strides of 32 bits.
    most_stride: u32::MAX as u64,
    compute: [2, 6, 7],
    alignments: None,
    exact_reduction: None,
    workspace: |_| None,
    is_worth_fusing: |_| true,
    algorithm_words: 3,
    statuses: &[
        (1, "NOT_INITIALIZED"),
        (2, "ALLOC_FAILED"),
        (3, "INVALID_VALUE"),
        (4, "MAPPING_ERROR"),
        (5, "EXECUTION_FAILED"),
        (6, "INTERNAL_ERROR"),
        (7, "NOT_SUPPORTED"),
        (8, "ARCH_MISMATCH"),
    ],
    // The last is what it gives from 6.3 on a card for which it was not built.
    refusals: &["NOT_SUPPORTED", "ARCH_MISMATCH", "INVALID_VALUE"],
};

pub(crate) fn load(settings: &Settings) -> (Option<Lt>, LibraryReport) {
    // SAFETY: the names are hipBLASLt's.
    unsafe { search("HIPBLASLT", FILES).load(settings, |library| accept(library)) }
}

/// The same for one card. Before 6.3 the library crashes on a card that it does not serve.
pub(crate) fn load_for(architecture: &str, api: &Api, settings: &Settings) -> Result<Lt, String> {
    let since = match architecture {
        "gfx90a" | "gfx940" | "gfx941" | "gfx942" => Some((6, 0)),
        "gfx1100" | "gfx1101" => Some((6, 2)),
        _ if ["gfx8", "gfx900", "gfx902", "gfx906", "gfx90c", "gfx10"]
            .iter()
            .any(|old| architecture.starts_with(old)) =>
        {
            None
        }
        _ => Some((6, 3)),
    };
    if since.is_none() || api.version < since {
        return Err(format!("the hipBLASLt of this ROCm does not serve {architecture}"));
    }
    let (lt, report) = load(settings);
    lt.ok_or_else(|| report.failure())
}

/// # Safety
/// The library is hipBLASLt.
unsafe fn accept(library: &Library) -> Result<Lt, String> {
    // SAFETY: it is never called. It came with the present numbers of types, and asking for the version needs a GPU.
    if unsafe { library.function::<*const c_void>("hipblasLtMatrixTransform") }.is_none() {
        return Err("is too old; install ROCm 6.0 or later".into());
    }
    // SAFETY: passed on to the caller.
    unsafe { Lt::load(library, &DIALECT) }
}
