//! Graphs: a capture's work, in the order in which it was queued.

use std::sync::Arc;

use anyaccel_core::driver::{
    CaptureMark, DriverError, DriverResult, Failure, GraphDriver, GraphEditor, InsertedCopy, RawGraph,
    RawStream,
};
use parking_lot::Mutex;

use crate::device::CpuDevice;
use crate::queue::{Health, Queue};
use crate::work::Work;

/// Its handle and its unfinished launches share it, so a change is made to a clone.
#[derive(Clone)]
struct Graph {
    captured: Arc<[Work]>,
    /// In order of how much captured work precedes each.
    inserted: Vec<(usize, Arc<Work>)>,
}

impl Graph {
    /// # Safety
    /// As for [`Work::run`].
    unsafe fn run(&self, health: &Health) -> DriverResult {
        // SAFETY: passed on to the caller.
        let run = |work: &Work| unsafe { work.run(health) };
        let mut next = 0;
        for (place, work) in &self.inserted {
            self.captured[next..*place].iter().chain([&**work]).try_for_each(run)?;
            next = *place;
        }
        self.captured[next..].iter().try_for_each(run)
    }
}

// SAFETY: captured work is only stored, and a replay runs it in an order that respects every wait.
unsafe impl GraphDriver for CpuDevice {
    fn editor(&self) -> Option<&dyn GraphEditor> {
        Some(self)
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> DriverResult {
        // SAFETY: the stream is ours.
        unsafe { Queue::from_raw(stream) }.join(Arc::new(Mutex::new(Some(Vec::new()))));
        Ok(())
    }

    unsafe fn end_capture(&self, stream: RawStream) -> DriverResult<RawGraph> {
        // SAFETY: the stream is ours.
        let work =
            unsafe { Queue::from_raw(stream) }.recording().and_then(|recording| recording.lock().take());
        let graph = Graph { captured: work.unwrap_or_default().into(), inserted: Vec::new() };
        Ok(RawGraph::from_ptr(Box::into_raw(Box::new(Arc::new(graph)))))
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> DriverResult {
        // SAFETY: both handles are ours, and the graph's memory is kept until this has run.
        unsafe {
            let (queue, graph) = (Queue::from_raw(stream), Arc::<Graph>::clone(&*graph.as_ptr()));
            queue.run(move || graph.run(queue.health))
        }
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> DriverResult {
        // SAFETY: the graph is a box of ours.
        drop(unsafe { Box::<Arc<Graph>>::from_raw(graph.as_ptr()) });
        Ok(())
    }
}

// SAFETY: a copy runs after all that was captured before its mark, and before all the rest.
unsafe impl GraphEditor for CpuDevice {
    unsafe fn mark(&self, stream: RawStream) -> DriverResult<Option<CaptureMark>> {
        // SAFETY: the stream is ours.
        let recording = unsafe { Queue::from_raw(stream) }.recording();
        let place = recording.and_then(|recording| recording.lock().as_ref().map(Vec::len));
        Ok(place.filter(|&place| place > 0).map(CaptureMark::new))
    }

    unsafe fn insert_copies(&self, graph: RawGraph, copies: &[InsertedCopy<'_>]) -> DriverResult {
        let placed = |&InsertedCopy { at, dst, src, bytes, .. }: &InsertedCopy<'_>| {
            Some((*at.downcast_ref::<usize>()?, Arc::new(Work::Copy { dst, src, bytes })))
        };
        let copies: Option<Vec<_>> = copies.iter().map(placed).collect();
        let copies = copies.ok_or_else(|| DriverError::new(Failure::Call, "a mark is another driver's"))?;
        // SAFETY: the graph is a box of ours, and no other call uses it.
        let Graph { inserted, .. } = Arc::make_mut(unsafe { &mut *graph.as_ptr::<Arc<Graph>>() });
        inserted.extend(copies);
        inserted.sort_by_key(|&(place, _)| place);
        Ok(())
    }
}
