//! Launches the kernels of `kernels.cu`, on the current stream.
//!
//! The kernels trust the lengths that they are given. Their callers take every length from one [`Config`], and
//! every token from a tokenizer that was checked against it.

use std::marker::PhantomData;
use std::rc::Rc;

use anyaccel::ops::Float;
use anyaccel::{
    Buffer, Device, DeviceManager, Grid, Kernel, Optional, Program, Result, Stream, View, ViewMut, bf16,
};

use crate::config::Config;
use crate::layout::Slot;

/// The most elements that a thread moves at once.
const PACK: usize = 8;

/// The type of weights and activations.
pub trait Real: Float {
    /// Its name in the kernels' source.
    const SOURCE_NAME: &str;

    /// The nearest one. In bf16 a tie goes away from zero, so that the value's lower 16 bits, as a signed number, are the rest.
    fn round(value: f32) -> Self;
}

impl Real for f32 {
    const SOURCE_NAME: &str = "float";

    fn round(value: f32) -> Self {
        value
    }
}

impl Real for bf16 {
    const SOURCE_NAME: &str = "__nv_bfloat16";

    fn round(value: f32) -> Self {
        Self::from_bits((value.to_bits().wrapping_add(0x8000) >> 16) as u16)
    }
}

/// The residual stream after a branch was added to it, and how that was normalized.
pub struct Normed {
    pub sum: Rc<Buffer<f32>>,
    pub affine: Slot,
    moments: Buffer<[f32; 2]>,
}

/// For each band of rows and each of some norms, the gradients of the branch's bias, of the gains and of the biases.
pub struct NormSums {
    partials: Buffer<f32>,
    columns: usize,
    band: usize,
}

/// What the optimizer keeps for some weights.
pub struct Shard {
    /// What rounding took from each weight. It is empty if they are f32.
    pub rests: Buffer<i16>,
    pub moments: [Buffer<f32>; 2],
    /// How many at its start are gains and biases, which do not decay.
    pub undecayed: usize,
}

/// One element, with the numbers of an update, or with zeros if none is due.
pub type Update = Buffer<[f32; 4]>;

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
    embed embed_backward remember add_rows add_norm add_norm_backward
    cross_entropy add_noise choose add_losses add_squares join plan_update adamw
}

pub struct Kernels<R> {
    named: Named,
    device: Device,
    config: Config,
    pack: usize,
    /// The threads that share a long row, and a token's vector.
    row_threads: usize,
    norm_threads: usize,
    /// The blocks of a norm's backward pass that run at once.
    norm_blocks: usize,
    processors: usize,
    real: PhantomData<R>,
}

impl<R: Real> Kernels<R> {
    pub fn new(config: &Config, device: Device) -> Result<Self> {
        // The CPU's compiler vectorizes across threads, and does that best for single elements.
        let has_packs = [config.n_embd, config.inner()].iter().all(|width| width.is_multiple_of(PACK))
            && device.manager().name() != "cpu";
        let pack = if has_packs { PACK } else { 1 };
        let norm_threads = (config.n_embd / pack).min(256);
        let program = Program::source(include_str!("kernels.cu"))
            .named("kernels.cu")
            .define("Real", R::SOURCE_NAME)
            .define("WIDTH", config.n_embd)
            .define("PACK", pack)
            .define("THREADS", norm_threads)
            .fast_math(true);
        let (named, processors) = (Named::load(&program, device)?, device.properties()?.processors);
        let row_threads = named.cross_entropy.limits().threads_per_block.min(512) as usize;
        let norm_blocks = processors * named.add_norm_backward.occupancy(norm_threads, 0)?.max(1);
        let (config, real) = (config.clone(), PhantomData);
        Ok(Self { named, device, config, pack, row_threads, norm_threads, norm_blocks, processors, real })
    }

    fn per_pack(&self, len: usize) -> Grid {
        Grid::linear(len / self.pack)
    }

    /// One of them for each of `blocks` rows of logits.
    fn per_logits(&self, blocks: usize) -> Grid {
        let threads = (self.config.padded_vocabulary() / 32).next_power_of_two();
        Grid::new([blocks], [threads.min(self.row_threads)])
    }

