//! What a file says of its tensors.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyaccel_core::Result;
use anyaccel_core::driver::DataType;
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::cannot;

/// The format's own limit. An index is held to it too.
pub(super) const MOST_BYTES: u64 = 100_000_000;

pub(super) const TYPES: [(Dtype, DataType); 12] = [
    (Dtype::I8, DataType::I8),
    (Dtype::U8, DataType::U8),
    (Dtype::I16, DataType::I16),
    (Dtype::U16, DataType::U16),
    (Dtype::I32, DataType::I32),
    (Dtype::U32, DataType::U32),
    (Dtype::I64, DataType::I64),
    (Dtype::U64, DataType::U64),
    (Dtype::F16, DataType::F16),
    (Dtype::BF16, DataType::Bf16),
    (Dtype::F32, DataType::F32),
    (Dtype::F64, DataType::F64),
];

/// Opens a regular file, and gives its length. Opening a pipe could block for ever.
pub(super) fn open(path: &Path) -> Result<(File, u64)> {
    let failed = |cause| cannot("read", path, cause);
    if !fs::metadata(path).map_err(failed)?.is_file() {
        return Err(cannot("read", path, "it is not a regular file"));
    }
    let file = File::open(path).map_err(failed)?;
    let len = file.metadata().map_err(failed)?.len();
    Ok((file, len))
}

/// Gives a file with its header, and where its tensors start. They have been checked to fill the rest exactly.
pub(super) fn read(path: &Path) -> Result<(File, Metadata, u64)> {
    let (mut file, len) = open(path)?;
    let damaged = |cause: String| cannot("use", path, format!("it is cut or damaged ({cause})"));
    let mut first = [0; 8];
    if len < 8 {
        return Err(damaged(format!("it has {len} bytes")));
    }
    file.read_exact(&mut first).map_err(|cause| cannot("read", path, cause))?;
    let size = u64::from_le_bytes(first);
    match &first {
        b"version " => return Err(cannot("use", path, "it is a Git LFS pointer; run `git lfs pull`")),
        _ if size > MOST_BYTES => {
            return Err(cannot("use", path, "it is not a safetensors file, whose header has at most 100 MB"));
        }
        _ if size > len - 8 => return Err(damaged(format!("it has {len} bytes, and its header {size}"))),
        _ => {}
    }
    let mut text = vec![0; size as usize];
    file.read_exact(&mut text).map_err(|cause| cannot("read", path, cause))?;
    let header: Metadata = serde_json::from_slice(&text)
        .map_err(|cause| damaged(cause.to_string().escape_debug().take(300).collect()))?;
    let (has, needs) = (len - 8 - size, header.data_len() as u64);
    if has != needs {
        return Err(damaged(format!("it has {has} bytes of tensors, and its header lists {needs}")));
    }
    Ok((file, header, 8 + size))
}
