//! Reusing, within one capture, the memory of buffers that were allocated and dropped in it.
//!
//! The graph keeps that memory, so the cache cannot have it back. A later buffer of the same capture can: in the graph,
//! its first use follows the last uses of those that had the memory before.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use super::block::{Block, SMALL};
use super::cache::{BLOCK_UNIT, Cache};
use super::holders::Caller;
use super::owner::{Memory, Whole};
use crate::Result;
use crate::order::{Extent, Tracker};
use crate::stream::{Node, Stream, capture};

/// The memory of a buffer that was allocated within a capture.
pub(super) struct Temporary {
    /// Dead once that capture has ended.
    capture: Weak<()>,
    /// Neighbours, in order.
    pieces: Vec<Piece>,
}

/// A part of one block of the cache's.
struct Piece {
    block: Block,
    whole: Arc<Whole>,
    small: bool,
}

/// What one capture may reuse.
#[derive(Default)]
struct Reusable {
    capture: Arc<()>,
    /// By the id of their stream's sequence, and address.
    pieces: BTreeMap<(u32, u64), (Piece, LastUses)>,
}

#[derive(Clone)]
struct LastUses {
    /// In the graph.
    nodes: Vec<Node>,
    /// Before the capture, on the stream.
    position: u64,
}

impl Temporary {
    /// Its address, and the tracker of a buffer of `bytes` there.
    #[cold]
    pub(super) fn allocate(stream: &Stream, bytes: usize, caller: Caller) -> Result<(u64, Tracker, Memory)> {
        let (home, size) = (stream.sequence(), bytes.next_multiple_of(BLOCK_UNIT));
        let found = capture::with_allocator(|dropped: &mut Reusable| {
            (Arc::downgrade(&dropped.capture), dropped.take(home.id, size))
        });
        let (capture, reused) = found.unwrap_or_default();
        let (pieces, tracker) = match reused {
            Some((pieces, LastUses { nodes, position })) => {
                let tracker = Tracker::new(home, position);
                capture::reuse(&tracker, Extent::of::<u8>(pieces[0].block.address, bytes), nodes)?;
                (pieces, tracker)
            }
            None => {
                let cache = Cache::of(stream);
                let (block, position) = cache.allocate(bytes, caller)?;
                let (all, small) = (block.at(block.range()), size <= SMALL);
                let piece = Piece { block: all, whole: Whole::new(Memory::Block(block, cache)), small };
                (vec![piece], Tracker::new(home, position))
            }
        };
        Ok((pieces[0].block.address, tracker, Memory::Temporary(Box::new(Self { capture, pieces }))))
    }

    pub(super) fn wholes(&self) -> impl Iterator<Item = &Whole> {
        self.pieces.iter().map(|piece| &*piece.whole)
    }

    /// Offers the memory of a buffer that is being dropped to the rest of its capture, if that is this thread's.
    pub(super) fn offer(&self, tracker: &mut Tracker) {
        // Another thread may have captured it too, or put something there for the graph to read.
        let Some(nodes) = capture::last_uses_if_alone(tracker) else { return };
        let Some(position) = tracker.untouched_since() else { return };
        capture::with_allocator(|dropped: &mut Reusable| {
            if Arc::as_ptr(&dropped.capture) == self.capture.as_ptr() {
                for piece in &self.pieces {
                    let (key, nodes) = ((tracker.home().id, piece.block.address), nodes.clone());
                    dropped.pieces.insert(key, (piece.at(piece.block.range()), LastUses { nodes, position }));
                }
            }
        });
    }
}

impl Piece {
    fn at(&self, range: std::ops::Range<u64>) -> Self {
        Self { block: self.block.at(range), whole: self.whole.clone(), small: self.small }
    }
}

impl Reusable {
    /// Where the shortest run of neighbouring pieces that holds `size` starts.
    fn best_fit(&self, sequence: u32, size: usize) -> Option<u64> {
        let mut runs = Vec::<Block>::new();
        let pieces = self.pieces.range((sequence, 0)..=(sequence, u64::MAX)).map(|(_, (piece, _))| piece);
        for Piece { block, .. } in pieces.filter(|piece| piece.small == (size <= SMALL)) {
            match runs.last_mut() {
                Some(run) if run.end() == block.address && run.segment == block.segment => {
                    run.size += block.size
                }
                _ => runs.push(block.at(block.range())),
            }
        }
        runs.into_iter().filter(|run| run.size >= size).min_by_key(|run| run.size).map(|run| run.address)
    }

    fn take(&mut self, sequence: u32, size: usize) -> Option<(Vec<Piece>, LastUses)> {
        let mut next = self.best_fit(sequence, size)?;
        let end = next + size as u64;
        let (mut pieces, mut all) = (Vec::<Piece>::new(), LastUses { nodes: Vec::new(), position: 0 });
        while next < end {
            let (piece, uses) = self.pieces.remove(&(sequence, next))?;
            let taken = piece.at(next..piece.block.end().min(end));
            next = taken.block.end();
            match pieces.last_mut() {
                Some(last) if Arc::ptr_eq(&last.whole, &taken.whole) => last.block.size += taken.block.size,
                _ => pieces.push(taken),
            }
            all.position = all.position.max(uses.position);
            all.nodes.extend(uses.nodes.iter().filter(|node| !all.nodes.contains(node)).collect::<Vec<_>>());
            if next < piece.block.end() {
                self.pieces.insert((sequence, next), (piece.at(next..piece.block.end()), uses));
            }
        }
        Some((pieces, all))
    }
}
