//! What a prefetcher's thread does with each batch.

use super::batch::Batch;
use super::host::IN_BACKGROUND;
use super::small::{Packed, SmallBatch, ready_on};
use crate::Result;
use crate::memory::Cache;
use crate::stream::pool::Pools;
use crate::stream::{Priority, Stream};

pub(super) enum Ready<D> {
    Uploaded(D),
    Small(SmallBatch<D>),
}

impl<D> Ready<D> {
    pub(super) fn into_uploaded(self) -> Result<D> {
        match self {
            Self::Uploaded(batch) => Ok(batch),
            Self::Small(batch) => batch.upload(),
        }
    }
}

pub(super) struct Uploader<'a> {
    stream: &'a Stream,
    /// Taken for the first small batch.
    small_stream: Option<Stream>,
    depth: usize,
    /// The most buffers that a batch has had.
    arrays: usize,
}

impl<'a> Uploader<'a> {
    /// For this thread, which does nothing else.
    pub(super) fn new(stream: &'a Stream, depth: usize) -> Self {
        IN_BACKGROUND.set(true);
        Self { stream, small_stream: None, depth, arrays: 1 }
    }

    /// Uploads it, unless it is small and `may_leave_small` says that its taker will.
    pub(super) fn prepare<B: Batch>(
        &mut self,
        batch: B,
        may_leave_small: bool,
    ) -> Result<Ready<B::OnDevice>> {
        let mut packed = Packed::for_driver_of(self.stream);
        if let Some(unpack) = may_leave_small.then(|| batch.pack_small(&mut packed)).flatten() {
            let stream = match &mut self.small_stream {
                Some(stream) => stream.clone(),
                none => none.insert(Pools::of(self.stream.device())?.exclusive(Priority::NORMAL)?).clone(),
            };
            self.arrays = self.arrays.max(packed.arrays);
            return self
                .wait_for_device(&stream)
                .map(|()| Ready::Small(SmallBatch { packed, unpack, stream }));
        }
        self.wait_for_device(self.stream)?;
        let allocations = || Cache::of(self.stream).counts().1;
        let (before, uploaded) = (allocations(), batch.upload(self.stream)?);
        self.arrays = self.arrays.max((allocations() - before) as usize);
        ready_on(self.stream, uploaded).map(Ready::Uploaded)
    }

    /// A host that runs far ahead of the device would otherwise fill its memory with batches.
    fn wait_for_device(&self, stream: &Stream) -> Result<()> {
        Cache::of(stream).settle(self.arrays * (self.depth + 1))
    }
}
