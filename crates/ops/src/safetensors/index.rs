//! The file that lists a model's shards, as `transformers` writes it.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Component, Path, PathBuf};

use anyaccel_core::Result;
use serde::Deserialize;

use super::{cannot, header};

/// The shard of each tensor, by name.
pub(super) fn read(path: &Path) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let ((file, len), mut bytes) = (header::open(path)?, Vec::new());
    if len > header::MOST_BYTES {
        return Err(cannot("use", path, "it is over the limit of 100 MB"));
    }
    file.take(len).read_to_end(&mut bytes).map_err(|cause| cannot("read", path, cause))?;
    let index: Index = serde_json::from_str(&encoding_rs::UTF_8.decode(&bytes).0)
        .map_err(|cause| cannot("use", path, cause))?;
    Ok(index.weight_map)
}

/// Where a shard is. It may be a link, as in Hugging Face's cache.
pub(super) fn locate(index: &Path, shard: &str) -> Result<PathBuf> {
    if !Path::new(shard).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(cannot("use", index, format!("the shard {shard:?} is outside its folder")));
    }
    Ok(index.with_file_name(shard))
}
