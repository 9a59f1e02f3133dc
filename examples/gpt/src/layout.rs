//! Where each tensor lies in one flat array. Weights, gradients and moments all have this layout.
//!
//! The gains and biases come first, then the two embedding tables, the blocks' matrices, and a head that is not tied.

use std::ops::Range;

use anyaccel::{Buffer, Device, Result};
use bytemuck::Pod;

use crate::config::Config;
use crate::files::fingerprint;

pub const EMBEDDING: &str = "transformer.wte.weight";
pub const HEAD: &str = "lm_head.weight";

/// The tables and the ranks' shards start at multiples of this, where memory is fastest.
const ALIGNMENT: usize = 64;

/// One number for each parameter, on the host.
pub type Values = Vec<f32>;

/// Converts a range of `values`, which has zeros where it reaches past their end.
pub fn upload<T: Pod>(
    values: &[f32],
    range: Range<usize>,
    to: impl Fn(f32) -> T,
    on: Device,
) -> Result<Buffer<T>> {
    let converted: Vec<T> = range.map(|at| to(values.get(at).copied().unwrap_or(0.0))).collect();
    Buffer::from_slice(&converted, on)
}

/// A range of the array.
#[derive(Clone, Copy, Default)]
pub struct Slot {
    pub start: usize,
    pub end: usize,
}

impl Slot {
    pub fn range(self) -> Range<usize> {
        self.start..self.end
    }
}

/// A matrix of `inputs` rows and `outputs` columns, and a bias.
pub struct Linear {
    pub matrix: Slot,
    pub bias: Slot,
    pub inputs: usize,
    pub outputs: usize,
}

impl Linear {
    pub fn on(&self, rows: usize) -> anyaccel::ops::Linear {
        anyaccel::ops::Linear::new(rows, self.inputs, self.outputs)
    }
}

pub struct Block {
    pub first_norm: Slot,
    pub qkv: Linear,
    pub merge: Linear,
    pub middle_norm: Slot,
    pub up: Linear,
    pub down: Linear,
}

impl Block {
    pub fn linears(&self) -> [&Linear; 4] {
        [&self.qkv, &self.merge, &self.up, &self.down]
    }
}

/// A tensor as a file has it.
pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub slot: Slot,
}

/// The parts of the array.
#[derive(Clone, Copy)]
enum Part {
    /// Each norm's gains and biases, after the bias of the layer whose output it takes.
    Norms,
    OtherBiases,
    Matrices,
}

pub struct Layout {
    pub config: Config,
    pub tensors: Vec<Tensor>,
    /// The tokens' and then the positions'. All before them are gains and biases.
    pub tables: Slot,
    pub blocks: Vec<Block>,
    pub last_norm: Slot,
    /// The matrix that gives the logits, which is usually the table of tokens.
    pub head: Slot,
    /// Where each part ends so far.
    ends: [usize; 3],
}

impl Layout {
    pub fn new(config: &Config) -> Self {
        let (width, inner, layers) = (config.n_embd, config.inner(), config.n_layer);
        let norms = (6 * layers + 2) * width;
        let vectors = (norms + layers * (3 * width + inner)).next_multiple_of(ALIGNMENT);
        let [tables, last_norm, head] = [Slot::default(); 3];
        let (config, ends) = (config.clone(), [0, norms, vectors]);
        let mut layout = Self { config, tensors: vec![], tables, blocks: vec![], last_norm, head, ends };
        layout.head = layout.add_vocabulary(EMBEDDING);
        let positions =
            layout.add(Part::Matrices, "transformer.wpe.weight", &[layout.config.n_positions, width]);
        layout.tables = Slot { start: vectors, end: positions.end };
        for layer in 0..layers {
            let name = |part| format!("transformer.h.{layer}.{part}");
            let block = Block {
                first_norm: layout.add_norm(&name("ln_1")),
                qkv: layout.add_linear(&name("attn.c_attn"), [width, 3 * width], Part::OtherBiases),
                merge: layout.add_linear(&name("attn.c_proj"), [width, width], Part::Norms),
                middle_norm: layout.add_norm(&name("ln_2")),
                up: layout.add_linear(&name("mlp.c_fc"), [width, inner], Part::OtherBiases),
                down: layout.add_linear(&name("mlp.c_proj"), [inner, width], Part::Norms),
            };
            layout.blocks.push(block);
        }
        layout.last_norm = layout.add_norm("transformer.ln_f");
        if !layout.config.tie_word_embeddings {
            layout.head = layout.add_vocabulary(HEAD);
        }
        layout
    }

