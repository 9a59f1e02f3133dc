//! Adding copies to a graph after its capture.

use std::any::Any;

use super::{DriverResult, RawGraph, RawStream};

/// A place in a capture, in whatever form its driver needs.
///
/// It may be dropped on any thread, before or after its graph is destroyed, and also when the capture fails.
#[derive(Debug)]
pub struct CaptureMark(Box<dyn Any + Send + Sync>);

impl CaptureMark {
    /// A mark that holds `place`.
    pub fn new(place: impl Any + Send + Sync) -> Self {
        Self(Box::new(place))
    }

    /// What it holds, if that is a `T`.
    pub fn downcast_ref<T: Any>(&self) -> Option<&T> {
        self.0.downcast_ref()
    }
}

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
    /// Marks the place that a capturing stream has reached, and adds nothing to the graph. `None` only if no work precedes it.
    ///
    /// A place that cannot be marked is an error. After an error the capture must go on as if this had not been called.
    unsafe fn mark(&self, stream: RawStream) -> DriverResult<Option<CaptureMark>>;

    /// Makes the graph's later launches run each copy as if it had been captured at its mark. Inserted copies need no order
    /// among themselves, and their ranges stay allocated for all later launches. Launches that are already queued stay as they are.
    ///
    /// Core makes no other call on the graph meanwhile, and after an error launches it only if a later call succeeds. None of a
    /// failed call's copies may ever run: either the graph is unchanged, or every later call fails.
    unsafe fn insert_copies(&self, graph: RawGraph, copies: &[InsertedCopy<'_>]) -> DriverResult;
}
