//! Timing operations on their streams, and placing them on one clock.

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::destination;
use super::file::{TraceFile, Track};
use crate::device::OpenDevice;
use crate::driver::RawStream;
use crate::order::{Fence, Sequence, Use};
use crate::process::Worker;
use crate::process::fork;
use crate::process::{Lazy, Table};
use crate::{Error, Launcher, Result};

/// Operations that are not written yet. Beyond this, new ones are only counted.
const MOST_PENDING: usize = 1 << 16;
const LONGEST_NAME: usize = 256;
/// How many of a stream's latest operations an arrow can start from.
const REMEMBERED: usize = 256;
/// How long an exiting process waits for work that is still running.
const LAST_WAIT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
enum Sort {
    Work,
    Range,
    Wait(Use),
}

/// A stretch of a stream that has begun.
pub(crate) struct Span {
    recorder: &'static Tracer,
    start: Arc<Fence>,
    name: String,
    sort: Sort,
}

/// Runs `call`, which queues work on `sequence`, and shows that work as `name`.
#[inline]
pub(crate) fn span<R>(
    sequence: &'static Sequence,
    name: &str,
    call: impl FnOnce() -> Result<R>,
) -> Result<R> {
    around(sequence, name, Sort::Work, call)
}

/// Runs `call`, which makes `sequence` wait for `source`.
#[inline]
pub(crate) fn waited<R>(
    sequence: &'static Sequence,
    source: Use,
    call: impl FnOnce() -> Result<R>,
) -> Result<R> {
    around(sequence, "wait", Sort::Wait(source), call)
}

#[inline]
fn around<R>(
    sequence: &'static Sequence,
    name: &str,
    sort: Sort,
    call: impl FnOnce() -> Result<R>,
) -> Result<R> {
    #[cold]
    #[inline(never)]
    fn traced<R>(
        sequence: &'static Sequence,
        name: &str,
        sort: Sort,
        call: impl FnOnce() -> Result<R>,
    ) -> Result<R> {
        let span = Span::open(sequence, name, sort)?;
        let result = call();
        span.into_iter().for_each(Span::end);
        result
    }
    if sequence.open.settings.trace.is_none() { call() } else { traced(sequence, name, sort, call) }
}

/// Adds the device's live and held bytes to their track, if tracing is on.
#[inline]
pub(crate) fn memory(open: &'static OpenDevice, bytes: impl FnOnce() -> (u64, u64)) {
    // A trace that cannot be written is reported by the next operation.
    let Some(Ok(recorder)) = open.settings.trace.as_deref().map(Tracer::start) else { return };
    let mut pending = recorder.pending.lock();
    let sample = Sample { open, time: recorder.began.elapsed(), bytes: bytes() };
    if pending.samples.len() == MOST_PENDING {
        // The track must end at the true figures.
        pending.samples.pop();
    }
    pending.samples.push(sample);
    recorder.keep_writing(&mut pending);
}

/// A device's live and held bytes, at a moment on the host.
struct Sample {
    open: &'static OpenDevice,
    time: Duration,
    bytes: (u64, u64),
}

impl Span {
    /// Begins a user's range, if tracing is on.
    pub(crate) fn range(sequence: &'static Sequence, name: &str) -> Result<Option<Self>> {
        Self::open(sequence, name, Sort::Range)
    }

    /// Begins work that one call queues on several streams, if tracing is on.
    pub(crate) fn work(sequence: &'static Sequence, name: &str) -> Result<Option<Self>> {
        Self::open(sequence, name, Sort::Work)
    }

    #[inline]
    fn open(sequence: &'static Sequence, name: &str, sort: Sort) -> Result<Option<Self>> {
        sequence
            .open
            .settings
            .trace
            .as_deref()
            .map(|path| Self::begin(sequence, path, name, sort))
            .transpose()
    }

