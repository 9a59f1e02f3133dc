//! Systems other than Linux, where only the ranks of one process can share memory.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, LazyLock, Weak};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::segment::{Layout, Segment};
use crate::collective::link::Outcome;
use crate::collective::{GLANCE, Token};

pub(super) const OUT_OF_REACH: &str = "is in another process; on this system CPU processes need MPI, so start \
    them with mpirun, or use several devices in one process with ANYACCEL_CPU_DEVICES";

static SEGMENTS: Mutex<BTreeMap<Token, Weak<Segment>>> = Mutex::new(BTreeMap::new());
static SLEEPERS: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());

/// What ranks have in common exactly when they can share memory.
pub(in crate::collective) fn machine() -> String {
    static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));
    PROCESS.to_string()
}

/// No rank has to let the others in.
pub(super) enum Door {}

impl Door {
    pub(super) fn admit(&self) -> Outcome {
        match *self {}
    }
}

pub(super) fn open(
    token: Token,
    layout: Layout,
    _: u32,
    _: Instant,
) -> Outcome<(Arc<Segment>, Option<Door>)> {
    let mut segments = SEGMENTS.lock();
    segments.retain(|_, segment| segment.strong_count() > 0);
    let segment = match segments.get(&token).and_then(Weak::upgrade) {
        Some(segment) if segment.layout.ranks == layout.ranks => segment,
        Some(_) => return Err("the ranks disagree on their number".into()),
        None => Arc::new(Segment::private(layout)?),
    };
    segments.insert(token, Arc::downgrade(&segment));
    Ok((segment, None))
}

pub(super) fn cores() -> [u64; 16] {
    [0; 16]
}

pub(super) fn sleep(asleep: &AtomicU32) {
    let still = |(): &mut ()| asleep.load(Ordering::Acquire) == 1;
    SLEEPERS.1.wait_while_for(&mut SLEEPERS.0.lock(), still, GLANCE);
}

pub(super) fn wake(_: &AtomicU32) {
    drop(SLEEPERS.0.lock());
    SLEEPERS.1.notify_all();
}
