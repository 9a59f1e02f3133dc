//! A captured step, and replaying it.

use std::cell::RefCell;
use std::sync::Arc;

use super::buffers::{Buffers, REPLAY};
use super::collectives::{self, Collectives};
use super::executable::Executable;
use super::survivors::Survivors;
use crate::Result;
use crate::device::Device;
use crate::stream::capture::{self, Recorded};
use crate::stream::{Place, Stream};
use crate::wait::drop_after;

/// Recorded work that is replayed with one driver call.
///
/// A graph keeps every buffer that it uses alive, also those allocated and dropped within the capture. Each
/// replay is ordered with outside work on those buffers, so change its inputs by writing to them between replays.
/// Within the capture a new buffer reuses the memory of dropped ones. Until outside work writes to it, it starts each replay
/// with unspecified contents; from then on they are kept, by two copies in each replay. So allocate inputs and state before.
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
    executable: Arc<Executable>,
    collectives: Option<Box<dyn Collectives>>,
    buffers: Buffers,
    survivors: Option<Box<Survivors>>,
}

impl Graph {
    /// Records the work that `step` queues from this thread, without running it.
    ///
    /// `step` runs with the place's stream current. It may launch, fill, copy on the device, allocate,
    /// [lend](Stream::lend) and call [collectives](crate::Communicator), on any streams of that device: their work forks and joins within the graph. Anything else
    /// is refused where it is called. Other threads go on using those streams as usual, and a failed capture leaves them so.
    pub fn capture<'s>(place: impl Into<Place<'s>>, step: impl FnOnce() -> Result<()>) -> Result<Self> {
        place.into().with(|stream| {
            let open = stream.open();
            let graphs = open.driver.graphs().ok_or_else(|| stream.device().unsupported("graphs"))?;
            capture::refuse("another capture")?;
            // A capture that failed may have left some.
            collectives::take();
            let Recorded { graph, buffers, survivors } =
                capture::record(stream, graphs, || stream.scope(step))?;
            let (executable, mut collectives) =
                (Arc::new(Executable::new(open, graphs, graph)), collectives::take());
            collectives.iter_mut().try_for_each(|collectives| collectives.bind(&executable))?;
            let survivors = (!survivors.is_empty()).then(|| Box::new(Survivors::new(survivors)));
            Ok(Self { executable, collectives, buffers: Buffers::new(buffers, stream), survivors })
        })
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        self.executable.open.device
    }

    /// Queues the recorded work on `stream`, or with `None` on the device's current stream.
    ///
    /// Collectives in it have their communicator's deadline. Once that is aborted or dropped, a replay is an error.
    pub fn replay<'s>(&mut self, stream: impl Into<Option<&'s Stream>>) -> Result<()> {
        let Self { executable, collectives, buffers, survivors } = self;
        executable.open.check()?;
        Stream::or_current(stream.into(), executable.open.device, |stream| {
            capture::refuse(REPLAY)?;
            // SAFETY: the graph and its buffers are kept until this has run.
            let launch = |raw| unsafe { executable.launch(raw) };
            let Some(survivors) = survivors else {
                return buffers.replay(collectives.as_deref(), stream, || Ok(()), launch);
            };
            let (survivors, last_replay) = (RefCell::new(survivors), buffers.last_replay());
            let prepare = || survivors.borrow_mut().prepare(last_replay, executable, stream);
            prepare()?;
            // Again under the locks, in case another thread has written to one meanwhile.
            buffers.replay(collectives.as_deref(), stream, prepare, |raw| {
                survivors.borrow_mut().save(stream).and_then(|()| launch(raw))
            })
        })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.executable.open.is_forked() {
            self.buffers.abandon();
            return std::mem::forget((self.executable.clone(), self.survivors.take()));
        }
        if let Some(survivors) = self.survivors.take() {
            survivors.release(self.buffers.last_replay());
        }
        drop_after(&self.buffers.unfinished_replays(), self.executable.clone());
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Graph over {} ranges of buffers on {}", self.buffers.ranges().count(), self.device())
    }
}
