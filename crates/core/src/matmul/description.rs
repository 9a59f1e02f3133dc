//! What a product computes.

use bytemuck::Pod;

use super::MatMulElement;
use super::epilogue::bind;
use super::operand::{check_apart, check_fits, is_dense};
use super::submit::Operands;
use crate::driver::{DataType, Epilogue, Gemm, Matrix};
use crate::memory::{View, ViewMut};
use crate::order::{Access, Extent};
use crate::stream::Stream;
use crate::{Error, Result};

/// A product of row-major matrices: `c = alpha · a · b + beta · c`. It needs the feature `blas`.
///
/// It only describes the product, so it costs nothing to make, and runs on any device.
///
/// ```no_run
/// use anyaccel::{Buffer, MatMul, Requirements};
///
/// let device = anyaccel::select_device(None, Requirements::MATMUL)?;
/// let a = Buffer::from_slice(&[1.0f32, 2.0, 3.0, 4.0], device)?;
/// let mut c = Buffer::<f32>::new(4, device)?;
/// MatMul::new(2, 2, 2).transpose_b().run(&a, &a, &mut c, None)?;
/// assert_eq!(c.to_vec(None)?, [5.0, 11.0, 11.0, 25.0]);
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq)]
#[must_use = "it computes nothing until it is run"]
pub struct MatMul {
    sizes: [usize; 3],
    transposed: [bool; 3],
    leading_dimensions: Option<[usize; 3]>,
    batches: usize,
    strides: [usize; 3],
    alpha: f64,
    beta: f64,
    tf32: bool,
    spare_processors: usize,
}

impl MatMul {
    /// `c = a · b`, where `a` is `m × k`, `b` is `k × n` and `c` is `m × n`. Any size may be zero.
    pub const fn new(m: usize, n: usize, k: usize) -> Self {
        Self {
            sizes: [m, n, k],
            transposed: [false; 3],
            leading_dimensions: None,
            batches: 1,
            strides: [0; 3],
            alpha: 1.0,
            beta: 0.0,
            tf32: false,
            spare_processors: 0,
        }
    }

    /// Says that `a` is stored transposed, as `k × m`.
    pub const fn transpose_a(mut self) -> Self {
        self.transposed[0] = true;
        self
    }

    /// Says that `b` is stored transposed, as `n × k`.
    pub const fn transpose_b(mut self) -> Self {
        self.transposed[1] = true;
        self
    }

    /// The elements from one stored row to the next, in `a`, `b` and `c`. By default rows have no gaps between them.
    pub const fn leading_dimensions(self, leading_dimensions: [usize; 3]) -> Self {
        Self { leading_dimensions: Some(leading_dimensions), ..self }
    }

    /// Makes it `count` products, with `strides` elements from one matrix to the next in `a`, `b` and `c`.
    ///
    /// Those of an input may overlap, and a stride of 0 repeats one. Those of `c` may interleave, but not overlap.
    pub const fn batches(self, count: usize, strides: [usize; 3]) -> Self {
        Self { batches: count, strides, ..self }
    }

