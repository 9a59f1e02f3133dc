//! Holding calls until their counterparts on this process's other ranks have been issued.
//!
//! An engine may block a rank's call until the other ranks make theirs. So that one thread can serve them
//! all, calls that need each other are launched together.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use super::signature::{Calls, Signature};
use crate::driver::{Call, Operation};
use crate::{Error, Result};

/// The calls of one operation or group, and their position on their rank's sequence.
pub(super) struct Held {
    pub(super) position: u64,
    pub(super) calls: Calls,
}

/// Calls to launch together, and the position that this brings each of their ranks to.
pub(super) struct Launchable {
    pub(super) positions: Vec<(usize, u64)>,
    pub(super) calls: Vec<Call>,
}

/// The held calls of each rank, in the order in which they were issued.
pub(super) struct Schedule(Vec<VecDeque<Held>>);

/// Where calls meet in order: among all ranks, or from one to another.
type Channel = Option<(usize, usize)>;

fn channel(call: &Call) -> Channel {
    match call.operation {
        Operation::Send => Some((call.member, call.other as usize)),
        Operation::Receive => Some((call.other as usize, call.member)),
        _ => None,
    }
}

impl Schedule {
    pub(super) fn new(ranks: usize) -> Self {
        Self((0..ranks).map(|_| VecDeque::new()).collect())
    }

    pub(super) fn hold(&mut self, rank: usize, held: Held) {
        self.0[rank].push_back(held);
    }

    /// The ranks that have yet to issue something that `rank`'s oldest held calls need.
    pub(super) fn awaited_by(&self, rank: usize) -> Vec<usize> {
        if self.0[rank].is_empty() { Vec::new() } else { self.closure(rank).err().unwrap_or_default() }
    }

    /// Takes `rank`'s oldest held calls with all that they need, if that has been issued.
    pub(super) fn take_ready(&mut self, rank: usize, names: &[u32]) -> Result<Option<Launchable>> {
        let Ok(taken) = self.closure(rank) else { return Ok(None) };
        self.compare(&taken, names)?;
        let mut ready = Launchable { positions: Vec::new(), calls: Vec::new() };
        let size = self.0.len() as u32;
        for (rank, count) in taken.into_iter().enumerate().filter(|(_, count)| *count > 0) {
            let first = ready.calls.len();
            ready.positions.push((rank, self.0[rank][count - 1].position));
            for held in self.0[rank].drain(..count) {
                let depends =
                    |later| ready.calls[first..].iter().any(|earlier| conflict(earlier, later, size));
                if held.calls.iter().any(depends) {
                    let rank = names[rank];
                    let cause = format!(
                        "rank {rank} uses one buffer in two calls that another rank needs at once; order \
                         and group sends and receives alike on both sides"
                    );
                    return Err(Error::Aborted { cause });
                }
                ready.calls.extend(held.calls);
            }
        }
        Ok(Some(ready))
    }

    /// How many held entries of each rank are needed for `start`'s oldest, or else the ranks that lack one.
    fn closure(&self, start: usize) -> Result<Vec<usize>, Vec<usize>> {
        let mut taken = vec![0; self.0.len()];
        let mut collectives = taken.clone();
        let mut excess_sends = BTreeMap::<(usize, usize), isize>::new();
        let mut behind = vec![start];
        while !behind.is_empty() {
            let lacks = |rank: &usize| taken[*rank] == self.0[*rank].len();
            if behind.iter().any(lacks) {
                return Err(behind.into_iter().filter(lacks).collect());
            }
            for rank in behind {
                for call in &self.0[rank][taken[rank]].calls {
                    let step = if call.operation == Operation::Send { 1 } else { -1 };
                    match channel(call) {
                        Some(pair) => *excess_sends.entry(pair).or_default() += step,
                        None => collectives[rank] += 1,
                    }
                }
                taken[rank] += 1;
            }
            let most = collectives.iter().copied().max().unwrap_or(0);
            let unequal = excess_sends.iter().filter(|(_, excess)| **excess != 0);
            behind = unequal.map(|(&(from, to), &excess)| if excess > 0 { to } else { from }).collect();
            behind.extend((0..taken.len()).filter(|&rank| collectives[rank] < most));
            behind.sort_unstable();
            behind.dedup();
        }
        Ok(taken)
    }

    /// Checks each call against the last that had the same turn on its channel.
    fn compare(&self, taken: &[usize], names: &[u32]) -> Result<()> {
        let mut latest = BTreeMap::new();
        for (rank, queue) in self.0.iter().enumerate() {
            let mut turns = BTreeMap::<_, usize>::new();
            for call in queue.iter().take(taken[rank]).flat_map(|held| &held.calls) {
                let turn = turns.entry((channel(call), call.operation == Operation::Send)).or_default();
                *turn += 1;
                let signature = Signature::of(call);
                if let Some((peer, theirs)) = latest.insert((channel(call), *turn), (rank as u32, signature))
                {
                    theirs.agree(peer, signature, rank as u32, names)?;
                }
            }
        }
        Ok(())
    }
}

/// Whether one of two calls on a rank writes what the other uses.
fn conflict(a: &Call, b: &Call, size: u32) -> bool {
    let ranges = |call: &Call| {
        let (read, written) = call.extents(call.member as u32, size);
        [call.input..call.input + read as u64, call.output..call.output + written as u64]
    };
    let meet = |a: &Range<u64>, b: &Range<u64>| a.start.max(b.start) < a.end.min(b.end);
    let ([a_read, a_written], [b_read, b_written]) = (ranges(a), ranges(b));
    meet(&a_written, &b_read) || meet(&a_written, &b_written) || meet(&a_read, &b_written)
}
