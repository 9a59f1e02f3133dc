//! Tensors in [safetensors](https://github.com/huggingface/safetensors) files, and in shards that an index lists.
//!
//! ```
//! use anyaccel::ops::safetensors::{Reader, Writer};
//! use anyaccel::{Buffer, Requirements, bf16};
//!
//! # let folder = tempfile::tempdir().unwrap();
//! # let path = folder.path().join("model.safetensors");
//! let device = anyaccel::select_device(None, Requirements::NONE)?;
//! let weights = Buffer::from_slice(&[1.0f32; 6], device)?;
//! Writer::new().add("weights", &[2, 3], &weights).save(&path, None)?;
//!
//! let rounded = Reader::open(&path)?.tensor("weights")?.load::<bf16>(device)?;
//! assert_eq!(rounded.to_vec(None)?, [bf16::ONE; 6]);
//! # Ok::<(), anyaccel::Error>(())
//! ```

mod commit;
mod header;
mod index;
mod reader;
mod tensor;
mod writer;

use std::fmt::Display;
use std::path::Path;

use anyaccel_core::Error;

pub use commit::replace_file;
pub use reader::Reader;
pub use tensor::Tensor;
pub use writer::{Writer, replace_index};

/// The bytes of a tensor that pass through the host at a time.
const SLAB: usize = 32 << 20;

/// An error that says what could not be done with a file.
fn cannot(what: &str, path: &Path, cause: impl Display) -> Error {
    Error::host(format!("cannot {what} {path:?}: {cause}"))
}
