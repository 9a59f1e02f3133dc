//! A captured step, and replaying it.

use std::sync::Arc;

use rangemap::RangeSet;
use smallvec::SmallVec;

use super::backup::Backup;
use super::pool::GraphPool;
use crate::Result;
use crate::collective::CapturedCalls;
use crate::device::{Device, OpenDevice};
use crate::driver::{DriverError, Failure, RawStream};
use crate::memory::Scratch;
use crate::order::{Access, Claim};
use crate::stream::{Executable, Footprint, LaunchLog, Place, Stream, Work, capture};
use crate::wait::drop_after;

const REPLAY: &str = "graph replay";

/// Recorded work that is replayed with one driver call.
///
/// A graph keeps every buffer that it uses alive. Each replay is ordered with outside work on those buffers, so change
/// its inputs by writing to them between replays.
///
/// Within the capture, a new buffer reuses the memory of dropped ones. If it outlives the capture, it keeps its contents
/// like any other. That can take two copies of it in each replay, which a buffer from before the capture never needs.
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
    pub(super) open: &'static OpenDevice,
    pub(super) executable: Arc<Executable>,
    pub(super) collectives: Option<CapturedCalls>,
    /// Of all its buffers but the temporaries.
    pub(super) footprints: Vec<Footprint>,
    /// Of those among them that the graph itself restores, behind the temporaries that have their memory first.
    pub(super) backup: Option<Backup>,
    pub(super) scratch: Arc<Scratch>,
    /// The memory of its temporaries, less that of the buffers which it uses and keeps.
    pub(super) temporaries: RangeSet<u64>,
}

impl Graph {
    /// Records the work that `step` queues from this thread, without running it.
    ///
    /// `step` runs with the place's stream current. It may launch, fill, copy on the device, allocate,
    /// [lend](Stream::lend) and call [collectives](crate::Communicator), on any streams of that device: their work
    /// forks and joins within the graph. Anything else is refused where it is called. Other threads go on using those
    /// streams as usual, and a failed capture leaves them so.
    ///
    /// For several graphs that share the memory of their temporaries, see [`GraphPool`].
    pub fn capture<'s>(place: impl Into<Place<'s>>, step: impl FnOnce() -> Result<()>) -> Result<Self> {
        GraphPool::new(place)?.capture(step)
    }

    /// The device that it runs on.
    pub fn device(&self) -> Device {
        self.open.device
    }

    /// Queues the recorded work on `stream`, or with `None` on the device's current stream.
    ///
    /// Collectives in it have their communicator's deadline. Once that is aborted or dropped, a replay is an error.
    pub fn replay<'s>(&mut self, stream: impl Into<Option<&'s Stream>>) -> Result<()> {
        self.open.check()?;
        capture::refuse(REPLAY)?;
        Stream::or_current(stream.into(), self.device(), |stream| self.replay_on(stream))
    }

    fn replay_on(&self, stream: &Stream) -> Result<()> {
        let turn = [self.scratch.turn()];
        let _no_new_survivors = Claim::new(&turn, stream.sequence())?;
        // Buffers in the way of its temporaries that the graph does not use are put back after it.
        let bystanders = self.scratch.survivors_within(&self.temporaries);
        let aside = Backup::new(&bystanders, stream)?;

        let mut accesses = SmallVec::<[_; 32]>::from_iter(turn);
        accesses.extend(bystanders.iter().map(|bystander| Access::Keep(bystander, bystander.extent)));
        accesses.extend(self.backup.iter().chain(&aside).map(Backup::access));
        for footprint in &self.footprints {
            footprint.add_accesses(&mut accesses, self.collectives.is_some());
        }
        let queue = || {
            stream.submit(Work::Uncaptured(REPLAY), &accesses, |raw| {
                LaunchLog::of(stream).note_replay(&self.executable.launches);
                // SAFETY: the accesses cover all that the graph and the backups use.
                unsafe { self.launch(raw, &aside) }
            })
        };
        match &self.collectives {
            Some(collectives) => collectives.replay(stream, &accesses, &queue),
            None => queue(),
        }
    }

    /// # Safety
    /// `raw` is a stream of the device, and the work is ordered and kept as a replay's.
    unsafe fn launch(&self, raw: RawStream, aside: &Option<Backup>) -> Result<()> {
        // SAFETY: passed on to the caller. The graph is kept until this has run.
        unsafe {
            self.backup.iter().chain(aside).try_for_each(|backup| backup.copy(raw, false))?;
            let launched = self.executable.launch(raw);
            if let Some(Err(cause)) = aside.as_ref().map(|aside| aside.copy(raw, true)) {
                let lost =
                    format!("a graph's replay could not put back the contents of other buffers: {cause}");
                return Err(self.open.report(DriverError::new(Failure::Fatal, lost)));
            }
            launched
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        if self.open.is_forked() {
            return std::mem::forget(self.executable.clone());
        }
        drop_after(&self.scratch.unfinished(), self.executable.clone());
    }
}

impl std::fmt::Debug for Graph {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Graph over {} buffers on {}", self.footprints.len(), self.device())
    }
}
