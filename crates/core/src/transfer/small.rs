//! Small batches, whose upload is queued by whoever takes them. That costs no more than a launch, and less than
//! another thread's being in the driver does.

use bytemuck::Pod;

use crate::memory::{Buffer, ViewMut};
use crate::stream::{Stream, capture};
use crate::{Error, Result};

const MOST_BYTES: usize = 8 << 10;

/// A copy of a batch's arrays, one after another.
pub struct Packed {
    bytes: Vec<u8>,
    limit: usize,
    pub(super) arrays: usize,
}

/// Uploads a batch from its packed bytes.
pub type Unpack<D> = Box<dyn Fn(&[u8], &Stream) -> Result<D> + Send>;

impl Packed {
    /// With room for no more than the stream's driver takes without waiting.
    pub(super) fn for_driver_of(stream: &Stream) -> Self {
        Self { bytes: Vec::new(), limit: MOST_BYTES.min(stream.open().traits.direct_copy_limit), arrays: 0 }
    }

    /// `None` if it does not fit.
    pub(super) fn add<T: Pod>(&mut self, array: &[T]) -> Option<Unpack<Buffer<T>>> {
        let range = self.bytes.len()..self.bytes.len() + size_of_val(array);
        if range.end > self.limit || size_of::<T>() == 0 {
            return None;
        }
        self.bytes.extend_from_slice(bytemuck::cast_slice(array));
        self.arrays += 1;
        Some(Box::new(move |bytes, stream| Buffer::from_bytes(&bytes[range.clone()], stream)))
    }
}

pub(super) struct SmallBatch<D> {
    pub(super) packed: Packed,
    pub(super) unpack: Unpack<D>,
    /// It has only small batches, so none waits behind what was queued for a later one.
    pub(super) stream: Stream,
}

impl<D> SmallBatch<D> {
    pub(super) fn upload(self) -> Result<D> {
        capture::aside(|| ready_on(&self.stream, (self.unpack)(&self.packed.bytes, &self.stream)?))
    }
}

impl<T: Pod> SmallBatch<Buffer<T>> {
    pub(super) fn upload_into(&self, mut input: ViewMut<'_, T>, stream: Option<&Stream>) -> Result<()> {
        Error::same_length(input.len, self.packed.bytes.len() / size_of::<T>())?;
        input.upload_bytes(&self.packed.bytes, stream)
    }
}

/// Marks a batch that was just uploaded as ready, so that its readers do not wait for later ones.
pub(super) fn ready_on<D>(stream: &Stream, batch: D) -> Result<D> {
    stream.sequence().tail().cover().map(|_| batch)
}
