//! hipBLASLt's functions. Handles and descriptors are cuBLASLt's, and the numbers are translated.

use std::ffi::c_int;
use std::sync::LazyLock;

use anyaccel_core::Settings;
use anyaccel_core::driver::{Library, Search};
use anyaccel_gpu::Status;

use crate::cuda::{Result, enter, exports};

const NOT_INITIALIZED: Status = 1;
const INVALID_VALUE: Status = 3;
const NOT_SUPPORTED: Status = 7;

/// cuBLASLt's algorithm has 8 words, and the whole result of its heuristic 12.
type Choice = [u64; 12];

static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| {
    let search =
        Search::new("CUBLASLT", ["libcublasLt.so.13", "libcublasLt.so.12"]).folders(crate::nvrtc::folders());
    // SAFETY: the names are cuBLASLt's.
    unsafe { search.load(Settings::current().ok()?, |library| Ok(*library)) }.0
});

/// Calls one of cuBLASLt's functions, and gives hipBLASLt's status.
macro_rules! cublas {
    ($name:ident($($argument:expr => $type:ty),*)) => {{
        type Function = unsafe extern "C" fn($($type),*) -> Status;
        static FUNCTION: std::sync::OnceLock<Option<Function>> = std::sync::OnceLock::new();
        let function = FUNCTION.get_or_init(|| LIBRARY.as_ref()?.function(stringify!($name)));
        match function.ok_or(NOT_INITIALIZED)?($($argument),*) {
            0 => Result::Ok(()),
            status => Err(translate(status, [(1, 1), (3, 2), (7, 3), (8, 8), (13, 5), (15, 7)]).unwrap_or(6)),
        }
    }};
}

fn translate<const N: usize>(code: c_int, pairs: [(c_int, c_int); N]) -> Result<c_int> {
    pairs.into_iter().find(|pair| pair.0 == code).map(|pair| pair.1).ok_or(INVALID_VALUE)
}

/// # Safety
/// `preference` is cuBLASLt's.
unsafe fn prefer(preference: usize, attribute: c_int, value: u32) -> Result {
    // SAFETY: the signature is the library's, and the pointer is to a local of that size.
    unsafe {
        cublas!(cublasLtMatmulPreferenceSetAttribute(preference => usize, attribute => c_int, &value => *const u32, 4 => usize))
    }
}

/// The alignment of every matrix of a layout whose first is aligned to `first` bytes, or to its element if that is more.
///
/// # Safety
/// `layout` is cuBLASLt's.
unsafe fn alignment(layout: usize, first: u32) -> Result<u32> {
    let read = |attribute, size| -> Result<u64> {
        let (mut value, mut written) = (0, 0);
        // SAFETY: the signature is the library's, and the pointers are to locals that are large enough.
        unsafe {
            cublas!(cublasLtMatrixLayoutGetAttribute(
                layout => usize, attribute => c_int, &mut value => *mut u64, size => usize, &mut written => *mut usize
            ))?;
        }
        Ok(value)
    };
    let element = translate(read(0, 4)? as c_int, [(0, 4), (1, 8), (2, 2), (14, 2)])? as u64;
    Ok(1 << ((read(6, 8)? * element) | element.max(first.into())).trailing_zeros())
}

