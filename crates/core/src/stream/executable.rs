//! The driver's graph, which a communicator may have to destroy before its owner does.

use std::sync::Arc;

use parking_lot::Mutex;

use super::launch_log::Launched;
use crate::device::OpenDevice;
use crate::driver::{GraphDriver, RawGraph, RawStream};
use crate::{Error, Result};

/// Something besides buffers that a graph's work needs.
pub(crate) type Kept = Arc<dyn Send + Sync>;

/// Dropping it destroys the graph, so it must be kept until its replays have run.
pub(crate) struct Executable {
    open: &'static OpenDevice,
    graphs: &'static dyn GraphDriver,
    raw: Mutex<Option<RawGraph>>,
    _kept: Vec<Kept>,
    /// Its kernels, for the message of a fault.
    pub(crate) launches: Arc<[Launched]>,
}

impl Executable {
    pub(super) fn new(
        open: &'static OpenDevice,
        graphs: &'static dyn GraphDriver,
        raw: RawGraph,
        kept: Vec<Kept>,
        launches: Vec<Launched>,
    ) -> Self {
        Self { open, graphs, raw: Mutex::new(Some(raw)), _kept: kept, launches: launches.into() }
    }

    /// # Safety
    /// The stream is of its device, and this and the graph's buffers are kept until the replay has run.
    pub(crate) unsafe fn launch(&self, stream: RawStream) -> Result<()> {
        let raw = self.raw.lock();
        let graph = raw.ok_or_else(|| Error::invalid("the graph has ended with its communicator"))?;
        // SAFETY: the graph is live, and the caller vouches for the rest.
        self.open.call(|_| unsafe { self.graphs.launch_graph(graph, stream) })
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
