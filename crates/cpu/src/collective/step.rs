//! Each operation as steps, in which a rank sends one range to each peer and receives one from each.
//!
//! Where an operation moves nothing between two ranks, the range is empty and only its label travels. So every
//! rank hears from every other, and none finishes a call on which they disagree.

use anyaccel_core::driver::{Call, DataType, Operation, Reduction};

use super::label::Label;
use super::link::{Lane, Outcome};

/// Up to this many bytes from all peers together, one round of messages beats two that move less.
const ONE_ROUND: usize = 64 << 10;

/// Bytes of this rank's memory.
#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    pub(super) address: u64,
    pub(super) len: usize,
}

/// A span on its way, chunk by chunk. An empty one takes one chunk.
#[derive(Clone, Copy)]
pub(super) struct Flow {
    pub(super) span: Span,
    /// The offset of its next chunk, if there is one.
    pub(super) next: Option<usize>,
}

impl Flow {
    /// What its next chunk covers.
    pub(super) fn chunk(&self, limit: usize) -> Option<Span> {
        let Span { address, len } = self.span;
        self.next.map(|at| Span { address: address + at as u64, len: limit.min(len - at) })
    }

    pub(super) fn advance(&mut self, limit: usize) {
        self.next = self.next.map(|at| at + limit).filter(|&at| at < self.span.len);
    }
}

pub(super) struct Trade {
    pub(super) peer: u32,
    pub(super) outgoing: Flow,
    pub(super) incoming: Flow,
}

/// What becomes of the rank's own share.
#[derive(Clone, Copy)]
pub(super) enum Own {
    Stays,
    Copied {
        from: Span,
        to: u64,
    },
    /// It is combined with what comes in. All incoming spans are then the same one, which takes the result.
    Reduced {
        from: u64,
        how: (DataType, Reduction),
    },
}

pub(super) struct Step {
    pub(super) call: Call,
    pub(super) label: Label,
    /// The lane of what it sends.
    pub(super) lane: Lane,
    /// In order of rank.
    pub(super) trades: Vec<Trade>,
    pub(super) own: Own,
}

/// Adds the steps of `call` on `rank` of `size`. Their spans lie within the call's extents.
pub(super) fn plan(call: &Call, label: Label, (rank, size): (u32, u32), steps: &mut Vec<Step>) -> Outcome {
    let (element, root, none) = (call.data_type.size(), call.other, Span::default());
    let share = call.count * element;
    let part = |address: u64, index: u32| Span { address: address + index as u64 * share as u64, len: share };
    let (input, output) = (|index| part(call.input, index), |index| part(call.output, index));
    let only = |wanted: bool, span: Span| if wanted { span } else { none };
    let reduced = |from: Span| Own::Reduced { from: from.address, how: (call.data_type, call.reduction) };
    let copied = |from: Span, to: Span| Own::Copied { from, to: to.address };
    let mut add = |lane, own, spans: &dyn Fn(u32) -> [Span; 2]| {
        let trade = |peer| {
            let [outgoing, incoming] = spans(peer).map(|span| Flow { span, next: Some(0) });
            Trade { peer, outgoing, incoming }
        };
        let trades = match lane {
            Lane::Collective => (0..size).filter(|&peer| peer != rank).map(trade).collect(),
            _ => vec![trade(call.other)],
        };
        steps.push(Step { call: *call, label, lane, trades, own });
    };
    let all = Lane::Collective;
    match call.operation {
        Operation::AllReduce if size == 2 || share.saturating_mul(size as usize - 1) <= ONE_ROUND => {
            add(all, reduced(input(0)), &|_| [input(0), output(0)]);
        }
        Operation::AllReduce => {
            let start =
                |index: u32| (call.count.div_ceil(size as usize) * index as usize * element).min(share);
            let shard = |address: u64, index| Span {
                address: address + start(index) as u64,
                len: start(index + 1) - start(index),
            };
            let mine = shard(call.output, rank);
            add(all, reduced(shard(call.input, rank)), &|peer| [shard(call.input, peer), mine]);
            add(all, Own::Stays, &|peer| [mine, shard(call.output, peer)]);
        }
        Operation::Reduce if rank == root => add(all, reduced(input(0)), &|_| [none, output(0)]),
        Operation::Reduce | Operation::Gather if rank != root => {
            add(all, Own::Stays, &|peer| [only(peer == root, input(0)), none])
        }
        Operation::Broadcast => {
            add(all, Own::Stays, &|peer| [only(rank == root, input(0)), only(peer == root, output(0))]);
        }
        Operation::AllGather | Operation::AllGatherInPlace => {
            add(all, copied(input(0), output(rank)), &|peer| [input(0), output(peer)])
        }
        Operation::ReduceScatter | Operation::ReduceScatterInPlace => {
            add(all, reduced(input(rank)), &|peer| [input(peer), output(0)])
        }
        Operation::AllToAll => {
            add(all, copied(input(rank), output(rank)), &|peer| [input(peer), output(peer)])
        }
        Operation::Gather if rank == root => {
            add(all, copied(input(0), output(rank)), &|peer| [none, output(peer)])
        }
        Operation::Scatter if rank == root => {
            add(all, copied(input(rank), output(0)), &|peer| [input(peer), none])
        }
        Operation::Scatter => add(all, Own::Stays, &|peer| [none, only(peer == root, output(0))]),
        Operation::Send => add(Lane::Send, Own::Stays, &|_| [input(0), none]),
        Operation::Receive => add(Lane::Receive, Own::Stays, &|_| [none, output(0)]),
        unknown => return Err(format!("the CPU's engine has no {unknown}")),
    }
    Ok(())
}
