//! A model's shape, as Hugging Face's `config.json` gives it.

use anyaccel::ops;
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub const CONFIG: &str = "config.json";

/// A shape for a new model.
#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Preset {
    /// 2 layers of width 64, for a laptop
    Tiny,
    /// The 124M model
    Gpt2,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    #[serde(alias = "gelu_pytorch_tanh", alias = "gelu_python_tanh")]
    #[serde(alias = "gelu_fast", alias = "gelu_accurate")]
    GeluNew,
    #[serde(alias = "gelu_python")]
    Gelu,
    Relu,
}

impl From<Activation> for ops::Activation {
    fn from(named: Activation) -> Self {
        match named {
            Activation::GeluNew => Self::Gelu,
            Activation::Gelu => Self::GeluErf,
            Activation::Relu => Self::Relu,
        }
    }
}

/// The tokens that end a text.
#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a token's number, or a list of them")]
pub enum Ends {
    One(i64),
    Several(Vec<i64>),
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Config {
    pub model_type: String,
    pub vocab_size: usize,
    pub n_positions: usize,
    pub n_embd: usize,
    pub n_layer: usize,
    pub n_head: usize,
    pub n_inner: Option<usize>,
    pub activation_function: Activation,
    pub layer_norm_epsilon: f32,
    pub scale_attn_weights: bool,
    pub scale_attn_by_inverse_layer_idx: bool,
    pub tie_word_embeddings: bool,
    pub bos_token_id: Option<i64>,
    pub eos_token_id: Option<Ends>,
}

/// What `transformers` takes for a missing field: the 124M model's value.
impl Default for Config {
    fn default() -> Self {
        Self {
            model_type: "gpt2".into(),
            vocab_size: 50257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            activation_function: Activation::GeluNew,
            layer_norm_epsilon: 1e-5,
            scale_attn_weights: true,
            scale_attn_by_inverse_layer_idx: false,
            tie_word_embeddings: true,
            bos_token_id: Some(50256),
            eos_token_id: Some(Ends::One(50256)),
        }
    }
}

impl Config {
    pub fn of(preset: Preset) -> Self {
        // A new model reads bytes, none of which starts or ends a text.
        let gpt2 = Self { bos_token_id: None, eos_token_id: None, ..Self::default() };
        match preset {
            Preset::Gpt2 => gpt2,
            Preset::Tiny => {
                Self { vocab_size: 256, n_positions: 64, n_embd: 64, n_layer: 2, n_head: 2, ..gpt2 }
            }
        }
    }

    pub fn parse(mut json: Map<String, Value>) -> Result<Self> {
        // `transformers` also takes other models' names for the sizes, and prefers them.
        for (theirs, ours) in [
            ("max_position_embeddings", "n_positions"),
            ("hidden_size", "n_embd"),
            ("num_hidden_layers", "n_layer"),
            ("num_attention_heads", "n_head"),
        ] {
            if let Some(size) = json.remove(theirs) {
                ensure!(size.is_u64(), "{theirs} must be a whole number, not {size}");
                json.insert(ours.into(), size);
            }
        }
        let config: Self = serde_path_to_error::deserialize(Value::Object(json))?;
        ensure!(config.model_type == "gpt2", "model_type is {:?}, not \"gpt2\"", config.model_type);
        for (name, size, most) in [
            ("vocab_size", config.vocab_size, 1 << 22),
            ("n_positions", config.n_positions, 1 << 16),
            ("n_embd", config.n_embd, 1 << 14),
            ("n_layer", config.n_layer, 1 << 10),
            ("n_head", config.n_head, config.n_embd),
            ("n_inner", config.inner(), 1 << 16),
        ] {
            ensure!((1..=most).contains(&size), "{name} must be from 1 to {most}, not {size}");
        }
        ensure!(config.n_embd.is_multiple_of(config.n_head), "n_head must divide n_embd");
        ensure!(config.layer_norm_epsilon >= 0.0, "layer_norm_epsilon must not be negative");
        Ok(config)
    }

    pub fn is_end(&self, token: u32) -> bool {
        match &self.eos_token_id {
            Some(Ends::One(end)) => *end == i64::from(token),
            Some(Ends::Several(ends)) => ends.contains(&token.into()),
            None => false,
        }
    }

    /// The sizes that a preset fixes.
    pub fn sizes(&self) -> [usize; 6] {
        [self.vocab_size, self.n_positions, self.n_embd, self.n_layer, self.n_head, self.inner()]
    }

    /// The width between a block's last two products.
    pub fn inner(&self) -> usize {
        self.n_inner.unwrap_or(self.n_embd.saturating_mul(4))
    }

    /// Products are much faster on round sizes: 50,257 becomes 50,304.
    pub fn padded_vocabulary(&self) -> usize {
        self.vocab_size.next_multiple_of(128)
    }

    /// What a layer multiplies its attention scores by.
    pub fn score_scale(&self, layer: usize) -> f32 {
        let by_width = if self.scale_attn_weights { (self.n_embd / self.n_head) as f64 } else { 1.0 };
        let by_layer = if self.scale_attn_by_inverse_layer_idx { layer + 1 } else { 1 };
        (1.0 / by_width.sqrt() / by_layer as f64) as f32
    }
}
