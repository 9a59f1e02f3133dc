//! GPT-2's forward and backward passes.
//!
//! Tokens come in order of position, and within one position in order of sequence. The residual stream and the
//! parameters' gradients are always f32. `d_x` is the gradient of the loss by `x`.

use anyaccel::{Buffer, Device, MatMul, Result, View, ViewMut};

use crate::attention::Attention;
use crate::kernels::{Kernels, Normed, PACK, Real};
use crate::layout::{Layout, Linear, Slot, TABLES, VECTORS, Values};

pub struct Model<'a, R> {
    pub layout: &'a Layout,
    pub kernels: Kernels<R>,
    /// By bucket, each padded so that every rank's shard of it is whole packs.
    pub weights: Vec<Buffer<R>>,
    /// The first bucket again, for the norms. In bf16 a gain near 1 would not move in dozens of steps.
    pub exact_vectors: Buffer<f32>,
}

/// What a block's backward pass needs of its forward pass.
struct Activations<R> {
    input: Normed<R>,
    qkv: Buffer<R>,
    probabilities: Buffer<R>,
    attended: Buffer<R>,
    middle: Normed<R>,
    hidden: Buffer<R>,
    activated: Buffer<R>,
}

impl<'a, R: Real> Model<'a, R> {
    /// Uploads a model for sequences of up to `context` tokens.
    pub fn new(
        layout: &'a Layout,
        weights: &Values,
        context: usize,
        ranks: usize,
        device: Device,
    ) -> Result<Self> {
        Ok(Self {
            layout,
            kernels: Kernels::new(&layout.config, context, device)?,
            weights: weights.iter().map(|values| upload(values, ranks, device)).collect::<Result<_>>()?,
            exact_vectors: upload(&weights[VECTORS], ranks, device)?,
        })
    }

    /// The logits of the token after each of the last `count` of one sequence's.
    pub fn predict(&self, ids: View<u32>, count: usize) -> Result<Buffer<R>> {
        let last = self.forward(ids, 1, drop)?;
        self.logits(last.output.slice((ids.len() - count) * self.layout.config.n_embd..)?)
    }

    /// Works out the gradients for `batch` sequences, whose tokens each count for `share` of the loss.
    ///
    /// The loss is added to `totals`. `finished` is given each bucket as soon as its gradients are queued.
    pub fn backpropagate(
        &self,
        ids: &Buffer<u32>,
        (batch, share): (usize, f32),
        gradients: &mut [Buffer<f32>],
        totals: &mut Buffer<f64>,
        finished: impl Fn(usize, &mut Buffer<f32>) -> Result<()>,
    ) -> Result<()> {
        let Layout { config, blocks, norms, head, .. } = self.layout;
        let (inputs, targets) = (ids.slice(..ids.len() - batch)?, ids.slice(batch..)?);
        let (rows, width, vocabulary) = (inputs.len(), config.n_embd, config.padded_vocabulary());

        let mut saved = Vec::new();
        let last = self.forward(inputs, batch, |activations| saved.push(activations))?;
        let mut d_logits = self.logits(last.output.slice(..)?)?;
        self.kernels.cross_entropy(&mut d_logits, targets, totals, share)?;

        // Kernels add to these. Products replace the others.
        gradients[VECTORS].fill(0.0, None)?;
        gradients[TABLES].fill(0.0, None)?;
        let mut d = Buffer::new(rows * width, ids.device())?;
        MatMul::new(rows, width, vocabulary).run(&d_logits, self.weight(*head)?, &mut d, None)?;
        MatMul::new(vocabulary, width, rows).transpose_a().run(
            &d_logits,
            &last.output,
            part(gradients, *head)?,
            None,
        )?;
        drop(d_logits);
        if head.bucket != TABLES {
            finished(head.bucket, &mut gradients[head.bucket])?;
        }

        let mut d_residual = Buffer::zeroed(rows * width, ids.device())?;
        let mut norm_backward =
            |normed: &Normed<R>, norm, d: &mut Buffer<R>, gradients: &mut [Buffer<f32>]| {
                self.kernels.add_norm_backward(
                    normed,
                    self.affine(norm)?,
                    d,
                    part(gradients, norm)?,
                    &mut d_residual,
                )
            };
        norm_backward(&last, norms[blocks.len()], &mut d, gradients)?;
        for (layer, (block, saved)) in blocks.iter().zip(saved).enumerate().rev() {
            d = self.linear_backward(&block.down, &saved.activated, &d, gradients)?;
            self.kernels.activate_backward(&saved.hidden, &mut d)?;
            d = self.linear_backward(&block.up, &saved.middle.output, &d, gradients)?;
            norm_backward(&saved.middle, block.middle_norm, &mut d, gradients)?;

            d = self.linear_backward(&block.merge, &saved.attended, &d, gradients)?;
            d = self.attention(layer, inputs, batch).backward(&saved.qkv, &saved.probabilities, &d)?;
            d = self.linear_backward(&block.qkv, &saved.input.output, &d, gradients)?;
            finished(block.qkv.matrix.bucket, &mut gradients[block.qkv.matrix.bucket])?;
            norm_backward(&saved.input, norms[layer], &mut d, gradients)?;
        }
        finished(VECTORS, &mut gradients[VECTORS])?;
        self.kernels.embed_backward(inputs, &d_residual, gradients[TABLES].slice_mut(..)?, batch)?;
        finished(TABLES, &mut gradients[TABLES])
    }

