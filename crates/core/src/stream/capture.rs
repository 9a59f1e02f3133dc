//! Recording a thread's work into a graph.
//!
//! While a thread captures, each stream that it uses is stood in for by a private capture stream. So the step's code
//! is the same as outside a capture, and other threads that use those streams are not caught in it.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::footprint::{Captured, Footprint, Node, Survivor};
use super::handle::Stream;
use super::work::Work;
use crate::device::OpenDevice;
use crate::driver::{CaptureMark, GraphDriver, GraphEditor, RawEvent, RawGraph, RawStream};
use crate::order::{Access, Extent, Shared, Tracker, by_parts, destroy_event};
use crate::process::Table;
use crate::{Error, Result};

thread_local! {
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
    static CAPTURE: RefCell<Option<Capture>> = const { RefCell::new(None) };
}

/// By device, the capture streams that no capture is using, with their priorities.
static IDLE_STREAMS: Table<Mutex<Vec<(i32, RawStream)>>> = Table::new();

/// What cannot be captured of a buffer that forbids it.
pub(crate) const BORROWED: &str = "work on memory that another library has lent";

struct Capture {
    open: &'static OpenDevice,
    /// The user's stream and its capture stream. The first is the one on which the capture began.
    streams: Vec<(Stream, RawStream)>,
    allows_branches: bool,
    allows_circular_waits: bool,
    editor: Option<&'static dyn GraphEditor>,
    /// The first marks the start.
    events: Vec<RawEvent>,
    buffers: FxHashMap<*const Shared, Footprint>,
    /// Set when an operation is in the graph but its order is not known, even if the step goes on.
    failure: Option<Error>,
    /// What the allocator keeps for the length of the capture.
    allocator: Option<Box<dyn Any>>,
    /// What the graph is to keep, by the stream that it is for.
    kept: Vec<(Stream, Arc<dyn Any + Send + Sync>)>,
}

#[inline]
pub(crate) fn is_active() -> bool {
    ACTIVE.get()
}

#[inline]
pub(crate) fn refuse(what: &'static str) -> Result<()> {
    if is_active() { Err(Error::NotCapturable { what }) } else { Ok(()) }
}

/// Runs `work` for real, even if this thread is capturing. It must use no buffer of the capture.
pub(crate) fn aside<R>(work: impl FnOnce() -> R) -> R {
    let was_active = ACTIVE.replace(false);
    let result = work();
    ACTIVE.set(was_active);
    result
}

fn with<R>(visit: impl FnOnce(&mut Capture) -> Result<R>) -> Result<R> {
    CAPTURE.with_borrow_mut(|capture| {
        capture.as_mut().map_or_else(|| Err(Error::invalid("the capture has ended")), visit)
    })
}

/// What a capture gives.
pub(crate) struct Recorded {
    pub(crate) graph: RawGraph,
    /// For each buffer, the ranges that the graph uses.
    pub(crate) buffers: Vec<Vec<Captured>>,
    pub(crate) survivors: Vec<Survivor>,
}

/// Runs `step` with this thread's work recorded and not run.
pub(crate) fn record(
    stream: &Stream,
    graphs: &'static dyn GraphDriver,
    step: impl FnOnce() -> Result<()>,
) -> Result<Recorded> {
    refuse("another capture")?;
    CAPTURE.try_with(|_| ()).map_err(|_| Error::invalid("a thread that is ending cannot capture"))?;
    let open = stream.open();
    let mut capture = Capture {
        open,
        streams: Vec::new(),
        allows_branches: graphs.allows_branches(),
        allows_circular_waits: graphs.allows_circular_waits(),
        editor: graphs.editor(),
        events: Vec::new(),
        buffers: FxHashMap::default(),
        failure: None,
        allocator: None,
        kept: Vec::new(),
    };
    let origin = capture.add_stream(stream)?;
    // SAFETY: the capture stream is ours alone.
    if let Err(error) = open.call(|_| unsafe { graphs.begin_capture(origin) }) {
        capture.clean_up();
        return Err(error);
    }
    let started = capture.record(origin);
    CAPTURE.set(Some(capture));
    ACTIVE.set(true);
    let stepped = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| started.and_then(|_| step())));
    ACTIVE.set(false);
    let mut capture = CAPTURE.take().ok_or_else(|| Error::invalid("the capture has ended"))?;

    let forks: Vec<_> = capture.streams[1..].iter().map(|&(_, raw)| raw).collect();
    let joined = forks.into_iter().try_for_each(|raw| capture.order(raw, origin));
    let joined = capture.failure.take().map_or(joined, Err);
    for unused in capture.buffers.values_mut().filter(|buffer| buffer.lacks_mark()) {
        unused.first_use = Some(mark(open, capture.editor, origin));
    }
    // SAFETY: the capture stream is capturing.
    let ended = open.call(|_| unsafe { graphs.end_capture(origin) });
    if ended.is_err() {
        // They may still be capturing.
        capture.streams.clear();
    }
    capture.clean_up();
    if let (Ok(graph), false) = (&ended, joined.is_ok() && matches!(stepped, Ok(Ok(())))) {
        // SAFETY: the graph was never launched.
        let _ = open.call(|_| unsafe { graphs.destroy_graph(*graph) });
    }
    stepped.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    joined?;
    let (mut buffers, survivors): (Vec<_>, Vec<_>) =
        capture.buffers.into_values().map(Footprint::finish).unzip();
    buffers.extend((!capture.kept.is_empty()).then(|| vec![Captured::keeping(stream, capture.kept)]));
    Ok(Recorded { graph: ended?, buffers, survivors: survivors.into_iter().flatten().collect() })
}

