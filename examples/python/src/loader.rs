//! Batches from a mapped file, uploaded ahead by prefetchers.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use anyaccel::{Batch, Buffer, DeviceManager, PinnedBuffer, Prefetcher, Requirements, Stream};
use memmap2::Mmap;
use parking_lot::Mutex;
use pyo3::exceptions::{PyIndexError, PyValueError};
use pyo3::prelude::*;

use crate::array::Array;
use crate::dtype::Dtype;
use crate::error::raise;

const SLOT_BYTES: usize = 2 << 20;
const MOST_WORKERS: usize = 64;

/// Counting them reads several files.
static CORES: LazyLock<usize> = LazyLock::new(|| std::thread::available_parallelism().map_or(1, usize::from));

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

    /// Starts uploading the batches with the numbers in `order`, or else all.
    ///
    /// `device` is a name such as "cuda:0", and by default the device for this rank. `workers` threads take the batches in
    /// turn, and each keeps `depth` of them ahead. By default there is one for every 4 MiB of a batch, up to 12, on at most
    /// three quarters of the cores. Each has up to 4 MiB of pinned memory, and `2 * depth + 2` batches on the device.
    #[pyo3(signature = (order=None, *, device=None, workers=None, depth=2))]
    fn load(
        &self,
        py: Python<'_>,
        order: Option<Vec<usize>>,
        device: Option<&str>,
        workers: Option<usize>,
        depth: usize,
    ) -> PyResult<Loader> {
        let len = self.__len__();
        let order = order.unwrap_or_else(|| (0..len).collect());
        if let Some(index) = order.iter().find(|&&index| index >= len) {
            return Err(PyIndexError::new_err(format!("there is no batch {index} among {len}")));
        }
        let workers = workers.unwrap_or((self.0.batch_bytes >> 22).min(*CORES * 3 / 4).clamp(1, 12));
        if !(1..=MOST_WORKERS).contains(&workers) {
            return Err(PyValueError::new_err(format!(
                "workers must be from 1 to {MOST_WORKERS}, not {workers}"
            )));
        }
        let start = || {
            let device = anyaccel::select_device(device, Requirements::NONE)?;
            let worker = |first: usize| {
                let share: Vec<_> = order.iter().copied().skip(first).step_by(workers).collect();
                let (source, slots) = (self.0.clone(), Arc::<Slots>::default());
                let batch = move |index| Mapped { source: source.clone(), index, slots: slots.clone() };
                Prefetcher::new(share.into_iter().map(batch), depth, device)
            };
            (0..workers).map(worker).collect::<anyaccel::Result<_>>()
        };
        Ok(Loader(Mutex::new(py.detach(start).map_err(raise)?)))
    }
}

/// A worker's pinned memory, the longest unused first. It fills one slot while the device reads the other.
type Slots = Mutex<VecDeque<PinnedBuffer<u8>>>;

/// A batch that is still in the file.
struct Mapped {
    source: Arc<Source>,
    index: usize,
    slots: Arc<Slots>,
}

impl Batch for Mapped {
    type OnDevice = Array;

    /// On a GPU too `Buffer::from_slice` would do, but the link would rest between batches. Here no worker waits for another.
    fn upload(self, stream: &Stream) -> anyaccel::Result<Array> {
        let Source { file, dtype, shape, batch_bytes } = &*self.source;
        let batch = &file[self.index * batch_bytes..][..*batch_bytes];
        if stream.device().manager().name() == "cpu" {
            return Ok(Array::new(Buffer::from_slice(batch, stream)?, dtype, shape.clone()));
        }
        let (mut bytes, mut slots) = (Buffer::new(*batch_bytes, stream)?, self.slots.lock());
        while slots.len() < 2 {
            slots.push_back(PinnedBuffer::new(SLOT_BYTES.min(*batch_bytes), stream.device())?);
        }
        for (start, piece) in (0..).step_by(SLOT_BYTES).zip(batch.chunks(SLOT_BYTES)) {
            // Decoding or augmenting would go here.
            slots[0].write()?[..piece.len()].copy_from_slice(piece);
            bytes
                .slice_mut(start..start + piece.len())?
                .upload_pinned(&slots[0].slice(..piece.len())?, stream)?;
            slots.rotate_left(1);
        }
        Ok(Array::new(bytes, dtype, shape.clone()))
    }
}

/// An iterator of batches on the device. Its threads never take the GIL.
#[pyclass(frozen, module = "anyaccel_loader")]
pub struct Loader(Mutex<VecDeque<Prefetcher<Array>>>);

#[pymethods]
impl Loader {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__(&self, py: Python<'_>) -> PyResult<Option<Array>> {
        let next = || {
            let mut workers = self.0.lock();
            workers[0].next().inspect(|_| workers.rotate_left(1))
        };
        py.detach(next).transpose().map_err(raise)
    }
}