exports! {
    enter().or(Err(NOT_INITIALIZED));

    fn hipblasLtCreate(out: usize) {
        cublas!(cublasLtCreate(out => usize))
    }
    fn hipblasLtMatmulDescCreate(out: usize, compute: c_int, scale: c_int) {
        translate(compute, [(2, 68), (6, 77), (7, 70)])
            .and_then(|compute| cublas!(cublasLtMatmulDescCreate(out => usize, compute => c_int, scale => c_int)))
    }
    fn hipblasLtMatmulDescSetAttribute(of: usize, attribute: c_int, value: *const c_int, size: usize) {
        // The bias has the output's type in any case.
        if attribute == 4 {
            return Ok(());
        }
        let operation = if attribute < 2 { Some(translate(*value, [(111, 0), (112, 1)])?) } else { None };
        let value = operation.as_ref().map_or(value, std::ptr::from_ref);
        let attribute = translate(attribute, [(0, 3), (1, 4), (2, 7), (3, 8), (10, 11), (11, 12)])?;
        cublas!(cublasLtMatmulDescSetAttribute(of => usize, attribute => c_int, value => *const c_int, size => usize))
    }
    fn hipblasLtMatmulDescDestroy(operation: usize) {
        cublas!(cublasLtMatmulDescDestroy(operation => usize))
    }
    fn hipblasLtMatrixLayoutCreate(out: usize, element: c_int, rows: u64, columns: u64, leading: i64) {
        cublas!(cublasLtMatrixLayoutCreate(out => usize, element => c_int, rows => u64, columns => u64, leading => i64))
    }
    fn hipblasLtMatrixLayoutSetAttribute(of: usize, attribute: c_int, value: usize, size: usize) {
        let attribute = translate(attribute, [(0, 5), (1, 6)])?;
        cublas!(cublasLtMatrixLayoutSetAttribute(of => usize, attribute => c_int, value => usize, size => usize))
    }
    fn hipblasLtMatrixLayoutDestroy(layout: usize) {
        cublas!(cublasLtMatrixLayoutDestroy(layout => usize))
    }
    fn hipblasLtMatmulPreferenceCreate(out: *mut usize) {
        cublas!(cublasLtMatmulPreferenceCreate(out => *mut usize))?;
        // AMD's library joins partial sums in their own type.
        prefer(*out, 3, 2)
    }
    fn hipblasLtMatmulPreferenceSetAttribute(of: usize, attribute: c_int, value: usize, size: usize) {
        let attribute = translate(attribute, [(1, 1)])?;
        cublas!(cublasLtMatmulPreferenceSetAttribute(of => usize, attribute => c_int, value => usize, size => usize))
    }
    fn hipblasLtMatmulPreferenceDestroy(preference: usize) {
        cublas!(cublasLtMatmulPreferenceDestroy(preference => usize))
    }
    // AMD's heuristic is told no alignment, and its algorithms take any. So there are two of cuBLASLt's behind each: one
    // for aligned operands, and one for the rest.
    fn hipblasLtMatmulAlgoGetHeuristic(
        handle: usize, operation: usize, a: usize, b: usize, c: usize, d: usize, preference: usize,
        _wanted: c_int, out: *mut [u64; 5], found: *mut c_int
    ) {
        let mut choices = [Choice::default(); 2];
        for (choice, wanted) in choices.iter_mut().zip([16, 0]) {
            for (attribute, layout) in (5..).zip([a, b, c, d]) {
                prefer(preference, attribute, alignment(layout, wanted)?)?;
            }
            cublas!(cublasLtMatmulAlgoGetHeuristic(
                handle => usize, operation => usize, a => usize, b => usize, c => usize, d => usize,
                preference => usize, 1 => c_int, choice => *mut Choice, found => *mut c_int
            ))?;
            if *found == 0 {
                return Ok(());
            }
        }
        let workspace = choices[0][8].max(choices[1][8]);
        out.write([Box::into_raw(Box::new(choices)) as u64, 0, 0, workspace, 0]);
        Ok(())
    }
    fn hipblasLtMatmul(
        handle: usize, operation: usize, alpha: usize, a: usize, a_layout: usize, b: usize, b_layout: usize,
        beta: usize, c: usize, c_layout: usize, d: usize, d_layout: usize,
        algorithm: &&[Choice; 2], workspace: usize, bytes: usize, stream: usize
    ) {
        let (mut bias, mut written) = (0, 0);
        cublas!(cublasLtMatmulDescGetAttribute(operation => usize, 8 => c_int, &mut bias => *mut usize, 8 => usize, &mut written => *mut usize))?;
        let choice = &algorithm[usize::from(!(a | b | c | d | bias).is_multiple_of(16))];
        cublas!(cublasLtMatmul(
            handle => usize, operation => usize, alpha => usize, a => usize, a_layout => usize, b => usize,
            b_layout => usize, beta => usize, c => usize, c_layout => usize, d => usize, d_layout => usize,
            choice => *const Choice, workspace => usize, bytes => usize, stream => usize
        ))
    }
    fn hipblasLtMatrixTransform() {
        Result::<()>::Err(NOT_SUPPORTED)
    }
}