    fn add(&mut self, part: Part, name: &str, shape: &[usize]) -> Slot {
        let start = self.ends[part as usize];
        let slot = Slot { start, end: start + shape.iter().product::<usize>() };
        self.ends[part as usize] = slot.end;
        self.tensors.push(Tensor { name: name.into(), shape: shape.into(), slot });
        slot
    }

    /// A row for each token, and rows of zeros up to the padded vocabulary.
    fn add_vocabulary(&mut self, name: &str) -> Slot {
        let start = self.add(Part::Matrices, name, &[self.config.vocab_size, self.config.n_embd]).start;
        self.ends[Part::Matrices as usize] = start + self.config.padded_vocabulary() * self.config.n_embd;
        Slot { start, end: self.len() }
    }

    fn add_norm(&mut self, name: &str) -> Slot {
        let [gains, biases] = ["weight", "bias"]
            .map(|part| self.add(Part::Norms, &format!("{name}.{part}"), &[self.config.n_embd]));
        Slot { start: gains.start, end: biases.end }
    }

    fn add_linear(&mut self, name: &str, [inputs, outputs]: [usize; 2], of_bias: Part) -> Linear {
        let matrix = self.add(Part::Matrices, &format!("{name}.weight"), &[inputs, outputs]);
        Linear { matrix, bias: self.add(of_bias, &format!("{name}.bias"), &[outputs]), inputs, outputs }
    }

    pub fn len(&self) -> usize {
        self.ends[Part::Matrices as usize]
    }

    /// Cuts the array into ranges that the ranks can share evenly; the last one reaches past its end. Each is one
    /// exchange between ranks and one launch of the optimizer, and the first has all gains and biases.
    pub fn buckets(&self, ranks: usize) -> Vec<Range<usize>> {
        let mut cuts = vec![0, self.tables.start, self.tables.end];
        cuts.extend(self.blocks.iter().map(|block| block.down.matrix.end));
        cuts.push(self.len());
        let rounded = |cut: usize| cut.next_multiple_of(ranks * ALIGNMENT);
        cuts.windows(2)
            .map(|pair| rounded(pair[0])..rounded(pair[1]))
            .filter(|bucket| !bucket.is_empty())
            .collect()
    }

    /// Those of all vectors, of the tables, of each block's matrices, and of a head that is not tied. Saves depend on them.
    pub fn fingerprints(&self, values: &Values) -> Vec<u64> {
        let vectors = self.tensors.iter().filter(|tensor| tensor.shape.len() == 1);
        let vectors: Values = vectors.flat_map(|tensor| &values[tensor.slot.range()]).copied().collect();
        let mut parts = vec![vectors.as_slice(), &values[self.tables.range()]];
        parts.extend(self.blocks.iter().map(|block| &values[block.qkv.matrix.start..block.down.matrix.end]));
        parts.extend((!self.config.tie_word_embeddings).then(|| &values[self.head.range()]));
        parts.into_iter().map(|part| fingerprint(bytemuck::cast_slice(part))).collect()
    }

    pub fn zeros(&self) -> Values {
        vec![0.0; self.len()]
    }

    /// GPT-2's first weights.
    pub fn random(&self, seed: u64) -> Values {
        let (mut values, mut random) = (self.zeros(), fastrand::Rng::with_seed(seed));
        let mut normal =
            || (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos();
        for Tensor { name, shape, slot } in &self.tensors {
            let values = &mut values[slot.range()];
            // Each block adds two branches to the residual stream.
            let branches = if name.contains("c_proj") { 2.0 * self.config.n_layer as f32 } else { 1.0 };
            match shape.len() {
                1 => values.fill(if name.ends_with("bias") { 0.0 } else { 1.0 }),
                _ => values.fill_with(|| 0.02 / branches.sqrt() * normal()),
            }
        }
        values
    }
}
