//! The per-stream cache in front of a device's heap.
//!
//! A steady loop finds each size in its own stream's bins and shares no lock with other streams. Only
//! before the device's memory would grow are all bins emptied into the heap, so that what one stream has
//! finished with can serve another.

use std::collections::VecDeque;
use std::num::NonZeroUsize;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use spin::mutex::{SpinMutex, SpinMutexGuard};

use super::arena::Arena;
use super::backlog::Dropped;
use super::block::{Block, SMALL};
use super::heap::Heap;
use super::holders::Caller;
use super::waiting::{SHORT_WAIT, outlast, poll};
use crate::Result;
use crate::device::Device;
use crate::order::{Sequence, Use, Uses};
use crate::process::Table;
use crate::stream::{NamedRange, Stream};

pub(super) const BLOCK_UNIT: usize = 512;
/// How many unfinished frees an ordinary allocation looks at.
const GLANCE: usize = 16;
/// Asking the driver about a pending free costs half a launch. A block up to this size is rather taken from the
/// heap, while that has room, so that one answer later serves many frees.
const NOT_WORTH_ASKING: usize = 64 << 10;
/// Fewer bytes of large blocks may stay in their bins when another size is asked for.
const WORTH_JOINING: usize = 16 << 20;
/// After this many large allocations that the bins could have served, they do so again.
const DETOURS: u32 = 256;