    #[cold]
    fn begin(sequence: &'static Sequence, path: &Path, name: &str, sort: Sort) -> Result<Self> {
        let recorder = Tracer::start(path)?;
        recorder.origin(sequence.open)?;
        Ok(Self {
            recorder,
            name: name.chars().take(LONGEST_NAME).collect(),
            sort,
            start: sequence.record(true)?,
        })
    }

    #[cold]
    pub(crate) fn end(self) {
        let (recorder, sequence) = (self.recorder, self.start.at.sequence);
        if sequence.open.is_forked() {
            return;
        }
        let end = sequence.record(true);
        let mut pending = recorder.pending.lock();
        match end {
            Ok(end) if pending.spans.len() < MOST_PENDING => pending.spans.push_back((self, end)),
            _ => pending.missing += 1,
        }
        recorder.keep_writing(&mut pending);
    }
}

struct Tracer {
    began: Instant,
    /// By device, an event whose time on the host's clock is known.
    origins: Table<Lazy<Anchor>>,
    pending: Mutex<Unwritten>,
    writer: Mutex<Writer>,
    worker: Worker,
}

/// A complete event and its time in microseconds.
type Anchor = (Arc<Fence>, f64);

#[derive(Default)]
struct Unwritten {
    spans: VecDeque<(Span, Arc<Fence>)>,
    samples: Vec<Sample>,
    missing: u64,
    writing: bool,
}

struct Writer {
    file: TraceFile,
    rows: HashMap<(u32, RawStream, bool), Row>,
    /// The devices that have a track of memory.
    sampled: HashSet<u32>,
}

struct Row {
    track: Track,
    /// Drivers give times as 32-bit floats, so they are measured from a recent event.
    anchor: Anchor,
    last_end: f64,
    /// The position before each operation, and a moment within it.
    recent: VecDeque<(u64, f64)>,
}

/// By fork generation, so that a child never writes its parent's file.
static RECORDERS: Table<Lazy<Tracer>> = Table::new();

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
}

extern "C" fn finish() {
    if let Some(recorder) = RECORDERS.get(fork::generation()).and_then(Lazy::get) {
        let deadline = Instant::now() + LAST_WAIT;
        while !recorder.write_ready(Instant::now() > deadline) {
            std::thread::sleep(Duration::from_millis(1));
        }
        let missing = recorder.pending.lock().missing;
        recorder.writer.lock().file.close(missing);
    }
}

