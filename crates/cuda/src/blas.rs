//! cuBLASLt.

use anyaccel_core::driver::{Epilogue, Gemm, Library, LibraryReport, Search};
use anyaccel_core::{Settings, function_table};
use anyaccel_gpu::{Dialect, Lt};

const FILES: &[&str] = if cfg!(windows) {
    &["cublasLt64_13.dll", "cublasLt64_12.dll", "cublasLt64_11.dll"]
} else {
    &["libcublasLt.so.13", "libcublasLt.so.12", "libcublasLt.so.11", "libcublasLt.so"]
};

static DIALECT: Dialect = Dialect {
    prefix: "cublasLt",
    transposes: [3, 4],
    operations: [0, 1],
    epilogue: 7,
    bias: 8,
    bias_type: None,
    auxiliary: [11, 12],
    processors: Some(15),
    batch: [5, 6],
    most_stride: i64::MAX as u64,
    compute: [68, 77, 70],
    alignments: Some([5, 6, 7, 8]),
    exact_reduction: Some((3, 2)),
    workspace,
    is_worth_fusing,
    algorithm_words: 8,
    statuses: &[
        (1, "NOT_INITIALIZED"),
        (3, "ALLOC_FAILED"),
        (7, "INVALID_VALUE"),
        (8, "ARCH_MISMATCH"),
        (11, "MAPPING_ERROR"),
        (13, "EXECUTION_FAILED"),
        (14, "INTERNAL_ERROR"),
        (15, "NOT_SUPPORTED"),
    ],
    refusals: &["NOT_SUPPORTED", "ARCH_MISMATCH"],
};

/// The heuristic takes what it is offered, also where that is slower. These bounds were measured on an H200.
fn workspace(gemm: &Gemm) -> Option<u64> {
    const MILLION: usize = 1 << 20;
    match (gemm.batches * gemm.c.rows * gemm.c.columns).div_ceil(MILLION) {
        // With none, the library makes a pass of its own, and takes up to four times as long.
        _ if matches!(gemm.epilogue, Some(Epilogue::GeluGradient(_))) => None,
        // Too few tiles to fill a GPU, unless each sum is split.
        ..=1 => None,
        // Any workspace at all buys a counter of tiles, and clearing that takes 2 µs.
        2..=32 => Some(0),
        _ => Some(1 << 20),
    }
}

/// Measured on an H200, with GPT-2's layers.
fn is_worth_fusing(gemm: &Gemm) -> bool {
    let [m, n, k] = gemm.sizes();
    match gemm.epilogue {
        // It saves a launch or two, but slows a long sum by up to a third.
        Some(Epilogue::SumOfA(_) | Epilogue::SumOfB(_)) => k <= 2048,
        // A second pass is faster while the output is still in the cache.
        Some(Epilogue::GeluGradient(_)) => m * n >= 8 << 20,
        _ => true,
    }
}

function_table! {
    struct Versions {
        required {
            fn cublasLtGetVersion() -> usize;
            fn cublasLtGetCudartVersion() -> usize;
        }
    }
}

/// Finds the newest library that runs on a driver for the CUDA version `driver`, and on a compute capability such as 90.
pub(crate) fn load(settings: &Settings, driver: i32, architecture: i32) -> (Option<Lt>, LibraryReport) {
    let search = Search::new("CUBLASLT", FILES.iter().copied()).folders(crate::compiler::folders());
    // SAFETY: the names are cuBLASLt's.
    let (found, mut report) =
        unsafe { search.load(settings, |library| accept(library, driver as usize / 1000, architecture)) };
    let (lt, version) = found.unzip();
    report.version = version;
    (lt, report)
}

/// # Safety
/// The library is cuBLASLt.
unsafe fn accept(library: &Library, driver: usize, architecture: i32) -> Result<(Lt, String), String> {
    // SAFETY: passed on to the caller. Neither function takes anything.
    let (version, cuda) = unsafe {
        let table = Versions::load(library)?;
        ((table.cublasLtGetVersion)(), (table.cublasLtGetCudartVersion)() / 1000)
    };
    if cuda > driver {
        return Err(format!("is for CUDA {cuda}, which the driver cannot run; install cuBLAS {driver}"));
    }
    // 12 dropped Kepler, and 13 all before Turing.
    let newest = match architecture {
        ..50 => 11,
        50..75 => 12,
        _ => cuda,
    };
    if cuda > newest {
        return Err(format!("no longer runs on sm_{architecture}; install cuBLAS {newest}"));
    }
    // Early releases of 11 count in thousands.
    let unit = if version < 100_000 { 1000 } else { 10_000 };
    let version = format!("{}.{}.{}", version / unit, version % unit / 100, version % 100);
    // SAFETY: passed on to the caller.
    let mut lt = unsafe { Lt::load(library, &DIALECT) }?;
    // On older cards and on GeForce, others have found the library to add a slow pass of its own.
    lt.has_epilogues = (90..120).contains(&architecture);
    Ok((lt, version))
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::cublaslt::sys::cublasComputeType_t::*;
    use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
    use cudarc::cublaslt::sys::cublasLtMatmulHeuristicResult_t as Choice;
    use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
    use cudarc::cublaslt::sys::cublasLtMatrixLayoutAttribute_t::*;
    use cudarc::cublaslt::sys::cublasLtReductionScheme_t::*;
    use cudarc::cublaslt::sys::cublasStatus_t::*;

    use super::DIALECT;

    #[test]
    fn the_numbers_are_nvidias() {
        let product = [
            CUBLASLT_MATMUL_DESC_TRANSA,
            CUBLASLT_MATMUL_DESC_TRANSB,
            CUBLASLT_MATMUL_DESC_EPILOGUE,
            CUBLASLT_MATMUL_DESC_BIAS_POINTER,
        ];
        let [a, b] = DIALECT.transposes;
        assert_eq!([a, b, DIALECT.epilogue, DIALECT.bias], product.map(|code| code as i32));
        let auxiliary = [CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD];
        assert_eq!(DIALECT.auxiliary, auxiliary.map(|code| code as i32));
        assert_eq!(DIALECT.processors, Some(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET as i32));
        let batch = [CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET];
        assert_eq!(DIALECT.batch, batch.map(|code| code as i32));
        let compute = [CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_32F_FAST_TF32, CUBLAS_COMPUTE_64F];
        assert_eq!(DIALECT.compute, compute.map(|code| code as i32));
        let alignments = [
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
            CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
        ];
        assert_eq!(DIALECT.alignments, Some(alignments.map(|code| code as i32)));
        let exact = (
            CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK as i32,
            CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32,
        );
        assert_eq!(DIALECT.exact_reduction, Some(exact));
        let after = DIALECT.algorithm_words * 8;
        assert_eq!((after, after + 8), (offset_of!(Choice, workspaceSize), offset_of!(Choice, state)));
        for refusal in [CUBLAS_STATUS_NOT_SUPPORTED, CUBLAS_STATUS_ARCH_MISMATCH] {
            let name = DIALECT.statuses.iter().find(|known| known.0 == refusal as i32).unwrap().1;
            assert_eq!(format!("CUBLAS_STATUS_{name}"), format!("{refusal:?}"));
        }
    }
}
