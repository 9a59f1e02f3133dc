//! Graphs: a replay is one job of its stream.

use std::sync::Arc;

use anyaccel_core::driver::{CaptureSlot, DriverResult, HostReplay, RawStream};

use crate::device::CpuDevice;
use crate::queue::Queue;
use crate::work::Work;

// SAFETY: `Queue::submit` and `Event` honour a stream's recording.
unsafe impl HostReplay for CpuDevice {
    type Work = Work;

    unsafe fn slot(&self, stream: RawStream) -> &CaptureSlot<Work> {
        // SAFETY: the stream is ours.
        unsafe { Queue::from_raw(stream) }.capture()
    }

    fn copy_work(&self, dst: u64, src: u64, bytes: usize) -> Work {
        Work::Copy { dst, src, bytes }
    }

    unsafe fn replay(&self, graph: &Arc<[Work]>, stream: RawStream) -> DriverResult {
        // SAFETY: the stream is ours, and the graph's memory is kept until this has run.
        unsafe { Queue::from_raw(stream).replay(graph.clone()) }
    }
}
