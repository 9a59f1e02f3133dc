//! Capturing graphs, and sharing the memory of their temporaries.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;

use super::backup::Backup;
use super::replay::Graph;
use crate::collective::CapturedCalls;
use crate::driver::InsertedCopy;
use crate::memory::{Allocated, BLOCK_UNIT, Scratch};
use crate::stream::{Place, Recording, Stream};
use crate::{Error, Result};

/// Memory for the temporaries of several [`Graph`]s, such as one for each length of input.
///
/// Together they hold about as much as the largest needs. In return, their replays run one after another, on whichever
/// streams. The memory goes back to the cache when the pool and all its graphs are dropped.
///
/// ```
/// use anyaccel::{Buffer, GraphPool, Requirements};
///
/// let device = anyaccel::select_device(None, Requirements::GRAPHS)?;
/// let input = Buffer::from_slice(&[7u32; 64], device)?;
/// let mut output = Buffer::<u32>::zeroed(64, device)?;
/// let (mut pool, mut graphs) = (GraphPool::new(device)?, Vec::new());
/// for len in [64, 32, 16] {
///     graphs.push(pool.capture(|| {
///         let scratch = input.slice(..len)?.clone_to(device)?;
///         output.slice_mut(..len)?.copy_from(&scratch, None)
///     })?);
/// }
/// graphs[2].replay(None)?;
/// assert_eq!(output.slice(15..17)?.to_vec(None)?, [7, 0]);
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub struct GraphPool {
    stream: Stream,
    scratch: Arc<Scratch>,
}

impl GraphPool {
    /// An empty pool, whose graphs are captured on the place's stream.
    pub fn new<'s>(place: impl Into<Place<'s>>) -> Result<Self> {
        place.into().with(|stream| {
            stream.open().check()?;
            Ok(Self { stream: stream.clone(), scratch: Scratch::new(stream) })
        })
    }

    /// As [`Graph::capture`], with the pool's memory for the buffers that `step` allocates.
    pub fn capture(&mut self, step: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let recording = Recording::begin(&self.stream)?;
        self.scratch.begin_capture();
        let stepped = catch_unwind(AssertUnwindSafe(|| self.stream.scope(step)));
        let (allocated, collectives) = (self.scratch.end_capture(), CapturedCalls::take());
        // Buffers may outlive a capture that fails, too.
        let graph =
            stepped.map(|stepped| stepped.and_then(|()| self.finish(recording, &allocated, collectives)));
        let admitted = self.scratch.admit(allocated, &self.stream);
        let graph = graph.unwrap_or_else(|panic| resume_unwind(panic))?;
        admitted.map(|()| graph)
    }

    fn finish(
        &self,
        mut recording: Recording,
        allocated: &Allocated,
        mut collectives: Option<CapturedCalls>,
    ) -> Result<Graph> {
        let footprints = recording.take_footprints()?;
        // A survivor that follows temporaries gets its contents back before its first use, unless the graph sets them all.
        let (mut restored, mut temporaries) = (Vec::new(), allocated.temporaries.clone());
        for footprint in &footprints {
            let Some(buffer) = &footprint.kept else { continue };
            let Some(all) = buffer.extent.range() else { continue };
            if footprint.is_own {
                // Its padding too, so that it is not taken for a buffer that the graph leaves alone.
                temporaries
                    .remove(all.start..all.start + (all.end - all.start).next_multiple_of(BLOCK_UNIT as u64));
            }
            let contents = buffer.contents().range().unwrap_or(all);
            if !footprint.inputs.is_empty() || footprint.outputs.gaps(&contents).next().is_some() {
                restored
                    .extend(footprint.first_use.as_ref().map_err(not_kept)?.iter().map(|at| (buffer, at)));
            }
        }
        let backup = Backup::new(restored.iter().map(|&(survivor, _)| survivor), &self.stream)?;
        let places = backup.iter().flat_map(|backup| &backup.copies).zip(&restored);
        let copies: Vec<_> =
            places.map(|(&(dst, src, bytes), &(_, at))| InsertedCopy { at, dst, src, bytes }).collect();
        // SAFETY: the marks are of this capture, and the graph keeps the survivors and the backup.
        let executable = Arc::new(unsafe { recording.end(&copies) }?);
        collectives.iter_mut().try_for_each(|collectives| collectives.bind(&executable))?;
        let (open, scratch) = (self.stream.open(), self.scratch.clone());
        Ok(Graph { open, executable, collectives, footprints, backup, scratch, temporaries })
    }
}

fn not_kept(cause: &Error) -> Error {
    match cause {
        Error::Driver { device, message } => Error::Driver {
            device: device.clone(),
            message: format!(
                "the graph cannot keep the contents of a buffer that was allocated within its capture ({message}); \
                 allocate that buffer before the capture"
            ),
        },
        other => other.clone(),
    }
}

impl std::fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "GraphPool on {}", self.stream)
    }
}
