//! Buckets that are filled and emptied through the host, for any of burn's backends.

use anyaccel::{Buffer, Error, Event, Result, Stream, Wait};
use burn::backend::ops::FloatTensorOps;
use burn::backend::{Dispatch, DispatchTensor, read_sync};
use burn::tensor::{Device, TensorData};

use crate::bucket::{ALIGNMENT, Bucket};

/// Packs the buckets, has `start` queue collectives on them, and gives each slot's tensor once those have ended.
pub(crate) fn reduce(
    buckets: &[Bucket<'_>],
    device: &Device,
    stream: &Stream,
    start: impl FnOnce(&mut [Buffer<u8>]) -> Result<Vec<Event>>,
) -> Result<Vec<DispatchTensor>> {
    let mut buffers = buckets.iter().map(|bucket| pack(bucket, stream)).collect::<Result<Vec<_>>>()?;
    start(&mut buffers)?.iter().try_for_each(Wait::wait)?;
    let mut tensors = Vec::new();
    for (bucket, buffer) in buckets.iter().zip(buffers) {
        for slot in &bucket.slots {
            let bytes = buffer.slice(slot.range.clone())?.to_vec(stream)?;
            let data = TensorData::try_from_bytes_vec(bytes, slot.parameter.shape.clone(), bucket.dtype);
            tensors.push(Dispatch::float_from_data(data.map_err(Error::host)?, device.as_dispatch()));
        }
    }
    Ok(tensors)
}

fn pack(bucket: &Bucket<'_>, stream: &Stream) -> Result<Buffer<u8>> {
    let mut buffer = Buffer::new(bucket.bytes, stream)?;
    for slot in &bucket.slots {
        let mut written = slot.range.start;
        if let Some(gradient) = &slot.gradient {
            let data = read_sync(Dispatch::float_into_data(gradient.clone())).map_err(Error::host)?;
            buffer.slice_mut(slot.range.clone())?.upload(data.as_bytes(), stream)?;
            written = slot.range.end;
        }
        buffer.slice_mut(written..slot.range.end.next_multiple_of(ALIGNMENT))?.fill(0, stream)?;
    }
    Ok(buffer)
}
