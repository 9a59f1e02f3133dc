//! A model in a Hugging Face folder, with the optimizer's state beside it.
//!
//! Renaming the weights into place is what commits a save. They carry its id, and the moments with that id are
//! on the disk by then, under a name of their own until the old ones are no longer needed.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use anyaccel::{bf16, f16};
use anyhow::{Context, Result, bail, ensure};
use bytemuck::pod_collect_to_vec as elements;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::config::{Config, Preset};
use crate::layout::{Layout, Values};
use crate::optimizer::State;
use crate::text::{self, Tokenizer};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
const WEIGHTS: &str = "model.safetensors";
const MOMENTS: &str = "optimizer.safetensors";
const NEW_MOMENTS: &str = "optimizer.safetensors.new";
const PARTIAL: &str = "gpt-save.partial";
/// The key of a [`Save`] among a file's metadata.
const SAVE: &str = "anyaccel-gpt";
const VERSION: u32 = 1;
const MOMENT_PREFIXES: [&str; 2] = ["exp_avg.", "exp_avg_sq."];

/// Where a training run stands, and how it goes on.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub step: u64,
    pub seed: u64,
    pub batch: usize,
    pub context: usize,
    pub learning_rate: f64,
}

/// Both files of a save have the same one.
#[derive(PartialEq, Serialize, Deserialize)]
struct Save {
    version: u32,
    id: u64,
    run: Run,
}

/// All of a model but its numbers.
pub struct Description {
    pub layout: Layout,
    pub tokenizer: Tokenizer,
    /// The small files, which a save passes on as they are.
    files: BTreeMap<&'static str, String>,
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
        let files = [
            (CONFIG, json),
            (TOKENIZER, Tokenizer::bytes_as_json()),
            // GPT-2's own class would add a token that the model lacks.
            (TOKENIZER_CONFIG, json!({"tokenizer_class": "PreTrainedTokenizerFast"})),
        ];
        let files = files.map(|(name, json)| (name, format!("{json:#}\n"))).into();
        Self { layout: Layout::new(&config), tokenizer: Tokenizer::Bytes, files }
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let optional = [TOKENIZER_CONFIG, "special_tokens_map.json", "generation_config.json"];
        let mut files = BTreeMap::new();
        for name in [CONFIG, TOKENIZER]
            .into_iter()
            .chain(optional.into_iter().filter(|name| folder.join(name).exists()))
        {
            files.insert(
                name,
                text::decode(&text::read(&folder.join(name))?).with_context(|| unusable(folder, name))?,
            );
        }
        let config = Config::parse(&files[CONFIG]).with_context(|| unusable(folder, CONFIG))?;
        let tokenizer = Tokenizer::parse(&files[TOKENIZER]).with_context(|| unusable(folder, TOKENIZER))?;
        let (has, most) = (tokenizer.size(), config.vocab_size);
        ensure!(
            (1..=most).contains(&has),
            "{}: it has {has} tokens, and {CONFIG} gives {most}",
            unusable(folder, TOKENIZER)
        );
        Ok(Self { layout: Layout::new(&config), tokenizer, files })
    }

    pub fn read_weights(&self, folder: &Path) -> Result<Values> {
        self.read_tensors(folder, WEIGHTS, [""]).map(|([weights], _)| weights)
    }

    /// The weights and their moments, with the run that saved them. Weights from elsewhere have no run, and zero moments.
    pub fn read_state(&self, folder: &Path) -> Result<(State, Option<Run>)> {
        let ([weights], save) = self.read_tensors(folder, WEIGHTS, [""])?;
        if save.is_none() && !folder.join(MOMENTS).exists() {
            return Ok(([weights, self.layout.zeros(), self.layout.zeros()], None));
        }
        let advice = "to train these weights without the optimizer's state, add --new-optimizer";
        let name = if is_committed(folder) { NEW_MOMENTS } else { MOMENTS };
        let ([first, second], theirs) = match self.read_tensors(folder, name, MOMENT_PREFIXES) {
            Ok(moments) => moments,
            Err(error) => bail!("{error:#}; {advice}"),
        };
        ensure!(
            save.is_some() && save == theirs,
            "{}: it was not saved with {WEIGHTS}; {advice}",
            unusable(folder, name)
        );
        Ok(([weights, first, second], save.map(|save| save.run)))
    }

    fn read_tensors<const N: usize>(
        &self,
        folder: &Path,
        name: &str,
        prefixes: [&str; N],
    ) -> Result<([Values; N], Option<Save>)> {
        let path = folder.join(name);
        let bytes = fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
        let parse = || {
            let file = SafeTensors::deserialize(&bytes)
                .map_err(|cause| anyhow::anyhow!("it is cut or damaged ({cause})"))?;
            let mut all = [const { Values::new() }; N];
            for (values, prefix) in all.iter_mut().zip(prefixes) {
                *values = self.unpack(&file, prefix)?;
            }
            anyhow::Ok((all, read_save(&path)?))
        };
        parse().with_context(|| unusable(folder, name))
    }

    fn unpack(&self, file: &SafeTensors, prefix: &str) -> Result<Values> {
        // The first models were saved without their head, and so without the body's name.
        let find = |name: &str| {
            [name, name.trim_start_matches("transformer.")]
                .iter()
                .find_map(|name| file.tensor(&format!("{prefix}{name}")).ok())
        };
        let layers = self.layout.config.n_layer;
        ensure!(
            find(&format!("transformer.h.{layers}.ln_1.weight")).is_none(),
            "it has more layers than the {layers} of {CONFIG}"
        );
        let mut found = Vec::new();
        for tensor in &self.layout.tensors {
            let (name, wanted) = (&tensor.name, &tensor.shape);
            let view =
                find(name).with_context(|| format!("it lacks {prefix}{name}, which {CONFIG} calls for"))?;
            ensure!(view.shape() == wanted, "{name} is {:?}, and {CONFIG} makes it {wanted:?}", view.shape());
            found.push((tensor, view));
        }
        let mut values = self.layout.zeros();
        for (tensor, view) in found {
            let numbers: Vec<f32> = match view.dtype() {
                Dtype::F32 => elements(view.data()),
                Dtype::F16 => elements::<_, f16>(view.data()).into_iter().map(f32::from).collect(),
                Dtype::BF16 => elements::<_, bf16>(view.data()).into_iter().map(f32::from).collect(),
                other => bail!("{} is {other}, not F32, F16 or BF16", tensor.name),
            };
            ensure!(
                numbers.iter().all(|number| number.is_finite()),
                "{} has numbers that are not finite",
                tensor.name
            );
            self.layout.insert(tensor, &numbers, &mut values);
        }
        Ok(values)
    }

    /// Makes `folder` ready for [`save`](Self::save), so that no run ends with nowhere to go.
    pub fn prepare(&self, folder: &Path) -> Result<()> {
        fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {folder:?}"))?;
        if folder.join(WEIGHTS).exists() {
            let is_same = |theirs: Self| {
                theirs.layout.config == self.layout.config && theirs.files[TOKENIZER] == self.files[TOKENIZER]
            };
            ensure!(
                Self::read(folder).is_ok_and(is_same),
                "{folder:?} holds another model; save to a new folder"
            );
        }
        if is_committed(folder) {
            rename(folder, NEW_MOMENTS, MOMENTS)?;
        }
        self.files.iter().try_for_each(|(name, text)| write(folder, name, text.as_bytes()))
    }

    pub fn save(&self, folder: &Path, [weights, first, second]: &State, run: Run) -> Result<()> {
        let save = json!(Save { version: VERSION, id: fastrand::u64(..), run }).to_string();
        let [first_prefix, second_prefix] = MOMENT_PREFIXES;
        write(folder, NEW_MOMENTS, &self.pack(&[(first_prefix, first), (second_prefix, second)], &save)?)?;
        write(folder, WEIGHTS, &self.pack(&[("", weights)], &save)?)?;
        rename(folder, NEW_MOMENTS, MOMENTS)
    }

    fn pack(&self, all: &[(&str, &Values)], save: &str) -> Result<Vec<u8>> {
        let mut tensors = Vec::new();
        for (prefix, values) in all {
            for tensor in &self.layout.tensors {
                let numbers = self.layout.extract(tensor, values);
                ensure!(
                    numbers.iter().all(|number| number.is_finite()),
                    "training has diverged, so nothing was saved"
                );
                tensors.push((format!("{prefix}{}", tensor.name), &tensor.shape, numbers));
            }
        }
        let views = tensors.iter().map(|(name, shape, numbers)| {
            Ok((name, TensorView::new(Dtype::F32, shape.to_vec(), bytemuck::cast_slice(numbers))?))
        });
        let metadata = HashMap::from([("format".into(), "pt".into()), (SAVE.into(), save.into())]);
        Ok(safetensors::serialize(views.collect::<Result<Vec<_>>>()?, Some(metadata))?)
    }
}

