//! All that a stream owns.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use spin::mutex::SpinMutex;

use super::handle::Stream;
use super::launch_log::LaunchLog;
use super::lease::Lease;
use crate::device::OpenDevice;
use crate::driver::RawStream;
use crate::memory::Cache;
use crate::order::Sequence;
use crate::process::{Table, Worker};

/// A stream's state. It outlives its handles: a recycled stream keeps its count and its cache.
pub(crate) struct Queue {
    pub(crate) sequence: Sequence,
    pub(super) role: Role,
    pub(super) priority: i32,
    pub(super) lease: Lease,
    /// By the id of another sequence, the position up to which this stream has waited for it.
    pub(super) waited: SpinMutex<FxHashMap<u32, u64>, spin::Yield>,
    /// On a default stream that collectives share with other work. See [`Stream::lock_launches`].
    pub(super) launches: Option<Mutex<()>>,
    /// The names of its open ranges, the outermost first. Kept only for `ANYACCEL_MEMORY_HOLDERS`.
    pub(super) ranges: Mutex<Vec<Arc<str>>>,
    pub(super) launch_log: OnceLock<&'static LaunchLog>,
    pub(crate) cache: OnceLock<Cache>,
    /// Runs its owned transfers, so that a busy stream holds up only its own.
    pub(crate) transfers: OnceLock<Worker>,
    #[cfg(feature = "blas")]
    pub(crate) blas_handle: crate::process::Lazy<&'static dyn crate::driver::BlasHandle>,
}

/// Streams without handles, the longest unused first.
pub(super) type Unleased = Mutex<VecDeque<&'static Queue>>;

#[derive(Clone, Copy)]
pub(super) enum Role {
    Default,
    Pooled,
    Exclusive(&'static Unleased),
    Foreign(&'static Unleased),
}

static BY_ID: Table<&'static Queue> = Table::new();

impl Queue {
    pub(super) fn leak(
        open: &'static OpenDevice,
        raw: RawStream,
        priority: i32,
        role: Role,
    ) -> &'static Self {
        let apart = open.device.manager().abilities().streams
            && open.settings.multistream
            && open.settings.collective_multistream;
        let queue = Box::leak(Box::new(Self {
            sequence: Sequence::new(open, raw, None),
            role,
            priority,
            lease: Lease::default(),
            waited: SpinMutex::default(),
            launches: (matches!(role, Role::Default) && !apart).then(Mutex::default),
            ranges: Mutex::default(),
            launch_log: OnceLock::new(),
            cache: OnceLock::new(),
            transfers: OnceLock::new(),
            #[cfg(feature = "blas")]
            blas_handle: Default::default(),
        }));
        BY_ID.get_or_init(queue.sequence.id, || queue)
    }

    /// The one whose sequence has this id.
    pub(super) fn with_id(id: u32) -> Option<&'static Self> {
        BY_ID.get(id).copied()
    }

    #[inline]
    pub(super) fn is_leased(&self) -> bool {
        matches!(self.role, Role::Exclusive(_) | Role::Foreign(_))
    }

    /// A new handle, unless lease `number` has ended.
    pub(super) fn join(&'static self, number: u32) -> Option<Stream> {
        let alive = if self.is_leased() { self.lease.join(number) } else { number == 0 };
        alive.then(|| Stream(self))
    }
}
