//! Uploads from bytes of any alignment, as in a mapped file.

use bytemuck::Pod;

use crate::Result;
use crate::memory::{Buffer, ViewMut, cast_len};
use crate::stream::{Place, Stream};

macro_rules! uploading {
    ($($writable:ty),*) => {$(
        impl<T: Pod> $writable {
            /// As [`upload`](Self::upload), from the elements' bytes, which need not be aligned.
            pub fn upload_bytes<'s>(&mut self, src: &[u8], stream: impl Into<Option<&'s Stream>>) -> Result<()> {
                ViewMut::from(self).cast()?.upload(src, stream)
            }
        }
    )*};
}

uploading!(Buffer<T>, ViewMut<'_, T>);

impl<T: Pod> Buffer<T> {
    /// Allocates a buffer and uploads its elements' bytes, which need not be aligned.
    pub fn from_bytes<'s>(bytes: &[u8], place: impl Into<Place<'s>>) -> Result<Self> {
        let len = cast_len::<u8, T>(0, bytes.len())?;
        place.into().with(|stream| {
            let mut buffer = Self::new(len, stream)?;
            buffer.upload_bytes(bytes, stream).map(|()| buffer)
        })
    }
}
