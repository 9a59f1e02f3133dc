//! GPT-2's forward and backward passes.
//!
//! The residual stream and the parameters' gradients are always f32. `d_x` is the gradient of the loss by `x`.

use anyaccel::ops::{self, Attention, Strides};
use anyaccel::{Buffer, Device, Result, View, ViewMut};

use crate::kernels::{Kernels, Normed, PACK, Real};
use crate::layout::{Layout, Linear, Slot, TABLES, VECTORS, Values};

/// The most tokens whose logits exist at once.
const LOGIT_ROWS: usize = 8192;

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
    log_sums: Buffer<f32>,
    attended: Buffer<R>,
    middle: Normed<R>,
    hidden: Buffer<R>,
    activated: Buffer<R>,
}

/// Each layer's queries, keys and values of a text. Its length is on the device, so one graph serves every token.
pub struct Cache<R> {
    layers: Vec<Buffer<R>>,
    capacity: usize,
    length: Buffer<u32>,
}

impl<R: Real> Cache<R> {
    pub fn new(model: &Model<R>, tokens: usize) -> Result<Self> {
        let (config, device) = (&model.layout.config, model.exact_vectors.device());
        let capacity = tokens.min(config.n_positions);
        let layers = (0..config.n_layer).map(|_| Buffer::new(capacity * 3 * config.n_embd, device));
        Ok(Self { layers: layers.collect::<Result<_>>()?, capacity, length: Buffer::new(1, device)? })
    }

    /// Says how long the text is, with the tokens that `predict` is given next.
    pub fn set_length(&mut self, length: usize) -> Result<()> {
        self.length.fill(length.min(self.capacity) as u32, None)
    }
}

impl<'a, R: Real> Model<'a, R> {
    pub fn new(layout: &'a Layout, weights: &Values, ranks: usize, device: Device) -> Result<Self> {
        Ok(Self {
            layout,
            kernels: Kernels::new(&layout.config, device)?,
            weights: weights.iter().map(|values| upload(values, ranks, device)).collect::<Result<_>>()?,
            exact_vectors: upload(&weights[VECTORS], ranks, device)?,
        })
    }

    /// The logits of the token after each of the last `count` of one sequence's.
    pub fn predict(&self, ids: View<u32>, count: usize, cache: Option<&mut Cache<R>>) -> Result<Buffer<R>> {
        let last = self.forward(ids, ids.len(), cache, drop)?;
        self.logits(last.output.slice((ids.len() - count) * self.layout.config.n_embd..)?)
    }

    /// Works out the gradients for sequences of `length` tokens, which each count for `share` of the loss. `ids` has
    /// the tokens, and then the one after each.
    ///
    /// The loss is added to `loss`. `finished` is given each bucket as soon as its gradients are queued.
    pub fn backpropagate(
        &self,
        ids: &Buffer<u32>,
        (length, share): (usize, f32),
        gradients: &mut [Buffer<f32>],
        mut loss: ViewMut<f32>,
        mut finished: impl FnMut(usize, &mut Buffer<f32>) -> Result<()>,
    ) -> Result<()> {
        let (kernels, Layout { config, blocks, norms, head, .. }) = (&self.kernels, self.layout);
        let (rows, width, device) = (ids.len() / 2, config.n_embd, ids.device());
        let (inputs, targets) = (ids.slice(..rows)?, ids.slice(rows..)?);

        // Kernels add to these. Products replace the others.
        gradients[VECTORS].fill(0.0, None)?;
        let replaced = if head.bucket == TABLES { head.range().end } else { 0 };
        gradients[TABLES].slice_mut(replaced..)?.fill(0.0, None)?;

        let mut saved = Vec::new();
        let last = self.forward(inputs, length, None, |activations| saved.push(activations))?;
        let mut d = Buffer::new(rows * width, device)?;
        for start in (0..rows).step_by(LOGIT_ROWS) {
            let count = LOGIT_ROWS.min(rows - start);
            let input = last.output.slice(start * width..(start + count) * width)?;
            let mut d_logits = self.logits(input)?;
            kernels.cross_entropy(
                &mut d_logits,
                targets.slice(start..start + count)?,
                (&mut loss).into(),
                share,
            )?;
            let layer = self.head(count).accumulate(start > 0);
            layer.weight_gradients(input, &d_logits, part(gradients, *head)?, None, None)?;
            layer.input_gradient(&d_logits, self.weight(*head)?, d.slice_mut(start * width..)?, None)?;
        }
        if head.bucket != TABLES {
            finished(head.bucket, &mut gradients[head.bucket])?;
        }

        let mut d_residual = Buffer::zeroed(rows * width, device)?;
        let mut norm_backward =
            |normed: &Normed<R>, norm: Slot, d: &mut Buffer<R>, gradients: &mut [Buffer<f32>]| {
                let d_vectors = part(gradients, norm.with_bias_before())?;
                kernels.add_norm_backward(normed, self.affine(norm)?, d, d_vectors, &mut d_residual)
            };
        norm_backward(&last, norms[blocks.len()], &mut d, gradients)?;
        for (layer, (block, saved)) in blocks.iter().zip(saved).enumerate().rev() {
            // The norms give the gradients of the biases before them.
            let (down, mut d_hidden) = (block.down.on(rows), Buffer::new(saved.hidden.len(), device)?);
            down.weight_gradients(&saved.activated, &d, part(gradients, block.down.matrix)?, None, None)?;
            let activation = (config.activation_function.into(), &saved.hidden);
            down.input_gradient_through(
                &d,
                self.weight(block.down.matrix)?,
                activation,
                &mut d_hidden,
                None,
            )?;
            d = self.linear_backward(&block.up, &saved.middle.output, d_hidden, gradients, true)?;
            norm_backward(&saved.middle, block.middle_norm, &mut d, gradients)?;

            d = self.linear_backward(&block.merge, &saved.attended, d, gradients, false)?;
            let (attention, mut d_qkv) =
                (self.attention(layer, rows, length), Buffer::new(saved.qkv.len(), device)?);
            attention.backward(&saved.qkv, &saved.attended, &saved.log_sums, &d, &mut d_qkv, None)?;
            d = self.linear_backward(&block.qkv, &saved.input.output, d_qkv, gradients, true)?;
            finished(block.qkv.matrix.bucket, &mut gradients[block.qkv.matrix.bucket])?;
            norm_backward(&saved.input, norms[layer], &mut d, gradients)?;
        }
        finished(VECTORS, &mut gradients[VECTORS])?;
        kernels.embed_backward(inputs, &d_residual, &mut gradients[TABLES], length)?;
        finished(TABLES, &mut gradients[TABLES])
    }

