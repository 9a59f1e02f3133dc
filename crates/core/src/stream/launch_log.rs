//! A stream's latest launches. A device reports a fault late, and does not say which kernel had it.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use parking_lot::Mutex;

use super::handle::Stream;
use crate::device::OpenDevice;
use crate::order::Sequence;

/// About as many launches as a driver's queue holds, and so as can follow the faulty one.
const REMEMBERED: usize = 1024;
const MOST_NAMED: usize = 12;

/// A kernel's name, which outlives the kernel as its launches do.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct KernelName(&'static String);

impl KernelName {
    pub(crate) fn new(name: &str) -> Self {
        static NAMES: Mutex<BTreeSet<&'static String>> = Mutex::new(BTreeSet::new());
        let (name, mut names) = (name.to_owned(), NAMES.lock());
        let known = names.get(&name).copied().unwrap_or_else(|| Box::leak(Box::new(name)));
        names.insert(known);
        Self(known)
    }

    #[inline]
    pub(crate) fn as_str(self) -> &'static str {
        self.0
    }
}

/// One launch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Launched {
    pub(crate) name: KernelName,
    /// The blocks along each axis, and then the threads.
    pub(crate) sizes: [u32; 6],
}

impl fmt::Display for Launched {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes = |sizes: &[u32]| {
            let used = sizes.iter().rposition(|&size| size != 1).unwrap_or(0);
            sizes[..=used].iter().map(u32::to_string).collect::<Vec<_>>().join(" × ")
        };
        write!(
            f,
            "{:?} ({} blocks of {} threads)",
            self.name.0,
            axes(&self.sizes[..3]),
            axes(&self.sizes[3..])
        )
    }
}

/// The place of a launch in a log.
#[derive(Default)]
pub(crate) struct LogEntry {
    name: AtomicPtr<String>,
    sizes: [AtomicU32; 6],
    /// The launch has run once its sequence has come this far.
    position: AtomicU64,
}

impl LogEntry {
    /// Says that the launch has been queued on `sequence`, or never will be.
    #[inline]
    pub(crate) fn close(&self, sequence: &Sequence) {
        self.position.store(sequence.progress.queued(), Relaxed);
    }
}

pub(crate) struct LaunchLog {
    sequence: &'static Sequence,
    count: AtomicUsize,
    entries: Box<[LogEntry; REMEMBERED]>,
    /// The launches of each graph, with the position of its last replay.
    replays: Mutex<Vec<(Arc<[Launched]>, u64)>>,
}

impl LaunchLog {
    #[inline]
    pub(crate) fn of(stream: &Stream) -> &'static Self {
        stream.0.launch_log.get_or_init(|| {
            let entries = Box::new(std::array::from_fn(|_| LogEntry::default()));
            let (sequence, count, replays) = (stream.sequence(), AtomicUsize::new(0), Mutex::default());
            let log = &*Box::leak(Box::new(Self { sequence, count, entries, replays }));
            stream.open().launch_logs.lock().push(log);
            log
        })
    }

    #[inline]
    pub(crate) fn is_of(&self, stream: &Stream) -> bool {
        std::ptr::eq(self.sequence, stream.sequence())
    }

    /// Notes a launch before the driver has it, since that very call may report its fault.
    ///
    /// It takes only plain stores. Two threads that get here within a nanosecond may leave one entry between them.
    #[inline]
    pub(crate) fn open(&self, Launched { name, sizes }: Launched) -> &LogEntry {
        let count = self.count.load(Relaxed);
        self.count.store(count.wrapping_add(1), Relaxed);
        let entry = &self.entries[count % REMEMBERED];
        entry.sizes.iter().zip(sizes).for_each(|(slot, size)| slot.store(size, Relaxed));
        entry.position.store(u64::MAX, Relaxed);
        entry.name.store(std::ptr::from_ref(name.0).cast_mut(), Release);
        entry
    }

    /// Notes the replay that is about to be queued.
    pub(crate) fn note_replay(&self, launches: &Arc<[Launched]>) {
        let (progress, mut replays) = (&self.sequence.progress, self.replays.lock());
        replays.retain(|(known, position)| *position > progress.done() && !Arc::ptr_eq(known, launches));
        replays.push((launches.clone(), progress.queued() + 1));
    }

    /// The launches that are not known to have run, with their positions.
    fn unfinished(&self) -> Vec<(u64, Launched)> {
        let mut launches = Vec::new();
        for entry in self.entries.iter() {
            // SAFETY: it is null, or a name that is never freed.
            let Some(name) = (unsafe { entry.name.load(Acquire).as_ref() }) else { continue };
            let sizes = entry.sizes.each_ref().map(|size| size.load(Relaxed));
            launches.push((entry.position.load(Relaxed), Launched { name: KernelName(name), sizes }));
        }
        for (graph, position) in self.replays.lock().iter() {
            launches.extend(graph.iter().map(|&launch| (*position, launch)));
        }
        launches.retain(|&(position, _)| position > self.sequence.progress.done());
        launches.sort_by_key(|&(position, _)| position);
        launches
    }

    /// Adds to the `cause` of a device's fault the kernels that may have had it, the earliest first.
    pub(crate) fn with_suspects(open: &OpenDevice, cause: String) -> String {
        let mut suspects: Vec<Launched> = Vec::new();
        for (_, launch) in open.launch_logs.lock().iter().flat_map(|log| log.unfinished()) {
            if !suspects.contains(&launch) {
                suspects.push(launch);
            }
        }
        // The CPU knows the kernel, and so does a guard.
        let is_named = |launch: &Launched| cause.contains(&format!("{:?}", launch.name.0));
        let is_known = cause.starts_with("kernel \"") || suspects.iter().any(is_named);
        suspects.retain(|launch| !is_known || is_named(launch));
        let mut named: Vec<_> = suspects.iter().take(MOST_NAMED).map(Launched::to_string).collect();
        if suspects.len() > MOST_NAMED {
            named.push(format!("and {} more", suspects.len() - MOST_NAMED));
        }
        match (&named[..], open.traits.blocking_variable) {
            ([], _) => cause,
            ([only], _) => format!("{cause}; the unfinished kernel was {only}"),
            (_, Some(variable)) if !is_known && !open.launches_block() => {
                format!("{cause}; the unfinished kernels were {}; {variable}=1 tells which", named.join(", "))
            }
            _ => format!("{cause}; the unfinished kernels were {}", named.join(", ")),
        }
    }
}
