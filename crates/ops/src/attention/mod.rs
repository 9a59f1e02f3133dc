//! Scaled dot-product attention.
//!
//! A call is checked into a [`Problem`], and then takes one of four ways. `decode` serves a few queries. On NVIDIA,
//! `cudnn` serves long sequences, and `fused` short ones and those that cuDNN leaves. `tiles` serves everything else.
//! `padding` keeps what lies past a length out of `cudnn` and `tiles`.

mod cudnn;
mod decode;
mod fused;
mod layout;
mod padding;
mod problem;
mod tiles;

use anyaccel_core::{Buffer, Result, Stream, View, ViewMut};
pub use layout::{Qkv, Strides};
use problem::Problem;

use crate::Float;

/// `softmax(scale · Q Kᵀ) V` for each head of each sequence, in memory that is linear in the length.
///
/// It only describes the work, so it costs nothing to make, and runs on any device that has kernels and products.
///
/// ```no_run
/// use anyaccel::ops::Attention;
/// use anyaccel::{Buffer, Requirements, bf16};
///
/// let device = anyaccel::select_device(None, Requirements::KERNELS | Requirements::MATMUL)?;
/// let (batch, tokens, heads, size) = (2, 100, 4, 64);
/// let qkv = Buffer::<bf16>::zeroed(batch * tokens * 3 * heads * size, device)?;
/// let mut output = Buffer::new(batch * tokens * heads * size, device)?;
/// Attention::new(batch, tokens, heads, size).causal(true).forward(&qkv, &mut output, None)?;
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Debug, Clone, Copy)]
#[must_use = "it computes nothing until it is run"]
pub struct Attention<'a> {
    batch: usize,
    queries: usize,
    keys: usize,
    heads: usize,
    key_heads: usize,
    size: usize,
    is_causal: bool,
    scale: Option<f32>,
    strides: Option<[Strides; 3]>,
    output_strides: Option<Strides>,
    query_lengths: Option<View<'a, u32>>,
    key_lengths: Option<View<'a, u32>>,
}

impl<'a> Attention<'a> {
    /// `batch` sequences of `tokens` queries and as many keys, each with `heads` heads of `size` elements.
    pub const fn new(batch: usize, tokens: usize, heads: usize, size: usize) -> Self {
        Self {
            batch,
            queries: tokens,
            keys: tokens,
            heads,
            key_heads: heads,
            size,
            is_causal: false,
            scale: None,
            strides: None,
            output_strides: None,
            query_lengths: None,
            key_lengths: None,
        }
    }

    /// The keys and values in a sequence, where that is not the number of queries. For a cache, this is its capacity.
    pub const fn keys(self, keys: usize) -> Self {
        Self { keys, ..self }
    }

    /// Groups the queries: keys and values have only this many heads, and each serves as many neighbouring query heads.
    pub const fn key_heads(self, key_heads: usize) -> Self {
        Self { key_heads, ..self }
    }

    /// Hides later keys. A sequence's last query sees all of its keys, and each query before that sees one fewer.
    pub const fn causal(self, is_causal: bool) -> Self {
        Self { is_causal, ..self }
    }

    /// The factor of the scores, by default `1 / √size`.
    pub const fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Where the queries, keys and values lie in their buffers, and so their gradients. [`Qkv`] has the default.
    pub const fn strides(self, strides: [Strides; 3]) -> Self {
        Self { strides: Some(strides), ..self }
    }

    /// Where the output and its gradient lie, by default as `[batch, queries, heads, size]`.
    pub const fn output_strides(self, strides: Strides) -> Self {
        Self { output_strides: Some(strides), ..self }
    }

    /// How many of each sequence's queries count. The rest are padding: they may hold anything, and their outputs and
    /// gradients are zero.
    ///
    /// The device reads the lengths when the work runs, so they can change between the replays of a graph. One that is
    /// too large counts as the whole sequence.
    pub fn query_lengths(self, lengths: impl Into<View<'a, u32>>) -> Self {
        Self { query_lengths: Some(lengths.into()), ..self }
    }

    /// As [`query_lengths`](Self::query_lengths), for the keys and values. A query that sees no key counts as padding.
    pub fn key_lengths(self, lengths: impl Into<View<'a, u32>>) -> Self {
        Self { key_lengths: Some(lengths.into()), ..self }
    }

    /// Queues it on `stream`, or with `None` on the device's current stream.
    ///
    /// It gives what [`backward`](Self::backward) needs: the logarithm of each softmax's denominator, as
    /// `[batch, heads, queries]`, with 0 for padding. A buffer may be longer than its heads need. One that is shorter,
    /// or of another device, is an error that changes nothing.
    pub fn forward<'i, 'o, 's, T: Float>(
        self,
        qkv: impl Into<Qkv<View<'i, T>>>,
        output: impl Into<ViewMut<'o, T>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<Buffer<f32>> {
        let (qkv, mut output) = (qkv.into(), output.into());
        let problem = Problem::new(self, &qkv, (&output).into(), stream.into())?;
        problem.check_output_is_apart()?;

        let mut log_sums = Buffer::new(problem.shape.query_rows(), &problem.stream)?;
        if log_sums.is_empty() {
            return Ok(log_sums);
        }
        let qkv = qkv.each();
        if decode::suits(&problem.shape) {
            decode::forward(&problem, qkv, output, &mut log_sums)?;
            return Ok(log_sums);
        }
        let mut ways = [cudnn::forward, fused::forward];
        if fused::beats_cudnn_forward(&problem.shape) {
            ways.reverse();
        }
        for way in ways {
            if way(&problem, qkv, &mut output, &mut log_sums)? {
                return Ok(log_sums);
            }
        }
        tiles::forward(&problem, qkv, output, &mut log_sums)?;
        Ok(log_sums)
    }

    /// Queues the gradients of the queries, keys and values, from those of the output.
    ///
    /// `output` and `log_sums` are what [`forward`](Self::forward) gave. The gradients replace what `qkv_gradient` held,
    /// and lie there as the inputs do in `qkv`.
    pub fn backward<'i, 'o, 'l, 'd, 'g, 's, T: Float>(
        self,
        qkv: impl Into<Qkv<View<'i, T>>>,
        output: impl Into<View<'o, T>>,
        log_sums: impl Into<View<'l, f32>>,
        output_gradient: impl Into<View<'d, T>>,
        qkv_gradient: impl Into<Qkv<ViewMut<'g, T>>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        let (qkv, mut gradients) = (qkv.into(), qkv_gradient.into());
        let given = Backward {
            qkv: qkv.each(),
            output: output.into(),
            log_sums: log_sums.into(),
            output_gradient: output_gradient.into(),
        };
        let problem = Problem::new(self, &qkv, given.output, stream.into())?;
        problem.check_gradients(&given, &gradients)?;
        if self.batch == 0 || self.queries.max(self.keys) == 0 {
            return Ok(());
        }
        let mut ways = [cudnn::backward, fused::backward];
        if fused::beats_cudnn_backward(&problem)? {
            ways.reverse();
        }
        for way in ways {
            if way(&problem, &given, &mut gradients)? {
                return Ok(());
            }
        }
        tiles::backward(&problem, &given, &mut gradients)
    }
}

/// What the backward pass reads.
struct Backward<'a, T> {
    qkv: [View<'a, T>; 3],
    output: View<'a, T>,
    log_sums: View<'a, f32>,
    output_gradient: View<'a, T>,
}
