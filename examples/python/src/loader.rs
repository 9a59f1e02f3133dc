//! Batches from a mapped file, uploaded ahead by a prefetcher.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyaccel::{Batch, Buffer, Prefetcher, Requirements, Stream};
use memmap2::Mmap;
use parking_lot::Mutex;
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

use crate::array::Array;
use crate::dtype::Dtype;
use crate::error::raise;

/// A file of raw elements, seen as batches of one shape. What is left after the last whole batch is not used.
///
/// The file must not change while it is open.
#[pyclass(frozen, module = "anyaccel_loader")]
pub struct Dataset(Arc<Source>);

struct Source {
    file: Mmap,
    dtype: &'static Dtype,
    shape: Vec<usize>,
    batch_bytes: usize,
}

fn map(path: &Path) -> io::Result<Mmap> {
    let file = File::open(path)?;
    if file.metadata()?.is_dir() {
        return Err(io::ErrorKind::IsADirectory.into());
    }
    // SAFETY: a dataset's users are told not to change its file.
    unsafe { Mmap::map(&file) }
}

#[pymethods]
impl Dataset {
    #[new]
    fn new(path: PathBuf, dtype: &str, batch_shape: Vec<usize>) -> PyResult<Self> {
        let dtype = Dtype::named(dtype)?;
        let file = map(&path).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot read {}: {error}", path.display()))
        })?;
        let bytes = batch_shape.iter().try_fold(dtype.size, |bytes, &len| bytes.checked_mul(len));
        let Some(batch_bytes) = bytes.filter(|bytes| (1..=file.len()).contains(bytes)) else {
            let (path, len, name) = (path.display(), file.len(), dtype.name);
            return Err(PyValueError::new_err(format!(
                "{path} has {len} bytes, and no batch of {batch_shape:?} {name}"
            )));
        };
        Ok(Self(Arc::new(Source { file, dtype, shape: batch_shape, batch_bytes })))
    }

    fn __len__(&self) -> usize {
        self.0.file.len() / self.0.batch_bytes
    }

    /// Starts uploading the batches with the numbers in `order`, or else all, and keeps `depth` of them ahead.
    ///
    /// `device` is a name such as "cuda:0", and by default the device for this rank.
    #[pyo3(signature = (order=None, *, device=None, depth=2))]
    fn load(
        &self,
        py: Python<'_>,
        order: Option<Vec<usize>>,
        device: Option<&str>,
        depth: usize,
    ) -> PyResult<Loader> {
        let (source, len) = (self.0.clone(), self.__len__());
        let order = order.unwrap_or_else(|| (0..len).collect());
        if let Some(index) = order.iter().find(|&&index| index >= len) {
            return Err(PyIndexError::new_err(format!("there is no batch {index} among {len}")));
        }
        let batches = order.into_iter().map(move |index| Mapped { source: source.clone(), index });
        let start = || {
            let device = anyaccel::select_device(device, Requirements::NONE)?;
            Prefetcher::new(batches, depth, device)
        };
        Ok(Loader(Mutex::new(py.detach(start).map_err(raise)?)))
    }
}

/// A batch that is still in the file. It is uploaded from there.
struct Mapped {
    source: Arc<Source>,
    index: usize,
}

impl Batch for Mapped {
    type OnDevice = Array;

    fn upload(self, stream: &Stream) -> anyaccel::Result<Array> {
        let Source { file, dtype, shape, batch_bytes } = &*self.source;
        let bytes = Buffer::from_slice(&file[self.index * batch_bytes..][..*batch_bytes], stream)?;
        Ok(Array::new(bytes, dtype, shape.clone()))
    }
}

/// An iterator of batches on the device. Its threads never take the GIL.
#[pyclass(frozen, module = "anyaccel_loader")]
pub struct Loader(Mutex<Prefetcher<Array>>);

#[pymethods]
impl Loader {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Array>> {
        py.detach(|| self.0.lock().next()).transpose().map_err(raise)
    }
}
