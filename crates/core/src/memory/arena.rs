//! All of one device's memory, and the steps by which an allocation that misses its stream's cache is served.
//!
//! Asking the driver whether a small block's reader has finished costs half a launch. So the heap's spare room is used
//! first, and one answer then serves many blocks. A stream's cache lists itself here when it is first given a block, so
//! that no path visits every stream. Large blocks that a step passes from one size to another skip the bins, which keeps
//! the step's layout the same each time.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use spin::mutex::SpinMutex;

use super::backlog::{Backlog, Dropped};
use super::block::{Block, Fit};
use super::budget::{Budget, Growth};
use super::cache::Cache;
use super::heap::Heap;
use super::holders::{Caller, Holders};
use super::supply::{Supply, UNIT};
use super::usage::Usage;
use super::waiting::{LAST_WAIT, SHORT_WAIT, outlast, poll};
use crate::device::OpenDevice;
use crate::order::{Sequence, Use};
use crate::process::poll_before;
use crate::stream::{DeferredQueue, NamedRange, Stream, capture};
use crate::{Error, Result, trace};

/// An event that was just recorded is not complete at once, even on an idle stream.
const EVENT_LATENCY: Duration = Duration::from_micros(200);
/// How often an allocation that finds no room waits for what other threads have dropped meanwhile.
const MOST_ROUNDS: usize = 64;

/// The bytes of growth that pay for visiting one free block.
const GROWTH_PER_VISIT: usize = 2 << 10;

/// A block, with the position of its last use on the stream that asked; `None` if there is none.
type Found = Option<(Block, u64)>;

/// Its locks are taken in the order of its fields.
pub(crate) struct Arena {
    open: &'static OpenDevice,
    /// Held by an allocation that finds no room. Others queue behind it, or they would take what it waits for.
    starved: Mutex<()>,
    /// Held while the heap grows or shrinks.
    resizing: Mutex<Budget>,
    heap: Mutex<Heap>,
    /// The caches that may have freed blocks. One adds itself under its own lock, and leaves only while the heap is locked.
    pub(super) stocked: SpinMutex<Vec<&'static Cache>, spin::Yield>,
    pub(super) usage: Usage,
    /// The bytes by which the heap has grown since the last [survey](Self::is_survey_due).
    unsurveyed: AtomicU64,
    pub(super) supply: Supply,
    pub(super) holders: Holders,
    backlog: Backlog,
}

