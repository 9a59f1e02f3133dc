//! Launches the kernels of `kernels.cu`, on the current stream.
//!
//! The kernels trust the lengths that they are given. Their callers take every length from one [`Config`], and
//! every token from a tokenizer that was checked against it.

use std::marker::PhantomData;

use anyaccel::{Buffer, Device, Grid, Kernel, MatMulElement, Program, Result, View, ViewMut, bf16};
use bytemuck::{Pod, Zeroable};

use crate::config::Config;

/// How many queries share one product with the keys. Keys after the last of them are skipped.
pub const BAND: usize = 256;
/// The most elements that a thread moves at once.
pub const PACK: usize = 8;

/// The type of weights and activations.
pub trait Real: MatMulElement + MatMulElement<f32> {
    const NAME: &str;
    /// Its name in the kernels' source.
    const SOURCE_NAME: &str;

    fn round(value: f32) -> Self;
}

impl Real for f32 {
    const NAME: &str = "f32";
    const SOURCE_NAME: &str = "float";

    fn round(value: f32) -> Self {
        value
    }
}

impl Real for bf16 {
    const NAME: &str = "bf16";
    const SOURCE_NAME: &str = "__nv_bfloat16";

    fn round(value: f32) -> Self {
        Self::from_f32(value)
    }
}

/// The residual stream after a branch was added to it, and its normalized form.
pub struct Normed<R> {
    pub sum: Buffer<f32>,
    pub output: Buffer<R>,
    moments: Buffer<[f32; 2]>,
}

/// The numbers of one step of AdamW.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Adam {
    pub betas: [f32; 2],
    pub epsilon: f32,
    /// The learning rate, corrected for the first moment's start at zero.
    pub step_size: f32,
    pub second_correction: f32,
    /// What weight decay leaves of a weight.
    pub kept: f32,
    pub longest_gradient: f32,
}

macro_rules! named_kernels {
    ($($name:ident)*) => {
        struct Named { $($name: Kernel),* }

        impl Named {
            fn load(program: &Program, device: Device) -> Result<Self> {
                Ok(Self { $($name: Kernel::from_source(program, stringify!($name), device)?),* })
            }
        }
    };
}

named_kernels! {
    embed embed_backward add_norm add_norm_backward bias_backward affine_backward activate activate_backward
    softmax softmax_backward cross_entropy add_squares adamw
}

pub struct Kernels<R> {
    named: Named,
    device: Device,
    config: Config,
    pack: usize,
    warp: usize,
    processors: usize,
    real: PhantomData<R>,
}

impl<R: Real> Kernels<R> {
    /// Compiles them for sequences of up to `context` tokens.
    pub fn new(config: &Config, context: usize, device: Device) -> Result<Self> {
        let pack =
            if config.n_embd.is_multiple_of(PACK) && config.inner().is_multiple_of(PACK) { PACK } else { 1 };
        let program = Program::source(include_str!("kernels.cu"))
            .named("kernels.cu")
            .define("Real", R::SOURCE_NAME)
            .define("WIDTH", config.n_embd)
            .define("CONTEXT", context.next_multiple_of(PACK))
            .define("PACK", pack)
            .define("ACTIVATION", config.activation_function.source_name())
            .define("BAND", BAND)
            .fast_math(true);
        let (named, properties) = (Named::load(&program, device)?, device.properties()?);
        let (warp, processors) = (properties.warp_size, properties.processors);
        Ok(Self { named, device, config: config.clone(), pack, warp, processors, real: PhantomData })
    }

    fn per_pack(&self, len: usize) -> Grid {
        Grid::linear(len / self.pack)
    }

    /// Short rows get a part of a warp, as a block of its own: on the CPU, even an idle lane takes time.
    fn warp_per_row(&self, rows: usize, columns: usize) -> Grid {
        match columns / self.pack {
            packs @ ..16 => Grid::new([rows], [packs]),
            _ => Grid::new([rows.div_ceil(4)], [self.warp, 4]),
        }
    }

    /// Blocks of 16 packs by 16 rows, with the rows shared out among enough of them to fill the device.
    fn down_columns(&self, rows: usize, columns: usize) -> Grid {
        let across = columns.div_ceil(16 * self.pack);
        Grid::new([across, (4 * self.processors / across).clamp(1, rows.div_ceil(64))], [16, 16])
    }

    /// Each row's embedding of its position and of its token. `tables` has the tokens' and then the positions'.
    pub fn embed(&self, ids: View<u32>, tables: View<R>, batch: usize) -> Result<(Buffer<f32>, Buffer<R>)> {
        let len = ids.len() * self.config.n_embd;
        let (mut of_position, mut of_token) =
            (Buffer::new(len, self.device)?, Buffer::new(len, self.device)?);
        let positions = tables.slice(self.config.padded_vocabulary() * self.config.n_embd..)?;
        let arguments = (ids, tables, positions, &mut of_position, &mut of_token, batch as u32, len);
        // SAFETY: the tables have a row for each id and each position.
        unsafe { self.named.embed.launch(self.per_pack(len), arguments, None) }?;
        Ok((of_position, of_token))
    }

    pub fn embed_backward(
        &self,
        ids: View<u32>,
        d: &Buffer<f32>,
        d_tables: ViewMut<f32>,
        batch: usize,
    ) -> Result<()> {
        let positions = self.config.padded_vocabulary() * self.config.n_embd;
        let arguments = (ids, d, d_tables, positions, batch as u32, d.len());
        // SAFETY: as in `embed`.
        unsafe { self.named.embed_backward.launch(Grid::linear(d.len()), arguments, None) }
    }

