//! The driver's graph, which a communicator may have to destroy before its owner does.

use parking_lot::Mutex;

use crate::device::OpenDevice;
use crate::driver::{DriverResult, GraphDriver, InsertedCopy, RawGraph, RawStream};
use crate::{Error, Result};

/// Dropping it destroys the graph, so it must be kept until its replays have run.
pub(crate) struct Executable {
    pub(super) open: &'static OpenDevice,
    graphs: &'static dyn GraphDriver,
    raw: Mutex<Option<RawGraph>>,
}

impl Executable {
    pub(super) fn new(open: &'static OpenDevice, graphs: &'static dyn GraphDriver, raw: RawGraph) -> Self {
        Self { open, graphs, raw: Mutex::new(Some(raw)) }
    }

    /// # Safety
    /// The stream is of its device, and this and the graph's buffers are kept until the replay has run.
    pub(super) unsafe fn launch(&self, stream: RawStream) -> Result<()> {
        // SAFETY: the graph is live, and the caller vouches for the rest.
        self.call(|graph| unsafe { self.graphs.launch_graph(graph, stream) })
    }

    /// # Safety
    /// The marks are of its capture, and the ranges are kept until its replays have run.
    pub(super) unsafe fn insert_copies(&self, copies: &[InsertedCopy<'_>]) -> Result<()> {
        let editor = self.graphs.editor().ok_or_else(|| self.open.device.unsupported("changing a graph"))?;
        // SAFETY: the graph is live and locked, and the caller vouches for the rest.
        self.call(|graph| unsafe { editor.insert_copies(graph, copies) })
    }

    #[inline]
    fn call(&self, call: impl FnOnce(RawGraph) -> DriverResult) -> Result<()> {
        let raw = self.raw.lock();
        let graph = raw.ok_or_else(|| Error::invalid("the graph has ended with its communicator"))?;
        self.open.call(|_| call(graph))
    }

    /// # Safety
    /// Every replay has run.
    pub(crate) unsafe fn destroy(&self) {
        if let Some(raw) = self.raw.lock().take() {
            // SAFETY: passed on to the caller. Nothing has the handle any more.
            let _ = self.open.call(|_| unsafe { self.graphs.destroy_graph(raw) });
        }
    }
}

impl Drop for Executable {
    fn drop(&mut self) {
        // SAFETY: its owners keep it until its replays have run.
        unsafe { self.destroy() }
    }
}
