//! A device's allocations from the driver, cut into blocks by best fit and joined again when freed.

use std::collections::{BTreeMap, BTreeSet};

use crate::order::Use;

/// Blocks up to this size have segments of their own, so that they do not pin large ones.
const SMALL: usize = 1 << 20;
const SEGMENT_UNIT: usize = 2 << 20;
const IDLE: u32 = u32::MAX;

/// A part of a segment.
#[derive(Debug)]
pub(super) struct Block {
    pub(super) address: u64,
    pub(super) size: usize,
    segment: u64,
}

struct Segment {
    size: usize,
    small: bool,
}

struct Free {
    block: Block,
    /// Work that may still use it. Until that has run, only its stream may have the block.
    busy: Option<Use>,
}

impl Free {
    fn owner(&self) -> u32 {
        self.busy.map_or(IDLE, |at| at.sequence.id)
    }
}

#[derive(Default)]
pub(super) struct Heap {
    segments: BTreeMap<u64, Segment>,
    free: BTreeMap<u64, Free>,
    /// Owner, class, size, address.
    fits: BTreeSet<(u32, bool, usize, u64)>,
}

/// How much to ask of the driver for a block of `size`.
pub(super) fn segment_size(size: usize) -> usize {
    size.next_multiple_of(SEGMENT_UNIT)
}

impl Heap {
    /// Adds a new segment and takes a block of `size` from its start.
    pub(super) fn grow(&mut self, address: u64, segment_size: usize, size: usize) -> Block {
        self.segments.insert(address, Segment { size: segment_size, small: size <= SMALL });
        self.cut(Free { block: Block { address, size: segment_size, segment: address }, busy: None }, size)
    }

    /// The best fit that is idle or busy on `sequence` alone, with the position of its last use there.
    pub(super) fn take(&mut self, size: usize, sequence: u32) -> Option<(Block, u64)> {
        let small = size <= SMALL;
        let best =
            |owner| self.fits.range((owner, small, size, 0)..=(owner, small, usize::MAX, u64::MAX)).next();
        let &(.., address) = [sequence, IDLE].into_iter().filter_map(best).min_by_key(|fit| fit.2)?;
        let free = self.remove(address)?;
        let position = free.busy.map_or(0, |at| at.position);
        Some((self.cut(free, size), position))
    }

    fn cut(&mut self, Free { block, busy }: Free, size: usize) -> Block {
        if block.size > size {
            let rest = Block { address: block.address + size as u64, size: block.size - size, ..block };
            self.insert(Free { block: rest, busy });
        }
        Block { size, ..block }
    }

    /// Takes a block back, joining it with free neighbours unless they are busy on another stream.
    pub(super) fn give(&mut self, mut block: Block, busy: Option<Use>) {
        let mut busy = busy.filter(|at| !at.is_known_done());
        loop {
            let before = self.free.range(..block.address).next_back().map(|(_, free)| free);
            let before = before.filter(|free| free.block.address + free.block.size as u64 == block.address);
            let after = self.free.get(&(block.address + block.size as u64));
            let still = |free: &Free| free.busy.filter(|at| !at.is_known_done());
            let joins = |free: &&Free| {
                free.block.segment == block.segment
                    && still(free).zip(busy).is_none_or(|(a, b)| a.is_on(b.sequence))
            };
            let address = before.into_iter().chain(after).find(joins).map(|free| free.block.address);
            let Some(neighbour) = address.and_then(|address| self.remove(address)) else { break };
            busy = still(&neighbour).into_iter().chain(busy).max_by_key(|at| at.position);
            block.address = block.address.min(neighbour.block.address);
            block.size += neighbour.block.size;
        }
        self.insert(Free { block, busy });
    }

    fn busy(&self) -> impl Iterator<Item = (u64, Use)> {
        self.fits
            .range(..(IDLE, false, 0, 0))
            .filter_map(|&(.., address)| Some((address, self.free[&address].busy?)))
    }

    /// The work that free blocks are waiting for, earliest first within each sequence.
    pub(super) fn awaited(&self) -> Vec<Use> {
        let mut uses: Vec<_> = self.busy().map(|(_, at)| at).collect();
        uses.sort_unstable_by_key(|at| (at.sequence.id, at.position));
        uses
    }

    /// Makes blocks whose work is known to have run available to every stream.
    pub(super) fn refresh(&mut self) {
        let done: Vec<_> = self.busy().filter(|(_, at)| at.is_known_done()).collect();
        for (address, _) in done {
            if let Some(free) = self.remove(address) {
                self.give(free.block, free.busy);
            }
        }
    }

    /// Takes out one segment that is wholly free and idle.
    pub(super) fn shed(&mut self) -> Option<Block> {
        let whole = |&&(_, _, size, address): &&(u32, bool, usize, u64)| {
            self.segments.get(&address).is_some_and(|segment| segment.size == size)
        };
        let &(.., address) = self.fits.range((IDLE, false, 0, 0)..).find(whole)?;
        let free = self.remove(address)?;
        self.segments.remove(&address);
        Some(free.block)
    }

    /// Puts back a segment that the driver would not free.
    pub(super) fn restore(&mut self, block: Block) {
        self.segments.insert(block.address, Segment { size: block.size, small: false });
        self.insert(Free { block, busy: None });
    }

    fn fit(&self, free: &Free) -> (u32, bool, usize, u64) {
        (free.owner(), self.segments[&free.block.segment].small, free.block.size, free.block.address)
    }

    fn insert(&mut self, free: Free) {
        self.fits.insert(self.fit(&free));
        self.free.insert(free.block.address, free);
    }

    fn remove(&mut self, address: u64) -> Option<Free> {
        let free = self.free.remove(&address)?;
        self.fits.remove(&self.fit(&free));
        Some(free)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(64) })]

        #[test]
        fn blocks_never_overlap_and_every_segment_comes_back_whole(
            steps in prop::collection::vec((1usize..6000, any::<prop::sample::Index>(), any::<bool>()), 1..200),
        ) {
            let (mut heap, mut live, mut end) = (Heap::default(), Vec::<Block>::new(), 0);
            for (units, victim, frees) in steps {
                if frees && !live.is_empty() {
                    heap.give(live.swap_remove(victim.index(live.len())), None);
                    continue;
                }
                let size = units * 512;
                let block = heap.take(size, 0).map(|(block, _)| block).unwrap_or_else(|| {
                    // Segments touch, so that joining across them would show.
                    end += segment_size(size) as u64;
                    heap.grow(end - segment_size(size) as u64, segment_size(size), size)
                });
                prop_assert_eq!(block.size, size);
                let apart = |a: &Block, b: &Block| a.address + a.size as u64 <= b.address;
                prop_assert!(live.iter().all(|other| apart(other, &block) || apart(&block, other)));
                live.push(block);
            }
            live.into_iter().for_each(|block| heap.give(block, None));
            let shed: u64 = std::iter::from_fn(|| heap.shed()).map(|block| block.size as u64).sum();
            prop_assert_eq!(shed, end);
        }
    }
}