/// A failure matters only if a copy is to go there.
fn mark(open: &OpenDevice, editor: Option<&dyn GraphEditor>, raw: RawStream) -> Result<Option<CaptureMark>> {
    // SAFETY: the capture stream is capturing.
    editor.map_or(Ok(None), |editor| open.call(|_| unsafe { editor.mark(raw) }))
}

#[cold]
pub(super) fn submit<R>(
    stream: &Stream,
    work: Work<'_>,
    accesses: &mut [Access<'_>],
    call: impl FnOnce(RawStream) -> Result<R>,
) -> Result<R> {
    if let Work::Transfer(what) | Work::Blocking(what) | Work::Uncaptured(what) = work {
        return Err(Error::NotCapturable { what });
    }
    by_parts(accesses, |accesses| add(stream, work, accesses, call))
}

fn add<R>(
    stream: &Stream,
    work: Work<'_>,
    accesses: &mut [Access<'_>],
    call: impl FnOnce(RawStream) -> Result<R>,
) -> Result<R> {
    if accesses.iter().filter_map(Access::tracker).any(Tracker::forbids_capture) {
        return Err(Error::NotCapturable { what: BORROWED });
    }
    let raw = with(|capture| capture.before(stream, accesses))?;
    let mut result = call(raw);
    if matches!(work, Work::Foreign) {
        // Users' code may have used another part of a buffer that it was lent.
        let caught_up = with(|capture| {
            capture.before(stream, accesses).inspect_err(|error| capture.failure = Some(error.clone()))
        });
        result = caught_up.and(result);
    }
    with(|capture| capture.after(raw, accesses, result.is_ok())).and(result)
}

pub(super) fn order(first: &Stream, second: &Stream) -> Result<()> {
    with(|capture| {
        let (first, second) = (capture.stream_for(first)?, capture.stream_for(second)?);
        capture.order(first, second)
    })
}

/// The graph's own `T` for its work on `stream`, which `make` makes the first time.
#[cfg(feature = "blas")]
pub(crate) fn keep<T: Any + Send + Sync>(
    stream: &Stream,
    make: impl FnOnce() -> Result<T>,
) -> Result<Arc<T>> {
    with(|capture| {
        let mut known = capture.kept.iter().filter(|(owner, _)| owner == stream);
        if let Some(value) = known.find_map(|(_, value)| value.clone().downcast().ok()) {
            return Ok(value);
        }
        let value = Arc::new(make()?);
        capture.kept.push((stream.clone(), value.clone()));
        Ok(value)
    })
}

/// Visits the allocator's state for this thread's capture, if there is one.
pub(crate) fn with_allocator<T: Default + 'static, R>(visit: impl FnOnce(&mut T) -> R) -> Option<R> {
    let visit = |capture: &mut Capture| {
        Ok(capture.allocator.get_or_insert_with(|| Box::new(T::default())).downcast_mut().map(visit))
    };
    is_active().then(|| with(visit))?.ok()?
}

/// Notes that a new buffer has memory that the graph uses until `nodes`.
pub(crate) fn reuse(tracker: &Tracker, extent: Extent, nodes: Vec<Node>) -> Result<()> {
    with(|capture| {
        let buffer = capture.buffer(tracker);
        (buffer.reads, buffer.reused) = (nodes, Some(extent));
        Ok(())
    })
}

/// The graph's last uses of a buffer, if it has any, nothing else shares the buffer, and its memory can be reused.
pub(crate) fn last_uses_if_alone(tracker: &Tracker) -> Option<Vec<Node>> {
    let shared = tracker.shared().filter(|shared| is_active() && Arc::strong_count(shared) == 2)?;
    let nodes = |buffer: &Footprint| buffer.write.iter().chain(&buffer.reads).copied().collect();
    with(|capture| Ok(capture.editor.and(capture.buffers.get(&Arc::as_ptr(shared))).map(nodes))).ok()?
}

impl Capture {
    fn add_stream(&mut self, stream: &Stream) -> Result<RawStream> {
        let mut idle = IDLE_STREAMS.at(self.open.device.id()).lock();
        let raw = match idle.iter().position(|&(priority, _)| priority == stream.0.priority) {
            Some(index) => idle.swap_remove(index).1,
            None => self.open.call(|driver| driver.create_stream(stream.0.priority))?,
        };
        self.streams.push((stream.clone(), raw));
        Ok(raw)
    }

    fn stream_for(&mut self, stream: &Stream) -> Result<RawStream> {
        if stream.device() != self.open.device {
            return Err(Error::NotCapturable { what: "work on another device" });
        }
        if let Some(&(_, raw)) =
            self.streams.iter().find(|(known, _)| known == stream || !self.allows_branches)
        {
            return Ok(raw);
        }
        let raw = self.add_stream(stream)?;
        // Waiting for the start is what makes it part of the capture; without that its work would really run.
        self.wait(raw, self.events[0]).inspect_err(|_| drop(self.streams.pop()))?;
        Ok(raw)
    }

    fn record(&mut self, raw: RawStream) -> Result<RawEvent> {
        let event = self.open.call(|driver| driver.create_event(false))?;
        self.events.push(event);
        // SAFETY: both handles are this capture's own.
        self.open.call(|driver| unsafe { driver.record_event(event, raw) }).map(|()| event)
    }

    fn wait(&self, raw: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: both handles are this capture's own, and the event is recorded.
        self.open.call(|driver| unsafe { driver.wait_event(raw, event) })
    }

    fn order(&mut self, first: RawStream, second: RawStream) -> Result<()> {
        let event = self.record(first)?;
        self.follow(second, (first, event))
    }

    /// Puts a stream's later work behind a node.
    ///
    /// No circle can form if streams wait directly only for those that joined before them. The first stream may
    /// wait for any, so it passes the other waits on, at the price of ordering its own work with them.
    fn follow(&mut self, raw: RawStream, (source, event): Node) -> Result<()> {
        if raw == source {
            return Ok(());
        }
        let place = |wanted| self.streams.iter().position(|&(_, known)| known == wanted);
        let origin = self.streams[0].1;
        if self.allows_circular_waits || raw == origin || place(source) < place(raw) {
            return self.wait(raw, event);
        }
        self.wait(origin, event)?;
        self.order(origin, raw)
    }

    fn buffer(&mut self, tracker: &Tracker) -> &mut Footprint {
        let was_blank = tracker.is_blank();
        self.buffers.entry(Arc::as_ptr(tracker.share())).or_insert_with(|| Footprint::new(tracker, was_blank))
    }

    fn before(&mut self, stream: &Stream, accesses: &mut [Access<'_>]) -> Result<RawStream> {
        let raw = self.stream_for(stream)?;
        for access in accesses {
            let Some(tracker) = access.tracker() else { continue };
            let buffer = self.buffer(tracker);
            let lacks_mark = buffer.lacks_mark();
            let reads = buffer.reads.iter().filter(|_| access.writes() || lacks_mark);
            let earlier: Vec<Node> = buffer.write.iter().chain(reads).copied().collect();
            earlier.into_iter().try_for_each(|node| self.follow(raw, node))?;
            if lacks_mark {
                // All of its uses follow this place, where a copy may come to write it.
                let (node, mark) = ((raw, self.record(raw)?), mark(self.open, self.editor, raw));
                let buffer = self.buffer(tracker);
                (buffer.write, buffer.reads, buffer.first_use) = (Some(node), Vec::new(), Some(mark));
            }
            access.share_late_reads();
        }
        Ok(raw)
    }

    fn after(&mut self, raw: RawStream, accesses: &[Access<'_>], succeeded: bool) -> Result<()> {
        let node = (raw, self.record(raw).inspect_err(|error| self.failure = Some(error.clone()))?);
        // An operation reads all that it does before it writes.
        for access in accesses.iter().filter(|access| access.reads() || !succeeded) {
            let Some((tracker, extent)) = access.target() else { continue };
            let Footprint { inputs, outputs, .. } = self.buffer(tracker);
            inputs.extend(extent.range().iter().flat_map(|range| outputs.gaps(range)));
        }
        for access in accesses {
            let Some((tracker, extent)) = access.target() else { continue };
            let buffer = self.buffer(tracker);
            buffer.reads.retain(|read| !access.writes() && read.0 != raw);
            if access.writes() {
                buffer.write = Some(node);
                buffer.outputs.extend(extent.range());
            } else {
                buffer.reads.push(node);
            }
        }
        Ok(())
    }

    fn clean_up(&mut self) {
        for event in self.events.drain(..) {
            // SAFETY: the capture has ended, and nothing else has the event.
            unsafe { destroy_event(self.open, event) };
        }
        let streams = self.streams.drain(..).map(|(stream, raw)| (stream.0.priority, raw));
        IDLE_STREAMS.at(self.open.device.id()).lock().extend(streams);
    }
}
