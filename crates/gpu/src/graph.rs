//! Capturing and replaying graphs.

use std::ptr::null_mut;

use anyaccel_core::driver::{DriverResult, GraphDriver, RawGraph, RawStream};

use crate::calls::run;
use crate::{Gpu, Vendor};

// SAFETY: as for `DeviceDriver`. A relaxed capture of a non-blocking stream restricts nothing else.
unsafe impl<V: Vendor> GraphDriver for Gpu<V> {
    fn allows_circular_waits(&self) -> bool {
        V::CIRCULAR_WAITS
    }

    unsafe fn begin_capture(&self, stream: RawStream) -> DriverResult {
        // SAFETY: the caller vouches for the stream.
        self.enter(|calls| unsafe { run!(calls.begin_capture, stream.as_ptr(), V::RELAXED_CAPTURE) })
    }

    unsafe fn end_capture(&self, stream: RawStream) -> DriverResult<RawGraph> {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        // SAFETY: the caller vouches for the stream. The graph is ours, and an executable does not need it.
        self.enter(|calls| unsafe {
            run!(calls.end_capture, stream.as_ptr(), &mut graph)?;
            let _arguments = self.lock_arguments();
            let instantiated = run!(calls.instantiate, &mut executable, graph, 0);
            let destroyed = run!(calls.destroy_graph, graph);
            if instantiated.is_ok() && destroyed.is_err() {
                let _ = run!(calls.destroy_executable, executable);
            }
            instantiated.and(destroyed)
        })?;
        Ok(RawGraph::from_ptr(executable))
    }

    unsafe fn launch_graph(&self, graph: RawGraph, stream: RawStream) -> DriverResult {
        let _turn = self.turn(stream);
        let _arguments = self.lock_arguments();
        // SAFETY: the caller vouches for both handles.
        self.enter(|calls| unsafe { run!(calls.launch_executable, graph.as_ptr(), stream.as_ptr()) })
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> DriverResult {
        // SAFETY: the caller vouches for the graph.
        self.enter(|calls| unsafe { run!(calls.destroy_executable, graph.as_ptr()) })
    }
}
