//! Recording a thread's work into a graph.
//!
//! While a thread captures, each stream that it uses is stood in for by a private twin. So the step's code
//! is the same as outside a capture, and other threads that use those streams are not caught in it.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::handle::Stream;
use super::submit::Work;
use crate::device::OpenDevice;
use crate::driver::{GraphDriver, RawEvent, RawGraph, RawStream};
use crate::order::{Access, Shared, Tracker};
use crate::process::Table;
use crate::{Error, Result};

thread_local! {
    static ACTIVE: Cell<bool> = const { Cell::new(false) };
    static CAPTURE: RefCell<Option<Capture>> = const { RefCell::new(None) };
}

/// By device, the twins that no capture is using, with their priorities.
static IDLE_TWINS: Table<Mutex<Vec<(i32, RawStream)>>> = Table::new();

/// An operation in the capture: its twin, and the event behind it.
type Node = (RawStream, RawEvent);

struct Capture {
    open: &'static OpenDevice,
    /// The user's stream and its twin. The first is the one on which the capture began.
    twins: Vec<(Stream, RawStream)>,
    /// The first marks the start.
    events: Vec<RawEvent>,
    buffers: FxHashMap<*const Shared, Buffer>,
    /// Set when an operation is in the graph but its order is not known, even if the step goes on.
    spoiled: Option<Error>,
}

struct Buffer {
    tracker: Tracker,
    write: Option<Node>,
    reads: Vec<Node>,
}

/// A buffer that a graph uses, and whether the graph writes it.
pub(crate) type Captured = (Tracker, bool);

#[inline]
pub(crate) fn is_active() -> bool {
    ACTIVE.get()
}

#[inline]
pub(crate) fn refuse(what: &'static str) -> Result<()> {
    if is_active() { Err(Error::NotCapturable { what }) } else { Ok(()) }
}

fn with<R>(visit: impl FnOnce(&mut Capture) -> Result<R>) -> Result<R> {
    CAPTURE.with_borrow_mut(|capture| {
        capture.as_mut().map_or_else(|| Err(Error::invalid("the capture has ended")), visit)
    })
}

/// Runs `step` with this thread's work recorded and not run.
pub(crate) fn record(
    stream: &Stream,
    graphs: &dyn GraphDriver,
    step: impl FnOnce() -> Result<()>,
) -> Result<(RawGraph, Vec<Captured>)> {
    refuse("another capture")?;
    CAPTURE.try_with(|_| ()).map_err(|_| Error::invalid("a thread that is ending cannot capture"))?;
    let open = stream.open();
    let mut capture =
        Capture { open, twins: Vec::new(), events: Vec::new(), buffers: FxHashMap::default(), spoiled: None };
    let origin = capture.add_twin(stream)?;
    // SAFETY: the twin is ours alone.
    if let Err(error) = open.call(|_| unsafe { graphs.begin_capture(origin) }) {
        capture.clean_up();
        return Err(error);
    }
    let started = capture.mark(origin);
    CAPTURE.set(Some(capture));
    ACTIVE.set(true);
    let stepped = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| started.and_then(|_| step())));
    ACTIVE.set(false);
    let mut capture = CAPTURE.take().ok_or_else(|| Error::invalid("the capture has ended"))?;

    let forks: Vec<_> = capture.twins[1..].iter().map(|&(_, twin)| twin).collect();
    let joined = forks.into_iter().try_for_each(|twin| capture.order(twin, origin));
    let joined = capture.spoiled.take().map_or(joined, Err);
    // SAFETY: the twin is capturing.
    let ended = open.call(|_| unsafe { graphs.end_capture(origin) });
    if ended.is_err() {
        // They may still be capturing.
        capture.twins.clear();
    }
    capture.clean_up();
    if let (Ok(graph), false) = (&ended, joined.is_ok() && matches!(stepped, Ok(Ok(())))) {
        // SAFETY: the graph was never launched.
        let _ = open.call(|_| unsafe { graphs.destroy_graph(*graph) });
    }
    stepped.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    joined?;
    let buffers = capture.buffers.into_values().map(|buffer| (buffer.tracker, buffer.write.is_some()));
    Ok((ended?, buffers.collect()))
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
    let twin = with(|capture| capture.before(stream, accesses))?;
    let mut result = call(twin);
    if matches!(work, Work::Foreign) {
        // Users' code may have used another part of a buffer that it was lent.
        let caught_up = with(|capture| {
            capture.before(stream, accesses).inspect_err(|error| capture.spoiled = Some(error.clone()))
        });
        result = caught_up.and(result);
    }
    with(|capture| capture.after(twin, accesses)).and(result)
}

