//! A device's recycled pinned memory. Pinning costs about half a millisecond per MiB, so blocks are kept.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::waiting::{SHORT_WAIT, outlast, poll};
use crate::device::{NumaNode, OpenDevice};
use crate::order::{Use, Uses};
use crate::process::Table;
use crate::process::Worker;
use crate::{Error, Result};

/// Initialized pinned memory. Dropping it leaks it.
pub(crate) struct PinnedBlock {
    pub(crate) address: *mut u8,
    size: usize,
}

// SAFETY: a block is the only owner of plain memory, which any thread may use or free.
unsafe impl Send for PinnedBlock {}
// SAFETY: a shared block gives out nothing but its address.
unsafe impl Sync for PinnedBlock {}

impl PinnedBlock {
    /// `None` if no more memory can be pinned.
    pub(crate) fn allocate(open: &OpenDevice, size: usize) -> Result<Option<Self>> {
        NumaNode::of(open).allocate(|| {
            Ok(open.try_allocate(|driver| driver.allocate_pinned(size))?.map(|address| {
                // SAFETY: the driver has just allocated `size` bytes there.
                unsafe { address.write_bytes(0, size) };
                Self { address, size }
            }))
        })
    }

    pub(crate) fn exhausted(open: &OpenDevice, requested: usize) -> Error {
        let (device, cached) = (format!("pinned host memory for {}", open.device), 0);
        Error::OutOfMemory { device, requested: requested as u64, free: 0, cached, limit: None }
    }
}

pub(super) struct PinnedPool {
    open: &'static OpenDevice,
    unused: Mutex<Unused>,
    held: AtomicU64,
    /// Frees what is over the cap, since that waits for the device and dropping a buffer must not.
    trimmer: Worker,
}

#[derive(Default)]
struct Unused {
    /// By size and address.
    blocks: BTreeMap<(usize, usize), (PinnedBlock, Uses)>,
    bytes: u64,
}

impl Unused {
    fn insert(&mut self, block: PinnedBlock, uses: Uses) {
        self.bytes += block.size as u64;
        self.blocks.insert((block.size, block.address.addr()), (block, uses));
    }

    fn remove(&mut self, key: (usize, usize)) -> Option<(PinnedBlock, Uses)> {
        self.blocks.remove(&key).inspect(|_| self.bytes -= key.0 as u64)
    }
}

impl PinnedPool {
    pub(super) fn of(open: &'static OpenDevice) -> &'static Self {
        static POOLS: Table<PinnedPool> = Table::new();
        POOLS.get_or_init(open.device.id(), || Self {
            open,
            unused: Mutex::default(),
            held: AtomicU64::new(0),
            trimmer: Worker::new("anyaccel-pinned"),
        })
    }

    pub(super) fn held(&self) -> u64 {
        self.held.load(Ordering::Relaxed)
    }

    /// A block that no work uses, at most an eighth larger than `bytes` in whole pages.
    pub(super) fn allocate(&self, bytes: usize) -> Result<PinnedBlock> {
        let size = bytes.next_multiple_of(4096);
        let fitting = (size, 0)..=(size + size / 8, usize::MAX);
        let idle = || {
            let mut unused = self.unused.lock();
            let done = |(_, (_, uses)): &(_, &(_, Uses))| uses.iter().all(Use::is_known_done);
            let key = *unused.blocks.range(fitting.clone()).find(done)?.0;
            unused.remove(key).map(|(block, _)| block)
        };
        if let Some(block) = idle() {
            return Ok(block);
        }
        let awaited: Vec<_> = self
            .unused
            .lock()
            .blocks
            .range(fitting.clone())
            .flat_map(|(_, (_, uses))| uses.clone())
            .collect();
        poll(awaited)?;
        if let Some(block) = idle() {
            return Ok(block);
        }
        let block = match PinnedBlock::allocate(self.open, size)? {
            Some(block) => block,
            None => {
                self.shrink_to(0)?;
                PinnedBlock::allocate(self.open, size)?
                    .ok_or_else(|| PinnedBlock::exhausted(self.open, bytes))?
            }
        };
        self.held.fetch_add(size as u64, Ordering::Relaxed);
        Ok(block)
    }

    pub(super) fn free(&'static self, block: PinnedBlock, uses: Uses) {
        let cap = self.open.settings.pinned_cache;
        let mut unused = self.unused.lock();
        unused.insert(block, uses);
        if unused.bytes > cap {
            // If this fails the memory stays cached, and the next free tries again.
            let _ = self.trimmer.run(move || drop(self.shrink_to(cap)));
        }
    }

    /// Frees blocks, the largest first, until at most `bytes` are cached.
    pub(super) fn shrink_to(&self, bytes: u64) -> Result<()> {
        loop {
            let mut unused = self.unused.lock();
            let largest = unused.blocks.keys().next_back().copied().filter(|_| unused.bytes > bytes);
            let Some((block, uses)) = largest.and_then(|key| unused.remove(key)) else { return Ok(()) };
            drop(unused);
            let idle = outlast(uses.iter().copied(), SHORT_WAIT);
            if matches!(idle, Ok(false)) {
                self.open.check()?;
                continue;
            }
            let freed = idle.and_then(|_| {
                // SAFETY: the block is a whole allocation of this device, and its work has run.
                self.open.call(|driver| unsafe { driver.free_pinned(block.address, block.size) })
            });
            if let Err(error) = freed {
                self.unused.lock().insert(block, uses);
                return Err(error);
            }
            self.held.fetch_sub(block.size as u64, Ordering::Relaxed);
        }
    }
}
