//! Graphs for a backend that has none of its own: lists of work that the host replays.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{CaptureMark, DriverResult, GraphDriver, InsertedCopy, RawGraph, RawStream};

/// The work of one capture, in the order in which it was queued. That order respects every wait within it.
#[derive(Debug)]
pub struct Recording<W>(Arc<Mutex<Option<Vec<W>>>>);

impl<W> Clone for Recording<W> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<W> Recording<W> {
    /// Adds work at its end.
    pub fn push(&self, work: W) {
        self.0.lock().get_or_insert_default().push(work);
    }
}

/// The capture that one stream is in.
#[derive(Debug)]
pub struct CaptureSlot<W>(Mutex<Option<Recording<W>>>);

impl<W> Default for CaptureSlot<W> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<W> CaptureSlot<W> {
    /// Where the stream's work must go in place of being run, if it is in a capture that has not ended.
    pub fn recording(&self) -> Option<Recording<W>> {
        self.0.lock().clone().filter(|recording| recording.0.lock().is_some())
    }

    /// Puts the stream into a capture, as a wait for an event that was recorded in it must.
    pub fn join(&self, recording: Recording<W>) {
        *self.0.lock() = Some(recording);
    }
}

/// Makes a device a [`GraphDriver`].
///
/// # Safety
/// As for [`DeviceDriver`](super::DeviceDriver). While a stream has a [recording](CaptureSlot::recording), its work goes
/// there and is not run. An event that is recorded then keeps the recording, for the streams that wait for it to join.
#[allow(clippy::missing_safety_doc, reason = "stated once, on DeviceDriver")]
pub unsafe trait HostReplay: Send + Sync {
    /// One operation, with all that it needs to be queued any number of times.
    type Work: Send + Sync;

    /// The stream's slot.
    unsafe fn slot(&self, stream: RawStream) -> &CaptureSlot<Self::Work>;

    /// A copy within the device.
    fn copy_work(&self, dst: u64, src: u64, bytes: usize) -> Self::Work;

    /// Queues all of a graph's work, in order.
    unsafe fn replay(&self, graph: &Arc<[Self::Work]>, stream: RawStream) -> DriverResult;
}

// SAFETY: captured work is only stored, and a replay runs it in an order that respects every wait.
unsafe impl<D: HostReplay> GraphDriver for D {
    unsafe fn begin_capture(&self, stream: RawStream) -> DriverResult {
        // SAFETY: the caller vouches for the stream.
        unsafe { self.slot(stream) }.join(Recording(Arc::new(Mutex::new(Some(Vec::new())))));
        Ok(())
    }

    unsafe fn mark(&self, stream: RawStream, _spare: u64) -> DriverResult<Option<CaptureMark>> {
        // SAFETY: the caller vouches for the stream.
        let recording = unsafe { self.slot(stream) }.recording();
        let last = recording.and_then(|recording| recording.0.lock().as_ref()?.len().checked_sub(1));
        Ok(last.map(|last| CaptureMark(vec![last])))
    }

    unsafe fn end_capture(&self, stream: RawStream, copies: &[InsertedCopy<'_>]) -> DriverResult<RawGraph> {
        // SAFETY: the caller vouches for the stream.
        let recording = unsafe { self.slot(stream) }.recording();
        let captured = recording.and_then(|recording| recording.0.lock().take());
        let mut placed: Vec<_> = captured.into_iter().flatten().enumerate().collect();
        for &InsertedCopy { at, dst, src, bytes } in copies {
            placed.push((at.0[0], self.copy_work(dst, src, bytes)));
        }
        // The sort is stable, so each copy comes after the work of its mark.
        placed.sort_by_key(|&(place, _)| place);
        let graph: Arc<[D::Work]> = placed.into_iter().map(|(_, work)| work).collect();
        Ok(RawGraph::from_ptr(Box::into_raw(Box::new(graph))))
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> DriverResult {
        // SAFETY: the graph is a box of ours, and the caller vouches for the rest.
        unsafe { self.replay(&*graph.as_ptr(), stream) }
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> DriverResult {
        // SAFETY: the graph is a box of ours.
        drop(unsafe { Box::<Arc<[D::Work]>>::from_raw(graph.as_ptr()) });
        Ok(())
    }
}
