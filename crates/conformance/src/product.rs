//! A matrix product with its operands, and what it must give.
//!
//! The operands are small integers, so every sum is exact in any order, and the result is rounded once.

use anyaccel_core::{Buffer, MatMul, MatMulElement, Pod, Stream, bf16, f16};

use crate::verdict::{Stop, Verdict};

pub(crate) trait Float: Pod {
    fn of(value: f64) -> Self;
    fn value(self) -> f64;
}

macro_rules! floats {
    ($($float:ty = $of:expr,)*) => {$(
        impl Float for $float {
            fn of(value: f64) -> Self {
                $of(value)
            }

            fn value(self) -> f64 {
                self.into()
            }
        }
    )*};
}

floats! {
    f32 = |value| value as f32,
    f64 = |value| value,
    f16 = f16::from_f64,
    bf16 = bf16::from_f64,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Product {
    pub(crate) sizes: [usize; 3],
    pub(crate) transposed: [bool; 2],
    /// Elements between the end of a stored row and the next.
    pub(crate) gaps: [usize; 3],
    pub(crate) batches: usize,
    /// By default, each matrix follows the one before.
    pub(crate) strides: Option<[usize; 3]>,
    /// Elements of the buffers of `a`, `b`, `c` and the bias that come before them.
    pub(crate) offsets: [usize; 4],
    pub(crate) alpha: f64,
    pub(crate) beta: f64,
    pub(crate) has_bias: bool,
}

impl Product {
    pub(crate) const fn new(m: usize, n: usize, k: usize) -> Self {
        Self {
            sizes: [m, n, k],
            transposed: [false; 2],
            gaps: [0; 3],
            batches: 1,
            strides: None,
            offsets: [0; 4],
            alpha: 1.0,
            beta: 0.0,
            has_bias: false,
        }
    }

    /// The rows and columns of an operand as it is stored, its leading dimension and its stride.
    fn layout(&self, operand: usize) -> [usize; 4] {
        let [m, n, k] = self.sizes;
        let (rows, columns) = [(m, k), (k, n), (m, n)][operand];
        let (rows, columns) = if self.is_transposed(operand) { (columns, rows) } else { (rows, columns) };
        let leading = columns + self.gaps[operand];
        [rows, columns, leading, self.strides.map_or(rows * leading, |strides| strides[operand])]
    }

    fn is_transposed(&self, operand: usize) -> bool {
        self.transposed.get(operand) == Some(&true)
    }

    /// Where an operand's element is in its buffer.
    fn locator(&self, operand: usize) -> impl Fn(usize, usize, usize) -> usize {
        let ([.., leading, stride], offset) = (self.layout(operand), self.offsets[operand]);
        let (down, across) = if self.is_transposed(operand) { (1, leading) } else { (leading, 1) };
        move |batch, row, column| offset + batch * stride + row * down + column * across
    }

    /// The contents of an operand's buffer, which is a little longer than it need be.
    fn contents(&self, operand: usize) -> Vec<f64> {
        let len = if operand < 3 {
            let [rows, _, leading, stride] = self.layout(operand);
            self.batches.saturating_sub(1) * stride + rows * leading
        } else {
            self.sizes[1]
        };
        let number = |at: usize| ((at as u64 * 4 + operand as u64).pow(2) % 1009 % 7) as f64 - 3.0;
        (0..self.offsets[operand] + len + 3).map(number).collect()
    }

    fn description(&self) -> MatMul {
        let ([m, n, k], layouts) = (self.sizes, [0, 1, 2].map(|operand| self.layout(operand)));
        let mut product = MatMul::new(m, n, k).alpha(self.alpha).beta(self.beta);
        if self.gaps != [0; 3] {
            product = product.leading_dimensions(layouts.map(|layout| layout[2]));
        }
        product = if self.transposed[0] { product.transpose_a() } else { product };
        product = if self.transposed[1] { product.transpose_b() } else { product };
        product.batches(self.batches, layouts.map(|layout| layout[3]))
    }

    /// Runs it, and checks all of the output's buffer. What must not be read holds NaN.
    pub(crate) fn check<T: Float + MatMulElement<U>, U: Float>(&self, stream: &Stream) -> Verdict {
        let [mut a, mut b, mut c, bias] = [0, 1, 2, 3].map(|operand| self.contents(operand));
        let ([in_a, in_b, in_c], [m, n, k]) = ([0, 1, 2].map(|operand| self.locator(operand)), self.sizes);
        let mut expected = c.clone();
        for at in 0..self.batches * m * n {
            let (batch, row, column) = (at / (m * n), at / n % m, at % n);
            let sum: f64 = (0..k).map(|term| a[in_a(batch, row, term)] * b[in_b(batch, term, column)]).sum();
            let (place, bias) = (in_c(batch, row, column), bias[self.offsets[3] + column]);
            let exact = self.alpha * sum + self.beta * c[place] + if self.has_bias { bias } else { 0.0 };
            expected[place] = U::of(exact).value();
            c[place] = if self.beta == 0.0 { f64::NAN } else { c[place] };
        }
        if self.alpha == 0.0 {
            a.iter_mut().chain(&mut b).for_each(|unread| *unread = f64::NAN);
        }
        let (a, b) = (upload::<T>(&a, stream)?, upload::<T>(&b, stream)?);
        let (mut c, bias) = (upload::<U>(&c, stream)?, upload::<U>(&bias, stream)?);
        let (a, b) = (a.slice(self.offsets[0]..)?, b.slice(self.offsets[1]..)?);
        let (output, bias) = (c.slice_mut(self.offsets[2]..)?, bias.slice(self.offsets[3]..)?);
        let ran = match self.has_bias {
            true => self.description().run_with_bias(a, b, bias, output, stream),
            false => self.description().run(a, b, output, stream),
        };
        let found = ran.and_then(|()| c.to_vec(stream)).map_err(Stop::from);
        let found = found.map(|found| found.into_iter().map(U::value).collect::<Vec<_>>());
        found.and_then(|found| crate::verdict::same(&found, &expected)).map_err(|stop| match stop {
            Stop::Failed(cause) => {
                let [input, output] = [std::any::type_name::<T>(), std::any::type_name::<U>()];
                Stop::Failed(format!("{cause}, for {self:?} of {input} into {output}"))
            }
            unsupported => unsupported,
        })
    }
}

pub(crate) fn upload<F: Float>(values: &[f64], stream: &Stream) -> Verdict<Buffer<F>> {
    Ok(Buffer::from_slice(&values.iter().map(|&value| F::of(value)).collect::<Vec<_>>(), stream)?)
}
