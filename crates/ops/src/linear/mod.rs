//! A linear layer's products, with what a library can do in the same pass.

mod one_row;
mod passes;
mod stack;

use anyaccel_core::{Device, Epilogue, Error, MatMul, Result, Stream, View, ViewMut};

use crate::Float;
use passes::Elementwise;
pub use stack::LinearStack;

/// A function of each element of a layer's output.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`. A NaN stays a NaN.
    Relu,
    /// GELU in the form with `tanh`, as in GPT-2.
    Gelu,
    /// GELU by its definition, with `erf`.
    GeluErf,
}

/// The layer `y = x · weights + bias`, on rows with no gaps. It only describes the layer, and costs nothing to make.
///
/// An activation, its derivative and the bias's gradient are part of the product where the device's library does that
/// at a gain, and a second pass elsewhere. The results differ only by rounding. An operand may be longer than it need be.
///
/// ```no_run
/// use anyaccel::ops::{Activation, Linear};
/// use anyaccel::{Buffer, Requirements, bf16};
///
/// let device = anyaccel::select_device(None, Requirements::MATMUL)?;
/// let new = |len| Buffer::<bf16>::zeroed(len, device);
/// let (x, weights, bias) = (new(4 * 8)?, new(8 * 32)?, new(32)?);
/// let (mut before, mut y) = (new(4 * 32)?, new(4 * 32)?);
/// let (bias, kept) = (Some(bias.slice(..)?), Some(before.slice_mut(..)?));
/// Linear::new(4, 8, 32).run_activated(&x, &weights, bias, (Activation::Gelu, kept), &mut y, None)?;
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use = "it computes nothing until it is run"]
pub struct Linear {
    rows: usize,
    inputs: usize,
    outputs: usize,
    is_transposed: bool,
    tf32: bool,
    spare_processors: usize,
    accumulates: bool,
}

impl Linear {
    /// `x` is `rows × inputs`, the weights are `inputs × outputs`, and `y` is `rows × outputs`.
    pub const fn new(rows: usize, inputs: usize, outputs: usize) -> Self {
        Self {
            rows,
            inputs,
            outputs,
            is_transposed: false,
            tf32: false,
            spare_processors: 0,
            accumulates: false,
        }
    }

