//! Reading one tensor's elements.

use std::fs::File;
use std::io;
use std::num::NonZero;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, OnceLock};

use anyaccel_core::driver::DataType;
use anyaccel_core::{
    Buffer, DeviceManager, Error, Event, PinnedBuffer, Place, Result, Stream, ViewMut, Wait, bf16, f16,
};
use parking_lot::Mutex;
use safetensors::tensor::TensorInfo;

use super::header::TYPES;
use super::{SLAB, cannot};
use crate::Element;
use crate::convert::on_host;
use crate::host::in_pieces;

/// More gain nothing once they fill the link to a GPU.
static THREADS: LazyLock<usize> =
    LazyLock::new(|| std::thread::available_parallelism().map_or(1, NonZero::get).min(12));

/// The end of a reader's last upload. Waiting for it after the next one bounds the host memory in flight.
pub(super) type Uploads = Mutex<Option<Event>>;

#[derive(Debug)]
pub(super) struct Shard {
    pub(super) path: PathBuf,
    pub(super) file: File,
    /// Where its tensors start.
    pub(super) start: u64,
    pub(super) uploads: Arc<Uploads>,
}

/// A tensor in an open file.
///
/// Floats can be read as any float, rounded as by [`convert`](crate::convert), and integers as their own type. What has
/// no type here, such as `BOOL` and `F8_E4M3`, is read as its bytes, in `u8`.
#[derive(Debug, Clone)]
pub struct Tensor {
    name: String,
    stored: TensorInfo,
    shard: Arc<Shard>,
}

impl Tensor {
    pub(super) fn new(name: String, stored: TensorInfo, shard: Arc<Shard>) -> Self {
        Self { name, stored, shard }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its sizes, the slowest axis first.
    pub fn shape(&self) -> &[usize] {
        &self.stored.shape
    }

    /// The type of its elements as the file names it, such as `BF16`.
    pub fn dtype(&self) -> String {
        self.stored.dtype.to_string()
    }

    /// The elements that reading it gives.
    pub fn len(&self) -> usize {
        self.bytes() / self.element().size()
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.bytes() == 0
    }

    /// Reads it into a new buffer.
    pub fn load<'a, T: Element>(&self, place: impl Into<Place<'a>>) -> Result<Buffer<T>> {
        let place = place.into();
        let mut buffer = Buffer::new(self.len(), place)?;
        self.load_into(0, &mut buffer, place.stream()).map(|()| buffer)
    }

    /// Fills `target` with the elements from `first` on. The last upload may still be queued when it returns.
    ///
    /// If the file cannot be read to the end, a part of `target` has changed.
    pub fn load_into<'t, 's, T: Element>(
        &self,
        first: usize,
        target: impl Into<ViewMut<'t, T>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<()> {
        let (mut target, stream) = (target.into(), stream.into());
        let (len, device) = (target.len(), target.device());
        self.check::<T>(first, len)?;
        let stream = stream.cloned().map_or_else(|| device.manager().current_stream(device), Ok)?;
        for start in (0..len).step_by(SLAB / size_of::<T>()) {
            let end = len.min(start + SLAB / size_of::<T>());
            let mut slab = PinnedBuffer::<T>::new(end - start, device)?;
            self.read_into(first + start, slab.write()?)?;
            target.slice_mut(start..end)?.upload_pinned(&slab, &stream)?;
            let earlier = self.shard.uploads.lock().replace(stream.record()?);
            // A failure of that one is for its own device to report.
            let _ = earlier.map(|upload| upload.wait());
        }
        Ok(())
    }

    /// Reads it into host memory.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let too_large =
            |()| cannot("read", &self.shard.path, format!("{:?} does not fit in memory", self.name));
        let mut elements = bytemuck::try_zeroed_vec(self.len()).map_err(too_large)?;
        self.read_into(0, &mut elements).map(|()| elements)
    }

    /// Fills `target`, in host memory, with the elements from `first` on.
    pub fn read_into<T: Element>(&self, first: usize, target: &mut [T]) -> Result<()> {
        self.check::<T>(first, target.len())?;
        let (element, failure) = (self.element(), OnceLock::new());
        in_pieces(target, *THREADS, |start, piece| {
            let offset =
                self.shard.start + (self.stored.data_offsets.0 + (first + start) * element.size()) as u64;
            let file = &self.shard.file;
            let outcome = match element {
                _ if element == T::TYPE => read_at(file, offset, bytemuck::cast_slice_mut(piece)),
                DataType::F16 => read_converted::<f16, T>(file, offset, piece),
                DataType::Bf16 => read_converted::<bf16, T>(file, offset, piece),
                DataType::F32 => read_converted::<f32, T>(file, offset, piece),
                _ => read_converted::<f64, T>(file, offset, piece),
            };
            if let Err(cause) = outcome {
                failure.get_or_init(|| cause);
            }
        });
        failure.get().map_or(Ok(()), |cause| Err(cannot("read", &self.shard.path, cause)))
    }

    pub(super) fn bytes(&self) -> usize {
        self.stored.data_offsets.1 - self.stored.data_offsets.0
    }

    fn element(&self) -> DataType {
        TYPES.iter().find(|pair| pair.0 == self.stored.dtype).map_or(DataType::U8, |pair| pair.1)
    }

    fn check<T: Element>(&self, first: usize, count: usize) -> Result<()> {
        let (name, element, len) = (&self.name, self.element(), self.len());
        let is_float =
            |element| matches!(element, DataType::F16 | DataType::Bf16 | DataType::F32 | DataType::F64);
        if element != T::TYPE && !(is_float(element) && is_float(T::TYPE)) {
            return Err(Error::invalid(format!(
                "{name:?} is {}, which cannot be read as {}",
                self.dtype(),
                T::TYPE
            )));
        }
        if first > len || count > len - first {
            return Err(Error::invalid(format!(
                "{name:?} has {len} elements, and so not {count} from {first} on"
            )));
        }
        Ok(())
    }
}

/// Converts through a piece that stays in the core's cache.
fn read_converted<S: Element, T: Element>(file: &File, mut offset: u64, target: &mut [T]) -> io::Result<()> {
    const PIECE: usize = 1 << 15;
    let mut stored = vec![S::zeroed(); PIECE.min(target.len())];
    for target in target.chunks_mut(PIECE) {
        let stored = &mut stored[..target.len()];
        read_at(file, offset, bytemuck::cast_slice_mut(stored))?;
        on_host(stored, target);
        offset += size_of_val(stored) as u64;
    }
    Ok(())
}

/// Not through a mapping, which ends the process if the file is cut meanwhile.
fn read_at(file: &File, mut offset: u64, mut bytes: &mut [u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        #[cfg(unix)]
        let read = std::os::unix::fs::FileExt::read_at(file, bytes, offset);
        #[cfg(windows)]
        let read = std::os::windows::fs::FileExt::seek_read(file, bytes, offset);
        match read {
            Ok(0) => return Err(io::Error::other("it was cut while it was open")),
            Ok(count) => (offset, bytes) = (offset + count as u64, &mut bytes[count..]),
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(cause),
        }
    }
    Ok(())
}
