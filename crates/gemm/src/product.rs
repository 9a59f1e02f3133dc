//! What is to be computed.

use std::ptr::with_exposed_provenance_mut;

use crate::vector::Scalar;

/// The type of a matrix's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Float {
    F16,
    Bf16,
    F32,
    F64,
}

impl Float {
    pub(crate) fn size(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }
}

/// A batch of matrices. Steps count elements, and that to the next row or that to the next column is 1.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Matrix {
    pub address: usize,
    pub row_step: usize,
    pub column_step: usize,
    pub batch_step: usize,
}

impl Matrix {
    /// The address of an element, which need not lie within the matrix.
    #[inline(always)]
    pub(crate) fn at<T>(&self, batch: usize, row: usize, column: usize) -> *mut T {
        with_exposed_provenance_mut::<T>(self.address)
            .wrapping_add(batch.wrapping_mul(self.batch_step))
            .wrapping_add(row.wrapping_mul(self.row_step))
            .wrapping_add(column.wrapping_mul(self.column_step))
    }

    fn transposed(self) -> Self {
        Self { row_step: self.column_step, column_step: self.row_step, ..self }
    }
}

/// `c = alpha · a · b + beta · c + bias`, for each matrix of a batch. If `beta` is zero, `c` is not read.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Product {
    /// `[m, n, k]`, of which none is zero.
    pub sizes: [usize; 3],
    pub batches: usize,
    pub a: Matrix,
    pub b: Matrix,
    /// Its step to the next column is 1.
    pub c: Matrix,
    /// Its step to the next column is 1, and the others are 0.
    pub bias: Option<Matrix>,
    /// The type of `a` and `b`. Sums are in `f64` for that type, and otherwise in `f32`.
    pub input: Float,
    /// The type of `c` and the bias: that of the input, or that of the sums.
    pub output: Float,
    pub alpha: f64,
    pub beta: f64,
}

impl Product {
    /// `alpha` and `beta`. For a `bf16` output, a NaN loses the bits that rounding could carry into its exponent.
    pub(crate) fn factors<S: Scalar>(&self) -> [S; 2] {
        const BF16_BITS: u64 = !0 << 45;
        [self.alpha, self.beta].map(|factor| {
            let is_cut = factor.is_nan() && self.output == Float::Bf16;
            S::from_f64(if is_cut {
                f64::from_bits((factor.to_bits() | f64::NAN.to_bits()) & BF16_BITS)
            } else {
                factor
            })
        })
    }

    /// The same work, written as `cᵀ = bᵀ · aᵀ`. Only `output` takes the output's steps that this gives.
    pub(crate) fn transposed(self) -> Self {
        let [m, n, k] = self.sizes;
        let (a, b, c) = (self.b.transposed(), self.a.transposed(), self.c.transposed());
        Self { sizes: [n, m, k], a, b, c, bias: self.bias.map(Matrix::transposed), ..self }
    }
}