    /// Says that the weights and their gradient are stored as `outputs × inputs`, as in PyTorch.
    pub const fn transpose_weights(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    /// As [`MatMul::tf32`].
    pub const fn tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// As [`MatMul::spare_processors`].
    pub const fn spare_processors(self, count: usize) -> Self {
        Self { spare_processors: count, ..self }
    }

    /// Has [`weight_gradients`](Self::weight_gradients) add to its outputs, which it otherwise replaces.
    pub const fn accumulate(self, accumulates: bool) -> Self {
        Self { accumulates, ..self }
    }

    /// `y = x · weights + bias`.
    pub fn run<'a, 'b, 'c, 's, T: Float>(
        self,
        x: impl Into<View<'a, T>>,
        weights: impl Into<View<'b, T>>,
        bias: Option<View<'_, T>>,
        y: impl Into<ViewMut<'c, T>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        let (x, weights, mut y, stream) = (x.into(), weights.into(), y.into(), stream.into());
        if one_row::try_run(self, [x, weights], bias, (None, None), (&mut y).into(), stream)? {
            return Ok(());
        }
        match bias {
            Some(bias) => self.forward().run_with_bias(x, weights, bias, y, stream),
            None => self.forward().run(x, weights, y, stream),
        }
    }

    /// `y = activation(x · weights + bias)`. If `before` is given, it gets what the activation was applied to.
    pub fn run_activated<'a, 'b, 'c, 's, T: Float>(
        self,
        x: impl Into<View<'a, T>>,
        weights: impl Into<View<'b, T>>,
        bias: Option<View<'_, T>>,
        (activation, mut before): (Activation, Option<ViewMut<'_, T>>),
        y: impl Into<ViewMut<'c, T>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        let (x, weights, mut y, stream) = (x.into(), weights.into(), y.into(), stream.into());
        let (shape, device) = ([self.rows, self.outputs], y.device());
        let len = check_fits("y", y.slice(..)?, shape, device)?;
        if let Some(before) = &before {
            check_fits("before", before.into(), shape, device)?;
        }
        let tail = (Some(activation), before.as_mut().map(ViewMut::from));
        if one_row::try_run(self, [x, weights], bias, tail, (&mut y).into(), stream)? {
            return Ok(());
        }
        let epilogue = match (activation, &mut before) {
            (Activation::Gelu, None) => Some(Epilogue::Gelu),
            (Activation::Gelu, Some(before)) => Some(Epilogue::GeluKeeping(before.into())),
            (Activation::Relu | Activation::GeluErf, _) => None,
        };
        if let Some(epilogue) = epilogue
            && self.forward().try_fused(x, weights, bias, epilogue, &mut y, stream)?
        {
            return Ok(());
        }
        let pass = Elementwise::<T>::activate(activation, device)?;
        self.run(x, weights, bias, before.as_mut().map_or((&mut y).into(), ViewMut::from), stream)?;
        pass.run(before.as_ref().map(View::from), y, len, stream)
    }

    /// `d_x = d_y · weightsᵀ`.
    pub fn input_gradient<'a, 'b, 'c, 's, T: Float>(
        self,
        d_y: impl Into<View<'a, T>>,
        weights: impl Into<View<'b, T>>,
        d_x: impl Into<ViewMut<'c, T>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        self.backward().run(d_y, weights, d_x, stream)
    }

    /// For a layer whose `x` was `activation(before)`, the gradient of `before`: `d_x` times the derivative there.
    pub fn input_gradient_through<'a, 'b, 'c, 'd, 's, T: Float>(
        self,
        d_y: impl Into<View<'a, T>>,
        weights: impl Into<View<'b, T>>,
        (activation, before): (Activation, impl Into<View<'c, T>>),
        d_before: impl Into<ViewMut<'d, T>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        let (d_y, weights, before) = (d_y.into(), weights.into(), before.into());
        let (mut d_before, stream) = (d_before.into(), stream.into());
        let len = check_fits("before", before, [self.rows, self.inputs], d_before.device())?;
        if activation == Activation::Gelu
            && self.backward().try_fused(
                d_y,
                weights,
                None,
                Epilogue::GeluGradient(before),
                &mut d_before,
                stream,
            )?
        {
            return Ok(());
        }
        let pass = Elementwise::<T>::differentiate(activation, d_before.device())?;
        self.input_gradient(d_y, weights, &mut d_before, stream)?;
        pass.run(Some(before), d_before, len, stream)
    }

    /// `d_weights = xᵀ · d_y`, and in `d_bias` the sum of the rows of `d_y`. The same inputs give the same bits.
    pub fn weight_gradients<'a, 'b, 'c, 's, T: Float>(
        self,
        x: impl Into<View<'a, T>>,
        d_y: impl Into<View<'b, T>>,
        d_weights: impl Into<ViewMut<'c, f32>>,
        d_bias: Option<ViewMut<'_, f32>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        let only = self.stack(1, [self.inputs.saturating_mul(self.outputs), self.outputs]);
        only.weight_gradients(x, d_y, d_weights, d_bias, stream)
    }

    /// `count` layers of this shape. `strides` are the elements from one's gradient to the next one's, for the
    /// weights and for the bias.
    pub const fn stack(self, count: usize, strides: [usize; 2]) -> LinearStack {
        LinearStack { layer: self, count, strides }
    }

    fn product(self, m: usize, n: usize, k: usize) -> MatMul {
        MatMul::new(m, n, k).tf32(self.tf32).spare_processors(self.spare_processors)
    }

    fn forward(self) -> MatMul {
        let product = self.product(self.rows, self.outputs, self.inputs);
        if self.is_transposed { product.transpose_b() } else { product }
    }

    fn backward(self) -> MatMul {
        let product = self.product(self.rows, self.inputs, self.outputs);
        if self.is_transposed { product } else { product.transpose_b() }
    }
}

/// Checks an operand of a second pass before the first one runs, and gives the elements that it needs.
fn check_fits<T>(
    name: &str,
    operand: View<'_, T>,
    [rows, columns]: [usize; 2],
    device: Device,
) -> Result<usize> {
    if operand.device() != device {
        return Err(Error::invalid(format!(
            "{name} is on {}, but the output is on {device}",
            operand.device()
        )));
    }
    let short =
        || Error::invalid(format!("{name} has {} elements but needs {rows} × {columns}", operand.len()));
    rows.checked_mul(columns).filter(|&len| len <= operand.len()).ok_or_else(short)
}