    /// Runs the blocks, and hands each one's activations to `keep`.
    fn forward(
        &self,
        ids: View<u32>,
        batch: usize,
        mut keep: impl FnMut(Activations<R>),
    ) -> Result<Normed<R>> {
        let (kernels, Layout { blocks, norms, .. }) = (&self.kernels, self.layout);
        let (of_position, of_token) = kernels.embed(ids, self.weights[TABLES].slice(..)?, batch)?;
        let mut input = kernels.add_norm(&of_position, &of_token, self.affine(norms[0])?)?;
        for (layer, block) in blocks.iter().enumerate() {
            let qkv = self.linear(&block.qkv, &input.output)?;
            let (probabilities, attended) = self.attention(layer, ids, batch).forward(&qkv)?;
            let branch = self.linear(&block.merge, &attended)?;
            let middle = kernels.add_norm(&input.sum, &branch, self.affine(block.middle_norm)?)?;

            let hidden = self.linear(&block.up, &middle.output)?;
            let activated = kernels.activate(&hidden)?;
            let branch = self.linear(&block.down, &activated)?;
            let output = kernels.add_norm(&middle.sum, &branch, self.affine(norms[layer + 1])?)?;

            keep(Activations { input, qkv, probabilities, attended, middle, hidden, activated });
            input = output;
        }
        Ok(input)
    }

    fn logits(&self, input: View<R>) -> Result<Buffer<R>> {
        let (width, vocabulary) = (self.layout.config.n_embd, self.layout.config.padded_vocabulary());
        let rows = input.len() / width;
        let mut logits = Buffer::new(rows * vocabulary, input.device())?;
        MatMul::new(rows, vocabulary, width).transpose_b().run(
            input,
            self.weight(self.layout.head)?,
            &mut logits,
            None,
        )?;
        Ok(logits)
    }

    fn linear(
        &self,
        &Linear { matrix, bias, inputs, outputs }: &Linear,
        input: &Buffer<R>,
    ) -> Result<Buffer<R>> {
        let rows = input.len() / inputs;
        let (matrix, bias, mut output) =
            (self.weight(matrix)?, self.weight(bias)?, Buffer::new(rows * outputs, input.device())?);
        MatMul::new(rows, outputs, inputs).run_with_bias(input, matrix, bias, &mut output, None)?;
        Ok(output)
    }

    /// Writes the layer's gradients, and gives its input's.
    fn linear_backward(
        &self,
        &Linear { matrix, bias, inputs, outputs }: &Linear,
        input: &Buffer<R>,
        d_output: &Buffer<R>,
        gradients: &mut [Buffer<f32>],
    ) -> Result<Buffer<R>> {
        let rows = input.len() / inputs;
        let mut d_input = Buffer::new(input.len(), input.device())?;
        self.kernels.bias_backward(d_output, part(gradients, bias)?)?;
        MatMul::new(inputs, outputs, rows).transpose_a().run(
            input,
            d_output,
            part(gradients, matrix)?,
            None,
        )?;
        MatMul::new(rows, inputs, outputs).transpose_b().run(
            d_output,
            self.weight(matrix)?,
            &mut d_input,
            None,
        )?;
        Ok(d_input)
    }

    fn attention(&self, layer: usize, ids: View<u32>, batch: usize) -> Attention<'_, R> {
        Attention::new(&self.kernels, &self.layout.config, layer, batch, ids.len() / batch)
    }

    fn weight(&self, slot: Slot) -> Result<View<'_, R>> {
        self.weights[slot.bucket].slice(slot.range())
    }

    fn affine(&self, norm: Slot) -> Result<View<'_, f32>> {
        self.exact_vectors.slice(norm.range())
    }
}

fn upload<R: Real>(values: &[f32], ranks: usize, device: Device) -> Result<Buffer<R>> {
    let mut rounded: Vec<R> = values.iter().map(|&value| R::round(value)).collect();
    rounded.resize(values.len().next_multiple_of(ranks * PACK), R::zeroed());
    Buffer::from_slice(&rounded, device)
}

fn part(gradients: &mut [Buffer<f32>], slot: Slot) -> Result<ViewMut<'_, f32>> {
    gradients[slot.bucket].slice_mut(slot.range())
}
