//! A model's numbers in safetensors files.

use std::path::Path;

use anyaccel::ops::safetensors::{Reader, Tensor, Writer};
use anyhow::{Context, Result, ensure};

use crate::config::CONFIG;
use crate::layout::{EMBEDDING, HEAD, Layout, Values};

pub const WEIGHTS: &str = "model.safetensors";
/// Lists the files of weights that are in shards.
pub const INDEX: &str = "model.safetensors.index.json";
/// The key, among a file's metadata, of the note that [`save`] adds.
const NOTE: &str = "anyaccel-gpt";

pub fn note(stored: &Reader) -> Option<String> {
    stored.metadata().get(NOTE).cloned()
}

fn find<'a>(stored: &'a Reader, prefix: &str, name: &str) -> Option<&'a Tensor> {
    // The first models were saved without their head, and so without the body's name.
    let names = [name, name.trim_start_matches("transformer.")];
    names.iter().find_map(|name| stored.tensor(&format!("{prefix}{name}")).ok())
}

/// Whether there is a head, and it is not just a copy of the embedding.
pub fn has_own_head(stored: &Reader) -> Result<bool> {
    match (find(stored, "", HEAD), find(stored, "", EMBEDDING)) {
        (Some(head), Some(embedding)) => Ok(numbers(head)? != numbers(embedding)?),
        _ => Ok(false),
    }
}

/// The model's tensors whose names have `prefix` before them.
pub fn unpack(stored: &Reader, layout: &Layout, prefix: &str) -> Result<Values> {
    let layers = layout.config.n_layer;
    ensure!(
        find(stored, prefix, &format!("transformer.h.{layers}.ln_1.weight")).is_none(),
        "it has more layers than the {layers} of n_layer in {CONFIG}"
    );
    let mut all = Vec::new();
    for tensor in &layout.tensors {
        let (name, wanted) = (&tensor.name, &tensor.shape);
        let mut found = find(stored, prefix, name);
        // Tied weights are stored once, under either name.
        if name == EMBEDDING && layout.config.tie_word_embeddings {
            found = found.or(find(stored, prefix, HEAD));
        }
        let found = found.with_context(|| format!("it lacks {prefix}{name}, which {CONFIG} calls for"))?;
        ensure!(found.shape() == wanted, "{name} is {:?}, and {CONFIG} makes it {wanted:?}", found.shape());
        all.push((tensor, found));
    }
    let mut values = layout.zeros();
    for (tensor, found) in all {
        values[tensor.slot.range()].copy_from_slice(&numbers(found)?);
    }
    Ok(values)
}

fn numbers(tensor: &Tensor) -> Result<Vec<f32>> {
    let numbers: Vec<f32> = tensor.to_vec()?;
    ensure!(
        numbers.iter().all(|number| number.is_finite()),
        "{} has numbers that are not finite",
        tensor.name()
    );
    Ok(numbers)
}

/// Replaces a file by one with each of `all` under its prefix, and with `note` among its metadata.
pub fn save(path: &Path, layout: &Layout, all: &[(&str, &Values)], note: &str) -> Result<()> {
    let mut writer = Writer::new();
    for (prefix, values) in all {
        ensure!(
            values.iter().all(|number| number.is_finite()),
            "training has diverged, so nothing was saved"
        );
        for tensor in &layout.tensors {
            writer.add_slice(
                &format!("{prefix}{}", tensor.name),
                &tensor.shape,
                &values[tensor.slot.range()],
            );
        }
    }
    Ok(writer.metadata(NOTE, note).replace(path, None)?)
}
