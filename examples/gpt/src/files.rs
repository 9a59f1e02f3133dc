//! Reading whole files.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;

/// The limit for each of the [`SmallFiles`]. GPT-2's `tokenizer.json` has 1.3 MiB.
const SMALL_MIB: u64 = 64;

/// The text files of a model's folder.
#[derive(Default)]
pub struct SmallFiles {
    folder: PathBuf,
    pub texts: BTreeMap<String, String>,
}

impl SmallFiles {
    /// Reads those of `names` that the folder has.
    pub fn read<'a>(folder: &Path, names: impl IntoIterator<Item = &'a str>) -> Result<Self> {
        fs::read_dir(folder).with_context(|| format!("cannot read the folder {folder:?}"))?;
        let mut texts = BTreeMap::new();
        for name in names.into_iter().filter(|name| exists(folder, name)) {
            let bytes = read(&folder.join(name), SMALL_MIB)?;
            texts.insert(name.into(), decode(&bytes).with_context(|| unusable(folder, name))?);
        }
        Ok(Self { folder: folder.into(), texts })
    }

    pub fn has(&self, name: &str) -> bool {
        self.texts.contains_key(name)
    }

    pub fn text(&self, name: &str) -> Result<&str> {
        Ok(self.texts.get(name).with_context(|| format!("{:?} has no {name}", self.folder))?)
    }

    /// Reads one as JSON. An error names the key.
    pub fn parse<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let mut json = serde_json::Deserializer::from_str(self.text(name)?);
        let value = serde_path_to_error::deserialize(&mut json).with_context(|| self.unusable(name))?;
        json.end().with_context(|| self.unusable(name))?;
        Ok(value)
    }

    pub fn parse_or_default<T: DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        if self.has(name) { self.parse(name) } else { Ok(T::default()) }
    }

    pub fn set(&mut self, name: &str, json: &serde_json::Value) {
        self.texts.insert(name.into(), format!("{json:#}\n"));
    }

    pub fn unusable(&self, name: &str) -> String {
        unusable(&self.folder, name)
    }
}

/// A broken link counts, since it stands for a file that should be there.
pub fn exists(folder: &Path, name: &str) -> bool {
    folder.join(name).symlink_metadata().is_ok()
}

/// Reads a file or a pipe of at most `most_mib` MiB.
pub fn read(path: &Path, most_mib: u64) -> Result<Vec<u8>> {
    let (most, unreadable) = (most_mib << 20, || format!("cannot read {path:?}"));
    let file = File::open(path).with_context(unreadable)?;
    let (mut len, mut bytes) = (file.metadata().with_context(unreadable)?.len(), Vec::new());
    if len <= most {
        len = file.take(most + 1).read_to_end(&mut bytes).with_context(unreadable)? as u64;
    }
    ensure!(len <= most, "{path:?} is over the limit of {most_mib} MiB");
    Ok(bytes)
}

/// UTF-8, or what a byte-order mark says.
pub fn decode(bytes: &[u8]) -> Result<String> {
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(bytes);
    ensure!(!is_damaged, "it is not {} text; save it as UTF-8", encoding.name());
    Ok(text.into())
}

pub fn rename(folder: &Path, from: &str, to: &str) -> Result<()> {
    fs::rename(folder.join(from), folder.join(to))
        .with_context(|| format!("cannot write {:?}", folder.join(to)))?;
    // This keeps renames in order across a power cut, where the system lets a folder be opened.
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
    Ok(())
}

/// How an error about a file's contents begins.
pub fn unusable(folder: &Path, name: &str) -> String {
    format!("cannot use {:?}", folder.join(name))
}

/// Tells contents apart. Saves record these, so the function must never change.
pub fn fingerprint(bytes: impl AsRef<[u8]>) -> u64 {
    twox_hash::XxHash3_64::oneshot(bytes.as_ref())
}
