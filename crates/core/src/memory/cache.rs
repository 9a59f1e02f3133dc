//! The per-stream cache in front of a device's heap, and the path taken when memory runs out.
//!
//! A steady loop finds each size in its own stream's bins and shares no lock with other streams. Only
//! before the device's memory would grow are all bins emptied into the heap, so that what one stream has
//! finished with can serve another.

use std::collections::VecDeque;
use std::time::Duration;

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use spin::mutex::SpinMutex;

use super::heap::{Block, Heap, segment_size};
use super::waiting::{LAST_WAIT, SHORT_WAIT, outlast, poll};
use crate::device::OpenDevice;
use crate::order::{Sequence, Use, Uses};
use crate::process::Table;
use crate::stream::Stream;
use crate::{Error, Result};

const BLOCK_UNIT: usize = 512;
/// How many unfinished frees an ordinary allocation looks at.
const GLANCE: usize = 8;

#[repr(align(128))]
pub(crate) struct Cache {
    home: &'static Sequence,
    arena: &'static Arena,
    /// Never held across a driver call or a wait. Unlocking it is a plain store, which halves an allocation's atomics.
    state: SpinMutex<State, spin::Yield>,
}

#[derive(Default)]
struct State {
    /// By size, blocks that this stream can use at once, with the position of their last use.
    bins: FxHashMap<usize, Vec<(Block, u64)>>,
    /// Freed blocks that other streams may still be using, oldest first.
    pending: VecDeque<(Block, Uses)>,
    live_bytes: u64,
    allocations: u64,
}

impl Cache {
    #[inline]
    pub(crate) fn of(stream: &Stream) -> &'static Self {
        static CACHES: Table<&'static Cache> = Table::new();
        let home = stream.sequence();
        CACHES.get_or_init(home.id, || {
            let arena = Arena::of(home.open);
            let cache = Box::leak(Box::new(Self { home, arena, state: SpinMutex::default() }));
            arena.caches.lock().push(cache);
            cache
        })
    }

    /// A block of at least `bytes`, with the position of its last use on this stream.
    #[inline]
    pub(super) fn allocate(&self, bytes: usize) -> Result<(Block, u64)> {
        let size = bytes.next_multiple_of(BLOCK_UNIT);
        let cached = self.state.lock().take(size);
        cached.map_or_else(|| self.refill(size, bytes), Ok)
    }

    #[inline]
    pub(super) fn free_at_home(&self, block: Block, position: u64) {
        let mut state = self.state.lock();
        state.live_bytes -= block.size as u64;
        state.bin(block, position);
    }

    pub(super) fn free(&self, block: Block, uses: Uses) {
        let mut state = self.state.lock();
        state.live_bytes -= block.size as u64;
        state.pending.push_back((block, uses));
    }

    #[cold]
    fn refill(&self, size: usize, requested: usize) -> Result<(Block, u64)> {
        self.collect(GLANCE)?;
        if let Some(found) = self.state.lock().take(size) {
            return Ok(found);
        }
        let found = self.arena.allocate(size, self.home)?;
        let found = found.ok_or_else(|| self.arena.out_of_memory(requested))?;
        self.state.lock().lend(size);
        Ok(found)
    }

    /// The uses of the first pending frees that are on other streams.
    fn awaited(&self, frees: usize) -> Vec<Use> {
        let state = self.state.lock();
        let uses = state.pending.iter().take(frees).flat_map(|(_, uses)| uses);
        uses.filter(|at| !at.is_on(self.home)).copied().collect()
    }

    /// Moves pending frees whose work has run into the bins.
    fn collect(&self, frees: usize) -> Result<()> {
        poll(self.awaited(frees))?;
        let mut state = self.state.lock();
        let (mut index, mut unfinished) = (0, 0);
        while let (Some((_, uses)), true) = (state.pending.get(index), unfinished < frees) {
            if uses.iter().any(|at| !at.is_on(self.home) && !at.is_known_done()) {
                (index, unfinished) = (index + 1, unfinished + 1);
            } else if let Some((block, uses)) = state.pending.remove(index) {
                state.bin(block, uses.iter().find(|at| at.is_on(self.home)).map_or(0, |at| at.position));
            }
        }
        Ok(())
    }

    /// Blocks until at most `keep` frees are pending, apart from those that a held collective keeps so.
    pub(crate) fn settle(&self, keep: usize) -> Result<()> {
        let excess = self.state.lock().pending.len().saturating_sub(keep);
        if excess == 0 {
            return Ok(());
        }
        outlast(self.awaited(excess), SHORT_WAIT)?;
        self.collect(excess)
    }

    /// Bytes in use, and allocations so far.
    pub(crate) fn counts(&self) -> (u64, u64) {
        let state = self.state.lock();
        (state.live_bytes, state.allocations)
    }
}

impl State {
    #[inline]
    fn take(&mut self, size: usize) -> Option<(Block, u64)> {
        let found = self.bins.get_mut(&size)?.pop()?;
        self.lend(size);
        Some(found)
    }

    #[inline]
    fn lend(&mut self, size: usize) {
        self.live_bytes += size as u64;
        self.allocations += 1;
    }

    #[inline]
    fn bin(&mut self, block: Block, position: u64) {
        self.bins.entry(block.size).or_default().push((block, position));
    }
}

