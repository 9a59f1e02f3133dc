//! Adam, of whose state each rank keeps one shard.

use anyaccel::{Buffer, Communicator, Grid, Kernel, Program, Reduction};
use anyaccel_candle::{Collectives, with_buffers};
use candle_core::backprop::GradStore;
use candle_core::{DType, Error, Result, Tensor, Var};

pub struct ShardedAdam<'a> {
    world: &'a Communicator,
    variables: Vec<Var>,
    rate: f32,
    /// The type as which gradients travel.
    travel: DType,
    kernel: Kernel,
    /// Buffers and not tensors, as the kernel updates them in place.
    mean: Buffer<f32>,
    square: Buffer<f32>,
    steps: i32,
}

impl<'a> ShardedAdam<'a> {
    /// Every rank gives its variables in the same order, and gets the values of rank 0.
    pub fn new(world: &'a Communicator, variables: Vec<Var>, rate: f32, travel: DType) -> Result<Self> {
        for variable in &variables {
            variable.set(&variable.broadcast_from(world, 0)?)?;
        }
        let total: usize = variables.iter().map(|variable| variable.elem_count()).sum();
        let state =
            || Buffer::zeroed(total.div_ceil(world.size() as usize), world.device()).map_err(Error::wrap);
        let program = Program::source(include_str!("kernels.cu"));
        let kernel = Kernel::new(&program, "adam", adam, world.device()).map_err(Error::wrap)?;
        Ok(Self { world, variables, rate, travel, kernel, mean: state()?, square: state()?, steps: 0 })
    }

    /// Takes a step along the mean of the ranks' gradients.
    pub fn step(&mut self, gradients: &GradStore) -> Result<()> {
        let (world, len) = (self.world, self.mean.len());
        let gradients =
            self.flat(|variable| gradients.get(variable).cloned().map_or_else(|| variable.zeros_like(), Ok))?;
        let gradients = gradients.to_dtype(self.travel)?.reduce_scatter(world, 0, Reduction::Average)?;
        let gradients = gradients.to_dtype(DType::F32)?;
        let weights = self.flat(|variable| Ok(variable.as_tensor().clone()))?;
        let weights = weights.narrow(0, world.rank().get() as usize * len, len)?;

        self.steps += 1;
        let (inputs, outputs) = ([&weights, &gradients], [(weights.dims(), DType::F32)]);
        let [updated] = with_buffers(world.device(), inputs, outputs, |[weights, gradients], [updated]| {
            let (weights, gradients, updated) =
                (weights.view::<f32>()?, gradients.view::<f32>()?, updated.view_mut::<f32>()?);
            let arguments =
                (weights, gradients, &mut self.mean, &mut self.square, updated, self.rate, self.steps, len);
            // SAFETY: the kernel stays below `len`, which is the length of all five.
            unsafe { self.kernel.launch(Grid::linear(len), arguments, None) }
        })?;

        let (all, mut offset) = (updated.all_gather(world, 0)?, 0);
        for variable in &self.variables {
            variable.set(&all.narrow(0, offset, variable.elem_count())?.reshape(variable.shape())?)?;
            offset += variable.elem_count();
        }
        Ok(())
    }

    /// A tensor for each variable, end to end, and padded to a shard for each rank.
    fn flat(&self, part: impl Fn(&Var) -> Result<Tensor>) -> Result<Tensor> {
        let parts = self.variables.iter().map(|variable| part(variable)?.detach().flatten_all());
        let flat = Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?;
        flat.pad_with_zeros(0, 0, self.mean.len() * self.world.size() as usize - flat.elem_count())
    }
}

/// The CPU runs this in place of the source.
#[allow(clippy::too_many_arguments)]
fn adam(
    weights: &[f32],
    gradients: &[f32],
    mean: &mut [f32],
    square: &mut [f32],
    updated: &mut [f32],
    rate: f32,
    step: i32,
    len: usize,
) {
    for i in 0..len {
        mean[i] = 0.9 * mean[i] + 0.1 * gradients[i];
        square[i] = 0.999 * square[i] + 0.001 * gradients[i] * gradients[i];
        let spread = (square[i] / (1.0 - 0.999f32.powi(step))).sqrt() + 1e-8;
        updated[i] = weights[i] - rate * mean[i] / (1.0 - 0.9f32.powi(step)) / spread;
    }
}