    /// Each row's embedding of its position and of its token. `tables` has the tokens' and then the positions'.
    ///
    /// The sequences have `length` tokens. If there is an `end`, they are the last of that many.
    pub fn embed(
        &self,
        ids: View<u32>,
        tables: View<R>,
        length: usize,
        end: Option<&Buffer<u32>>,
    ) -> Result<(Buffer<f32>, Buffer<R>)> {
        let len = ids.len() * self.config.n_embd;
        let (mut of_position, mut of_token) =
            (Buffer::new(len, self.device)?, Buffer::new(len, self.device)?);
        let positions = tables.slice(self.config.padded_vocabulary() * self.config.n_embd..)?;
        let arguments =
            (ids, tables, positions, Optional(end), &mut of_position, &mut of_token, length as u32, len);
        // SAFETY: the tables have a row for each id and each position.
        unsafe { self.named.embed.launch(self.per_pack(len), arguments, None) }?;
        Ok((of_position, of_token))
    }

    pub fn embed_backward(
        &self,
        ids: View<u32>,
        d: &Buffer<f32>,
        mut d_tables: ViewMut<f32>,
        length: usize,
    ) -> Result<()> {
        let [start, len] = [self.config.padded_vocabulary(), length].map(|rows| rows * self.config.n_embd);
        let [d_tokens, d_positions] = d_tables.slices_mut([0..start, start..start + len])?;
        let arguments = (ids, d, d_tokens, d_positions, len, d.len());
        // SAFETY: as in `embed`.
        unsafe { self.named.embed_backward.launch(Grid::linear(len), arguments, None) }
    }

    /// Copies the rows of `qkv` into `cache`, so that the last is the one before row `end`.
    pub fn remember(&self, qkv: &Buffer<R>, end: &Buffer<u32>, cache: &mut Buffer<R>) -> Result<()> {
        // SAFETY: `Cache::set_length` keeps the end within the cache, and no more tokens are given than that.
        unsafe { self.named.remember.launch(self.per_pack(qkv.len()), (qkv, end, cache, qkv.len()), None) }
    }

    pub fn add_norm(
        &self,
        residual: &Buffer<f32>,
        branch: &Buffer<R>,
        (vectors, affine): (&Buffer<f32>, Slot),
        output: ViewMut<R>,
    ) -> Result<Normed> {
        let (rows, epsilon) = (branch.len() / self.config.n_embd, self.config.layer_norm_epsilon);
        let (mut sum, mut moments) =
            (Buffer::new(branch.len(), self.device)?, Buffer::<[f32; 2]>::new(rows, self.device)?);
        let arguments =
            (residual, branch, vectors.slice(affine.range())?, &mut sum, output, &mut moments, epsilon);
        // SAFETY: `affine` has two rows of the model's width, and the other matrices have `rows`.
        unsafe { self.named.add_norm.launch(Grid::new([rows], [self.norm_threads]), arguments, None) }?;
        Ok(Normed { sum: Rc::new(sum), affine, moments })
    }

    pub fn norm_sums(&self, rows: usize, norms: usize) -> Result<NormSums> {
        let (band, columns) = (rows.div_ceil(self.norm_blocks).max(4), norms * 3 * self.config.n_embd);
        Ok(NormSums { partials: Buffer::new(rows.div_ceil(band) * columns, self.device)?, columns, band })
    }

    /// From the gradient of the norm's output, gives the branch's, adds that to `d_residual`, and writes the `nth` of `sums`.
    pub fn add_norm_backward(
        &self,
        Normed { sum, affine, moments }: &Normed,
        vectors: &Buffer<f32>,
        d_output: &Buffer<R>,
        d_branch: ViewMut<R>,
        d_residual: &mut Buffer<f32>,
        (NormSums { partials, columns, band }, nth): (&mut NormSums, usize),
    ) -> Result<()> {
        let (rows, partials) = (moments.len(), partials.slice_mut(nth * 3 * self.config.n_embd..)?);
        let (affine, grid) =
            (vectors.slice(affine.range())?, Grid::new([rows.div_ceil(*band)], [self.norm_threads]));
        let arguments =
            (&**sum, moments, affine, d_output, d_branch, d_residual, partials, *columns, rows, *band as u32);
        // SAFETY: as in `add_norm`; each gradient is as long as its value, and each band has a row of sums.
        unsafe { self.named.add_norm_backward.launch(grid, arguments, None) }
    }