pub(super) fn order(first: &Stream, second: &Stream) -> Result<()> {
    with(|capture| {
        let (first, second) = (capture.twin(first)?, capture.twin(second)?);
        capture.order(first, second)
    })
}

impl Capture {
    fn add_twin(&mut self, stream: &Stream) -> Result<RawStream> {
        let mut idle = IDLE_TWINS.at(self.open.device.id()).lock();
        let twin = match idle.iter().position(|&(priority, _)| priority == stream.0.priority) {
            Some(index) => idle.swap_remove(index).1,
            None => self.open.call(|driver| driver.create_stream(stream.0.priority))?,
        };
        self.twins.push((stream.clone(), twin));
        Ok(twin)
    }

    fn twin(&mut self, stream: &Stream) -> Result<RawStream> {
        if stream.device() != self.open.device {
            return Err(Error::NotCapturable { what: "work on another device" });
        }
        if let Some(&(_, twin)) = self.twins.iter().find(|(known, _)| known == stream) {
            return Ok(twin);
        }
        let twin = self.add_twin(stream)?;
        // Waiting for the start is what makes it part of the capture; without that its work would really run.
        self.wait(twin, self.events[0]).inspect_err(|_| drop(self.twins.pop()))?;
        Ok(twin)
    }

    fn mark(&mut self, twin: RawStream) -> Result<RawEvent> {
        let event = self.open.call(|driver| driver.create_event(false))?;
        self.events.push(event);
        // SAFETY: both handles are this capture's own.
        self.open.call(|driver| unsafe { driver.record_event(event, twin) }).map(|()| event)
    }

    fn wait(&self, twin: RawStream, event: RawEvent) -> Result<()> {
        // SAFETY: both handles are this capture's own, and the event is recorded.
        self.open.call(|driver| unsafe { driver.wait_event(twin, event) })
    }

    fn order(&mut self, first: RawStream, second: RawStream) -> Result<()> {
        let event = self.mark(first)?;
        self.wait(second, event)
    }

    fn buffer(&mut self, tracker: &Tracker) -> &mut Buffer {
        let entry = self.buffers.entry(Arc::as_ptr(tracker.share()));
        entry.or_insert_with(|| Buffer { tracker: tracker.duplicate(), write: None, reads: Vec::new() })
    }

    fn before(&mut self, stream: &Stream, accesses: &mut [Access<'_>]) -> Result<RawStream> {
        let twin = self.twin(stream)?;
        for access in accesses {
            let Some(tracker) = access.tracker() else { continue };
            let buffer = self.buffer(tracker);
            let reads = buffer.reads.iter().filter(|_| access.writes());
            let earlier: Vec<Node> =
                buffer.write.iter().chain(reads).filter(|node| node.0 != twin).copied().collect();
            earlier.into_iter().try_for_each(|(_, event)| self.wait(twin, event))?;
            access.gather();
        }
        Ok(twin)
    }

    fn after(&mut self, twin: RawStream, accesses: &[Access<'_>]) -> Result<()> {
        let node = (twin, self.mark(twin).inspect_err(|error| self.spoiled = Some(error.clone()))?);
        for access in accesses {
            let Some(tracker) = access.tracker() else { continue };
            let buffer = self.buffer(tracker);
            buffer.reads.retain(|read| !access.writes() && read.0 != twin);
            if access.writes() { buffer.write = Some(node) } else { buffer.reads.push(node) }
        }
        Ok(())
    }

    fn clean_up(&mut self) {
        for event in self.events.drain(..) {
            // SAFETY: the capture has ended, and nothing else has the event.
            let _ = self.open.call(|driver| unsafe { driver.destroy_event(event) });
        }
        let twins = self.twins.drain(..).map(|(stream, twin)| (stream.0.priority, twin));
        IDLE_TWINS.at(self.open.device.id()).lock().extend(twins);
    }
}