    /// Runs the blocks on sequences of `length` tokens, and hands each one's activations to `keep`.
    fn forward(
        &self,
        ids: View<u32>,
        length: usize,
        mut cache: Option<&mut Cache<R>>,
        mut keep: impl FnMut(Activations<R>),
    ) -> Result<Normed<R>> {
        let (kernels, Layout { blocks, norms, config, .. }) = (&self.kernels, self.layout);
        let end = cache.as_ref().map(|cache| &cache.length);
        let (of_position, of_token) = kernels.embed(ids, self.weights[TABLES].slice(..)?, length, end)?;
        let mut input = kernels.add_norm(&of_position, &of_token, self.affine(norms[0])?)?;
        for (layer, block) in blocks.iter().enumerate() {
            let qkv = self.linear(&block.qkv, &input.output)?;
            let mut attended = Buffer::new(input.output.len(), ids.device())?;
            let attention = self.attention(layer, ids.len(), length);
            let log_sums = match &mut cache {
                None => attention.forward(&qkv, &mut attended, None)?,
                Some(Cache { layers, capacity, length }) => {
                    kernels.remember(&qkv, length, &mut layers[layer])?;
                    let rows =
                        Strides::tokens_first(*capacity, 3 * config.n_head, config.n_embd / config.n_head);
                    let strides = [0, 1, 2].map(|kind| Strides { start: kind * config.n_embd, ..rows });
                    let attention = attention.keys(*capacity).key_lengths(&*length).strides(strides);
                    attention.forward((&qkv, &layers[layer], &layers[layer]), &mut attended, None)?
                }
            };
            let branch = self.linear(&block.merge, &attended)?;
            let middle = kernels.add_norm(&input.sum, &branch, self.affine(block.middle_norm)?)?;

            let inner = || Buffer::new(ids.len() * block.up.outputs, ids.device());
            let (mut hidden, mut activated) = (inner()?, inner()?);
            let (matrix, bias) = (self.weight(block.up.matrix)?, Some(self.weight(block.up.bias)?));
            // With a cache there is no backward pass.
            let activation =
                (config.activation_function.into(), cache.is_none().then(|| (&mut hidden).into()));
            block.up.on(ids.len()).run_activated(
                &middle.output,
                matrix,
                bias,
                activation,
                &mut activated,
                None,
            )?;
            let branch = self.linear(&block.down, &activated)?;
            let output = kernels.add_norm(&middle.sum, &branch, self.affine(norms[layer + 1])?)?;

            keep(Activations { input, qkv, log_sums, attended, middle, hidden, activated });
            input = output;
        }
        Ok(input)
    }

    fn head(&self, rows: usize) -> ops::Linear {
        ops::Linear::new(rows, self.layout.config.n_embd, self.layout.config.padded_vocabulary())
            .transpose_weights()
    }

    fn logits(&self, input: View<R>) -> Result<Buffer<R>> {
        let rows = input.len() / self.layout.config.n_embd;
        let mut logits = Buffer::new(rows * self.layout.config.padded_vocabulary(), input.device())?;
        self.head(rows).run(input, self.weight(self.layout.head)?, None, &mut logits, None)?;
        Ok(logits)
    }

    fn linear(&self, layer: &Linear, input: &Buffer<R>) -> Result<Buffer<R>> {
        let rows = input.len() / layer.inputs;
        let mut output = Buffer::new(rows * layer.outputs, input.device())?;
        layer.on(rows).run(
            input,
            self.weight(layer.matrix)?,
            Some(self.weight(layer.bias)?),
            &mut output,
            None,
        )?;
        Ok(output)
    }

    /// Writes the layer's gradients, and gives its input's.
    fn linear_backward(
        &self,
        layer: &Linear,
        input: &Buffer<R>,
        d_output: Buffer<R>,
        gradients: &mut [Buffer<f32>],
        with_bias: bool,
    ) -> Result<Buffer<R>> {
        let (products, mut d_input) =
            (layer.on(input.len() / layer.inputs), Buffer::new(input.len(), input.device())?);
        let (earlier, own) = gradients.split_at_mut(layer.matrix.bucket);
        let d_bias = with_bias.then(|| part(earlier, layer.bias)).transpose()?;
        products.weight_gradients(input, &d_output, own[0].slice_mut(layer.matrix.range())?, d_bias, None)?;
        products.input_gradient(&d_output, self.weight(layer.matrix)?, &mut d_input, None)?;
        Ok(d_input)
    }

    fn attention(&self, layer: usize, rows: usize, length: usize) -> Attention<'static> {
        let config = &self.layout.config;
        let attention = Attention::new(rows / length, length, config.n_head, config.n_embd / config.n_head);
        attention.causal(true).scale(config.score_scale(layer))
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