    /// Adds up the bands, and adds the last of those sums to `totals`.
    pub fn add_norm_sums(&self, sums: &NormSums, totals: ViewMut<f32>) -> Result<()> {
        let NormSums { partials, columns, .. } = sums;
        let (rows, len) = (partials.len() / columns, totals.len());
        let grid = Grid::new([len.div_ceil(256), rows.div_ceil(32)], [256]);
        // SAFETY: there are at least as many columns as totals.
        unsafe { self.named.add_rows.launch(grid, (partials, totals, rows, *columns, len), None) }
    }

    /// Adds each row's loss, times `share`, to `total`, and turns the logits into the gradient of that.
    pub fn cross_entropy(
        &self,
        logits: &mut Buffer<R>,
        targets: View<u32>,
        total: ViewMut<f32>,
        share: f32,
    ) -> Result<()> {
        let (vocabulary, stride) = (self.config.vocab_size, self.config.padded_vocabulary());
        let mut losses = Buffer::<f32>::new(targets.len(), self.device)?;
        let arguments = (logits, targets, &mut losses, share, vocabulary as i32, stride as i32);
        // SAFETY: each target has a row of logits, and is within it. `total` is one number.
        unsafe {
            self.named.cross_entropy.launch(self.per_logits(targets.len()), arguments, None)?;
            self.named.add_losses.launch(Grid::linear(1), (&losses, total, share, losses.len()), None)
        }
    }

    /// Draws one of as many tokens as there are `uniform` numbers, which it overwrites.
    pub fn choose(
        &self,
        logits: &Buffer<R>,
        uniform: &mut Buffer<f32>,
        temperature: f32,
        token: &mut Buffer<u32>,
    ) -> Result<()> {
        let len = uniform.len();
        let arguments = (logits.slice(..len)?, &mut *uniform, temperature, len);
        // SAFETY: both have that length, and `token` is one number.
        unsafe {
            self.named.add_noise.launch(Grid::linear(len), arguments, None)?;
            self.named.choose.launch(self.per_logits(1), (&*uniform, token, len as u32), None)
        }
    }

    pub fn add_squares(&self, gradients: View<f32>, total: ViewMut<f32>) -> Result<()> {
        let blocks = gradients.len().div_ceil(256 * self.pack).min(8 * self.processors);
        let arguments = (gradients, total, gradients.len());
        // SAFETY: a shard is whole packs, and `total` is one number.
        unsafe { self.named.add_squares.launch(Grid::new([blocks], [256]), arguments, None) }
    }

    fn per_half_pack(&self, len: usize) -> Grid {
        Grid::linear(len / self.pack.div_ceil(2))
    }

    /// Gives a shard's weights as the optimizer has them.
    pub fn join(&self, weights: View<R>, shard: &Shard, exact: ViewMut<f32>) -> Result<()> {
        let arguments = (weights, &shard.rests, exact, weights.len());
        // SAFETY: all are the same shard, which is whole packs.
        unsafe { self.named.join.launch(self.per_half_pack(weights.len()), arguments, None) }
    }

    /// The processors to leave to the optimizer during a forward pass. With few rows, products hardly miss them.
    pub fn spare_processors(&self, rows: usize) -> Result<usize> {
        let traits = self.device.properties()?;
        // It has been measured only on GPUs of this kind.
        let gains = traits.tf32 && traits.warp_size == 32 && size_of::<R>() == 2 && rows <= 2048;
        Ok(if gains && self.pack > 1 { self.processors * 3 / 11 } else { 0 })
    }

    pub fn plan_update(&self, squared_norm: View<f32>, due: &mut Update, rate: f64, step: u64) -> Result<()> {
        let arguments = (squared_norm, due, rate as f32, step as f32);
        // SAFETY: each is one element.
        unsafe { self.named.plan_update.launch(Grid::new([1], [1]), arguments, None) }
    }

    /// `beside` is another stream, and the processors to keep to there.
    pub fn adamw(
        &self,
        gradients: View<f32>,
        due: &Update,
        weights: ViewMut<R>,
        Shard { rests, moments: [first, second], undecayed }: &mut Shard,
        beside: Option<(&Stream, usize)>,
    ) -> Result<()> {
        let (len, (stream, blocks)) = (gradients.len(), beside.unzip());
        let threads = self.named.adamw.limits().threads_per_block as usize;
        let grid = blocks.map_or(self.per_half_pack(len), |blocks| Grid::new([blocks], [threads]));
        let arguments = (gradients, due, weights, rests, first, second, *undecayed, len);
        // SAFETY: as in `join`, and `due` is one element.
        unsafe { self.named.adamw.launch(grid, arguments, stream) }
    }
}
