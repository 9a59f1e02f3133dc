//! Loading a model's weights from the page cache onto the device.
//!
//! Python's side takes the faster of `load_file`'s backends.

use std::fs::File;
use std::path::Path;
use std::time::Instant;

use anyaccel::{Buffer, Device, DeviceManager, bf16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::Result;
use crate::measure::{Row, Unit};
use crate::peers::python::Python;

const WIDTH: usize = 2048;

/// The 182 tensors of a Llama of a billion parameters, as their rows of `WIDTH` elements. They make 2 GiB.
fn rows() -> impl Iterator<Item = usize> {
    let layer = [1, WIDTH, WIDTH, WIDTH, WIDTH, 1, 5632, 5632, 5632];
    std::iter::repeat_n(layer, 20).flatten().chain([32_000, 1])
}

pub fn measure(device: Device) -> Result {
    let folder = tempfile::tempdir()?;
    let (path, noise) = (folder.path().join("model.safetensors"), super::copies::noise(32_000 * WIDTH * 2));
    let view = |(index, rows): (usize, usize)| -> Result<_> {
        Ok((index.to_string(), TensorView::new(Dtype::BF16, vec![rows, WIDTH], &noise[..rows * WIDTH * 2])?))
    };
    let mut python = Python::start(include_str!("../peers/load.py"), &path)?;
    safetensors::serialize_to_file(rows().enumerate().map(view).collect::<Result<Vec<_>>>()?, None, &path)?;

    let bytes = rows().sum::<usize>() * WIDTH * 2;
    Row::new("Load a 2 GiB safetensors file", "Python's safetensors", 1.0 / 3.0)
        .unit(Unit::SecondsFor(bytes))
        .pairs(
            5,
            || {
                let start = Instant::now();
                let weights = load(&path, device)?;
                let seconds = start.elapsed().as_secs_f64();
                let last =
                    weights.last().ok_or("nothing was loaded")?.slice(..)?.cast::<u8>()?.to_vec(None)?;
                if noise.starts_with(&last) { Ok(seconds) } else { Err("the weights are wrong".into()) }
            },
            || python.ask(""),
        )
}

fn load(path: &Path, device: Device) -> Result<Vec<Buffer<bf16>>> {
    // SAFETY: the file is this process's own, and is not written again.
    let bytes = unsafe { memmap2::Mmap::map(&File::open(path)?) }?;
    let file = SafeTensors::deserialize(&bytes)?;
    let weights = file.iter().map(|(_, tensor)| Buffer::from_bytes(tensor.data(), device));
    let weights = weights.collect::<anyaccel::Result<_>>()?;
    device.manager().synchronize(device)?;
    Ok(weights)
}
