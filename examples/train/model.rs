//! The model: the embeddings of four bytes are summed, squashed, and scored against each possible next byte.
//!
//! Each function at the end is the CPU's body of the kernel with that name in `kernels.cu`.

use std::ops::Range;

use anyaccel::{Buffer, Communicator, Device, Grid, Kernel, Program, Reduction, Result};

// The same numbers stand in `kernels.cu`.
pub const CONTEXT: usize = 4;
pub const HIDDEN: usize = 32;
pub const BYTES: usize = 256;
pub const PARTS: usize = BYTES / HIDDEN;
const RATE: f32 = 0.1;
/// A sample is its context and the byte that follows.
pub const WINDOW: usize = CONTEXT + 1;
pub const BATCH: usize = 128;

/// A batch of windows from random places in `text`.
pub fn sample(text: &[u8], random: &mut fastrand::Rng) -> Vec<u8> {
    (0..BATCH).flat_map(|_| &text[random.usize(..=text.len() - WINDOW)..][..WINDOW]).copied().collect()
}

/// The bytes of each batch that this rank trains on.
pub fn share(world: &Communicator) -> Range<usize> {
    let start = |rank: u32| BATCH * rank as usize / world.size() as usize * WINDOW;
    start(world.rank().get())..start(world.rank().get() + 1)
}

/// Queues summing a buffer over all ranks. Later work waits for it only if it uses that buffer.
fn sum_over_ranks(buffer: &mut Buffer<f32>, world: &Communicator) -> Result<()> {
    if world.size() > 1 {
        world.all_reduce(buffer, Reduction::Sum)?;
    }
    Ok(())
}

pub fn first_weights(len: usize, random: &mut fastrand::Rng) -> Vec<f32> {
    (0..len).map(|_| (random.f32() - 0.5) * 0.2).collect()
}

struct Layer {
    weights: Buffer<f32>,
    gradients: Buffer<f32>,
    squares: Buffer<f32>,
}

impl Layer {
    fn new(len: usize, device: Device, random: &mut fastrand::Rng) -> Result<Self> {
        let weights = Buffer::from_slice(&first_weights(len, random), device)?;
        Ok(Self { weights, gradients: Buffer::zeroed(len, device)?, squares: Buffer::zeroed(len, device)? })
    }
}

pub struct Model {
    embedding: Layer,
    output: Layer,
    losses: Buffer<f32>,
    kernels: [Kernel; 6],
}

impl Model {
    pub fn new(device: Device, random: &mut fastrand::Rng) -> Result<Self> {
        let program = Program::source(include_str!("kernels.cu"));
        Ok(Self {
            embedding: Layer::new(CONTEXT * BYTES * HIDDEN, device, random)?,
            output: Layer::new(BYTES * HIDDEN, device, random)?,
            losses: Buffer::zeroed(BATCH, device)?,
            kernels: [
                Kernel::new(&program, "embed", embed, device)?,
                Kernel::new(&program, "score", score, device)?,
                Kernel::new(&program, "blame", blame, device)?,
                Kernel::new(&program, "output_gradients", output_gradients, device)?,
                Kernel::new(&program, "embedding_gradients", embedding_gradients, device)?,
                Kernel::new(&program, "update", update, device)?,
            ],
        })
    }

    /// Queues working out the gradients of all ranks' shares of a batch.
    pub fn backward(&mut self, batch: &Buffer<u8>, world: &Communicator) -> Result<()> {
        let Self { embedding, output, losses, kernels } = self;
        let [embed, score, blame, output_gradients, embedding_gradients, _] = kernels;
        let (device, rows) = (batch.device(), batch.len() / WINDOW);
        let mut hidden = Buffer::<f32>::new(rows * HIDDEN, device)?;
        let mut odds = Buffer::<f32>::new(rows * BYTES, device)?;
        let mut errors = Buffer::<f32>::new(rows * BYTES, device)?;
        let (per_hidden, per_byte) = (Grid::new([rows], [HIDDEN]), Grid::new([rows], [BYTES]));
        let in_parts = |blocks| Grid::new([blocks], [HIDDEN, PARTS]);
        // SAFETY: each grid is the one by which its kernel indexes.
        unsafe {
            embed.launch(per_hidden, (batch, &embedding.weights, &mut hidden), None)?;
            score.launch(per_byte, (&hidden, &output.weights, &mut odds), None)?;
            blame.launch(in_parts(rows), (batch, &odds, &mut errors, losses), None)?;
            output_gradients.launch(
                in_parts(BYTES),
                (&hidden, &errors, &mut output.gradients, rows as u32),
                None,
            )?;
            // One layer's gradients travel while the next one's are computed.
            sum_over_ranks(&mut output.gradients, world)?;
            embedding_gradients.launch(
                in_parts(rows),
                (batch, &hidden, &errors, &output.weights, &mut embedding.gradients),
                None,
            )?;
        }
        sum_over_ranks(&mut embedding.gradients, world)
    }

