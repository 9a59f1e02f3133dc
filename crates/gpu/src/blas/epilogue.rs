//! What follows a product, in the libraries' terms. Both number it alike.

use anyaccel_core::driver::{Epilogue, Gemm};

use super::limits;

const DEFAULT: u32 = 1;
const BIAS: u32 = 4;
const GELU: u32 = 32;
const GELU_AUX: u32 = 160;
const DGELU: u32 = 192;
const BGRADA: u32 = 256;
const BGRADB: u32 = 512;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Tail {
    pub(super) code: u32,
    /// The address of a bias, or of its gradient.
    pub(super) vector: Option<u64>,
    /// The address of what GELU is applied to.
    pub(super) matrix: Option<u64>,
}

impl Tail {
    /// `None` if the libraries have no such epilogue.
    pub(super) fn of(gemm: &Gemm) -> Option<Self> {
        let with_bias = if gemm.bias.is_some() { BIAS } else { 0 };
        let (code, vector, matrix) = match (gemm.epilogue, gemm.bias) {
            (None, bias) => (with_bias.max(DEFAULT), bias, None),
            (Some(Epilogue::Gelu), bias) => (GELU | with_bias, bias, None),
            (Some(Epilogue::GeluKeeping(kept)), bias) => (GELU_AUX | with_bias, bias, Some(kept)),
            (Some(Epilogue::GeluGradient(kept)), None) => (DGELU, None, Some(kept)),
            // The libraries' first factor is our second.
            (Some(Epilogue::SumOfA(sums)), None) => (BGRADB, Some(sums), None),
            (Some(Epilogue::SumOfB(sums)), None) => (BGRADA, Some(sums), None),
            _ => return None,
        };
        Some(Self { code, vector, matrix })
    }
}

/// Whether to ask the library for a product's epilogue. Such a product is always one of its [`limits::parts`].
///
/// Beside a product of wider elements a second pass costs little, and the libraries' GELU is approximate. They require
/// what it keeps to be aligned, and have no fast kernels for other operands that are not.
pub(super) fn is_offered(gemm: &Gemm) -> bool {
    let Some(tail) = Tail::of(gemm) else { return false };
    let is_aligned = |address: u64| address.is_multiple_of(16);
    let matrices = [gemm.a, gemm.b, gemm.c];
    gemm.input.size() == 2
        && limits::takes_bias(gemm)
        && matrices.iter().all(|matrix| is_aligned(matrix.address) && matrix.leading_dimension.is_multiple_of(8))
        && tail.vector.into_iter().chain(tail.matrix).all(is_aligned)
        // Whether `alpha` scales the sums is not documented, nor the type in which a wider output is kept.
        && (gemm.alpha == 1.0 || tail.code < BGRADA)
        && (gemm.output == gemm.input || tail.code >= BGRADA)
}
