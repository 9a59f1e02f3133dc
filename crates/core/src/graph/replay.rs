//! A captured step, and replaying it.

use crate::Result;
use crate::device::{Device, OpenDevice};
use crate::driver::{GraphDriver, RawGraph};
use crate::order::{Access, Extent, Tracker};
use crate::stream::capture::{self, Captured};
use crate::stream::{Place, Stream, Work};
use crate::wait::drop_after;

/// Recorded work that is replayed with one driver call.
///
/// A graph keeps every buffer that it uses alive, also those allocated and dropped within the capture. Each
/// replay is ordered with outside work on those buffers, so change its inputs by writing to them between replays.
/// A buffer that is allocated and dropped within the capture starts each replay with unspecified contents.
///
/// ```
/// use anyaccel::{Buffer, Graph, Requirements};
///
/// let device = anyaccel::select_device(None, Requirements::GRAPHS)?;
/// let mut input = Buffer::<u32>::new(2, device)?;
/// let mut output = Buffer::<u32>::new(2, device)?;
/// let mut step = Graph::capture(device, || output.copy_from(&input, None))?;
///
/// input.fill(7, None)?;
/// step.replay(None)?;
/// assert_eq!(output.to_vec(None)?, [7, 7]);
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub struct Graph {
    executable: Executable,
    buffers: Vec<Captured>,
    /// Orders the replays of the graph among themselves.
    replays: Tracker,
}

struct Executable {
    open: &'static OpenDevice,
    graphs: &'static dyn GraphDriver,
    raw: RawGraph,
}

impl Graph {
    /// Records the work that `step` queues from this thread, without running it.
    ///
    /// `step` runs with the place's stream current. It may launch, fill, copy on the device, allocate and
    /// [lend](Stream::lend), on any streams of that device: their work forks and joins within the graph. Anything else
    /// is refused where it is called. Other threads go on using those streams as usual, and a failed capture leaves them so.
    pub fn capture<'s>(place: impl Into<Place<'s>>, step: impl FnOnce() -> Result<()>) -> Result<Self> {
        place.into().with(|stream| {
            let open = stream.open();
            let graphs = open.driver.graphs().ok_or_else(|| stream.device().unsupported("graphs"))?;
            let (raw, buffers) = capture::record(stream, graphs, || stream.scope(step))?;
            Ok(Self {
                executable: Executable { open, graphs, raw },
                buffers,
                replays: Tracker::new(stream.sequence(), 0),
            })
        })
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        self.executable.open.device
    }

    /// Queues the recorded work on `stream`, or with `None` on the device's current stream.
    pub fn replay<'s>(&mut self, stream: impl Into<Option<&'s Stream>>) -> Result<()> {
        let Executable { open, graphs, raw } = self.executable;
        let buffers = self.buffers.iter_mut().map(Captured::access);
        let mut accesses: smallvec::SmallVec<[_; 16]> =
            buffers.chain([Access::Replace(&mut self.replays, Extent::ALL)]).collect();
        Stream::or_current(stream.into(), open.device, |stream| {
            stream.submit(Work::Uncaptured("graph replay"), &mut accesses, |stream| {
                // SAFETY: the graph and its buffers are kept until this has run.
                open.call(|_| unsafe { graphs.launch_graph(raw, stream) })
            })
        })
    }
}

/// Destroys the graph when it is dropped.
struct Finished(Executable);

impl Drop for Finished {
    fn drop(&mut self) {
        let Executable { open, graphs, raw } = self.0;
        // SAFETY: every replay has run, and the `Graph` is gone.
        let _ = open.call(|_| unsafe { graphs.destroy_graph(raw) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.executable.open.is_forked() {
            return std::mem::forget(std::mem::take(&mut self.buffers));
        }
        drop_after(&self.replays.unfinished(), Finished(Executable { ..self.executable }));
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Graph over {} ranges of buffers on {}", self.buffers.len(), self.device())
    }
}
