//! Where each tensor lies. Tensors are packed into a few flat buckets, each of which is one exchange between
//! ranks and one launch of the optimizer. Weights, gradients and moments all have this layout.

use std::ops::Range;

use crate::config::Config;

/// The bucket of all gains and biases. Every other one holds only matrices.
pub const VECTORS: usize = 0;
/// The bucket of the two embedding tables.
pub const TABLES: usize = 1;

pub const EMBEDDING: &str = "transformer.wte.weight";
pub const HEAD: &str = "lm_head.weight";

/// One number for each parameter, on the host, by bucket.
pub type Values = Vec<Vec<f32>>;

/// A range of a bucket.
#[derive(Clone, Copy)]
pub struct Slot {
    pub bucket: usize,
    start: usize,
    len: usize,
}

impl Slot {
    pub fn range(self) -> Range<usize> {
        self.start..self.start + self.len
    }

    /// A norm, after the bias of the layer whose output it takes. That lies just before it, unless the norm is the first.
    pub fn with_bias_before(self) -> Self {
        let start = self.start.saturating_sub(self.len / 2);
        Self { start, len: self.range().end - start, ..self }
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
    pub qkv: Linear,
    pub merge: Linear,
    pub middle_norm: Slot,
    pub up: Linear,
    pub down: Linear,
}

/// A tensor as a file has it.
pub struct Tensor {
    pub name: String,
    pub shape: Vec<usize>,
    slot: Slot,
}

pub struct Layout {
    pub config: Config,
    pub tensors: Vec<Tensor>,
    /// The length of each bucket.
    pub lens: Vec<usize>,
    pub blocks: Vec<Block>,
    /// The gains and biases of the norm before each block, and of the one after the last.
    pub norms: Vec<Slot>,
    /// The matrix that gives the logits, which is usually the table of tokens.
    pub head: Slot,
}

impl Layout {
    pub fn new(config: &Config) -> Self {
        let (width, inner) = (config.n_embd, config.inner());
        let head = Slot { bucket: TABLES, start: 0, len: 0 };
        let mut layout = Self {
            config: config.clone(),
            tensors: vec![],
            lens: vec![0; 2],
            blocks: vec![],
            norms: vec![],
            head,
        };
        layout.head = layout.add_vocabulary(EMBEDDING);
        layout.add(TABLES, "transformer.wpe.weight", &[config.n_positions, width]);
        for layer in 0..config.n_layer {
            let name = |part| format!("transformer.h.{layer}.{part}");
            layout.lens.push(0);
            let norm = layout.add_norm(&name("ln_1"));
            let block = Block {
                qkv: layout.add_linear(&name("attn.c_attn"), width, 3 * width),
                merge: layout.add_linear(&name("attn.c_proj"), width, width),
                middle_norm: layout.add_norm(&name("ln_2")),
                up: layout.add_linear(&name("mlp.c_fc"), width, inner),
                down: layout.add_linear(&name("mlp.c_proj"), inner, width),
            };
            layout.norms.push(norm);
            layout.blocks.push(block);
        }
        let last = layout.add_norm("transformer.ln_f");
        layout.norms.push(last);
        if !config.tie_word_embeddings {
            layout.lens.push(0);
            layout.head = layout.add_vocabulary(HEAD);
        }
        layout
    }

    fn add(&mut self, bucket: usize, name: &str, shape: &[usize]) -> Slot {
        let slot = Slot { bucket, start: self.lens[bucket], len: shape.iter().product() };
        self.lens[bucket] += slot.len;
        self.tensors.push(Tensor { name: name.into(), shape: shape.into(), slot });
        slot
    }

    /// A row for each token, and rows of zeros up to the padded vocabulary, in the newest bucket.
    fn add_vocabulary(&mut self, name: &str) -> Slot {
        let slot = self.add(self.lens.len() - 1, name, &[self.config.vocab_size, self.config.n_embd]);
        let len = self.config.padded_vocabulary() * self.config.n_embd;
        self.lens[slot.bucket] = slot.start + len;
        Slot { len, ..slot }
    }

    fn add_norm(&mut self, name: &str) -> Slot {
        let [gains, biases] = ["weight", "bias"]
            .map(|part| self.add(VECTORS, &format!("{name}.{part}"), &[self.config.n_embd]));
        Slot { len: gains.len + biases.len, ..gains }
    }

    fn add_linear(&mut self, name: &str, inputs: usize, outputs: usize) -> Linear {
        let matrix = self.add(self.lens.len() - 1, &format!("{name}.weight"), &[inputs, outputs]);
        Linear { matrix, bias: self.add(VECTORS, &format!("{name}.bias"), &[outputs]), inputs, outputs }
    }

    pub fn zeros(&self) -> Values {
        self.lens.iter().map(|&len| vec![0.0; len]).collect()
    }

    /// GPT-2's first weights.
    pub fn random(&self, seed: u64) -> Values {
        let (mut values, mut random) = (self.zeros(), fastrand::Rng::with_seed(seed));
        let mut normal =
            || (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (std::f32::consts::TAU * random.f32()).cos();
        for Tensor { name, slot, .. } in &self.tensors {
            let values = &mut values[slot.bucket][slot.range()];
            // Each block adds two branches to the residual stream.
            let branches = if name.contains("c_proj") { 2.0 * self.config.n_layer as f32 } else { 1.0 };
            match slot.bucket {
                VECTORS => values.fill(if name.ends_with("bias") { 0.0 } else { 1.0 }),
                _ => values.fill_with(|| 0.02 / branches.sqrt() * normal()),
            }
        }
        values
    }

    pub fn extract(&self, tensor: &Tensor, values: &Values) -> Vec<f32> {
        values[tensor.slot.bucket][tensor.slot.range()].to_vec()
    }

    pub fn insert(&self, tensor: &Tensor, elements: &[f32], values: &mut Values) {
        values[tensor.slot.bucket][tensor.slot.range()].copy_from_slice(elements);
    }
}
