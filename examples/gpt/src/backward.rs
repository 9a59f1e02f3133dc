//! GPT-2's backward pass. `d_x` is the gradient of the loss by `x`; those of the parameters are always f32.

use anyaccel::{Buffer, Result, ViewMut};

use crate::kernels::{NormSums, Normed, Real};
use crate::layout::{Layout, Linear};
use crate::model::{Group, Model, Stack};

/// The most tokens whose logits exist at once.
const LOGIT_ROWS: usize = 8192;
/// The rows that fill a GPU. With fewer, the weights' gradients are found for a group of blocks at once.
const GROUP_ROWS: usize = 16_384;

/// The tokens in a sequence, and the share of the loss that each token counts for.
pub type Batch = (usize, f32);

/// Works out the gradients. `ids` has this rank's tokens, and then the one after each.
///
/// `totals` are cleared, and the first gets the loss. Now and then `finished` is told the place from which on all gradients are queued.
pub fn backpropagate<R: Real>(
    model: &Model<R>,
    ids: &Buffer<u32>,
    (length, share): Batch,
    gradients: &mut Buffer<f32>,
    totals: &mut Buffer<f32>,
    mut finished: impl FnMut(usize, &mut Buffer<f32>) -> Result<()>,
) -> Result<()> {
    let (kernels, Layout { config, blocks, tables, head, .. }) = (&model.kernels, model.layout);
    let (rows, width, device) = (ids.len() / 2, config.n_embd, ids.device());
    let (inputs, targets) = (ids.slice(..rows)?, ids.slice(rows..)?);

    // Ranks need each block's gradients early, to exchange them.
    let group_size = if model.ranks > 1 { 1 } else { (GROUP_ROWS / rows).max(1) };
    let mut groups = Vec::new();
    let (mut norm, output) = model.forward(inputs, length, None, group_size, |group| groups.push(group))?;

    // Clear what kernels add to; products replace the rest. This comes late, since it waits for the last update.
    totals.fill(0.0, None)?;
    let replaced = if head.start == tables.start { head.end } else { tables.start };
    for added_or_padding in [0..tables.start, replaced..tables.end, model.layout.len()..gradients.len()] {
        gradients.slice_mut(added_or_padding)?.fill(0.0, None)?;
    }

    let mut d = Buffer::new(rows * width, device)?;
    for start in (0..rows).step_by(LOGIT_ROWS) {
        let end = rows.min(start + LOGIT_ROWS);
        let input = output.slice(start * width..end * width)?;
        let mut d_logits = model.logits(input)?;
        kernels.cross_entropy(&mut d_logits, targets.slice(start..end)?, totals.slice_mut(..1)?, share)?;
        let layer = model.head(end - start).accumulate(start > 0);
        layer.weight_gradients(input, &d_logits, gradients.slice_mut(head.range())?, None, None)?;
        layer.input_gradient(&d_logits, model.weight(*head)?, d.slice_mut(start * width..)?, None)?;
    }

    let mut pass = Pass { model, rows, length, d, d_residual: Buffer::zeroed(rows * width, device)? };
    for group in groups.into_iter().rev() {
        finished(blocks[group.layers.end - 1].down.matrix.end, gradients)?;
        norm = pass.group(norm, group, gradients)?;
    }
    finished(tables.end, gradients)?;

    // No layer needs the first norm's branch, which is the embedding of the tokens.
    let (mut sums, mut unused) = (kernels.norm_sums(rows, 1)?, output);
    pass.norm(&norm, (&mut unused).into(), (&mut sums, 0))?;
    kernels.add_norm_sums(&sums, gradients.slice_mut(norm.affine.range())?)?;
    kernels.embed_backward(inputs, &pass.d_residual, gradients.slice_mut(tables.range())?, length)?;
    finished(0, gradients)
}

struct Pass<'a, R> {
    model: &'a Model<'a, R>,
    rows: usize,
    length: usize,
    /// The gradient of the input of the last linear layer that was passed.
    d: Buffer<R>,
    d_residual: Buffer<f32>,
}

impl<R: Real> Pass<'_, R> {
    /// Goes from the output of the `norm` after a group to that of its first norm, which it gives.
    fn group(&mut self, mut norm: Normed, group: Group<R>, gradients: &mut Buffer<f32>) -> Result<Normed> {
        let (Group { layers, mut inputs, others }, model, rows) = (group, self.model, self.rows);
        let (Layout { config, blocks, tables, .. }, count) = (model.layout, layers.len());
        let first = &blocks[layers.start];
        let mut d_outputs = Stack::new(count, first.linears().map(|of| rows * of.outputs), self.d.device())?;
        let mut sums = model.kernels.norm_sums(rows, 2 * count)?;
        for (nth, saved) in others.into_iter().enumerate().rev() {
            let (block, [_, attended, ..]) = (&blocks[layers.start + nth], inputs.of(nth..nth + 1)?);
            let [mut d_qkv, mut d_merged, mut d_hidden, mut d_down] = d_outputs.of(nth..nth + 1)?;
            self.norm(&norm, (&mut d_down).into(), (&mut sums, 2 * nth + 1))?;
            let activation = (config.activation_function.into(), &saved.hidden);
            let down = model.weight(block.down.matrix)?;
            block.down.on(rows).input_gradient_through(&d_down, down, activation, &mut d_hidden, None)?;
            self.linear(&block.up, d_hidden)?;

            self.norm(&saved.middle, (&mut d_merged).into(), (&mut sums, 2 * nth))?;
            self.linear(&block.merge, d_merged)?;
            let attention = model.attention(layers.start + nth, rows, self.length);
            attention.backward(
                &saved.qkv,
                &attended,
                &saved.log_sums,
                &self.d,
                d_qkv.slice_mut(..)?,
                None,
            )?;
            self.linear(&block.qkv, d_qkv)?;
            norm = saved.first;
        }

        let of_norms = first.merge.bias.start..blocks[layers.end - 1].down.bias.end + 2 * config.n_embd;
        model.kernels.add_norm_sums(&sums, gradients.slice_mut(of_norms.clone())?)?;
        let strides =
            [first.down.matrix.end - first.qkv.matrix.start, first.up.bias.end - first.qkv.bias.start];
        let (inputs, d_outputs) = (inputs.of(0..count)?, d_outputs.of(0..count)?);
        for ((layer, input), d_output) in first.linears().into_iter().zip(&inputs).zip(&d_outputs) {
            let ranges = [layer.bias.start..tables.start, layer.matrix.start..gradients.len()];
            let [d_bias, d_matrix] = gradients.slices_mut(ranges)?;
            let d_bias = (!of_norms.contains(&layer.bias.start)).then_some(d_bias);
            layer.on(rows).stack(count, strides).weight_gradients(input, d_output, d_matrix, d_bias, None)?;
        }
        Ok(norm)
    }

    fn linear(&mut self, layer: &Linear, d_output: ViewMut<R>) -> Result<()> {
        layer.on(self.rows).input_gradient(&d_output, self.model.weight(layer.matrix)?, &mut self.d, None)
    }

    fn norm(&mut self, normed: &Normed, d_branch: ViewMut<R>, sums: (&mut NormSums, usize)) -> Result<()> {
        let Model { kernels, exact_vectors, .. } = self.model;
        kernels.add_norm_backward(normed, exact_vectors, &self.d, d_branch, &mut self.d_residual, sums)
    }
}
