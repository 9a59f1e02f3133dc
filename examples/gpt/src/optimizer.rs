//! AdamW with clipping. Each rank keeps the moments, and what rounding took from the weights, for its own shard of every bucket.

use std::convert::identity;
use std::ops::Range;

use anyaccel::{Buffer, Communicator, DeviceManager, Priority, Reduction, Result, Stream};

use crate::backward::{Batch, backpropagate};
use crate::kernels::{Real, Shard, Update};
use crate::layout::{Values, upload};
use crate::model::Model;

/// The forward pass begins once the vectors, the tables and the first block are updated.
const FIRST_BUCKETS: usize = 3;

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
    due: Update,
    /// For updates beside the forward pass.
    stream: Stream,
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
            let undecayed = model.layout.tables.start.saturating_sub(own.start);
            let shard = Shard { rests, moments: [moment(&state[1])?, moment(&state[2])?], undecayed };
            buckets.push(Bucket { range, own, shard });
        }
        let gradients = Buffer::zeroed(model.weights.len(), device)?;
        let stream = device.manager().create_stream(device, Priority::NORMAL)?;
        let (due, totals) = (Buffer::zeroed(1, device)?, Buffer::new(2, device)?);
        Ok(Self { world, buckets, gradients, due, stream, totals })
    }

    /// Queues the last step's update, and then the gradients of this rank's part of a batch.
    ///
    /// The forward pass waits for a bucket's weights only when it gets there. Each bucket's gradients are summed over
    /// the ranks while the layers below it are still being worked on.
    pub fn step<R: Real>(&mut self, model: &mut Model<R>, ids: &Buffer<u32>, batch: Batch) -> Result<()> {
        self.update(model)?;
        let is_shared = self.world.size() > 1;
        let mut unsent = self.buckets.iter().rev().filter(|_| is_shared).peekable();
        let finished = |from: usize, gradients: &mut Buffer<f32>| {
            while let Some(Bucket { range, .. }) = unsent.next_if(|bucket| bucket.range.start >= from) {
                self.world.reduce_scatter_in_place(gradients.slice_mut(range.clone())?, Reduction::Sum)?;
            }
            Ok(())
        };
        backpropagate(model, ids, batch, &mut self.gradients, &mut self.totals, finished)?;
        if !is_shared {
            return model.kernels.add_squares((&self.gradients).into(), self.totals.slice_mut(1..)?);
        }
        for Bucket { own, .. } in self.buckets.iter().rev() {
            model.kernels.add_squares(self.gradients.slice(own.clone())?, self.totals.slice_mut(1..)?)?;
        }
        self.world.all_reduce(&mut self.totals, Reduction::Sum).map(drop)
    }

    /// Makes the update of `step` due, once its gradients are queued.
    pub fn plan<R: Real>(&mut self, model: &Model<R>, step: u64, learning_rate: f64) -> Result<()> {
        model.kernels.plan_update(self.totals.slice(1..)?, &mut self.due, learning_rate, step)
    }

    fn update<R: Real>(&mut self, model: &mut Model<R>) -> Result<()> {
        let (world, is_shared) = (self.world, self.world.size() > 1);
        let (device, spare) = (world.device(), model.spare_processors);
        for (nth, Bucket { range, own, shard }) in self.buckets.iter_mut().enumerate() {
            let beside = (nth >= FIRST_BUCKETS && spare > 0).then_some((&self.stream, spare));
            if nth == FIRST_BUCKETS && spare > 0 {
                self.stream.wait_stream(&device.manager().current_stream(device)?)?;
            }
            let gradients = self.gradients.slice(own.clone())?;
            let mut weights = model.weights.slice_mut(own.clone())?;
            model.kernels.adamw(gradients, &self.due, (&mut weights).into(), shard, beside)?;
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

    /// Makes the last update, and collects all ranks' shards on rank 0. Every rank must call it.
    pub fn gather<R: Real>(&mut self, model: &mut Model<R>) -> Result<Option<State>> {
        self.update(model)?;
        self.due.fill([0.0; 4], None)?;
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