fn unusable(folder: &Path, name: &str) -> String {
    format!("cannot use {:?}", folder.join(name))
}

/// Reads a file's header alone.
fn read_save(path: &Path) -> Result<Option<Save>> {
    let mut file = std::io::BufReader::new(File::open(path)?);
    file.seek_relative(8)?;
    let header = serde_json::Value::deserialize(&mut serde_json::Deserializer::from_reader(file))?;
    let Some(save) = header["__metadata__"][SAVE].as_str() else { return Ok(None) };
    let save: serde_json::Value = serde_json::from_str(save)?;
    ensure!(
        save["version"] == VERSION,
        "it is of format {}, and this program reads {VERSION}",
        save["version"]
    );
    Ok(Some(serde_json::from_value(save)?))
}

/// Whether a save was stopped after it had committed, and before its moments got their name.
fn is_committed(folder: &Path) -> bool {
    let [weights, moments] = [WEIGHTS, NEW_MOMENTS].map(|name| read_save(&folder.join(name)).ok().flatten());
    weights.is_some() && weights == moments
}

/// Replaces a file whole, or not at all.
fn write(folder: &Path, name: &str, bytes: &[u8]) -> Result<()> {
    let partial = folder.join(PARTIAL);
    let written =
        File::create(&partial).and_then(|mut file| file.write_all(bytes).and_then(|()| file.sync_all()));
    written
        .inspect_err(|_| drop(fs::remove_file(&partial)))
        .with_context(|| format!("cannot write {:?}", folder.join(name)))?;
    rename(folder, PARTIAL, name)
}

fn rename(folder: &Path, from: &str, to: &str) -> Result<()> {
    fs::rename(folder.join(from), folder.join(to))
        .with_context(|| format!("cannot write {:?}", folder.join(to)))?;
    // Keeps the renames in order across a power cut, where the system lets a folder be opened.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}
