//! The transfer methods of buffers and their ranges.

use bytemuck::Pod;

use super::{Layout, device, host, peer, strided};
use crate::Result;
use crate::memory::{Buffer, PinnedView, PinnedViewMut, Returned, View, ViewMut};
use crate::stream::{Place, Stream};

macro_rules! reading {
    ($($readable:ty),*) => {$(
        impl<T: Pod> $readable {
            /// Copies it into ordinary memory of the same length. Blocks until the data has arrived.
            pub fn download<'s>(&self, dst: &mut [T], stream: impl Into<Option<&'s Stream>>) -> Result<()> {
                Stream::or_current(stream.into(), self.device(), |stream| host::download(self.into(), dst, stream))
            }

            /// Downloads it into a new vector.
            pub fn to_vec<'s>(&self, stream: impl Into<Option<&'s Stream>>) -> Result<Vec<T>> {
                let mut elements = Vec::new();
                Stream::or_current(stream.into(), self.device(), |stream| host::download_vec(self.into(), &mut elements, stream))?;
                Ok(elements)
            }

            /// Queues a copy into a [`PinnedBuffer`](crate::PinnedBuffer), or a range of one, of the same length. The host does not block.
            pub fn download_pinned<'p, 's, P>(&self, dst: &'p mut P, stream: impl Into<Option<&'s Stream>>) -> Result<()>
            where
                &'p mut P: Into<PinnedViewMut<'p, T>>,
            {
                Stream::or_current(stream.into(), self.device(), |stream| host::download_pinned(self.into(), dst.into(), stream))
            }

            /// A new buffer with a copy of it, on this or any other device, by the route of [`Buffer::copy_from`].
            #[track_caller]
            pub fn clone_to<'s>(&self, place: impl Into<Place<'s>>) -> Result<Buffer<T>> {
                Buffer::filled_by(self.len, place.into(), |copy, stream| copy.copy_from(self, stream))
            }
        }
    )*};
}

macro_rules! writing {
    ($($writable:ty),*) => {$(
        impl<T: Pod> $writable {
            /// Queues setting every element to `value`.
            ///
            /// On a GPU, a value that does not repeat every four bytes takes the kernels of [`copy_strided`](Self::copy_strided).
            pub fn fill<'s>(&mut self, value: T, stream: impl Into<Option<&'s Stream>>) -> Result<()> {
                Stream::or_current(stream.into(), self.device(), |stream| device::fill(self.into(), value, stream))
            }

            /// Copies ordinary memory of the same length into it. `src` may change as soon as this returns.
            ///
            /// It may block until the stream's earlier work and the copy have run.
            pub fn upload<'s>(&mut self, src: &[T], stream: impl Into<Option<&'s Stream>>) -> Result<()> {
                Stream::or_current(stream.into(), self.device(), |stream| host::upload(self.into(), src, stream))
            }

            /// Queues a copy from a [`PinnedBuffer`](crate::PinnedBuffer), or a range of one, of the same length. The host does not block.
            pub fn upload_pinned<'p, 's, P>(&mut self, src: &'p P, stream: impl Into<Option<&'s Stream>>) -> Result<()>
            where
                &'p P: Into<PinnedView<'p, T>>,
            {
                Stream::or_current(stream.into(), self.device(), |stream| host::upload_pinned(self.into(), src.into(), stream))
            }

            /// Copies a buffer or range of the same length, from any device of any backend.
            ///
            /// On one device or from a peer, the copy is queued and the host does not block. Otherwise it goes
            /// through the host, which blocks, and reads on the current stream of the source's device.
            pub fn copy_from<'v, 's>(&mut self, src: impl Into<View<'v, T>>, stream: impl Into<Option<&'s Stream>>) -> Result<()> {
                Stream::or_current(stream.into(), self.device(), |stream| peer::copy(self.into(), src.into(), stream))
            }

            /// Queues a copy of the slice `from` of `src`, on the same device, into the slice `to` of this array.
            ///
            /// The two shapes must be equal, apart from axes of length 1. On a GPU it is one launch. The first on a
            /// device compiles and loads the kernels, which may wait for that device. With no compiler library it is
            /// a driver's call for each plane, which can be hundreds of times slower.
            pub fn copy_strided<'v, 's>(
                &mut self,
                to: &Layout,
                src: impl Into<View<'v, T>>,
                from: &Layout,
                stream: impl Into<Option<&'s Stream>>,
            ) -> Result<()> {
                Stream::or_current(stream.into(), self.device(), |stream| strided::copy(self.into(), to, src.into(), from, stream))
            }
        }
    )*};
}

reading!(Buffer<T>, View<'_, T>, ViewMut<'_, T>);
writing!(Buffer<T>, ViewMut<'_, T>);

impl<T: Pod> Buffer<T> {
    /// Allocates `len` elements and queues zeroing them.
    #[track_caller]
    pub fn zeroed<'s>(len: usize, place: impl Into<Place<'s>>) -> Result<Self> {
        Self::filled_by(len, place.into(), |buffer, stream| buffer.fill(T::zeroed(), stream))
    }

    /// Allocates a buffer and [uploads](Self::upload) `data` into it.
    #[track_caller]
    pub fn from_slice<'s>(data: &[T], place: impl Into<Place<'s>>) -> Result<Self> {
        Self::filled_by(data.len(), place.into(), |buffer, stream| buffer.upload(data, stream))
    }

    /// Moves it to another device by the route of [`copy_from`](Self::copy_from). To its own device, nothing is copied.
    #[track_caller]
    pub fn move_to<'s>(self, place: impl Into<Place<'s>>) -> Result<Self, Returned<Self>> {
        let place = place.into();
        if place.device() == self.device() {
            return Ok(self);
        }
        self.clone_to(place).map_err(|error| Returned::new(error, self))
    }

    #[track_caller]
    fn filled_by(
        len: usize,
        place: Place<'_>,
        fill: impl FnOnce(&mut Self, &Stream) -> Result<()>,
    ) -> Result<Self> {
        let caller = std::panic::Location::caller();
        place.with(|stream| {
            let mut buffer = Self::allocate(len, stream.into(), caller)?;
            fill(&mut buffer, stream).map(|()| buffer)
        })
    }
}
