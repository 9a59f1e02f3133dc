//! A link through a segment's rings, each of which has one writer and one reader.

use std::sync::Arc;
use std::sync::atomic::{Ordering, fence};

use super::segment::{ABSENT, JOINED, LEFT, SLOTS, Segment};
use super::system;
use crate::collective::label::Label;
use crate::collective::link::{Chunk, Header, Lane, Link, Outcome};
use crate::collective::prefetch::prefetch;

pub(super) struct Rings {
    segment: Arc<Segment>,
    rank: u32,
    names: Arc<[u32]>,
    /// By peer and lane.
    counts: Vec<[Counts; 3]>,
    pub(super) may_spin: bool,
}

/// Chunks on the two rings between this rank and a peer.
#[derive(Clone, Copy, Default)]
struct Counts {
    sent: u64,
    /// How many of those the peer was last seen to have released.
    delivered: u64,
    received: u64,
}

impl Rings {
    /// Takes a rank's place in the segment.
    pub(super) fn enter(segment: Arc<Segment>, rank: u32, names: &Arc<[u32]>) -> Outcome<Self> {
        let state = &segment.presence(rank).state;
        if state.compare_exchange(ABSENT, JOINED, Ordering::AcqRel, Ordering::Acquire).is_err() {
            return Err(format!("rank {rank} is taken"));
        }
        let counts = vec![Default::default(); segment.layout.ranks as usize];
        Ok(Self { segment, rank, names: names.clone(), counts, may_spin: false })
    }

    fn wake(&self, rank: u32) {
        // With the fence in `rest`: either the sleeper sees the news, or this sees that it sleeps.
        fence(Ordering::SeqCst);
        let asleep = &self.segment.presence(rank).asleep;
        if asleep.load(Ordering::Relaxed) == 1 && asleep.swap(0, Ordering::AcqRel) == 1 {
            system::wake(asleep);
        }
    }

    /// Whether `look` finds what this rank waits for. It fails if that would have to come from a peer that has left.
    fn expect(&self, peer: u32, mut look: impl FnMut() -> bool) -> Outcome<bool> {
        let has_left = self.segment.presence(peer).state.load(Ordering::Acquire) == LEFT;
        match look() {
            false if has_left => {
                Err(format!("rank {} has ended its communicator", self.names[peer as usize]))
            }
            found => Ok(found),
        }
    }
}

impl Link for Rings {
    fn limit(&self) -> usize {
        self.segment.layout.limit
    }

    fn send(&mut self, to: u32, lane: Lane, label: Label, data: &[u8]) -> Outcome<bool> {
        assert!(data.len() <= lane.capacity(self.limit()));
        let mut counts = self.counts[to as usize][lane as usize];
        let (released, slot) = self.segment.ring(self.rank, to, lane, counts.sent);
        let has_room = |counts: &Counts| counts.sent.wrapping_sub(counts.delivered) < SLOTS;
        if !has_room(&counts) {
            let look = || {
                counts.delivered = released.load(Ordering::Acquire);
                has_room(&counts)
            };
            if !self.expect(to, look)? {
                return Ok(false);
            }
        }
        // SAFETY: the slot has room for the data, and the peer has released what it held.
        unsafe {
            slot.data.copy_from_nonoverlapping(data.as_ptr(), data.len());
            slot.header.write(Header { label, len: data.len() as u64 });
        }
        counts.sent += 1;
        slot.sent.store(counts.sent, Ordering::Release);
        self.counts[to as usize][lane as usize] = counts;
        self.wake(to);
        // The next chunk is likely to be as long. Its slot comes back to this core while the answer is awaited.
        prefetch::<true>(self.segment.ring(self.rank, to, lane, counts.sent).1.data, data.len());
        Ok(true)
    }

    fn peek(&mut self, from: u32, lane: Lane) -> Outcome<Option<Chunk>> {
        let received = self.counts[from as usize][lane as usize].received;
        let (_, slot) = self.segment.ring(from, self.rank, lane, received);
        let has_come = self.expect(from, || slot.sent.load(Ordering::Acquire) == received + 1)?;
        // SAFETY: the peer has filled the slot, and leaves it alone until it is released.
        Ok(has_come.then(|| Chunk { header: unsafe { slot.header.read_volatile() }, data: slot.data }))
    }

    fn release(&mut self, from: u32, lane: Lane) {
        let received = &mut self.counts[from as usize][lane as usize].received;
        *received += 1;
        self.segment.ring(from, self.rank, lane, 0).0.store(*received, Ordering::Release);
        self.wake(from);
    }

    fn may_spin(&self) -> bool {
        self.may_spin
    }

    /// The first call only says that the rank is about to sleep, so that it looks once more before it does.
    fn rest(&mut self) {
        let asleep = &self.segment.presence(self.rank).asleep;
        if asleep.swap(1, Ordering::AcqRel) == 1 {
            system::sleep(asleep);
        }
        fence(Ordering::SeqCst);
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        self.segment.presence(self.rank).state.store(LEFT, Ordering::Release);
        (0..self.segment.layout.ranks).for_each(|rank| self.wake(rank));
    }
}
