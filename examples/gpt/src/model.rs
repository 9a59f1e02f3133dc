//! GPT-2's weights and its forward pass. The residual stream is always f32.

use std::convert::identity;
use std::ops::Range;
use std::rc::Rc;

use anyaccel::ops::{self, Attention, Strides};
use anyaccel::{Buffer, Device, Result, View, ViewMut};

use crate::kernels::{Kernels, Normed, Real};
use crate::layout::{Layout, Linear, Slot, Values, upload};

pub struct Model<'a, R> {
    pub layout: &'a Layout,
    pub kernels: Kernels<R>,
    /// Padded to the end of the last bucket.
    pub weights: Buffer<R>,
    /// The first bucket again, for the norms. In bf16 a gain near 1 would not move in dozens of steps.
    pub exact_vectors: Buffer<f32>,
    pub ranks: usize,
    /// What the forward pass leaves to the optimizer.
    pub spare_processors: usize,
}

/// What the backward pass of a group of blocks needs of their forward pass.
pub struct Group<R> {
    pub layers: Range<usize>,
    pub inputs: Stack<R>,
    pub others: Vec<Activations<R>>,
}

pub struct Activations<R> {
    pub first: Normed,
    pub qkv: Buffer<R>,
    pub log_sums: Buffer<f32>,
    pub middle: Normed,
    pub hidden: Buffer<R>,
}

/// A matrix for each of the four linear layers of each block of a group. Those of one kind lie together.
pub struct Stack<R> {
    buffer: Buffer<R>,
    blocks: usize,
    lens: [usize; 4],
}

impl<R: Real> Stack<R> {
    pub fn new(blocks: usize, lens: [usize; 4], device: Device) -> Result<Self> {
        Ok(Self { buffer: Buffer::new(blocks * lens.iter().sum::<usize>(), device)?, blocks, lens })
    }

