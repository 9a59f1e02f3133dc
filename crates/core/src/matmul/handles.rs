//! The library's handles. One may hold device memory that its products use, so those must never run at once.

use parking_lot::Mutex;

use crate::Result;
use crate::device::OpenDevice;
use crate::driver::{BlasDriver, BlasHandle};
use crate::process::{Lazy, Table};
use crate::stream::{Stream, capture};

pub(super) type Handle = &'static dyn BlasHandle;

/// By sequence.
static OF_STREAMS: Table<Lazy<Handle>> = Table::new();
/// By device, those of graphs that are gone.
static IDLE: Table<Mutex<Vec<Handle>>> = Table::new();

/// A handle that a graph has until it is dropped and its replays have run.
struct OfGraph(&'static OpenDevice, Handle);

impl Drop for OfGraph {
    fn drop(&mut self) {
        if !self.0.is_forked() {
            IDLE.at(self.0.device.id()).lock().push(self.1);
        }
    }
}

/// The handle for work that this thread queues on `stream` now.
pub(super) fn handle(blas: &'static dyn BlasDriver, stream: &Stream) -> Result<Handle> {
    let open = stream.open();
    let create = || open.call(|_| blas.create_handle()).map(|handle| &*Box::leak(handle));
    if !capture::is_active() {
        return OF_STREAMS.at(stream.sequence().id).get_or_try(create).copied();
    }
    let kept = capture::keep(stream, || {
        let idle = IDLE.at(open.device.id()).lock().pop();
        Ok(OfGraph(open, idle.map_or_else(create, Ok)?))
    });
    kept.map(|kept| kept.1)
}