    /// The factor of `a · b`, by default 1. With 0, their values are not read.
    pub const fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }

    /// The factor of what `c` held, by default 0. With 0, its values are not read.
    pub const fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }

    /// Lets a device round `f32` inputs to 10 bits of mantissa where that is faster. It is off by default.
    pub const fn tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// Says that `count` of the device's processors are busy with another stream's work, such as a collective.
    ///
    /// A product that counts on all of them would run its last blocks late. This is a hint, which cuBLASLt takes.
    pub const fn spare_processors(self, count: usize) -> Self {
        Self { spare_processors: count, ..self }
    }

    /// Queues the product on `stream`, or with `None` on the device's current stream.
    ///
    /// It is ordered like a launch, and can be captured. 16-bit elements are summed in `f32`. An operand may be longer
    /// than its matrices need; one that is shorter, or of another device, is an error that changes nothing.
    pub fn run<'a, 'b, 'c, 's, T: MatMulElement<U>, U: Pod>(
        self,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'b, T>>,
        c: impl Into<ViewMut<'c, U>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        self.queue(a.into(), b.into(), None, None, c.into(), stream.into()).map(drop)
    }

    /// Like [`run`](Self::run), and adds the first `n` elements of `bias` to every row of the result.
    pub fn run_with_bias<'a, 'b, 'c, 'd, 's, T: MatMulElement<U>, U: Pod>(
        self,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'b, T>>,
        bias: impl Into<View<'d, U>>,
        c: impl Into<ViewMut<'c, U>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        self.queue(a.into(), b.into(), Some(bias.into()), None, c.into(), stream.into()).map(drop)
    }

    /// Queues the product, any bias and then `epilogue` as one pass, if the device's library can do that at a gain.
    ///
    /// Otherwise it gives `false` and changes nothing. `anyaccel::ops::Linear` then makes a second pass.
    pub fn try_fused<'a, 'b, 'c, 's, T: MatMulElement<U>, U: Pod>(
        self,
        a: impl Into<View<'a, T>>,
        b: impl Into<View<'b, T>>,
        bias: Option<View<'_, U>>,
        epilogue: Epilogue<View<'_, U>, ViewMut<'_, U>>,
        c: impl Into<ViewMut<'c, U>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<bool> {
        self.queue(a.into(), b.into(), bias, Some(epilogue), c.into(), stream.into())
    }

    fn queue<T: MatMulElement<U>, U: Pod>(
        self,
        a: View<'_, T>,
        b: View<'_, T>,
        bias: Option<View<'_, U>>,
        epilogue: Option<Epilogue<View<'_, U>, ViewMut<'_, U>>>,
        c: ViewMut<'_, U>,
        stream: Option<&Stream>,
    ) -> Result<bool> {
        let device = c.device();
        device.own("the matrix a", a.device())?;
        device.own("the matrix b", b.device())?;
        let mut gemm =
            self.describe(T::TYPES, [a.address, b.address, c.address], bias.map(|bias| bias.address));
        let a = a.slice(..check_fits("a", &gemm.a, gemm.batches, a.len)?)?;
        let b = b.slice(..check_fits("b", &gemm.b, gemm.batches, b.len)?)?;
        let span = check_fits("c", &gemm.c, gemm.batches, c.len)?;
        check_apart(&gemm.c, gemm.batches, span)?;
        let bias = match bias {
            Some(bias) => {
                device.own("the bias", bias.device())?;
                let short = |_| Error::LengthMismatch { expected: gemm.c.columns, found: bias.len };
                bias.slice(..gemm.c.columns).map_err(short)?.read()
            }
            None => Access::None,
        };
        let auxiliary =
            epilogue.map_or(Ok(Access::None), |epilogue| bind(epilogue, &mut gemm, span, device))?;
        // The gaps between rows keep their contents.
        let replaces = gemm.beta == 0.0 && is_dense(&gemm.c, gemm.batches, span);
        let c = if replaces { Access::Replace } else { Access::Write }(
            c.allocation,
            Extent::of::<U>(c.address, span),
        );
        let operands = Operands { a: a.read(), b: b.read(), bias, auxiliary, c };
        Stream::or_current(stream, device, |stream| operands.submit(gemm, T::ONE, stream))
    }

    fn describe(self, (input, output): (DataType, DataType), addresses: [u64; 3], bias: Option<u64>) -> Gemm {
        let [m, n, k] = self.sizes;
        let matrix = |index: usize, shape: (usize, usize)| {
            let transposed = self.transposed[index];
            let (rows, columns) = if transposed { (shape.1, shape.0) } else { shape };
            let given = self.leading_dimensions.map_or(columns, |given| given[index]);
            // A distance that is never stepped may be larger than any library takes.
            let leading_dimension = if rows > 1 { given } else { given.min(columns) };
            let stride = if self.batches > 1 { self.strides[index] } else { 0 };
            Matrix { address: addresses[index], rows, columns, leading_dimension, stride, transposed }
        };
        let rounded = |factor: f64| if input == DataType::F64 { factor } else { f64::from(factor as f32) };
        Gemm {
            a: matrix(0, (m, k)),
            b: matrix(1, (k, n)),
            c: matrix(2, (m, n)),
            bias,
            epilogue: None,
            batches: self.batches,
            input,
            output,
            alpha: rounded(self.alpha),
            beta: rounded(self.beta),
            tf32: self.tf32 && input == DataType::F32,
            spare_processors: self.spare_processors,
        }
    }
}
