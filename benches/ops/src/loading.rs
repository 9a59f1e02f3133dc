//! Loading a safetensors file that the system has cached into new buffers of bf16.

use anyaccel::bf16;
use anyaccel::ops::Float;
use anyaccel::ops::safetensors::{Reader, Writer};
use serde_json::json;

use crate::bench::{Bench, Result, Row};

pub fn rows(bench: &mut Bench) -> Result<()> {
    let large = if bench.is_cpu() { 2 } else { 8 };
    file::<bf16>(bench, large, 4096 * 11_008)?;
    file::<f32>(bench, 4 * large, 768 * 3072)?;
    file::<bf16>(bench, 500, 4096)
}

fn file<T: Float>(bench: &mut Bench, count: usize, len: usize) -> Result<()> {
    let (folder, values, device) = (tempfile::tempdir()?, bench.random::<T>(len)?, bench.device);
    let (path, mut writer) = (folder.path().join("model.safetensors"), Writer::new());
    for index in 0..count {
        writer.add(&index.to_string(), &[len], &values);
    }
    writer.save(&path, None)?;
    let name = format!("{count} tensors of {len} {}", T::TYPE);
    bench.measure(Row { name, peer: json!(["load", path]), captured: false, target: 1.0 }, || {
        let reader = Reader::open(&path)?;
        reader
            .tensors()
            .map(|tensor| tensor.load::<bf16>(device))
            .collect::<anyaccel::Result<Vec<_>>>()
            .map(drop)
    })
}
