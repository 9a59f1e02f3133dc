//! Saving tensors, and the index of several files.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use anyaccel_core::driver::DataType;
use anyaccel_core::{Error, Result, Stream, View};
use serde_json::json;

use super::commit::{Partial, replace_file};
use super::header::{MOST_BYTES, TYPES};
use super::reader::{INDEX, MODEL};
use super::{Reader, SLAB, cannot, index};
use crate::Element;

const METADATA: &str = "__metadata__";

enum Bytes<'a> {
    Device(Result<View<'a, u8>>),
    Host(&'a [u8]),
}

struct Entry<'a> {
    name: String,
    shape: Vec<usize>,
    element: DataType,
    len: usize,
    bytes: Bytes<'a>,
}

/// The tensors that are to make one file. A mistake in one is an error when it is saved, before anything is written.
///
/// The file is written beside its path, with `.partial` added, and renamed once it is on the disk. So after a kill, a
/// full disk or a power cut, the path has the old file or the new one, whole. A second writer meanwhile gets an error.
#[must_use = "it writes nothing until it is saved"]
pub struct Writer<'a> {
    entries: Vec<Entry<'a>>,
    metadata: BTreeMap<String, String>,
}

impl Default for Writer<'_> {
    fn default() -> Self {
        Self::new()
    }
}

impl<'a> Writer<'a> {
    /// No tensors yet, and the metadata `format: pt`, which `transformers` looks for.
    pub fn new() -> Self {
        Self { entries: Vec::new(), metadata: BTreeMap::from([("format".into(), "pt".into())]) }
    }

    /// Adds a buffer or a range of one, which has exactly the elements of `shape`.
    pub fn add<T: Element>(
        &mut self,
        name: &str,
        shape: &[usize],
        tensor: impl Into<View<'a, T>>,
    ) -> &mut Self {
        let tensor = tensor.into();
        self.push::<T>(name, shape, tensor.len(), Bytes::Device(tensor.cast()))
    }

    /// Adds elements that are in host memory.
    pub fn add_slice<T: Element>(&mut self, name: &str, shape: &[usize], tensor: &'a [T]) -> &mut Self {
        self.push::<T>(name, shape, tensor.len(), Bytes::Host(bytemuck::cast_slice(tensor)))
    }

    fn push<T: Element>(&mut self, name: &str, shape: &[usize], len: usize, bytes: Bytes<'a>) -> &mut Self {
        self.entries.push(Entry { name: name.into(), shape: shape.into(), element: T::TYPE, len, bytes });
        self
    }

    /// Sets one of the file's texts.
    pub fn metadata(&mut self, key: &str, value: impl ToString) -> &mut Self {
        self.metadata.insert(key.into(), value.to_string());
        self
    }

    /// Writes a new file, downloading on `stream`. It is an error if there is one at `path` already.
    pub fn save<'s>(&self, path: impl AsRef<Path>, stream: impl Into<Option<&'s Stream>>) -> Result<()> {
        self.write(path.as_ref(), false, stream.into())
    }

    /// Like [`save`](Self::save), but in place of any file at `path`.
    pub fn replace<'s>(&self, path: impl AsRef<Path>, stream: impl Into<Option<&'s Stream>>) -> Result<()> {
        self.write(path.as_ref(), true, stream.into())
    }

    fn write(&self, path: &Path, may_replace: bool, stream: Option<&Stream>) -> Result<()> {
        // With the widest first, every tensor is aligned for a reader that maps the file.
        let mut entries: Vec<&Entry> = self.entries.iter().collect();
        entries.sort_by_key(|entry| Reverse(entry.element.size()));
        let header = self.header(&entries)?;
        let mut partial = Partial::claim(path)?;
        if !may_replace && path.symlink_metadata().is_ok() {
            return Err(cannot("write", path, "it exists already; save under another name, or replace it"));
        }
        partial.write(&(header.len() as u64).to_le_bytes())?;
        partial.write(header.as_bytes())?;
        let mut slab = Vec::new();
        for entry in entries {
            let bytes = match &entry.bytes {
                Bytes::Device(bytes) => bytes.clone()?,
                Bytes::Host(bytes) => {
                    partial.write(bytes)?;
                    continue;
                }
            };
            for start in (0..bytes.len()).step_by(SLAB) {
                let len = SLAB.min(bytes.len() - start);
                slab.resize(slab.len().max(len), 0);
                bytes.slice(start..start + len)?.download(&mut slab[..len], stream)?;
                partial.write(&slab[..len])?;
            }
        }
        partial.commit()
    }

    fn header(&self, entries: &[&Entry]) -> Result<String> {
        let (mut header, mut start) = (BTreeMap::from([(METADATA, json!(self.metadata))]), 0);
        for Entry { name, shape, element, len, .. } in entries {
            if shape.iter().try_fold(1, |product: usize, &size| product.checked_mul(size)) != Some(*len) {
                return Err(Error::invalid(format!(
                    "{name:?} has {len} elements, and so not the shape {shape:?}"
                )));
            }
            let dtype = TYPES.iter().find(|pair| pair.1 == *element).map(|pair| pair.0);
            let end = start + len * element.size();
            if header
                .insert(name, json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]}))
                .is_some()
            {
                return Err(Error::invalid(format!("the name {name:?} is taken")));
            }
            start = end;
        }
        let mut text = json!(header).to_string();
        text += &" ".repeat(text.len().next_multiple_of(8) - text.len());
        if text.len() as u64 > MOST_BYTES {
            return Err(Error::invalid("the names and the metadata are over the format's limit of 100 MB"));
        }
        Ok(text)
    }
}

/// Writes the index of `shards` that have been saved, as [`Writer::replace`] writes a file. That commits them all at once.
///
/// They are named from the index's folder, and may be in folders within it. No two may have a tensor of one name.
pub fn replace_index(path: impl AsRef<Path>, shards: impl IntoIterator<Item: AsRef<str>>) -> Result<()> {
    let (path, mut places, mut bytes) = (path.as_ref(), BTreeMap::new(), 0);
    if path.ends_with(INDEX) && path.with_file_name(MODEL).symlink_metadata().is_ok() {
        return Err(cannot(
            "write",
            path,
            format!("readers would take the {MODEL} beside it instead; remove that"),
        ));
    }
    for shard in shards {
        let shard = shard.as_ref();
        for tensor in Reader::of_file(index::locate(path, shard)?, Default::default())?.tensors() {
            if let Some(other) = places.insert(tensor.name().to_owned(), shard.to_owned()) {
                return Err(cannot(
                    "write",
                    path,
                    format!("{:?} is in {other:?} and in {shard:?}", tensor.name()),
                ));
            }
            bytes += tensor.bytes();
        }
    }
    replace_file(path, format!("{:#}\n", json!({"metadata": {"total_size": bytes}, "weight_map": places})))
}
