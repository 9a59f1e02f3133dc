//! AdamW with clipping. Each rank keeps the moments, and what rounding took from the weights, for its own shard of every bucket.

use std::convert::identity;
use std::ops::Range;

use anyaccel::{Buffer, Communicator, Reduction, Result};

use crate::backward::backpropagate;
use crate::kernels::{Adam, Real, Shard};
use crate::layout::{Values, upload};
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

struct Bucket {
    range: Range<usize>,
    /// This rank's part of the range.
    own: Range<usize>,
    shard: Shard,
}

pub struct Optimizer<'a> {
    world: &'a Communicator,
    buckets: Vec<Bucket>,
    gradients: Buffer<f32>,
    /// The last step's loss, and the square of its gradient's norm.
    pub totals: Buffer<f32>,
}

impl<'a> Optimizer<'a> {
    pub fn new<R: Real>(model: &Model<R>, state: State, world: &'a Communicator) -> Result<Self> {
        let (device, mut buckets) = (world.device(), Vec::new());
        for range in model.layout.buckets(world.size() as usize) {
            let part = world.shard(range.len())?;
            let own = range.start + part.start..range.start + part.end;
            let rounded = if size_of::<R>() < size_of::<f32>() { own.clone() } else { 0..0 };
            let rests = upload(&state[0], rounded, |weight| weight.to_bits() as i16, device)?;
            let moment = |values: &Values| upload(values, own.clone(), identity, device);
            let shard = Shard { rests, moments: [moment(&state[1])?, moment(&state[2])?] };
            buckets.push(Bucket { range, own, shard });
        }
        let gradients = Buffer::zeroed(model.weights.len(), device)?;
        Ok(Self { world, buckets, gradients, totals: Buffer::new(2, device)? })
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
        // The last exchange may have left anything in the padding.
        self.gradients.slice_mut(model.layout.len()..)?.fill(0.0, None)?;
        let mut unsent = self.buckets.iter().rev().filter(|_| self.world.size() > 1).peekable();
        let finished = |from: usize, gradients: &mut Buffer<f32>| {
            while let Some(Bucket { range, .. }) = unsent.next_if(|bucket| bucket.range.start >= from) {
                self.world.reduce_scatter_in_place(gradients.slice_mut(range.clone())?, Reduction::Sum)?;
            }
            Ok(())
        };
        let loss = self.totals.slice_mut(..1)?;
        backpropagate(model, ids, (length, 1.0 / tokens as f32), &mut self.gradients, loss, finished)
    }

    /// Queues the update of `step`, which counts from 1. The next forward pass waits for each bucket only when it gets there.
    pub fn update<R: Real>(&mut self, model: &mut Model<R>, step: u64, learning_rate: f64) -> Result<()> {
        let (world, is_shared) = (self.world, self.world.size() > 1);
        for Bucket { own, .. } in self.buckets.iter().rev() {
            model.kernels.add_squares(self.gradients.slice(own.clone())?, self.totals.slice_mut(1..)?)?;
        }
        if is_shared {
            world.all_reduce(&mut self.totals, Reduction::Sum)?;
        }

        let rate = learning_rate * step.min(WARM_UP) as f64 / WARM_UP as f64;
        let [first, second] = BETAS.map(|beta| 1.0 / (1.0 - beta.powf(step as f64)));
        for Bucket { range, own, shard } in &mut self.buckets {
            let adam = Adam {
                betas: BETAS.map(|beta| beta as f32),
                epsilon: EPSILON,
                step_size: (rate * first) as f32,
                second_correction: second as f32,
                kept: (1.0 - rate * DECAY) as f32,
                undecayed: model.layout.tables.start.saturating_sub(own.start) as u32,
                longest_gradient: LONGEST_GRADIENT,
            };
            let mut weights = model.weights.slice_mut(own.clone())?;
            let (gradients, squared_norm) = (self.gradients.slice(own.clone())?, self.totals.slice(1..)?);
            model.kernels.adamw(gradients, squared_norm, (&mut weights).into(), shard, adam)?;
            if range.start == 0 {
                model.kernels.join((&weights).into(), shard, model.exact_vectors.slice_mut(own.clone())?)?;
                if is_shared {
                    world.all_gather_in_place(&mut model.exact_vectors)?;
                }
            }
            if is_shared {
                world.all_gather_in_place(model.weights.slice_mut(range.clone())?)?;
            }
        }
        Ok(())
    }

    /// Collects all ranks' shards on rank 0. Every rank must call it.
    pub fn gather<R: Real>(&mut self, model: &Model<R>) -> Result<Option<State>> {
        let is_first = self.world.rank().get() == 0;
        let mut state = State::default();
        for (values, moment) in state.iter_mut().zip([None, Some(0), Some(1)]) {
            // Between steps, the gradients are free to be the space for it.
            for Bucket { range, own, shard } in &self.buckets {
                let mut part = self.gradients.slice_mut(own.clone())?;
                match moment {
                    None => model.kernels.join(model.weights.slice(own.clone())?, shard, part)?,
                    Some(nth) => part.copy_from(&shard.moments[nth], None)?,
                }
                self.world.all_gather_in_place(self.gradients.slice_mut(range.clone())?)?;
            }
            if is_first {
                *values = self.gradients.to_vec(None)?;
            }
        }
        Ok(is_first.then_some(state))
    }
}
