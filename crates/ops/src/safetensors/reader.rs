//! Finding the tensors of a file, or of all shards.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyaccel_core::Result;

use super::tensor::{Shard, Tensor, Uploads};
use super::{cannot, header, index};

pub(super) const MODEL: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";

/// The tensors of one file, or of all shards of a model. It reads only headers, and keeps the files open, so a save that
/// replaces them later changes nothing for it.
#[derive(Debug)]
pub struct Reader {
    path: PathBuf,
    tensors: BTreeMap<String, Tensor>,
    metadata: BTreeMap<String, String>,
}

impl Reader {
    /// Opens a file, an index whose name ends in `.json`, or a folder with `model.safetensors` or else
    /// `model.safetensors.index.json`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let mut path = path.as_ref().to_owned();
        if path.is_dir() {
            let mut usual = [MODEL, INDEX].into_iter().map(|name| path.join(name));
            let found = usual.find(|path| path.symlink_metadata().is_ok());
            path = found.ok_or_else(|| cannot("use", &path, format!("it has no {MODEL} or {INDEX}")))?;
        }
        if !path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) {
            return Self::of_file(path, Arc::default());
        }
        let (places, uploads) = (index::read(&path)?, Arc::<Uploads>::default());
        let (mut tensors, mut shared) = (BTreeMap::new(), None::<BTreeMap<String, String>>);
        for name in places.values().collect::<BTreeSet<_>>() {
            let shard = Self::of_file(index::locate(&path, name)?, uploads.clone())?;
            tensors.extend(shard.tensors.into_iter().filter(|(tensor, _)| places.get(tensor) == Some(name)));
            let shared = shared.get_or_insert_with(|| shard.metadata.clone());
            shared.retain(|key, value| shard.metadata.get(key) == Some(value));
        }
        if let Some((tensor, shard)) = places.iter().find(|(tensor, _)| !tensors.contains_key(*tensor)) {
            return Err(cannot("use", &path, format!("it lists {tensor:?} in {shard:?}, which lacks it")));
        }
        Ok(Self { path, tensors, metadata: shared.unwrap_or_default() })
    }

    pub(super) fn of_file(path: PathBuf, uploads: Arc<Uploads>) -> Result<Self> {
        let (file, header, start) = header::read(&path)?;
        let (shard, mut tensors) =
            (Arc::new(Shard { path: path.clone(), file, start, uploads }), BTreeMap::new());
        for (name, stored) in header.tensors() {
            tensors.insert(name.clone(), Tensor::new(name, stored.clone(), shard.clone()));
        }
        Ok(Self { path, tensors, metadata: header.metadata().clone().into_iter().flatten().collect() })
    }

    /// All of them, in order of name.
    pub fn tensors(&self) -> impl Iterator<Item = &Tensor> {
        self.tensors.values()
    }

    /// The one with this name, or an error that names it and the file.
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.tensors.get(name).ok_or_else(|| cannot("use", &self.path, format!("it has no tensor {name:?}")))
    }

    /// The file's texts. For shards, those that all of them have alike.
    pub fn metadata(&self) -> &BTreeMap<String, String> {
        &self.metadata
    }
}