    pub fn of(&mut self, blocks: Range<usize>) -> Result<[ViewMut<'_, R>; 4]> {
        let range = |kind: usize| {
            let start = self.blocks * self.lens[..kind].iter().sum::<usize>();
            start + blocks.start * self.lens[kind]..start + blocks.end * self.lens[kind]
        };
        self.buffer.slices_mut(std::array::from_fn(range))
    }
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
        let buckets = layout.buckets(ranks);
        Ok(Self {
            layout,
            kernels: Kernels::new(&layout.config, device)?,
            weights: upload(weights, 0..buckets[buckets.len() - 1].end, R::round, device)?,
            exact_vectors: upload(weights, buckets[0].clone(), identity, device)?,
            ranks,
            spare_processors: 0,
        })
    }

    /// The logits of the token after each of the last `count` of one sequence's.
    pub fn predict(&self, ids: View<u32>, count: usize, cache: Option<&mut Cache<R>>) -> Result<Buffer<R>> {
        let (_, output) = self.forward(ids, ids.len(), cache, 1, drop)?;
        self.logits(output.slice((ids.len() - count) * self.layout.config.n_embd..)?)
    }

    /// Runs the blocks on sequences of `length` tokens, and hands each group's activations to `keep`. Gives the last
    /// norm and its output.
    pub fn forward(
        &self,
        ids: View<u32>,
        length: usize,
        mut cache: Option<&mut Cache<R>>,
        group_size: usize,
        mut keep: impl FnMut(Group<R>),
    ) -> Result<(Normed, Buffer<R>)> {
        let (kernels, Layout { blocks, tables, last_norm, config, .. }) = (&self.kernels, self.layout);
        let (rows, device, end) = (ids.len(), ids.device(), cache.as_ref().map(|cache| &cache.length));
        let (of_position, mut branch) = kernels.embed(ids, self.weight(*tables)?, length, end)?;
        let mut residual = Rc::new(of_position);
        let mut add_norm = |branch: &Buffer<R>, norm: Slot, output: ViewMut<R>| {
            let normed = kernels.add_norm(&residual, branch, (&self.exact_vectors, norm), output);
            normed.inspect(|normed| residual = Rc::clone(&normed.sum))
        };
        for start in (0..blocks.len()).step_by(group_size) {
            let (layers, mut others) = (start..blocks.len().min(start + group_size), Vec::new());
            let mut inputs =
                Stack::new(layers.len(), blocks[0].linears().map(|layer| rows * layer.inputs), device)?;
            for (nth, layer) in layers.clone().enumerate() {
                let [mut input, mut attended, mut normed, mut activated] = inputs.of(nth..nth + 1)?;
                let (block, attention) = (&blocks[layer], self.attention(layer, rows, length));
                let first = add_norm(&branch, block.first_norm, (&mut input).into())?;
                let qkv = self.linear(&block.qkv, (&input).into())?;
                let log_sums = match &mut cache {
                    None => attention.forward(&qkv, &mut attended, None)?,
                    Some(Cache { layers, capacity, length }) => {
                        kernels.remember(&qkv, length, &mut layers[layer])?;
                        let (heads, width) = (config.n_head, config.n_embd);
                        let rows = Strides::tokens_first(*capacity, 3 * heads, width / heads);
                        let strides = [0, 1, 2].map(|kind| Strides { start: kind * width, ..rows });
                        let attention = attention.keys(*capacity).key_lengths(&*length).strides(strides);
                        attention.forward((&qkv, &layers[layer], &layers[layer]), &mut attended, None)?
                    }
                };
                branch = self.linear(&block.merge, (&attended).into())?;
                let middle = add_norm(&branch, block.middle_norm, (&mut normed).into())?;

                let mut hidden = Buffer::new(activated.len(), device)?;
                let (matrix, bias) = (self.weight(block.up.matrix)?, Some(self.weight(block.up.bias)?));
                // With a cache there is no backward pass.
                let activation =
                    (config.activation_function.into(), cache.is_none().then(|| (&mut hidden).into()));
                let up = block.up.on(rows).spare_processors(self.spare_processors);
                up.run_activated(&normed, matrix, bias, activation, &mut activated, None)?;
                branch = self.linear(&block.down, (&activated).into())?;
                others.push(Activations { first, qkv, log_sums, middle, hidden });
            }
            keep(Group { layers, inputs, others });
        }
        let mut output = Buffer::new(branch.len(), device)?;
        Ok((add_norm(&branch, *last_norm, (&mut output).into())?, output))
    }

    pub fn head(&self, rows: usize) -> ops::Linear {
        ops::Linear::new(rows, self.layout.config.n_embd, self.layout.config.padded_vocabulary())
            .transpose_weights()
    }

    pub fn logits(&self, input: View<R>) -> Result<Buffer<R>> {
        let rows = input.len() / self.layout.config.n_embd;
        let mut logits = Buffer::new(rows * self.layout.config.padded_vocabulary(), input.device())?;
        self.head(rows).run(input, self.weight(self.layout.head)?, None, &mut logits, None)?;
        Ok(logits)
    }

    fn linear(&self, layer: &Linear, input: View<R>) -> Result<Buffer<R>> {
        let rows = input.len() / layer.inputs;
        let (matrix, bias) = (self.weight(layer.matrix)?, Some(self.weight(layer.bias)?));
        let mut output = Buffer::new(rows * layer.outputs, input.device())?;
        let layer = layer.on(rows).spare_processors(self.spare_processors);
        layer.run(input, matrix, bias, &mut output, None).map(|()| output)
    }

    pub fn attention(&self, layer: usize, rows: usize, length: usize) -> Attention<'static> {
        let config = &self.layout.config;
        let attention = Attention::new(rows / length, length, config.n_head, config.n_embd / config.n_head);
        attention.causal(true).scale(config.score_scale(layer))
    }

    pub fn weight(&self, slot: Slot) -> Result<View<'_, R>> {
        self.weights.slice(slot.range())
    }
}