/// All of one device's memory.
pub(super) struct Arena {
    open: &'static OpenDevice,
    caches: Mutex<Vec<&'static Cache>>,
    heap: Mutex<Heap>,
    /// Held while the heap grows or shrinks, so that threads do not run each other out of memory.
    resizing: Mutex<()>,
    pub(super) reserved: Mutex<Reserved>,
}

#[derive(Default, Clone, Copy)]
pub(super) struct Reserved {
    pub(super) bytes: u64,
    pub(super) peak: u64,
    pub(super) driver_allocations: u64,
}

impl Arena {
    pub(super) fn of(open: &'static OpenDevice) -> &'static Self {
        static ARENAS: Table<Arena> = Table::new();
        ARENAS.get_or_init(open.device.id(), || Self {
            open,
            caches: Mutex::default(),
            heap: Mutex::default(),
            resizing: Mutex::default(),
            reserved: Mutex::default(),
        })
    }

    pub(super) fn caches(&self) -> Vec<&'static Cache> {
        self.caches.lock().clone()
    }

    fn limit(&self) -> u64 {
        let total = Some(self.open.total_memory).filter(|&total| total > 0);
        total.into_iter().chain(self.open.settings.memory_limit).min().unwrap_or(u64::MAX)
    }

    fn allocate(&self, size: usize, home: &Sequence) -> Result<Option<(Block, u64)>> {
        if size as u64 > self.limit() {
            return Ok(None);
        }
        let take = || self.heap.lock().take(size, home.id);
        if let Some(found) = take() {
            return Ok(Some(found));
        }
        self.gather(Some(home))?;
        if let Some(found) = take() {
            return Ok(Some(found));
        }
        if let Some(block) = self.grow(&self.resizing.lock(), segment_size(size), size)? {
            return Ok(Some((block, 0)));
        }
        self.wait_for_frees(LAST_WAIT)?;
        let resizing = self.resizing.lock();
        if let Some(found) = take() {
            return Ok(Some(found));
        }
        self.shrink(&resizing)?;
        Ok(self.grow(&resizing, size, size)?.map(|block| (block, 0)))
    }

    fn grow(&self, _resizing: &(), wanted: usize, size: usize) -> Result<Option<Block>> {
        let room = self.limit().saturating_sub(self.reserved.lock().bytes);
        let bytes = (wanted as u64).min(room) as usize / BLOCK_UNIT * BLOCK_UNIT;
        if bytes < size {
            return Ok(None);
        }
        let Some(address) = self.open.try_allocate(|driver| driver.allocate(bytes))? else { return Ok(None) };
        let mut reserved = self.reserved.lock();
        reserved.bytes += bytes as u64;
        reserved.peak = reserved.peak.max(reserved.bytes);
        reserved.driver_allocations += 1;
        Ok(Some(self.heap.lock().grow(address, bytes, size)))
    }

    /// Empties every stream's bins into the heap, and learns what streams other than `asker` have finished.
    fn gather(&self, asker: Option<&Sequence>) -> Result<()> {
        for cache in self.caches() {
            cache.collect(usize::MAX)?;
            let bins = std::mem::take(&mut cache.state.lock().bins);
            let mut heap = self.heap.lock();
            for (block, position) in bins.into_values().flatten() {
                heap.give(block, Some(cache.home.at(position)));
            }
        }
        let mut awaited = self.heap.lock().awaited();
        awaited.retain(|at| asker.is_none_or(|asker| !at.is_on(asker)));
        poll(awaited)?;
        self.heap.lock().refresh();
        Ok(())
    }

    fn wait_for_frees(&self, patience: Duration) -> Result<()> {
        outlast(self.caches().into_iter().flat_map(|cache| cache.awaited(usize::MAX)), patience)?;
        self.gather(None)?;
        let awaited = self.heap.lock().awaited();
        outlast(awaited, patience)?;
        self.heap.lock().refresh();
        self.open.check()
    }

    fn shrink(&self, _resizing: &()) -> Result<()> {
        loop {
            let Some(segment) = self.heap.lock().shed() else { return Ok(()) };
            // SAFETY: the segment is a whole allocation of this device, and all work on it has run.
            if let Err(error) = self.open.call(|driver| unsafe { driver.free(segment.address, segment.size) })
            {
                self.heap.lock().restore(segment);
                return Err(error);
            }
            self.reserved.lock().bytes -= segment.size as u64;
        }
    }

    /// Waits for the work on dropped buffers, and gives all unused segments back to the driver.
    pub(super) fn empty(&self) -> Result<()> {
        self.wait_for_frees(SHORT_WAIT)?;
        self.shrink(&self.resizing.lock())
    }

    fn out_of_memory(&self, requested: usize) -> Error {
        let live: u64 = self.caches().iter().map(|cache| cache.counts().0).sum();
        let (reserved, limit) = (self.reserved.lock().bytes, self.open.settings.memory_limit);
        let free = self.open.call(|driver| driver.memory_info()).map_or(0, |memory| memory.free);
        Error::OutOfMemory {
            device: self.open.device.to_string(),
            requested: requested as u64,
            free: limit.map_or(free, |limit| free.min(limit.saturating_sub(reserved))),
            cached: reserved.saturating_sub(live),
            limit,
        }
    }
}
