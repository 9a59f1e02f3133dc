//! Ending the use of memory that its owner has lent for a while.

use std::sync::Arc;

use bytemuck::Pod;

use super::{Buffer, View};
use crate::order::{Access, Allocation, Use};
use crate::stream::{Stream, Work, capture};
use crate::{Error, Result};

impl<T: Pod> Buffer<T> {
    /// Makes it an error from now on to capture work on it, so that no [`Graph`](crate::Graph) can stand in the way
    /// of [handing it back](Self::hand_back). A buffer that a live graph already uses is refused.
    pub fn forbid_capture(&mut self) -> Result<()> {
        capture::refuse(Allocation::BORROWED)?;
        self.allocation.open.check()?;
        let extent = View::from(&*self).extent();
        if self.allocation.is_in_a_graph(extent) {
            return Err(Error::invalid("a graph already uses this buffer"));
        }
        self.allocation.forbid_capture(extent);
        Ok(())
    }

    /// Drops an [adopted](Self::adopt) buffer, and makes `stream`, its owner's, wait for all work on it so far.
    ///
    /// The owner could not be told of an abort. So the host blocks for unfinished collectives that use the buffer or
    /// that its contents come from, and poisoned contents are an error. So is a buffer that a live graph uses, as a
    /// replay could follow. The stream waits even then.
    pub fn hand_back(self, stream: &Stream) -> Result<()> {
        self.order_before(stream)
    }

    /// As [`hand_back`](Self::hand_back), but if that succeeds, the owner of a whole buffer is dropped at once. That
    /// spares an event, and a thread's waiting for it.
    ///
    /// # Safety
    /// The buffer must be an adopted one. Without its owner, its memory must stay valid for the work that is on `stream`
    /// when this returns, as it does with an allocator that frees in the order of that stream.
    pub unsafe fn hand_back_in_order(mut self, stream: &Stream) -> Result<()> {
        self.order_before(stream)?;
        let is_whole = View::from(&self).extent() == self.allocation.extent;
        if let Some(allocation) = Arc::get_mut(&mut self.allocation).filter(|_| is_whole) {
            allocation.forget_uses();
        }
        Ok(())
    }

    fn order_before(&self, stream: &Stream) -> Result<()> {
        self.device().own("the stream", stream.device())?;
        capture::refuse(Allocation::BORROWED)?;
        stream.open().check()?;
        let extent = View::from(self).extent();
        // It follows reads too, and is not refused for poison.
        let all = Access::Replace(&self.allocation, extent);
        let (uses, sources) = (all.dependencies().waits, self.allocation.sources(extent));
        let mut collectives = uses.iter().filter(|at| at.sequence.deferred.is_some()).chain(&sources);
        let ended = collectives.try_for_each(|at| at.wait());
        let ordered = stream.submit(Work::Uncaptured("hand back"), &[all], |_| Ok(()));
        sources.iter().try_for_each(Use::confirm).and(ended).and(ordered)?;
        if self.allocation.is_in_a_graph(extent) {
            return Err(Error::invalid(
                "a graph still uses this buffer; drop it before handing the buffer back",
            ));
        }
        Ok(())
    }
}
