//! Adding copies to a graph after its capture.

use std::any::Any;

use super::{DriverResult, RawGraph, RawStream};

/// A place in a capture, in whatever form its driver needs.
pub type CaptureMark = Box<dyn Any + Send + Sync>;

/// A copy within the device, and its place in a graph.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct InsertedCopy<'a> {
    /// A mark of the graph's capture.
    pub at: &'a CaptureMark,
    /// The address to write.
    pub dst: u64,
    /// The address to read.
    pub src: u64,
    /// How much to copy. It is not zero.
    pub bytes: usize,
}

/// Adds copies to a graph. Core needs that to let the buffers of a capture share memory.
///
/// # Safety
/// As for [`DeviceDriver`](super::DeviceDriver).
#[allow(clippy::missing_safety_doc, reason = "stated once, on DeviceDriver")]
pub unsafe trait GraphEditor: Send + Sync {
    /// Marks the place that a capturing stream has reached, and adds nothing to the graph. `None` if no work precedes it.
    ///
    /// After an error the capture must go on as if this had not been called.
    unsafe fn mark(&self, stream: RawStream) -> DriverResult<Option<CaptureMark>>;

    /// Makes the graph's later launches run each copy as if it had been captured at its mark. Launches that are already
    /// queued stay as they are. Core makes no other call on the graph meanwhile, and after an error launches it only if a
    /// later call, with these copies among its own, succeeds.
    unsafe fn insert_copies(&self, graph: RawGraph, copies: &[InsertedCopy<'_>]) -> DriverResult;
}
