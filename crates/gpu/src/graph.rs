//! Capturing and replaying graphs.

use std::ptr::null_mut;

use anyaccel_core::driver::{
    DriverError, DriverResult, Failure, GraphDriver, GraphEditor, RawGraph, RawStream,
};

use crate::calls::run;
use crate::{Gpu, Graphs, Outcome, Vendor};

/// What a [`RawGraph`] points to.
pub(crate) struct Graph<V: Vendor> {
    /// What was captured, which is kept so that it can be changed.
    pub(crate) source: *mut V::Graph,
    pub(crate) executable: *mut V::Executable,
    /// Those from before a change, whose launches may still be running.
    pub(crate) replaced: Vec<*mut V::Executable>,
    /// The nodes that were added to `source` after the capture. After a failure it is only partly changed, and of no more use.
    pub(crate) inserted: DriverResult<Vec<usize>>,
}

impl<V: Vendor> Gpu<V> {
    /// # Safety
    /// The device is current, and `source` is a graph of its own.
    pub(crate) unsafe fn instantiate(&self, source: *mut V::Graph) -> Outcome<*mut V::Executable> {
        let (_arguments, mut executable) = (self.lock_arguments(), null_mut());
        // SAFETY: passed on to the caller.
        unsafe { run!(self.calls.instantiate, &mut executable, source, 0) }.map(|()| executable)
    }
}

// SAFETY: as for `DeviceDriver`. A relaxed capture of a non-blocking stream restricts nothing else.
unsafe impl<V: Vendor> GraphDriver for Gpu<V> {
    fn allows_circular_waits(&self) -> bool {
        V::CIRCULAR_WAITS
    }

    fn allows_branches(&self) -> bool {
        self.vendor.graphs() == Graphs::All
    }

    fn editor(&self) -> Option<&dyn GraphEditor> {
        self.allows_branches().then_some(self)
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> DriverResult {
        if self.vendor.graphs() == Graphs::None {
            return Err(DriverError::new(Failure::Unsupported, "graphs with a runtime as old as this one"));
        }
        // SAFETY: the caller vouches for the stream.
        self.enter(|calls| unsafe { run!(calls.begin_capture, stream.as_ptr(), V::RELAXED_CAPTURE) })
    }

    unsafe fn end_capture(&self, stream: RawStream) -> DriverResult<RawGraph> {
        let mut source = null_mut();
        // SAFETY: the caller vouches for the stream, and the graph is ours.
        let executable = self.enter(|calls| unsafe {
            run!(calls.end_capture, stream.as_ptr(), &mut source)?;
            self.instantiate(source).inspect_err(|_| _ = run!(calls.destroy_graph, source))
        })?;
        let graph = Graph::<V> { source, executable, replaced: Vec::new(), inserted: Ok(Vec::new()) };
        Ok(RawGraph::from_ptr(Box::into_raw(Box::new(graph))))
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> DriverResult {
        let _turn = self.turn(stream);
        let _arguments = self.lock_arguments();
        // SAFETY: the caller vouches for both handles.
        self.enter(|calls| unsafe {
            run!(calls.launch_executable, (*graph.as_ptr::<Graph<V>>()).executable, stream.as_ptr())
        })
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> DriverResult {
        // SAFETY: the graph is a box of ours.
        let graph = unsafe { Box::<Graph<V>>::from_raw(graph.as_ptr()) };
        // SAFETY: its launches have run.
        self.enter(|calls| unsafe {
            let executables = graph.replaced.iter().chain([&graph.executable]);
            let destroyed = executables.map(|&executable| run!(calls.destroy_executable, executable));
            destroyed.fold(run!(calls.destroy_graph, graph.source), Outcome::and)
        })
    }
}
