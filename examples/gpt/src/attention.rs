//! Causal attention, as batched products around one softmax.
//!
//! Rows are ordered by position and then by sequence, and each head's query, key and value lie together. So every
//! head of every sequence is one batch of a product, read where it lies. The scores are cut into bands, which
//! skips most of the half that the mask would throw away.

use std::ops::Range;

use anyaccel::{Buffer, MatMul, Result};

use crate::config::Config;
use crate::kernels::{BAND, Kernels, PACK, Real};

/// One matrix for each head of each sequence, within a buffer.
#[derive(Clone, Copy)]
struct Heads {
    start: usize,
    row_stride: usize,
    head_stride: usize,
}

impl Heads {
    /// The part of each from this row and column on.
    fn from(self, row: usize, column: usize) -> Self {
        Self { start: self.start + row * self.row_stride + column, ..self }
    }
}

type Input<'a, R> = (&'a Buffer<R>, Heads);
type Output<'a, R> = (&'a mut Buffer<R>, Heads);

pub struct Attention<'a, R> {
    kernels: &'a Kernels<R>,
    /// The heads of all sequences.
    count: usize,
    length: usize,
    head_width: usize,
    scale: f64,
    qkv: [Heads; 3],
    scores: Heads,
    output: Heads,
}

impl<'a, R: Real> Attention<'a, R> {
    pub fn new(kernels: &'a Kernels<R>, config: &Config, layer: usize, batch: usize, length: usize) -> Self {
        let (count, head_width) = (batch * config.n_head, config.n_embd / config.n_head);
        let side_by_side = |start, head_stride| Heads { start, row_stride: count * head_stride, head_stride };
        let row_stride = length.next_multiple_of(PACK);
        Self {
            kernels,
            count,
            length,
            head_width,
            scale: config.score_scale(layer),
            qkv: [0, 1, 2].map(|kind| side_by_side(kind * head_width, 3 * head_width)),
            scores: Heads { start: 0, row_stride, head_stride: length * row_stride },
            output: side_by_side(0, head_width),
        }
    }

    /// Gives the probabilities, which `backward` needs, and the output.
    pub fn forward(&self, qkv: &Buffer<R>) -> Result<(Buffer<R>, Buffer<R>)> {
        let [query, key, value] = self.qkv;
        let mut scores = self.compare((qkv, query), (qkv, key), self.scale)?;
        self.kernels.softmax(&mut scores, self.length, self.scores.row_stride)?;
        let mut output = Buffer::new(qkv.len() / 3, qkv.device())?;
        self.mix_earlier(&scores, (qkv, value), (&mut output, self.output), 1.0)?;
        Ok((scores, output))
    }

    /// Gives the gradient of `qkv`.
    pub fn backward(
        &self,
        qkv: &Buffer<R>,
        probabilities: &Buffer<R>,
        d_output: &Buffer<R>,
    ) -> Result<Buffer<R>> {
        let [query, key, value] = self.qkv;
        let mut d_qkv = Buffer::new(qkv.len(), qkv.device())?;
        self.mix_later(probabilities, (d_output, self.output), (&mut d_qkv, value), 1.0)?;
        let mut d_scores = self.compare((d_output, self.output), (qkv, value), 1.0)?;
        self.kernels.softmax_backward(probabilities, &mut d_scores, self.length, self.scores.row_stride)?;
        self.mix_earlier(&d_scores, (qkv, key), (&mut d_qkv, query), self.scale)?;
        self.mix_later(&d_scores, (qkv, query), (&mut d_qkv, key), self.scale)?;
        Ok(d_qkv)
    }

    /// `a · bᵀ`, for each row of `a` and the rows of `b` up to the end of its band.
    fn compare(&self, a: Input<R>, b: Input<R>, scale: f64) -> Result<Buffer<R>> {
        let mut scores = Buffer::new(self.count * self.scores.head_stride, a.0.device())?;
        for band in self.bands() {
            let product = MatMul::new(band.len(), band.end, self.head_width).transpose_b().alpha(scale);
            self.run(
                product,
                (a.0, a.1.from(band.start, 0)),
                b,
                (&mut scores, self.scores.from(band.start, 0)),
            )?;
        }
        Ok(scores)
    }

    /// `c = scores · b`, in which each row is a sum over the positions up to its own.
    fn mix_earlier(&self, scores: &Buffer<R>, b: Input<R>, c: Output<R>, scale: f64) -> Result<()> {
        self.bands().try_for_each(|band| {
            let product = MatMul::new(band.len(), self.head_width, band.end).alpha(scale);
            self.run(product, (scores, self.scores.from(band.start, 0)), b, (c.0, c.1.from(band.start, 0)))
        })
    }

    /// `c = scoresᵀ · b`, in which each row is a sum over the positions from its own on.
    fn mix_later(&self, scores: &Buffer<R>, b: Input<R>, c: Output<R>, scale: f64) -> Result<()> {
        self.bands().try_for_each(|Range { start, end }| {
            let product =
                MatMul::new(end - start, self.head_width, self.length - start).transpose_a().alpha(scale);
            let a = (scores, self.scores.from(start, start));
            self.run(product, a, (b.0, b.1.from(start, 0)), (c.0, c.1.from(start, 0)))
        })
    }

    fn bands(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.length).step_by(BAND).map(|start| start..self.length.min(start + BAND))
    }

    fn run(&self, product: MatMul, a: Input<R>, b: Input<R>, c: Output<R>) -> Result<()> {
        let all = [a.1, b.1, c.1];
        product
            .leading_dimensions(all.map(|heads| heads.row_stride))
            .batches(self.count, all.map(|heads| heads.head_stride))
            .run(a.0.slice(a.1.start..)?, b.0.slice(b.1.start..)?, c.0.slice_mut(c.1.start..)?, None)
    }
}
