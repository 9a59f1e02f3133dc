//! The gradients of several layers' weights, in one product.

use anyaccel_core::{Buffer, Epilogue, Error, Place, Result, Stream, View, ViewMut};

use super::passes::ColumnSums;
use super::{Linear, check_fits};
use crate::Float;

/// Each is a layer of a grid.
const MOST_LAYERS: usize = 65_535;

/// Up to 65,535 layers of one shape, from [`Linear::stack`].
///
/// With few rows, one layer's product cannot fill a GPU. But nothing in a backward pass waits for the weights'
/// gradients, so those of many layers can be found together at its end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[must_use = "it computes nothing until it is run"]
pub struct LinearStack {
    pub(super) layer: Linear,
    pub(super) count: usize,
    pub(super) strides: [usize; 2],
}

impl LinearStack {
    /// [`Linear::weight_gradients`] for each layer. In `x` and `d_y`, the layers' rows follow each other with no gaps.
    /// What lies between the gradients stays as it is.
    pub fn weight_gradients<'a, 'b, 'c, 's, T: Float>(
        self,
        x: impl Into<View<'a, T>>,
        d_y: impl Into<View<'b, T>>,
        d_weights: impl Into<ViewMut<'c, f32>>,
        d_bias: Option<ViewMut<'_, f32>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        let (x, d_y, mut d_weights, stream) = (x.into(), d_y.into(), d_weights.into(), stream.into());
        let Self { layer, count, strides: [of_weights, of_bias] } = self;
        let Linear { rows, inputs, outputs, is_transposed, accumulates, .. } = layer;
        if count > MOST_LAYERS {
            return Err(Error::invalid(format!("a stack has up to {MOST_LAYERS} layers, not {count}")));
        }
        let ([m, n], a, b) =
            if is_transposed { ([outputs, inputs], d_y, x) } else { ([inputs, outputs], x, d_y) };
        let product = layer
            .product(m, n, rows)
            .transpose_a()
            .batches(count, [rows.saturating_mul(m), rows.saturating_mul(n), of_weights])
            .beta(f64::from(accumulates));
        let Some(mut d_bias) = d_bias.filter(|_| count > 0) else {
            return product.run(a, b, d_weights, stream);
        };

        let device = d_weights.device();
        if count > 1 && of_bias < outputs {
            return Err(Error::invalid(format!(
                "biases of {outputs} elements overlap if they are {of_bias} apart"
            )));
        }
        check_fits("d_y", d_y, [count.saturating_mul(rows), outputs], device)?;
        let span = (count - 1).saturating_mul(of_bias).saturating_add(outputs);
        check_fits("d_bias", d_bias.slice(..)?, [1, span], device)?;
        let sums = if is_transposed { Epilogue::SumOfA } else { Epilogue::SumOfB }((&mut d_bias).into());
        if count == 1 && !accumulates && product.try_fused(a, b, None, sums, &mut d_weights, stream)? {
            return Ok(());
        }
        let scratch = |len| Buffer::new(len, stream.map_or(device.into(), Place::from));
        let pass = ColumnSums::<T>::new([count, rows, outputs], device, scratch)?;
        product.run(a, b, d_weights, stream)?;
        pass.run(d_y, (d_bias.slice_mut(..span)?, of_bias.clamp(outputs, span)), accumulates, stream)
    }
}