/// Some of a device's caches. A cache adds itself under its own lock, so none is locked under this one.
pub(super) type Caches = SpinMutex<SmallVec<[&'static Cache; 4]>, spin::Yield>;

#[repr(align(128))]
pub(crate) struct Cache {
    pub(super) home: &'static Sequence,
    arena: &'static Arena,
    /// Whether holders or the trace want to know of each allocation and free.
    pub(super) observed: bool,
    /// Never held across a driver call or a wait. Unlocking it is a plain store, which halves an allocation's atomics.
    state: SpinMutex<CacheState, spin::Yield>,
}

/// By size, blocks that their stream can use at once.
type Bins = FxHashMap<usize, Vec<Binned>>;

/// A block without its size, and the position of its last use.
struct Binned {
    address: u64,
    position: u64,
    segment: u64,
}

impl Binned {
    #[inline]
    fn with_size(self, size: usize) -> (Block, u64) {
        (Block { address: self.address, size, segment: self.segment }, self.position)
    }
}

fn drain(bins: &mut Bins) -> impl Iterator<Item = (Block, u64)> {
    bins.drain().flat_map(|(size, bin)| bin.into_iter().map(move |binned| binned.with_size(size)))
}

/// The position of a block's last use on `home`, if all its other uses are known to have run.
fn last_at_home(uses: &Uses, home: &Sequence) -> Option<u64> {
    uses.iter().try_fold(0, |position, at| match at.is_on(home) {
        true => Some(at.position),
        false => at.is_known_done().then_some(position),
    })
}

#[derive(Default)]
struct CacheState {
    /// The block that was freed last, and its size. It is the likeliest to be asked for, and is found with no hashing.
    last: Option<(NonZeroUsize, Binned)>,
    /// The other small blocks, and large ones.
    bins: [Bins; 2],
    /// How many more large allocations go to the heap, whatever the bins have.
    detours: u32,
    /// Freed blocks that other streams may still be using, oldest first.
    pending: VecDeque<(Block, Uses)>,
    live_bytes: u64,
    /// The live bytes that the device's [peak](super::usage) has room for.
    allowance: u64,
    allocations: u64,
    /// Whether the arena lists it as having freed blocks.
    stocked: bool,
    /// Whether it is listed as using less than its allowance.
    underused: bool,
}

impl Cache {
    #[inline]
    pub(crate) fn of(stream: &Stream) -> &'static Self {
        static CACHES: Table<&'static Cache> = Table::new();
        let home = stream.sequence();
        CACHES.get_or_init(home.id, || {
            let arena = Arena::of(home.open);
            let observed = home.open.settings.memory_holders || home.open.settings.trace.is_some();
            let cache = Box::leak(Box::new(Self { home, arena, observed, state: SpinMutex::default() }));
            arena.caches.lock().push(cache);
            cache
        })
    }

    /// That of the device's current stream, unless the device has failed.
    pub(super) fn current(device: Device) -> Option<&'static Self> {
        Stream::or_current(None, device, |stream| Ok(Self::of(stream))).ok()
    }

    /// What [`allocate`](Self::allocate) would give, if the bins have it and nobody else needs to know.
    #[inline(always)]
    pub(super) fn take(&self, bytes: usize) -> Option<(Block, u64)> {
        let (size, mut state) = (bytes.next_multiple_of(BLOCK_UNIT), self.state.lock());
        if self.observed || state.live_bytes + size as u64 > state.allowance {
            return None;
        }
        let found = match state.take(size) {
            Some(found) => found,
            None => state.take_oldest_pending(size, self.home)?.with_size(size),
        };
        state.lend(size);
        Some(found)
    }

    /// For a cache that is not observed.
    #[inline(always)]
    pub(super) fn free_at_home(&'static self, block: Block, position: u64) {
        self.count_free(block.size).bin(block, position);
    }

    pub(super) fn free(&'static self, block: Block, uses: Uses) {
        if self.home.open.settings.memory_holders {
            self.arena.holders.remove(&block);
        }
        let mut state = self.count_free(block.size);
        match uses[..] {
            [] => state.bin(block, 0),
            [at] if at.is_on(self.home) => state.bin(block, at.position),
            _ => state.pending.push_back((block, uses)),
        }
        drop(state);
        if self.observed {
            self.arena.show_in_trace();
        }
    }

    #[inline(always)]
    fn count_free(&'static self, size: usize) -> SpinMutexGuard<'static, CacheState> {
        let mut state = self.state.lock();
        state.live_bytes -= size as u64;
        if !(state.stocked & state.underused) {
            self.enlist(&mut state);
        }
        state
    }

    /// Joins the lists of caches that are worth a visit, so that no path visits every stream.
    #[cold]
    fn enlist(&'static self, state: &mut CacheState) {
        let lists =
            [(&mut state.stocked, &self.arena.stocked), (&mut state.underused, &self.arena.usage.underused)];
        for (is_listed, list) in lists {
            if !std::mem::replace(is_listed, true) {
                list.lock().push(self);
            }
        }
    }

    /// A block of at least `bytes`, with the position of its last use on this stream.
    pub(super) fn allocate(&self, bytes: usize, caller: Caller) -> Result<(Block, u64)> {
        let size = bytes.next_multiple_of(BLOCK_UNIT);
        let binned = || self.state.lock().take(size);
        let mut found = binned();
        if found.is_none() && self.bin_finished(1) {
            found = binned();
        }
        if found.is_none() && size <= NOT_WORTH_ASKING {
            found = self.arena.take_idle(size, self.home);
        }
        if found.is_none() && self.collect(GLANCE)? {
            found = binned();
        }
        let found = match found {
            Some(found) => found,
            None => self.arena.allocate(size, self)?.ok_or_else(|| self.arena.out_of_memory(bytes))?,
        };
        if !self.state.lock().lend(size) {
            self.arena.usage.raise(self);
        }
        if self.home.open.settings.memory_holders {
            self.arena.holders.insert(&found.0, NamedRange::open_on(self.home), caller);
        }
        self.arena.show_in_trace();
        Ok(found)
    }

    /// The uses of the first pending frees that are on other streams.
    fn awaited(&self, frees: usize) -> Vec<Use> {
        let state = self.state.lock();
        let uses = state.pending.iter().take(frees).flat_map(|(_, uses)| uses);
        uses.filter(|at| !at.is_on(self.home)).copied().collect()
    }

    /// Every pending free.
    pub(super) fn dropped(&self) -> Vec<Dropped> {
        self.state.lock().pending.iter().map(|(block, uses)| (block.size as u64, uses.clone())).collect()
    }

    /// Moves pending frees whose work has run into the bins, and says whether there were any.
    pub(super) fn collect(&self, frees: usize) -> Result<bool> {
        poll(self.awaited(frees)).map(|()| self.bin_finished(frees))
    }

    /// The same for those that are known to have run, up to the given number that are not.
    fn bin_finished(&self, frees: usize) -> bool {
        let mut state = self.state.lock();
        let (before, mut unfinished) = (state.pending.len(), 0);
        while let (Some((_, uses)), true) = (state.pending.get(unfinished), unfinished < frees) {
            let Some(position) = last_at_home(uses, self.home) else {
                unfinished += 1;
                continue;
            };
            let finished =
                if unfinished == 0 { state.pending.pop_front() } else { state.pending.remove(unfinished) };
            finished.into_iter().for_each(|(block, _)| state.bin(block, position));
        }
        state.pending.len() < before
    }

    /// Blocks until at most `keep` frees are pending, apart from those that a held collective keeps so.
    pub(crate) fn settle(&self, keep: usize) -> Result<()> {
        let excess = self.state.lock().pending.len().saturating_sub(keep);
        if excess == 0 {
            return Ok(());
        }
        outlast(self.awaited(excess), SHORT_WAIT)?;
        self.collect(excess).map(drop)
    }

    /// Moves the bins' blocks to the heap, and says whether there were any.
    pub(super) fn empty_into(&self, heap: &mut Heap) -> bool {
        let mut state = self.state.lock();
        let blocks = state.all_bins().iter_mut().flat_map(drain).collect();
        drop(state);
        self.give(blocks, heap)
    }

    /// Before the heap places a large block of `size`, gives it the freed ones to join.
    ///
    /// A step that passes memory from one size to another then gets the same tight layout each time. Blocks taken
    /// from the bins would lie wherever the last step left them, so such a step goes without the bins for a while.
    pub(super) fn join_large_blocks(&self, size: usize, heap: &mut Heap) {
        let mut state = self.state.lock();
        state.all_bins();
        let CacheState { bins: [_, bins], detours, .. } = &mut *state;
        let binned: usize = bins.iter().map(|(size, bin)| size * bin.len()).sum();
        if binned >= WORTH_JOINING && bins.get(&size).is_none_or(Vec::is_empty) {
            *detours = DETOURS;
        }
        let Some(left) = detours.checked_sub(1) else { return };
        *detours = left;
        let blocks = drain(bins).collect();
        drop(state);
        self.give(blocks, heap);
    }

    fn give(&self, blocks: SmallVec<[(Block, u64); 4]>, heap: &mut Heap) -> bool {
        let any = !blocks.is_empty();
        blocks.into_iter().for_each(|(block, position)| heap.give(block, Some(self.home.at(position))));
        any
    }

    /// For a cache that was taken off the list of stocked ones: whether it must go back on.
    pub(super) fn stays_stocked(&self) -> bool {
        let mut state = self.state.lock();
        state.stocked = !state.pending.is_empty() || state.all_bins().iter().any(|bins| !bins.is_empty());
        state.stocked
    }

    /// Makes the allowance at least the live bytes, and gives the change.
    pub(super) fn raise_allowance(&self) -> u64 {
        let mut state = self.state.lock();
        let short = state.live_bytes.saturating_sub(state.allowance);
        state.allowance += short;
        short
    }

    /// For a cache that was taken off the list of underused ones: makes the allowance at most the live bytes,
    /// and gives the change.
    pub(super) fn lower_allowance(&self) -> u64 {
        let mut state = self.state.lock();
        let unused = state.allowance.saturating_sub(state.live_bytes);
        state.allowance -= unused;
        state.underused = false;
        unused
    }

    /// Bytes in use, and allocations so far.
    pub(crate) fn counts(&self) -> (u64, u64) {
        let state = self.state.lock();
        (state.live_bytes, state.allocations)
    }
}

