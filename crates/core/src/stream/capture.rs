//! Recording a thread's work into a graph.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::branches::Branches;
use super::executable::{Executable, Kept};
use super::footprint::Footprint;
use super::handle::Stream;
use super::launch_log::Launched;
use super::work::Work;
use crate::device::OpenDevice;
use crate::driver::{GraphDriver, InsertedCopy, RawStream};
use crate::order::{Access, Allocation};
use crate::{Error, Result};

thread_local! {
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
    /// It has no destructor, so that it works while the thread is ending.
    static CAPTURE: ManuallyDrop<RefCell<Option<Capture>>> = const { ManuallyDrop::new(RefCell::new(None)) };
}

struct Capture {
    open: &'static OpenDevice,
    graphs: &'static dyn GraphDriver,
    branches: Branches,
    footprints: FxHashMap<*const (), Footprint>,
    /// Set when an operation is in the graph but its order is not known, even if the step goes on.
    failure: Option<Error>,
    kept: Vec<Kept>,
    launches: Vec<Launched>,
    /// The handles with which the graph multiplies, by the stream that each is for.
    #[cfg(feature = "blas")]
    blas_handles: FxHashMap<u32, &'static dyn crate::driver::BlasHandle>,
}

#[inline]
pub(crate) fn is_active() -> bool {
    ACTIVE.get()
}

#[inline]
pub(crate) fn refuse(what: &'static str) -> Result<()> {
    if is_active() { Err(Error::NotCapturable { what }) } else { Ok(()) }
}

fn with<R>(visit: impl FnOnce(&mut Capture) -> Result<R>) -> Result<R> {
    CAPTURE.with(|slot| slot.borrow_mut().as_mut().map_or_else(|| Err(ended()), visit))
}

fn ended() -> Error {
    Error::invalid("the capture has ended")
}

/// While it lives, this thread's work is recorded and not run. Dropping it throws that work away.
pub(crate) struct Recording(());

impl Recording {
    pub(crate) fn begin(stream: &Stream) -> Result<Self> {
        let open = stream.open();
        let graphs = open.driver.graphs().ok_or_else(|| open.device.unsupported("graphs"))?;
        refuse("another capture")?;
        open.check()?;
        let branches = Branches::new(stream, graphs)?;
        // SAFETY: the capture stream is ours alone.
        open.call(|_| unsafe { graphs.begin_capture(branches.raw(0)) })?;
        let capture = Capture {
            open,
            graphs,
            branches,
            footprints: FxHashMap::default(),
            failure: None,
            kept: Vec::new(),
            launches: Vec::new(),
            #[cfg(feature = "blas")]
            blas_handles: FxHashMap::default(),
        };
        CAPTURE.with(|slot| slot.replace(Some(capture)));
        ACTIVE.set(true);
        let recording = Self(());
        // The event of the start.
        with(|capture| capture.branches.note_uses(0, &[])).map(|()| recording)
    }

    /// Takes those of the buffers that have been used so far and still exist.
    pub(crate) fn take_footprints(&mut self) -> Result<Vec<Footprint>> {
        let all = with(|capture| Ok(std::mem::take(&mut capture.footprints)))?;
        Ok(all.into_values().filter_map(|mut footprint| footprint.keep().then_some(footprint)).collect())
    }

    /// # Safety
    /// The marks are of this capture, and the copies' ranges are kept until the graph's replays have run.
    pub(crate) unsafe fn end(&mut self, copies: &[InsertedCopy<'_>]) -> Result<Executable> {
        ACTIVE.set(false);
        let Capture { open, graphs, mut branches, failure, kept, launches, .. } =
            CAPTURE.with(|slot| slot.take()).ok_or_else(ended)?;
        let joined = branches.join();
        // SAFETY: the capture stream is capturing, and the caller vouches for the copies.
        let graph = open.call(|_| unsafe { graphs.end_capture(branches.raw(0), copies) });
        let executable = graph
            .inspect_err(|_| branches.abandon())
            .map(|raw| Executable::new(open, graphs, raw, kept, launches));
        failure.map_or(joined, Err).and(executable)
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        // SAFETY: there are no copies.
        let _ = unsafe { self.end(&[]) };
    }
}

/// Has this thread's graph keep `value` until it is dropped and its replays have run.
pub(crate) fn keep(value: Kept) -> Result<()> {
    with(|capture| {
        capture.kept.push(value);
        Ok(())
    })
}

/// Notes a kernel that this thread's graph launches.
pub(crate) fn note_launch(launch: Launched) -> Result<()> {
    with(|capture| {
        capture.launches.push(launch);
        Ok(())
    })
}

/// The graph's own handle for its products on `stream`, which `make` gives the first time.
#[cfg(feature = "blas")]
pub(crate) fn blas_handle(
    stream: &Stream,
    make: impl FnOnce() -> Result<&'static dyn crate::driver::BlasHandle>,
) -> Result<&'static dyn crate::driver::BlasHandle> {
    let id = stream.sequence().id;
    let handle = with(|capture| Ok(capture.blas_handles.get(&id).copied()))?.map_or_else(make, Ok)?;
    with(|capture| Ok(*capture.blas_handles.entry(id).or_insert(handle)))
}