    pub fn add_norm(
        &self,
        residual: &Buffer<f32>,
        branch: &Buffer<R>,
        affine: View<f32>,
    ) -> Result<Normed<R>> {
        let (len, rows) = (branch.len(), branch.len() / self.config.n_embd);
        let (mut sum, mut output) = (Buffer::new(len, self.device)?, Buffer::new(len, self.device)?);
        let (mut moments, epsilon) = (Buffer::new(rows, self.device)?, self.config.layer_norm_epsilon);
        let arguments = (residual, branch, affine, &mut sum, &mut output, &mut moments, epsilon, rows);
        // SAFETY: `affine` has two rows of the model's width, and the other matrices have `rows`.
        unsafe { self.named.add_norm.launch(self.warp_per_row(rows, self.config.n_embd), arguments, None) }?;
        Ok(Normed { sum, output, moments })
    }

    /// Turns the gradient of `normed.output` into the branch's, and adds to the other two.
    pub fn add_norm_backward(
        &self,
        Normed { sum, moments, .. }: &Normed<R>,
        affine: View<f32>,
        d: &mut Buffer<R>,
        d_affine: ViewMut<f32>,
        d_residual: &mut Buffer<f32>,
    ) -> Result<()> {
        let rows = moments.len();
        let by_column = self.down_columns(rows, affine.len());
        let by_row = self.warp_per_row(rows, self.config.n_embd);
        // SAFETY: as in `add_norm`; each gradient is as long as its value.
        unsafe {
            self.named.affine_backward.launch(by_column, (sum, moments, &*d, d_affine, rows), None)?;
            self.named.add_norm_backward.launch(by_row, (sum, moments, affine, d, d_residual, rows), None)
        }
    }

    pub fn bias_backward(&self, d: &Buffer<R>, d_bias: ViewMut<f32>) -> Result<()> {
        let (rows, columns) = (d.len() / d_bias.len(), d_bias.len());
        let grid = self.down_columns(rows, columns);
        // SAFETY: `d` has `rows` rows as long as `d_bias`.
        unsafe { self.named.bias_backward.launch(grid, (d, d_bias, rows, columns as u32), None) }
    }

    pub fn activate(&self, input: &Buffer<R>) -> Result<Buffer<R>> {
        let (len, mut output) = (input.len(), Buffer::new(input.len(), self.device)?);
        // SAFETY: both have `len` elements.
        unsafe { self.named.activate.launch(self.per_pack(len), (input, &mut output, len), None) }?;
        Ok(output)
    }

    pub fn activate_backward(&self, input: &Buffer<R>, d: &mut Buffer<R>) -> Result<()> {
        // SAFETY: a gradient is as long as its value.
        unsafe { self.named.activate_backward.launch(self.per_pack(d.len()), (input, d, input.len()), None) }
    }

    pub fn softmax(&self, scores: &mut Buffer<R>, length: usize, stride: usize) -> Result<()> {
        let rows = scores.len() / stride;
        let arguments = (scores, length as i32, stride as i32, rows);
        // SAFETY: there are `rows` rows of `stride`, which is `length` rounded up to packs.
        unsafe { self.named.softmax.launch(self.warp_per_row(rows, stride), arguments, None) }
    }

    pub fn softmax_backward(
        &self,
        output: &Buffer<R>,
        d: &mut Buffer<R>,
        length: usize,
        stride: usize,
    ) -> Result<()> {
        let rows = d.len() / stride;
        let arguments = (output, d, length as i32, stride as i32, rows);
        // SAFETY: as in `softmax`.
        unsafe { self.named.softmax_backward.launch(self.warp_per_row(rows, stride), arguments, None) }
    }

    /// Adds each row's loss, times `share`, to the first of the two `totals`, and turns the logits into their gradient.
    pub fn cross_entropy(
        &self,
        logits: &mut Buffer<R>,
        targets: View<u32>,
        totals: &mut Buffer<f64>,
        share: f32,
    ) -> Result<()> {
        let (vocabulary, stride) = (self.config.vocab_size, self.config.padded_vocabulary());
        let grid = Grid::new([targets.len()], [(stride / 64).next_power_of_two().min(1024)]);
        let arguments = (logits, targets, totals, share, vocabulary as i32, stride as i32);
        // SAFETY: each target has a row of logits, and is within it.
        unsafe { self.named.cross_entropy.launch(grid, arguments, None) }
    }

    /// Adds the gradients' squares to the second of the two `totals`.
    pub fn add_squares(&self, gradients: View<f32>, totals: &mut Buffer<f64>) -> Result<()> {
        let blocks = gradients.len().div_ceil(256 * self.pack).min(8 * self.processors);
        let arguments = (gradients, totals, gradients.len());
        // SAFETY: a shard is whole packs.
        unsafe { self.named.add_squares.launch(Grid::new([blocks], [256]), arguments, None) }
    }

    pub fn adamw(
        &self,
        gradients: View<f32>,
        totals: &Buffer<f64>,
        [exact, first, second]: &mut [Buffer<f32>; 3],
        weights: ViewMut<R>,
        adam: Adam,
    ) -> Result<()> {
        let arguments = (gradients, totals, exact, first, second, weights, adam, gradients.len());
        // SAFETY: all five are the same shard, which is whole packs.
        unsafe { self.named.adamw.launch(self.per_pack(gradients.len()), arguments, None) }
    }
}