    /// Queues applying the gradients.
    pub fn update(&mut self) -> Result<()> {
        let [.., update] = &self.kernels;
        for Layer { weights, gradients, squares } in [&mut self.output, &mut self.embedding] {
            // SAFETY: the grid has one thread for each weight.
            unsafe { update.launch(Grid::linear(weights.len()), (weights, gradients, squares), None) }?;
        }
        Ok(())
    }

    /// The sum of the steps' mean losses since the last call, over all ranks.
    pub fn take_loss(&mut self, world: &Communicator) -> Result<f32> {
        sum_over_ranks(&mut self.losses, world)?;
        let sum: f32 = self.losses.to_vec(None)?.iter().sum();
        self.losses.fill(0.0, None)?;
        Ok(sum / BATCH as f32)
    }
}

/// Where the embedding of each byte of a window's context starts.
fn embeddings(window: &[u8]) -> impl Iterator<Item = usize> {
    (0..CONTEXT).map(|place| (place * BYTES + usize::from(window[place])) * HIDDEN)
}

fn add_scaled(sums: &mut [f32], values: &[f32], scale: f32) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += scale * value);
}

pub fn embed(batch: &[u8], weights: &[f32], hidden: &mut [f32]) {
    for (window, hidden) in batch.chunks(WINDOW).zip(hidden.chunks_mut(HIDDEN)) {
        for (unit, value) in hidden.iter_mut().enumerate() {
            *value = embeddings(window).map(|start| weights[start + unit]).sum::<f32>().tanh();
        }
    }
}

pub fn score(hidden: &[f32], weights: &[f32], odds: &mut [f32]) {
    for (hidden, odds) in hidden.chunks(HIDDEN).zip(odds.chunks_mut(BYTES)) {
        for (weights, odds) in weights.chunks(HIDDEN).zip(odds) {
            *odds = hidden.iter().zip(weights).map(|(h, w)| h * w).sum::<f32>().clamp(-60.0, 60.0).exp();
        }
    }
}

pub fn blame(batch: &[u8], odds: &[f32], errors: &mut [f32], losses: &mut [f32]) {
    for (row, (odds, errors)) in odds.chunks(BYTES).zip(errors.chunks_mut(BYTES)).enumerate() {
        let (next, total) = (usize::from(batch[row * WINDOW + CONTEXT]), odds.iter().sum::<f32>());
        errors.iter_mut().zip(odds).for_each(|(error, odds)| *error = odds / total);
        errors[next] -= 1.0;
        losses[row] += total.ln() - odds[next].ln();
    }
}

pub fn output_gradients(hidden: &[f32], errors: &[f32], gradients: &mut [f32], rows: u32) {
    for (byte, gradients) in gradients.chunks_mut(HIDDEN).enumerate() {
        (0..rows as usize)
            .for_each(|row| add_scaled(gradients, &hidden[row * HIDDEN..], errors[row * BYTES + byte]));
    }
}

pub fn embedding_gradients(
    batch: &[u8],
    hidden: &[f32],
    errors: &[f32],
    weights: &[f32],
    gradients: &mut [f32],
) {
    for ((window, hidden), errors) in
        batch.chunks(WINDOW).zip(hidden.chunks(HIDDEN)).zip(errors.chunks(BYTES))
    {
        let mut blame = [0.0; HIDDEN];
        weights
            .chunks(HIDDEN)
            .zip(errors)
            .for_each(|(weights, &error)| add_scaled(&mut blame, weights, error));
        blame.iter_mut().zip(hidden).for_each(|(blame, h)| *blame *= 1.0 - h * h);
        embeddings(window).for_each(|start| add_scaled(&mut gradients[start..], &blame, 1.0));
    }
}

/// Adagrad. It also clears the gradients for the next step.
pub fn update(weights: &mut [f32], gradients: &mut [f32], squares: &mut [f32]) {
    for ((weight, gradient), square) in weights.iter_mut().zip(gradients).zip(squares) {
        *square += *gradient * *gradient;
        *weight -= RATE * std::mem::take(gradient) / (*square + 1.0).sqrt();
    }
}