#[cold]
pub(super) fn submit<R>(
    stream: &Stream,
    work: Work<'_>,
    accesses: &[Access<'_>],
    call: impl FnOnce(RawStream) -> Result<R>,
) -> Result<R> {
    if let Work::Transfer(what) | Work::Blocking(what) | Work::Uncaptured(what) = work {
        return Err(Error::NotCapturable { what });
    }
    let (branch, raw) = with(|capture| capture.before(stream, accesses))?;
    let result = call(raw);
    with(|capture| {
        capture
            .after(branch, accesses, result.is_ok())
            .inspect_err(|error| capture.failure = Some(error.clone()))
    })?;
    result
}

pub(super) fn order(first: &Stream, second: &Stream) -> Result<()> {
    with(|Capture { branches, .. }| {
        let (first, second) = (branches.of(first)?, branches.of(second)?);
        branches.order(first, second)
    })
}

fn key(allocation: &Arc<Allocation>) -> *const () {
    Arc::as_ptr(allocation).cast()
}

impl Capture {
    /// Readies the stream's branch for an operation, and gives it.
    fn before(&mut self, stream: &Stream, accesses: &[Access<'_>]) -> Result<(usize, RawStream)> {
        let branch = self.branches.of(stream)?;
        for (allocation, extent) in accesses.iter().filter_map(|access| access.target()) {
            let is_own = allocation.check_capturable(extent)?;
            let footprint = match self.footprints.remove(&key(allocation)) {
                Some(known) => known,
                None => self.first_use(branch, allocation, is_own)?,
            };
            self.footprints.entry(key(allocation)).or_insert(footprint).hold(allocation, extent);
        }
        self.branches.follow_uses(branch, accesses)?;
        Ok((branch, self.branches.raw(branch)))
    }

    fn first_use(&mut self, branch: usize, allocation: &Arc<Allocation>, is_own: bool) -> Result<Footprint> {
        let mut footprint = Footprint::new(allocation, is_own);
        if is_own && allocation.extent.range().is_some_and(|all| self.branches.has_used(&all)) {
            // All of its uses follow this place, where a copy may come to write it.
            let all = [Access::Replace(allocation, allocation.extent)];
            self.branches.follow_uses(branch, &all)?;
            let (raw, spare) = (self.branches.raw(branch), allocation.extent.start);
            // SAFETY: the capture stream is capturing, and nothing there is needed until a copy has restored it.
            footprint.first_use = self.open.call(|_| unsafe { self.graphs.mark(raw, spare) });
            self.branches.note_uses(branch, &all).inspect_err(|error| self.failure = Some(error.clone()))?;
        }
        Ok(footprint)
    }

    fn after(&mut self, branch: usize, accesses: &[Access<'_>], succeeded: bool) -> Result<()> {
        self.branches.note_uses(branch, accesses)?;
        // An operation reads all that it does before it writes.
        let inputs =
            accesses.iter().filter(|access| access.reads() || !succeeded).map(|access| (access, false));
        let outputs = accesses.iter().filter(|access| access.writes()).map(|access| (access, true));
        for (access, is_output) in inputs.chain(outputs) {
            let Some((allocation, extent)) = access.target() else { continue };
            let Some((footprint, range)) = self.footprints.get_mut(&key(allocation)).zip(extent.range())
            else {
                continue;
            };
            if is_output {
                footprint.outputs.insert(range);
            } else {
                footprint.inputs.extend(footprint.outputs.gaps(&range));
            }
        }
        Ok(())
    }
}
