//! Giving a buffer to another library.

use super::abi::CPU;
use super::tensor::{DlpackTensor, count, on_drop};
use crate::collective::Number;
use crate::memory::{Buffer, Returned};
use crate::order::{Access, Extent};
use crate::stream::{Stream, Work, capture};
use crate::{Error, Result};

impl<T: Number> Buffer<T> {
    /// Gives the buffer to another library as a row-major array of this shape, with no copy.
    ///
    /// `stream` is the consumer's, and waits for all work on the buffer. When the tensor is deleted, the memory is reused
    /// only after the work that is on `stream` by then. The consumer must itself order any other stream that it uses.
    ///
    /// The host blocks on the CPU, where consumers have no stream, and for unfinished collectives that the contents come
    /// from, since a consumer could not be told of their abort. A buffer that a live [`Graph`](crate::Graph) uses is refused.
    pub fn into_dlpack(self, shape: &[usize], stream: &Stream) -> Result<DlpackTensor, Returned<Self>> {
        let device = match self.prepare_export(shape, stream) {
            Ok(device) => device,
            Err(error) => return Err(Returned::new(error, self)),
        };
        let (address, stream) = (if self.is_empty() { 0 } else { self.address }, stream.clone());
        let owner = on_drop(move || self.free_behind(&stream));
        Ok(DlpackTensor { address, device, data_type: T::TYPE, shape: shape.to_vec(), owner })
    }

    /// Makes the contents ready for the consumer, and gives their device.
    fn prepare_export(&self, shape: &[usize], stream: &Stream) -> Result<(i32, i32)> {
        let device = self.device().to_dlpack()?;
        self.device().own("the stream", stream.device())?;
        capture::refuse("a DLPack export")?;
        stream.open().check()?;
        Error::same_length(self.len, count(shape)?)?;
        let extent = Extent::of::<T>(self.address, self.len);
        if self.allocation.is_in_a_graph(extent) {
            return Err(Error::invalid(
                "a buffer cannot be exported while a graph uses it or its memory; drop the graph first, with its whole \
                 `GraphPool`, or export a copy from `clone_to`",
            ));
        }
        for source in self.allocation.sources(extent) {
            source.check().and_then(|()| source.wait()).and_then(|()| source.confirm())?;
        }
        let all = &[Access::Write(&self.allocation, extent)];
        if device.0 == CPU {
            // The host blocks anyway, and this spares the stream a wait.
            all[0].dependencies().waits.iter().try_for_each(|at| at.wait())?;
        }
        stream.submit(Work::Uncaptured("DLPack export"), all, |_| Ok(()))?;
        if device.0 == CPU {
            stream.synchronize()?;
        }
        Ok(device)
    }

    /// Drops it, with all that is on `stream` as a use. This may run within a capture, so it is not submitted as work.
    fn free_behind(self, stream: &Stream) {
        if stream.open().check().is_err() {
            return;
        }
        let (sequence, extent) = (stream.sequence(), Extent::of::<T>(self.address, self.len));
        self.allocation.note_read(extent, sequence.advance());
        // Without it, the memory also waits for work that is queued later.
        let _ = sequence.record(false);
    }
}
