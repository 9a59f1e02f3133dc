//! A run's saves: a model's folder, with the optimizer's state beside the weights.
//!
//! Renaming the weights into place is what commits a save. They carry its id, and the moments with that id are
//! on the disk by then, under a name of their own until the old ones are no longer needed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyaccel::ops::safetensors::{Reader, replace_file};
use anyhow::{Context, Result, bail, ensure};
use fs4::{FileExt, TryLockError};
use serde::{Deserialize, Serialize};

use crate::files::{self, SmallFiles, exists, unusable};
use crate::folder::{self, Description, Folder};
use crate::layout::{Layout, Values};
use crate::optimizer::State;
use crate::tensors::{self, INDEX, WEIGHTS};

const MOMENTS: &str = "optimizer.safetensors";
const NEW_MOMENTS: &str = "optimizer.safetensors.new";
/// It is never deleted: another run may have opened it, and would then lock a file that nobody else can find.
const LOCK: &str = "gpt-save.lock";
const MOMENT_PREFIXES: [&str; 2] = ["exp_avg.", "exp_avg_sq."];
const VERSION: u64 = 2;

/// Where a training run stands, and how it goes on. Version 1 has the fields up to `learning_rate`.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    pub step: u64,
    pub seed: u64,
    pub batch: usize,
    pub context: usize,
    pub learning_rate: f64,
    /// The fingerprint of its text's tokens.
    pub text: Option<u64>,
    /// The fingerprint of the model and the settings with which it began in its folder.
    pub origin: Option<u64>,
    /// The fingerprint of the command that saved it.
    pub command: Option<u64>,
    /// The last step of that command.
    #[serde(default)]
    pub end: u64,
}

/// Both files of a save have the same one, as their note.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Save {
    version: u64,
    pub id: u64,
    pub run: Run,
}

impl Save {
    fn parse(note: Option<String>) -> Result<Option<Self>> {
        let Some(note) = note else { return Ok(None) };
        let json: serde_json::Value = serde_json::from_str(&note)?;
        ensure!(
            json["version"].as_u64().is_some_and(|version| (1..=VERSION).contains(&version)),
            "it is of format {}, and this program reads up to {VERSION}",
            json["version"]
        );
        Ok(Some(serde_json::from_value(json)?))
    }

    fn of_file(folder: &Path, name: &str) -> Result<Option<Self>> {
        Self::parse(tensors::note(&Reader::open(folder.join(name))?)).with_context(|| unusable(folder, name))
    }

    /// The save in a folder that `description` is to be saved to. It is an error if that holds any other model's files.
    pub fn find(folder: &Path, description: &Description) -> Result<Option<Self>> {
        if exists(folder, WEIGHTS)
            && let Some(save) = Self::of_file(folder, WEIGHTS)?
        {
            return Ok(Some(save));
        }
        let weights = [WEIGHTS, INDEX, MOMENTS, "pytorch_model.bin", "pytorch_model.bin.index.json"];
        for name in weights.into_iter().chain(folder::small_files()).filter(|name| exists(folder, name)) {
            // A first save that was killed leaves some of the small files.
            let is_ours = description.files.has(name)
                && SmallFiles::read(folder, [name])?.text(name)? == description.files.text(name)?;
            ensure!(is_ours, "{folder:?} holds another model's {name}; save to a new folder");
        }
        Ok(None)
    }
}

/// The moments that belong to the weights of `model`, and their save. Weights from elsewhere have neither.
pub fn read_moments(folder: &Path, model: &Folder) -> Result<Option<([Values; 2], Save)>> {
    let save = Save::parse(model.note.clone()).with_context(|| unusable(folder, WEIGHTS))?;
    if save.is_none() && !exists(folder, MOMENTS) {
        return Ok(None);
    }
    let name = if is_committed(folder) { NEW_MOMENTS } else { MOMENTS };
    unpack_moments(folder, name, &model.description.layout, save).map(Some).or_else(|error| {
        ensure!(save.is_none() || !is_locked(folder), in_use(folder));
        bail!("{error:#}; to train these weights without the optimizer's state, add --new-optimizer")
    })
}

fn unpack_moments(
    folder: &Path,
    name: &str,
    layout: &Layout,
    save: Option<Save>,
) -> Result<([Values; 2], Save)> {
    let stored = Reader::open(folder.join(name))?;
    let unpack = || {
        let theirs = Save::parse(tensors::note(&stored))?;
        let save =
            save.filter(|_| save == theirs).with_context(|| format!("it was not saved with {WEIGHTS}"))?;
        let [first, second] = MOMENT_PREFIXES.map(|prefix| tensors::unpack(&stored, layout, prefix));
        anyhow::Ok(([first?, second?], save))
    };
    unpack().with_context(|| unusable(folder, name))
}

/// A folder to which only this process may save, for as long as it lives.
pub struct Output {
    folder: PathBuf,
    _lock: File,
}

impl Output {
    /// Locks `folder`, which must still hold the save that is to be `replaced`, or else no model.
    pub fn claim(folder: &Path, description: &Description, replaced: Option<Save>) -> Result<Self> {
        fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {folder:?}"))?;
        let path = folder.join(LOCK);
        let lock = File::options().append(true).create(true).open(&path);
        let lock = lock.with_context(|| format!("cannot write {path:?}"))?;
        match FileExt::try_lock(&lock) {
            Ok(()) => ensure!(Save::find(folder, description)? == replaced, in_use(folder)),
            Err(TryLockError::WouldBlock) => bail!(in_use(folder)),
            Err(TryLockError::Error(cause)) => bail!("cannot lock {path:?}: {cause}"),
        }
        if is_committed(folder) {
            files::rename(folder, NEW_MOMENTS, MOMENTS)?;
        }
        // A folder that takes no files is refused now, and not after hours of training.
        tempfile::tempfile_in(folder).with_context(|| format!("cannot write to {folder:?}"))?;
        Ok(Self { folder: folder.into(), _lock: lock })
    }

    pub fn save(&self, description: &Description, [weights, first, second]: &State, run: Run) -> Result<()> {
        let (folder, layout) = (self.folder.as_path(), &description.layout);
        if !exists(folder, WEIGHTS) {
            for (name, text) in &description.files.texts {
                replace_file(folder.join(name), text)?;
            }
        }
        let note = serde_json::to_string(&Save { version: VERSION, id: fastrand::u64(..), run })?;
        let moments = [(MOMENT_PREFIXES[0], first), (MOMENT_PREFIXES[1], second)];
        tensors::save(&folder.join(NEW_MOMENTS), layout, &moments, &note)?;
        tensors::save(&folder.join(WEIGHTS), layout, &[("", weights)], &note)?;
        files::rename(folder, NEW_MOMENTS, MOMENTS)
    }
}

/// Whether a save was stopped after it had committed, and before its moments got their name.
fn is_committed(folder: &Path) -> bool {
    let [weights, moments] = [WEIGHTS, NEW_MOMENTS].map(|name| Save::of_file(folder, name).ok().flatten());
    weights.is_some() && weights == moments
}

fn is_locked(folder: &Path) -> bool {
    let lock = File::open(folder.join(LOCK));
    lock.is_ok_and(|lock| matches!(FileExt::try_lock_shared(&lock), Err(TryLockError::WouldBlock)))
}

fn in_use(folder: &Path) -> String {
    format!("another run is saving to {folder:?}; wait for it to end")
}
