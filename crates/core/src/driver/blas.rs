//! The traits of a library of matrix products, such as cuBLASLt, and the calls that it is given.

use std::fmt;
use std::ops::Range;

use super::{DataType, DriverResult, RawStream};

/// Whether this build can ask for products, for a backend that must prepare for them before the first.
pub const HAS_MATMUL: bool = cfg!(feature = "blas");

/// One operand of a [`Gemm`]: a batch of row-major matrices.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Matrix {
    /// Its first element.
    pub address: u64,
    /// Rows as it is stored.
    pub rows: usize,
    /// Columns as it is stored.
    pub columns: usize,
    /// Elements from one stored row to the next: at least `columns`.
    pub leading_dimension: usize,
    /// Elements from one matrix of the batch to the next.
    pub stride: usize,
    /// Whether the product takes its transpose. Never set for the output.
    pub transposed: bool,
}

/// What a library does in the same pass as a product, with at most one more operand of the output's type.
///
/// That operand is a range of a buffer for a user, and an address for a driver. GELU is the form with `tanh`.
/// There is no ReLU, because a library's may turn a NaN into 0 and so hide that training has diverged.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Epilogue<Input = u64, Output = u64> {
    /// Applies GELU to the result.
    Gelu,
    /// Applies GELU, and keeps what it was applied to, laid out as `c`.
    GeluKeeping(Output),
    /// Multiplies the result by GELU's derivative at these values, which are laid out as `c`.
    GeluGradient(Input),
    /// Also gives the `m` sums of `a` along `k`.
    SumOfA(Output),
    /// Also gives the `n` sums of `b` along `k`.
    SumOfB(Output),
}

/// `c = alpha · a · b + beta · c + bias`, for each matrix of a batch.
///
/// No size is zero, nor is `alpha`. No two elements of `c` share an address. If `beta` is zero, `c` must not be read.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Gemm {
    /// The left factor, `m × k` once it is transposed.
    pub a: Matrix,
    /// The right factor, `k × n` once it is transposed.
    pub b: Matrix,
    /// The output, `m × n`.
    pub c: Matrix,
    /// The address of `n` elements of the output's type, to add to each of its rows.
    pub bias: Option<u64>,
    /// What follows, if the handle [has epilogues](BlasHandle::has_epilogues). The batch then has one matrix.
    pub epilogue: Option<Epilogue>,
    /// Matrices in the batch.
    pub batches: usize,
    /// The type of `a` and `b`, a float. Sums are in `f64` for that type, and otherwise in `f32`.
    pub input: DataType,
    /// The type of `c`: that of the input, or `f32` for a 16-bit one.
    pub output: DataType,
    /// The factor of the product, exact in the type of the sums.
    pub alpha: f64,
    /// The factor of the old output, exact in the type of the sums.
    pub beta: f64,
    /// Whether the input, which is then `f32`, may be rounded to tf32.
    pub tf32: bool,
    /// How many processors to leave to other work, as a hint. It may be more than the device has.
    pub spare_processors: usize,
}

impl Gemm {
    /// `[m, n, k]`.
    pub fn sizes(&self) -> [usize; 3] {
        [self.c.rows, self.c.columns, if self.a.transposed { self.a.rows } else { self.a.columns }]
    }

    /// Leaves out the first `count` matrices of the batch, or all if it has no more.
    pub fn skip(&mut self, count: usize) {
        let count = count.min(self.batches);
        self.batches -= count;
        for (matrix, element) in
            [(&mut self.a, self.input), (&mut self.b, self.input), (&mut self.c, self.output)]
        {
            matrix.address += (count * matrix.stride * element.size()) as u64;
        }
    }
}

impl fmt::Display for Gemm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([m, n, k], Self { input, output, batches, .. }) = (self.sizes(), self);
        write!(f, "a product of {m} × {k} and {k} × {n} matrices of {input} into {output}")?;
        if *batches > 1 { write!(f, ", in a batch of {batches}") } else { Ok(()) }
    }
}

/// Multiplies matrices.
pub trait BlasDriver: Send + Sync {
    /// Creates the library's state for one stream, or for one stream's part of a graph, perhaps during a capture.
    /// Core recycles handles and never drops one.
    fn create_handle(&'static self) -> DriverResult<Box<dyn BlasHandle>>;
}

/// A library's state for products that never run at the same time. Several threads may queue them at once.
///
/// # Safety
/// As for [`DeviceDriver`](super::DeviceDriver), except that inputs may overlap. A product writes only the elements
/// of its output and its epilogue's, and its workspace.
pub unsafe trait BlasHandle: Send + Sync {
    /// Whether it may be asked to prepare an [`Epilogue`], which it can still find unsupported.
    fn has_epilogues(&self) -> bool {
        false
    }

    /// Decides how to compute `gemm`, and gives the bytes of workspace that it needs. It is called before every
    /// product, so remember the decision. If a bias is [unsupported](super::Failure::Unsupported), core adds it apart.
    fn prepare(&self, gemm: &Gemm) -> DriverResult<usize>;

    /// Queues a product.
    ///
    /// # Safety
    /// It was prepared, and `workspace` has the bytes that it asked for, aligned to 256. That and the operands stay
    /// allocated until it has run.
    unsafe fn multiply(&self, stream: RawStream, gemm: &Gemm, workspace: Range<u64>) -> DriverResult;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn skipping_more_than_the_batch_leaves_nothing() {
        let a =
            Matrix { address: 0, rows: 1, columns: 1, leading_dimension: 1, stride: 1, transposed: false };
        let (input, output) = (DataType::F32, DataType::F32);
        let (bias, epilogue, alpha, beta) = (None, None, 1.0, 0.0);
        let mut gemm = Gemm {
            a,
            b: a,
            c: a,
            bias,
            epilogue,
            batches: 3,
            input,
            output,
            alpha,
            beta,
            tf32: false,
            spare_processors: 0,
        };
        gemm.skip(1);
        assert_eq!((gemm.batches, gemm.c.address), (2, 4));
        gemm.skip(usize::MAX);
        assert_eq!((gemm.batches, gemm.c.address), (0, 12));
    }
}
