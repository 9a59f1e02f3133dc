//! A custom operation: `silu(a) * b`, with one kernel for each direction.

use anyaccel::{Grid, Kernel, Program};
use anyaccel_candle::{custom_op, with_buffers};
use candle_core::{DType, Error, Result, Tensor, bail};

pub struct Gate {
    forward: Kernel,
    backward: Kernel,
}

impl Gate {
    pub fn new(device: anyaccel::Device) -> Result<Self> {
        let program = Program::source(include_str!("kernels.cu"));
        Ok(Self {
            forward: Kernel::new(&program, "gate", gate, device).map_err(Error::wrap)?,
            backward: Kernel::new(&program, "gate_backward", gate_backward, device).map_err(Error::wrap)?,
        })
    }

    pub fn apply(&self, a: &Tensor, b: &Tensor) -> Result<Tensor> {
        if a.shape() != b.shape() {
            bail!("a gate takes one shape, not {:?} and {:?}", a.shape(), b.shape())
        }
        let (device, len, backward) = (self.forward.device(), a.elem_count(), self.backward.clone());
        custom_op(
            device,
            [a, b],
            (a.dims(), DType::F32),
            |[a, b], y| {
                let arguments = (a.view::<f32>()?, b.view::<f32>()?, y.view_mut::<f32>()?, len);
                // SAFETY: the kernel stays below `len`, which is the length of all three.
                unsafe { self.forward.launch(Grid::linear(len), arguments, None) }
            },
            move |[a, b], _, dy| {
                let outputs = [(a.dims(), DType::F32); 2];
                let gradients = with_buffers(device, [a, b, dy], outputs, |[a, b, dy], [da, db]| {
                    let (a, b, dy) = (a.view::<f32>()?, b.view::<f32>()?, dy.view::<f32>()?);
                    let arguments = (a, b, dy, da.view_mut::<f32>()?, db.view_mut::<f32>()?, len);
                    // SAFETY: as above. A gradient has the shape of its tensor.
                    unsafe { backward.launch(Grid::linear(len), arguments, None) }
                })?;
                Ok(gradients.map(Some))
            },
        )
    }
}

// The CPU runs these in place of the source, and so needs no compiler.

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn gate(a: &[f32], b: &[f32], y: &mut [f32], len: usize) {
    (0..len).for_each(|i| y[i] = a[i] * sigmoid(a[i]) * b[i]);
}

fn gate_backward(a: &[f32], b: &[f32], dy: &[f32], da: &mut [f32], db: &mut [f32], len: usize) {
    for i in 0..len {
        let s = sigmoid(a[i]);
        da[i] = dy[i] * b[i] * s * (1.0 + a[i] * (1.0 - s));
        db[i] = dy[i] * a[i] * s;
    }
}