impl CacheState {
    #[inline(always)]
    fn take(&mut self, size: usize) -> Option<(Block, u64)> {
        let large = size > SMALL;
        if large && self.detours > 0 {
            return None;
        }
        if let Some((_, binned)) = self.last.take_if(|(last, _)| last.get() == size) {
            return Some(binned.with_size(size));
        }
        self.bins[usize::from(large)].get_mut(&size)?.pop().map(|binned| binned.with_size(size))
    }

    /// A loop that hands its small buffers to another stream gets them back in order, with no detour through the bins.
    #[inline(never)]
    fn take_oldest_pending(&mut self, size: usize, home: &Sequence) -> Option<Binned> {
        let (_, uses) = self.pending.front().filter(|(block, _)| block.size == size && size <= SMALL)?;
        let position = last_at_home(uses, home)?;
        self.pending.pop_front().map(|(Block { address, segment, .. }, _)| Binned {
            address,
            position,
            segment,
        })
    }

    /// Says whether the live bytes are still within the allowance.
    #[inline(always)]
    fn lend(&mut self, size: usize) -> bool {
        self.live_bytes += size as u64;
        self.allocations += 1;
        self.live_bytes <= self.allowance
    }

    #[inline(always)]
    fn bin(&mut self, Block { address, size, segment }: Block, position: u64) {
        if self.last.is_some() {
            self.all_bins();
        }
        self.last = NonZeroUsize::new(size).map(|size| (size, Binned { address, position, segment }));
    }

    /// The bins, with the last block among them.
    fn all_bins(&mut self) -> &mut [Bins; 2] {
        if let Some((size, binned)) = self.last.take() {
            self.bins[usize::from(size.get() > SMALL)].entry(size.get()).or_default().push(binned);
        }
        &mut self.bins
    }
}