impl Arena {
    pub(super) fn of(open: &'static OpenDevice) -> &'static Self {
        open.memory.get_or_init(|| Self {
            open,
            starved: Mutex::default(),
            resizing: Mutex::default(),
            heap: Mutex::default(),
            stocked: SpinMutex::default(),
            usage: Usage::default(),
            unsurveyed: AtomicU64::new(0),
            supply: Supply::new(open),
            holders: Holders::default(),
            backlog: Backlog::default(),
        })
    }

    /// Tells the holders and the trace of a block that a buffer has taken.
    #[inline]
    pub(super) fn note_taken(&self, block: &Block, stream: &Stream, caller: Caller) {
        if self.open.settings.memory_holders {
            self.holders.insert(block, NamedRange::open_on(stream), caller);
        }
        self.show_in_trace();
    }

    /// Lets another heap take blocks of one of this one's segments.
    pub(super) fn describe_segment(&self, segment: u64, other: &mut Heap) {
        other.share_segment(segment, &self.heap.lock());
    }

    /// A block from the room that the heap is known to have. It calls no driver.
    pub(super) fn take_idle(&self, size: usize, home: &Sequence) -> Found {
        (!self.starved.is_locked()).then(|| self.heap.lock().take(&self.supply.fit(size), home.id))?
    }

    /// Tries the cheapest source first: the heap, the stream's own bins, every stream's, and then the driver.
    pub(super) fn allocate(&self, size: usize, cache: &Cache) -> Result<Found> {
        if size as u64 > self.supply.limit {
            return Ok(None);
        }
        if self.starved.is_locked() {
            drop(self.starved.try_lock_for(SHORT_WAIT));
        }
        let (fit, home) = (self.supply.fit(size), cache.home);
        let take = |heap: &mut Heap| heap.take(&fit, home.id);
        let mut heap = self.heap.lock();
        if !fit.small {
            cache.join_large_blocks(size, &mut heap);
        }
        let mut found = take(&mut heap).or_else(|| cache.empty_into(&mut heap).then(|| take(&mut heap))?);
        drop(heap);
        if found.is_some() {
            return Ok(found);
        }
        if self.is_survey_due(size) {
            self.gather(Some(home))?;
            if let found @ Some(_) = take(&mut self.heap.lock()) {
                return Ok(found);
            }
            let dropped = self.dropped(&self.heap.lock());
            if self.backlog.wait_for_excess(dropped, self.usage.live(), size as u64)? {
                self.gather(Some(home))?;
            }
            found = self.grow(&fit, home)?;
        } else {
            let _resizing = self.resizing.lock();
            self.empty_bins(&mut self.heap.lock());
            found = self.supply.grow(&self.heap, &fit, home)?;
        }
        if found.is_none() { self.wait_for_room(&fit, home) } else { Ok(found) }
    }

    /// Whether a heap that is about to grow by `size` first visits every free block, to reuse it or give it back.
    /// Where there are many, that waits until the growth pays for it, or the time would grow with their square.
    fn is_survey_due(&self, size: usize) -> bool {
        let stocked = self.stocked.lock().clone();
        let blocks =
            self.heap.lock().free_blocks() + stocked.into_iter().map(Cache::pending_frees).sum::<usize>();
        let growth = size.max(UNIT) as u64;
        let is_due = self.unsurveyed.fetch_add(growth, Ordering::Relaxed) + growth
            >= (blocks * GROWTH_PER_VISIT) as u64;
        if is_due {
            self.unsurveyed.store(0, Ordering::Relaxed);
        }
        is_due
    }

    /// Empties every stream's bins into the heap, and learns what streams other than `asker` have finished.
    fn gather(&self, asker: Option<&Sequence>) -> Result<()> {
        let stocked = self.stocked.lock().clone();
        stocked.into_iter().try_for_each(|cache| cache.collect(usize::MAX).map(drop))?;
        let mut heap = self.heap.lock();
        self.empty_bins(&mut heap);
        let awaited = heap.awaited(|_, at| asker.is_none_or(|asker| !at.is_on(asker)));
        drop(heap);
        poll(awaited)?;
        self.heap.lock().refresh();
        Ok(())
    }

    /// Says whether any bin had a block.
    fn empty_bins(&self, heap: &mut Heap) -> bool {
        let (mut stocked, mut any) = (std::mem::take(&mut *self.stocked.lock()), false);
        stocked.retain(|cache| {
            any |= cache.empty_into(heap);
            cache.stays_stocked()
        });
        self.stocked.lock().append(&mut stocked);
        any
    }

    /// The dropped memory, outside the bins, that is not known to be idle.
    fn dropped(&self, heap: &Heap) -> Vec<Dropped> {
        let stocked = self.stocked.lock().clone();
        let busy = heap.busy().map(|(block, at)| (block.size as u64, std::iter::once(at).collect()));
        stocked.into_iter().flat_map(Cache::dropped).chain(busy).collect()
    }

    fn awaited(&self, heap: &Heap) -> Vec<Use> {
        self.dropped(heap).into_iter().flat_map(|(_, uses)| uses).collect()
    }

    /// Gives back the idle memory that is over the budget, and takes new memory.
    fn grow(&self, fit: &Fit, home: &'static Sequence) -> Result<Found> {
        let mut budget = self.resizing.lock();
        let mut heap = self.heap.lock();
        if let found @ Some(_) = heap.take(fit, home.id) {
            return Ok(found);
        }
        let (added, place) = self.supply.estimate(&heap, fit, home.id);
        drop(heap);
        let (live, held) = (self.usage.live(), self.supply.reserved.lock().bytes);
        let page = self.supply.page(false).map(|page| page as u64);
        let growth = Growth { request: fit.size as u64, live, held, added: added as u64, page };
        let mut surplus = if capture::is_active() { 0 } else { budget.surplus(&growth) as usize };
        if surplus > 0 && page.is_none() && self.has_unfinished_collective()? {
            // Freeing a segment may wait for it, and its peers may be waiting for this thread.
            surplus = 0;
        }
        // Freeing a segment may wait for the device, and so leave more of them idle.
        while surplus > 0 {
            match self.supply.shrink(&self.heap, surplus, place.as_ref())? {
                0 if self.learn_what_is_idle(place.as_ref())? => {}
                0 => break,
                returned => surplus = surplus.saturating_sub(returned),
            }
        }
        self.supply.grow(&self.heap, fit, home)
    }

    fn has_unfinished_collective(&self) -> Result<bool> {
        let tails = DeferredQueue::tails(self.open);
        poll(tails.iter().copied())?;
        Ok(tails.iter().any(|at| !at.is_known_done() && !at.is_lost()))
    }

    /// Says whether memory that could go back to the driver has become idle.
    fn learn_what_is_idle(&self, spared: Option<&Block>) -> Result<bool> {
        let heap = self.heap.lock();
        let awaited = heap.awaited(|block, _| heap.returnable(block, spared).next().is_some());
        drop(heap);
        let learned = !awaited.is_empty()
            && poll_before(Instant::now() + EVENT_LATENCY, || {
                poll(awaited.iter().copied()).map(|()| awaited.iter().any(Use::is_known_done))
            })?;
        self.heap.lock().refresh();
        Ok(learned)
    }

    /// Fails only when it has given back all idle memory, and no dropped memory was left to wait for.
    #[cold]
    fn wait_for_room(&self, fit: &Fit, home: &'static Sequence) -> Result<Found> {
        let (mut patience, mut turn) = (LAST_WAIT, None);
        for round in 0..MOST_ROUNDS {
            if round > 1 && turn.is_none() {
                turn = self.starved.try_lock_for(SHORT_WAIT);
            }
            self.gather(None)?;
            let (found, awaited) = self.make_room(fit, home)?;
            if found.is_some() {
                return Ok(found);
            }
            // No lock that another thread needs is held here: the work may be waiting for that thread.
            outlast(awaited.iter().copied().filter(|at| at.is_queued()), Duration::ZERO)?;
            if !awaited.iter().any(Use::is_known_done) {
                let start = Instant::now();
                outlast(awaited.iter().copied(), patience)?;
                patience = patience.saturating_sub(start.elapsed());
            }
            self.open.check()?;
            if !awaited.iter().any(Use::is_known_done) && !self.empty_bins(&mut self.heap.lock()) {
                break;
            }
        }
        Ok(None)
    }

    /// Gives back as much idle memory as it takes. Also returns the work that kept other dropped memory from it.
    fn make_room(&self, fit: &Fit, home: &'static Sequence) -> Result<(Found, Vec<Use>)> {
        let _resizing = self.resizing.lock();
        let mut heap = self.heap.lock();
        self.empty_bins(&mut heap);
        heap.refresh();
        if let found @ Some(_) = heap.take_any(fit, home.id) {
            return Ok((found, Vec::new()));
        }
        let (awaited, needed) = (self.awaited(&heap), self.supply.estimate(&heap, fit, home.id));
        drop(heap);
        for (bytes, spared) in [needed, (usize::MAX, None)] {
            self.supply.shrink(&self.heap, bytes, spared.as_ref())?;
            if let found @ Some(_) = self.supply.grow(&self.heap, fit, home)? {
                return Ok((found, awaited));
            }
        }
        Ok((None, awaited))
    }

    /// Waits for the work on dropped buffers, and gives all idle memory back to the driver.
    pub(super) fn empty(&self) -> Result<()> {
        let mut heap = self.heap.lock();
        self.empty_bins(&mut heap);
        let awaited = self.awaited(&heap);
        drop(heap);
        outlast(awaited, SHORT_WAIT)?;
        self.open.check()?;
        self.gather(None)?;
        let mut budget = self.resizing.lock();
        *budget = Budget::default();
        self.supply.shrink(&self.heap, usize::MAX, None)?;
        self.show_in_trace();
        Ok(())
    }

    #[inline]
    pub(super) fn show_in_trace(&self) {
        if self.open.settings.trace.is_some() {
            trace::memory(self.open, || (self.usage.live(), self.supply.reserved.lock().bytes));
        }
    }

    pub(super) fn out_of_memory(&self, requested: usize) -> Error {
        let (reserved, limit) = (self.supply.reserved.lock().bytes, self.open.settings.memory_limit);
        let free = self.open.call(|driver| driver.memory_info()).map_or(0, |memory| memory.free);
        Error::OutOfMemory {
            device: self.open.device.to_string(),
            requested: requested as u64,
            free: limit.map_or(free, |limit| free.min(limit.saturating_sub(reserved))),
            cached: reserved.saturating_sub(self.usage.live()),
            limit,
            hint: if self.open.settings.memory_holders {
                self.holders.summary().into()
            } else {
                ", and set ANYACCEL_MEMORY_HOLDERS=1 to see who holds the memory".into()
            },
        }
    }
}
