//! The blocks of pinned memory through which copies are staged.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Condvar, Mutex};

use super::landing::{PAGES, Page};
use crate::device::OpenDevice;
use crate::memory::PinnedBlock;
use crate::{Error, Result};

/// The device pauses for some microseconds between two copies, which costs 4% at this size.
pub(super) const SLOT: usize = 4 << 20;
/// For a driver that copies nothing but pinned memory, and may pin little.
const SMALLEST_SLOT: usize = 8 << 10;
/// With the [pages of small downloads](super::landing), this keeps a device's staging within 64 MiB.
const MOST_SLOTS: usize = 15;
/// So many are left to copies that have none yet.
const RESERVE: usize = 3;

/// A device's pinned memory for copies of ordinary memory.
pub(crate) struct Staging {
    /// Slots. Those that are pinned come last, and are taken first.
    idle: Mutex<Vec<Option<PinnedBlock>>>,
    returned: Condvar,
    pub(super) pages: [Mutex<Page>; PAGES],
    pub(crate) bytes: AtomicU64,
    has_warned: AtomicBool,
}

impl Default for Staging {
    fn default() -> Self {
        let (returned, pages, bytes, has_warned) = Default::default();
        Self { idle: Mutex::new((0..MOST_SLOTS).map(|_| None).collect()), returned, pages, bytes, has_warned }
    }
}

impl Staging {
    /// Takes away the pinned memory of the slots that no copy has.
    pub(super) fn take_idle(&self) -> Vec<PinnedBlock> {
        self.idle.lock().iter_mut().filter_map(Option::take).collect()
    }
}

/// The slots of one copy, which all have one size. Dropping it gives them back.
pub(super) struct Slots {
    pool: &'static Staging,
    taken: Vec<Option<PinnedBlock>>,
}

impl Slots {
    /// Takes up to `wanted`, waiting only for the first. It has none if the driver will pin nothing, and can do without.
    pub(super) fn take(open: &'static OpenDevice, wanted: usize) -> Result<Self> {
        let pool = &open.staging;
        let mut idle = pool.idle.lock();
        pool.returned.wait_while(&mut idle, |idle| idle.is_empty());
        let left = idle.len() - idle.len().saturating_sub(RESERVE).min(wanted).max(1);
        let mut slots = Self { pool, taken: idle.drain(left..).rev().collect() };
        drop(idle);

        let mut smallest = if open.traits.copies_unpinned { SLOT } else { SMALLEST_SLOT };
        for slot in &mut slots.taken {
            if slot.is_none() {
                *slot = pin(open, smallest)?;
            }
            if slot.as_ref().is_none_or(|block| block.size < SLOT) {
                break;
            }
            smallest = SLOT;
        }
        if slots.size() == 0 && !open.traits.copies_unpinned {
            return Err(PinnedBlock::exhausted(open, SMALLEST_SLOT));
        }
        Ok(slots)
    }

    /// The bytes of each; 0 if there is none.
    pub(super) fn size(&self) -> usize {
        self.taken.iter().flatten().next().map_or(0, |block| block.size)
    }

    pub(super) fn addresses(&self) -> impl Iterator<Item = *mut u8> {
        self.taken.iter().flatten().filter(|block| block.size == self.size()).map(|block| block.address)
    }

    /// For memory that a copy may still be using. It is never used again.
    pub(super) fn leak(&mut self) {
        self.taken.fill_with(|| None);
    }
}

impl Drop for Slots {
    fn drop(&mut self) {
        let mut idle = self.pool.idle.lock();
        for slot in self.taken.drain(..).rev() {
            let place = if slot.is_some() { idle.len() } else { 0 };
            idle.insert(place, slot);
        }
        drop(idle);
        self.pool.returned.notify_all();
    }
}

/// A new slot of at least `smallest` bytes, or `None` if the driver will not pin one.
fn pin(open: &'static OpenDevice, smallest: usize) -> Result<Option<PinnedBlock>> {
    let mut size = SLOT;
    while size >= smallest {
        match PinnedBlock::allocate(open, size) {
            Ok(Some(block)) => {
                open.staging.bytes.fetch_add(size as u64, Ordering::Relaxed);
                return Ok(Some(block));
            }
            // Drivers differ in the status with which they refuse.
            Ok(None) | Err(Error::Driver { .. }) => size /= 2,
            Err(error) => return Err(error),
        }
        if !open.staging.has_warned.swap(true, Ordering::Relaxed) {
            let device = open.device;
            tracing::warn!(
                "{device} cannot pin host memory, so copies of ordinary memory are slower; raise `ulimit -l`"
            );
        }
    }
    Ok(None)
}
