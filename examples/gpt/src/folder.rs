//! A model in a Hugging Face folder.

use std::path::{Component, Path};

use anyaccel::ops::safetensors::Reader;
use anyhow::{Context, Result, ensure};
use serde_json::{Map, Value, json};

use crate::config::{CONFIG, Config, Preset};
use crate::files::{self, SmallFiles, unusable};
use crate::layout::{Layout, Values};
use crate::tensors::{self, INDEX, WEIGHTS};
use crate::tokenizer::{self, TOKENIZER, TOKENIZER_CONFIG, Tokenizer};

/// The names of the files that a save passes on.
pub fn small_files() -> impl Iterator<Item = &'static str> {
    [CONFIG, "generation_config.json", "chat_template.jinja"].into_iter().chain(tokenizer::FILES)
}

/// All of a model but its numbers.
pub struct Description {
    pub layout: Layout,
    pub tokenizer: Tokenizer,
    /// As a save writes them.
    pub files: SmallFiles,
}

impl Description {
    /// A new model, which reads bytes.
    pub fn of(preset: Preset) -> Self {
        let config = Config::of(preset);
        let mut json = json!(config);
        json["architectures"] = json!(["GPT2LMHeadModel"]);
        for dropout in ["attn_pdrop", "embd_pdrop", "resid_pdrop"] {
            json[dropout] = json!(0.0);
        }
        let mut files = SmallFiles::default();
        files.set(CONFIG, &json);
        files.set(TOKENIZER, &Tokenizer::bytes_as_json());
        // GPT-2's own class would add a token that the model lacks.
        files.set(TOKENIZER_CONFIG, &json!({"tokenizer_class": "PreTrainedTokenizerFast"}));
        Self { layout: Layout::new(&config), tokenizer: Tokenizer::Bytes, files }
    }
}

pub struct Folder {
    pub description: Description,
    pub weights: Values,
    /// What a save wrote about its run, if these weights are from one.
    pub note: Option<String>,
    /// Of the small files, the weights and the note.
    pub fingerprint: u64,
}

impl Folder {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut files = SmallFiles::read(folder, small_files())?;
        let mut json: Map<String, Value> = files.parse(CONFIG)?;
        let mut config = Config::parse(json.clone()).with_context(|| unusable(folder, CONFIG))?;
        let tokenizer = Tokenizer::new(&files, config.vocab_size)?;

        let name = match json.remove("transformers_weights") {
            Some(Value::String(name)) => name,
            _ if !files::exists(folder, WEIGHTS) && files::exists(folder, INDEX) => INDEX.into(),
            _ => WEIGHTS.into(),
        };
        let is_within = Path::new(&name).components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_within, "{folder:?} names {name:?} for its weights, which is outside it");
        let (stored, unusable) = (Reader::open(folder.join(&name))?, || unusable(folder, &name));
        // As in `transformers`, a head that differs from the embedding is used, whatever the config says.
        if config.tie_word_embeddings && tensors::has_own_head(&stored).with_context(unusable)? {
            config.tie_word_embeddings = false;
        }
        let layout = Layout::new(&config);
        let weights = tensors::unpack(&stored, &layout, "").with_context(unusable)?;
        let note = tensors::note(&stored);
        let fingerprint =
            files::fingerprint(json!([files.texts, layout.fingerprints(&weights), note]).to_string());

        // A save's config must describe the weights that are saved with it.
        for outdated in ["torch_dtype", "dtype", "add_cross_attention"] {
            json.remove(outdated);
        }
        json.insert("architectures".into(), json!(["GPT2LMHeadModel"]));
        json.insert("tie_word_embeddings".into(), json!(config.tie_word_embeddings));
        files.set(CONFIG, &Value::Object(json));

        Ok(Self { description: Description { layout, tokenizer, files }, weights, note, fingerprint })
    }
}