impl Tracer {
    fn start(path: &Path) -> Result<&'static Self> {
        RECORDERS.at(fork::generation()).get_or_try(|| {
            let refuse = |cause| {
                Error::setting(
                    "ANYACCEL_TRACE",
                    &path.to_string_lossy(),
                    format!("cannot be written: {cause}"),
                )
            };
            let job = Launcher::detect()?.filter(|launcher| launcher.world_size > 1);
            let file = destination::open(path, job.map(|launcher| launcher.rank)).map_err(refuse)?;
            let writer = Mutex::new(Writer {
                file: TraceFile::new(file),
                rows: HashMap::new(),
                sampled: HashSet::new(),
            });
            // For a program that only allocates, and so never needs an origin.
            atexit(finish);
            let worker = Worker::new("anyaccel-trace");
            Ok(Self {
                began: Instant::now(),
                origins: Table::new(),
                pending: Mutex::default(),
                writer,
                worker,
            })
        })
    }

    fn origin(&self, open: &'static OpenDevice) -> Result<&Anchor> {
        self.origins.at(open.device.id()).get_or_try(|| {
            // Handlers run in reverse, so this one comes before the teardown of the driver that is now running.
            atexit(finish);
            let own = open
                .device
                .manager()
                .abilities()
                .streams
                .then(|| open.call(|driver| driver.create_stream(0)));
            let raw = own.transpose()?.unwrap_or_else(|| open.driver.default_stream());
            let fence = Box::leak(Box::new(Sequence::new(open, raw, None))).record(true)?;
            fence.synchronize()?;
            Ok((fence, self.began.elapsed().as_secs_f64() * 1e6))
        })
    }

    fn keep_writing(&'static self, pending: &mut Unwritten) {
        if !pending.writing {
            pending.writing = self.worker.run(|| self.write_until_idle()).is_ok();
        }
    }

    fn write_until_idle(&self) {
        loop {
            std::thread::sleep(Duration::from_millis(10));
            self.write_ready(false);
            let mut pending = self.pending.lock();
            pending.writing = !pending.spans.is_empty() || !pending.samples.is_empty();
            if !pending.writing {
                return;
            }
        }
    }

    /// Writes spans in order up to the first that is still running, or past those if `giving_up`. Says whether none is left.
    fn write_ready(&self, giving_up: bool) -> bool {
        let mut writer = self.writer.lock();
        let samples = std::mem::take(&mut self.pending.lock().samples);
        for Sample { open, time, bytes } in samples {
            let name = writer.sampled.insert(open.device.id()).then(|| open.device.to_string());
            writer.file.memory(open.device.id() + 1, name.as_deref(), time.as_secs_f64() * 1e6, bytes);
        }
        let mut emptied = true;
        // Bounded, so that a program that keeps queueing cannot keep this from returning.
        for _ in 0..MOST_PENDING {
            let Some((span, end)) = self.pending.lock().spans.pop_front() else { break };
            match end.query() {
                Ok(true) if self.write(&mut writer, &span, &end).is_ok() => {}
                Ok(false) if !giving_up => {
                    self.pending.lock().spans.push_front((span, end));
                    emptied = false;
                    break;
                }
                _ => self.pending.lock().missing += 1,
            }
        }
        writer.file.flush();
        emptied
    }

    fn write(&self, Writer { file, rows, .. }: &mut Writer, span: &Span, end: &Arc<Fence>) -> Result<()> {
        let (sequence, is_range) = (end.at.sequence, matches!(span.sort, Sort::Range));
        let (open, origin) = (sequence.open, self.origin(sequence.open)?);
        let key = |sequence: &Sequence, ranges| (sequence.open.device.id(), sequence.raw(), ranges);
        let row = rows.entry(key(sequence, is_range)).or_insert_with(|| {
            // Perfetto shows the number after the name, and sorts by it.
            let track =
                Track { process: open.device.id() + 1, thread: 100 + 2 * sequence.id + u32::from(is_range) };
            let stream =
                if sequence.raw() == open.driver.default_stream() { "default stream" } else { "stream" };
            file.name(track, &open.device.to_string(), if is_range { "ranges" } else { stream });
            Row { track, anchor: origin.clone(), last_end: 0.0, recent: VecDeque::new() }
        });
        let between = |from: &Fence, to: &Fence| {
            // SAFETY: both events are timed, complete, of this device, and alive.
            open.call(|driver| unsafe { driver.elapsed(from.raw, to.raw) })
                .map(|time| time.as_secs_f64() * 1e6)
        };
        let finish = row.anchor.1 + between(&row.anchor.0, end)?;
        let start = finish - between(&span.start, end)?;
        if finish - row.anchor.1 > 1e5 {
            row.anchor = (end.clone(), finish);
        }
        // Slices of one row must not cross, as those of threads that share a stream could.
        let start = if is_range { start } else { start.max(row.last_end + 0.002) };
        let (track, finish) = (row.track, finish.max(start + 0.004));
        row.last_end = finish;
        if row.recent.len() == REMEMBERED {
            row.recent.pop_front();
        }
        row.recent.push_back((span.start.at.position, finish - 0.002));
        let category = match span.sort {
            Sort::Work => "work",
            Sort::Range => "range",
            Sort::Wait(_) => "wait",
        };
        file.slice(track, category, &span.name, start, finish);
        if let Sort::Wait(source) = span.sort
            && let Some(from) = rows.get(&key(source.sequence, false))
            && let Some(&(_, moment)) = from
                .recent
                .iter()
                .rfind(|&&(before, _)| source.sequence.deferred.is_some() || before < source.position)
        {
            file.arrow((from.track, moment.min(finish - 0.003)), (track, finish - 0.002));
        }
        Ok(())
    }
}
