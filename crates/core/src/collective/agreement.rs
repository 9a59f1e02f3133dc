//! Whether ranks have asked for the same thing.

use std::fmt;

use super::world::{Calls, World};
use crate::driver::{Call, DataType, Operation, Reduction};
use crate::order::Access;
use crate::{Buffer, Error, Result};

/// What a call must have in common with its counterparts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Signature {
    pub(super) operation: Operation,
    reduction: Reduction,
    data_type: DataType,
    pub(super) other: u32,
    count: u64,
}

/// The `i32` words in which a signature travels.
const WORDS: usize = 6;

pub(super) fn is_pairwise(operation: Operation) -> bool {
    matches!(operation, Operation::Send | Operation::Receive)
}

pub(super) fn reduces(operation: Operation) -> bool {
    matches!(operation, Operation::AllReduce | Operation::Reduce | Operation::ReduceScatter)
}

impl Signature {
    pub(super) fn of(call: &Call) -> Self {
        let Call { operation, reduction, data_type, other, count, .. } = *call;
        Self { operation, reduction, data_type, other, count: count as u64 }
    }

    /// Checks it, as the call of `rank`, against its counterpart on `peer`.
    pub(super) fn agree(self, rank: u32, theirs: Self, peer: u32) -> Result<()> {
        let expected = match self.operation {
            Operation::Send => Self { operation: Operation::Receive, other: rank, ..self },
            Operation::Receive => Self { operation: Operation::Send, other: rank, ..self },
            _ => self,
        };
        if theirs == expected {
            return Ok(());
        }
        let cause = format!("ranks disagree: rank {rank} called {self}, but rank {peer} called {theirs}");
        Err(Error::Aborted { cause })
    }

    fn to_words(self) -> [i32; WORDS] {
        let Self { operation, reduction, data_type, other, count } = self;
        [
            operation as i32,
            reduction as i32,
            data_type as i32,
            other as i32,
            count as i32,
            (count >> 32) as i32,
        ]
    }

    fn from_words(words: &[i32]) -> Option<Self> {
        let &[operation, reduction, data_type, other, low, high] = words else { return None };
        Some(Self {
            operation: *Operation::ALL.get(operation as usize)?,
            reduction: *Reduction::ALL.get(reduction as usize)?,
            data_type: *DataType::ALL.get(data_type as usize)?,
            other: other as u32,
            count: u64::from(high as u32) << 32 | u64::from(low as u32),
        })
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} {}", self.operation, self.count, self.data_type)?;
        if reduces(self.operation) {
            write!(f, " by {}", self.reduction)?;
        }
        match self.operation {
            Operation::Send | Operation::Reduce => write!(f, " to rank {}", self.other),
            Operation::Receive | Operation::Broadcast => write!(f, " from rank {}", self.other),
            _ => Ok(()),
        }
    }
}

/// The checked mode: trades signatures through the engine, waits for them, and compares.
pub(super) fn confirm(world: &World, calls: &[Call]) -> Result<()> {
    let local = &world.locals[0];
    let peers =
        |call: &Call| if is_pairwise(call.operation) { call.other..call.other + 1 } else { 0..world.size };
    // First each call's own signature, then for each call those of its peers.
    let mut words: Vec<i32> = calls.iter().flat_map(|call| Signature::of(call).to_words()).collect();
    words.resize(WORDS * (calls.len() + calls.iter().map(|call| peers(call).len()).sum::<usize>()), -1);
    let mut buffer = Buffer::from_slice(&words, local.stream())?;

    let address = |slot: usize| buffer.raw() + (slot * size_of::<[i32; WORDS]>()) as u64;
    let (mut trades, mut slot) = (Calls::new(), calls.len());
    for (index, call) in calls.iter().enumerate() {
        let (input, output) = (address(index), address(slot));
        let trade = Call {
            data_type: DataType::I32,
            reduction: Reduction::Sum,
            count: WORDS,
            input,
            output,
            ..*call
        };
        if is_pairwise(call.operation) {
            trades.extend([Operation::Send, Operation::Receive].map(|operation| Call { operation, ..trade }));
        } else {
            trades.push(Call { operation: Operation::AllGather, other: 0, ..trade });
        }
        slot += peers(call).len();
    }
    world.issue(0, trades, &mut [Access::Write(&mut buffer.tracker)], calls)?;
    let words = buffer.to_vec(local.stream())?;

    let mut slots = words.chunks(WORDS).skip(calls.len()).map(Signature::from_words);
    let mut pairwise = Vec::new();
    let compared = calls.iter().try_for_each(|call| {
        peers(call).try_for_each(|peer| {
            let cause = || format!("rank {peer} is not in the checked mode; start all ranks alike");
            let theirs = slots.next().flatten().ok_or_else(|| Error::Aborted { cause: cause() })?;
            if !is_pairwise(call.operation) {
                return Signature::of(call).agree(local.rank, theirs, peer);
            }
            pairwise.push((peer, theirs));
            Ok(())
        })
    });
    // Within a group, the sends to a peer pair with its receives in order, however the two are interleaved.
    let compared = compared.and_then(|()| {
        calls.iter().filter(|call| is_pairwise(call.operation)).try_for_each(|call| {
            let candidates = pairwise.iter().enumerate().filter(|(_, (peer, _))| *peer == call.other);
            let best = candidates.min_by_key(|(_, (_, theirs))| theirs.operation == call.operation);
            let Some((peer, theirs)) = best.map(|(index, _)| index).map(|index| pairwise.remove(index))
            else {
                return Ok(());
            };
            Signature::of(call).agree(local.rank, theirs, peer)
        })
    });
    compared.map_err(|error| world.fail(error))
}
