//! AdamW with clipping. Each rank keeps the f32 weights and the moments of its own shard of every bucket.

use anyaccel::{Buffer, Communicator, Reduction, Result};

use crate::kernels::{Adam, Real};
use crate::layout::{VECTORS, Values};
use crate::model::Model;

const BETAS: [f64; 2] = [0.9, 0.95];
const EPSILON: f32 = 1e-8;
/// For matrices. Gains and biases do not decay.
const DECAY: f64 = 0.1;
const LONGEST_GRADIENT: f32 = 1.0;
/// The learning rate rises over this many steps, and then stays.
const WARM_UP: u64 = 20;

/// The weights, and their first and second moments.
pub type State = [Values; 3];

pub struct Optimizer<'a> {
    world: &'a Communicator,
    /// By bucket.
    shards: Vec<[Buffer<f32>; 3]>,
    gradients: Vec<Buffer<f32>>,
    /// The last step's loss, and the square of its gradient's norm.
    pub totals: Buffer<f32>,
}

impl<'a> Optimizer<'a> {
    pub fn new<R: Real>(model: &Model<R>, state: State, world: &'a Communicator) -> Result<Self> {
        let device = world.device();
        let (mut shards, mut gradients) = (Vec::new(), Vec::new());
        for (bucket, weights) in model.weights.iter().enumerate() {
            let own = world.shard(weights.len())?;
            let upload = |values: &Values| {
                let mut shard: Vec<f32> =
                    values[bucket].iter().skip(own.start).take(own.len()).copied().collect();
                shard.resize(own.len(), 0.0);
                Buffer::from_slice(&shard, device)
            };
            shards.push([upload(&state[0])?, upload(&state[1])?, upload(&state[2])?]);
            gradients.push(Buffer::zeroed(weights.len(), device)?);
        }
        Ok(Self { world, shards, gradients, totals: Buffer::new(2, device)? })
    }

    /// Queues the gradients of this rank's sequences of `length`, out of `tokens` tokens on all ranks.
    ///
    /// Each bucket is summed over the ranks while the layers below it are still being worked on.
    pub fn find_gradients<R: Real>(
        &mut self,
        model: &Model<R>,
        ids: &Buffer<u32>,
        length: usize,
        tokens: usize,
    ) -> Result<()> {
        self.totals.fill(0.0, None)?;
        let [loss, mut squared_norm] = self.totals.slices_mut([0..1, 1..2])?;
        let finished = |bucket: usize, gradients: &mut Buffer<f32>| {
            if self.world.size() == 1 {
                // Now, while they are still in the cache.
                return model.kernels.add_squares(gradients.slice(..)?, (&mut squared_norm).into());
            }
            // The last exchange may have left anything in the padding.
            gradients.slice_mut(model.layout.lens[bucket]..)?.fill(0.0, None)?;
            self.world.reduce_scatter_in_place(gradients, Reduction::Sum).map(drop)
        };
        model.backpropagate(ids, (length, 1.0 / tokens as f32), &mut self.gradients, loss, finished)
    }

    /// Queues the update of `step`, which counts from 1. The next forward pass waits for each bucket only when it gets there.
    pub fn update<R: Real>(&mut self, model: &mut Model<R>, step: u64, learning_rate: f64) -> Result<()> {
        let world = self.world;
        if world.size() > 1 {
            for gradients in &self.gradients {
                model.kernels.add_squares(
                    gradients.slice(world.shard(gradients.len())?)?,
                    self.totals.slice_mut(1..)?,
                )?;
            }
            world.all_reduce(&mut self.totals, Reduction::Sum)?;
        }

        let rate = learning_rate * step.min(WARM_UP) as f64 / WARM_UP as f64;
        let [first, second] = BETAS.map(|beta| 1.0 / (1.0 - beta.powf(step as f64)));
        for (bucket, weights) in model.weights.iter_mut().enumerate() {
            let adam = Adam {
                betas: BETAS.map(|beta| beta as f32),
                epsilon: EPSILON,
                step_size: (rate * first) as f32,
                second_correction: second as f32,
                kept: if bucket == VECTORS { 1.0 } else { (1.0 - rate * DECAY) as f32 },
                longest_gradient: LONGEST_GRADIENT,
            };
            let own = world.shard(weights.len())?;
            let gradients = self.gradients[bucket].slice(own.clone())?;
            model.kernels.adamw(
                gradients,
                self.totals.slice(1..)?,
                &mut self.shards[bucket],
                weights.slice_mut(own)?,
                adam,
            )?;
            if world.size() > 1 {
                world.all_gather_in_place(weights)?;
            }
            if bucket == VECTORS {
                world.all_gather(&self.shards[VECTORS][0], &mut model.exact_vectors)?;
            }
        }
        Ok(())
    }

    /// Collects all ranks' shards on rank 0. Every rank must call it.
    pub fn gather(&mut self) -> Result<Option<State>> {
        let is_first = self.world.rank().get() == 0;
        let mut state = State::default();
        // Between steps, the gradients are free to be the space for it.
        for (shards, whole) in self.shards.iter().zip(&mut self.gradients) {
            for (shard, values) in shards.iter().zip(&mut state) {
                self.world.all_gather(shard, &mut *whole)?;
                if is_first {
                    values.push(whole.to_vec(None)?);
                }
            }
        }
        Ok(is_first.then_some(state))
    }
}
