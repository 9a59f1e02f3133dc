//! Carrying out one launch's steps over a link, a little at a time.

use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyaccel_core::driver::Call;

use super::arithmetic;
use super::label::Label;
use super::link::{Chunk, Lane, Link, Outcome};
use super::prefetch::prefetch;
use super::step::{self, Own, Span, Step};

/// How long a rank with a core of its own looks for news before it sleeps.
const SPIN: Duration = Duration::from_micros(200);
/// How long it looks before it lets the process's other threads have that core between looks.
const GREEDY: Duration = Duration::from_micros(10);

/// A rank's state between launches.
pub(super) struct Endpoint {
    rank: u32,
    names: Arc<[u32]>,
    link: Box<dyn Link>,
    /// For each rank, the steps that this one has finished with it.
    turns: Vec<u64>,
    /// The parts of the chunk that is being reduced.
    parts: Vec<*const u8>,
}

// SAFETY: `parts` is scratch space, whose pointers are not used after the call that stored them.
unsafe impl Send for Endpoint {}

/// The unfinished part of a launch on one rank.
pub(super) struct Exchange {
    /// Steps that share a lane to a peer take turns, and others progress together. Each list's next is its last.
    lists: Vec<Vec<Step>>,
}

impl Exchange {
    pub(super) fn new(calls: &[Call], place: (u32, u32)) -> Outcome<Self> {
        let mut lists = Vec::<Vec<Step>>::with_capacity(1);
        let channel = |step: &Step| (step.lane, step.trades[0].peer);
        for call in calls {
            let mut steps = Vec::with_capacity(2);
            step::plan(call, Label::of(call, calls.len() == 1), place, &mut steps)?;
            match lists.iter_mut().find(|list| channel(&list[0]) == channel(&steps[0])) {
                Some(list) => list.append(&mut steps),
                None => lists.push(steps),
            }
        }
        lists.iter_mut().for_each(|list| list.reverse());
        Ok(Self { lists })
    }
}

impl Endpoint {
    pub(super) fn new(rank: u32, names: Arc<[u32]>, link: Box<dyn Link>) -> Self {
        Self { rank, link, turns: vec![0; names.len()], names, parts: Vec::new() }
    }

    pub(super) fn abandon(mut self) {
        self.link.abandon();
    }

    pub(super) fn may_spin(&self) -> bool {
        self.link.may_spin()
    }

    /// Works until the exchange has finished, `aborted` is set, or the peers have been silent for `patience`.
    /// Gives whether it has finished.
    ///
    /// # Safety
    /// It must run at the calls' place in their stream.
    pub(super) unsafe fn run(
        &mut self,
        exchange: &mut Exchange,
        aborted: &AtomicBool,
        patience: Duration,
    ) -> Outcome<bool> {
        let mut stuck_since = None;
        while !aborted.load(Ordering::Acquire) {
            let mut moved = false;
            for list in &mut exchange.lists {
                // SAFETY: passed on to the caller.
                moved |= unsafe { self.advance(list) }?;
            }
            exchange.lists.retain(|list| !list.is_empty());
            if exchange.lists.is_empty() && self.link.flush()? {
                return Ok(true);
            }
            if moved {
                stuck_since = None;
                continue;
            }
            match stuck_since.get_or_insert_with(Instant::now).elapsed() {
                waited if waited >= patience => break,
                waited if waited < GREEDY && self.may_spin() => std::hint::spin_loop(),
                waited if waited < SPIN && self.may_spin() => std::thread::yield_now(),
                _ => {
                    exchange.lists.iter().flatten().try_for_each(|step| self.refuse_deadlock(step))?;
                    self.link.rest();
                }
            }
        }
        Ok(false)
    }

    /// Does what the next step of a list can do now, and gives whether that was anything.
    unsafe fn advance(&mut self, list: &mut Vec<Step>) -> Outcome<bool> {
        let Some(step) = list.last_mut() else { return Ok(false) };
        // SAFETY: a step's spans lie in its call's extents, which nothing else uses meanwhile.
        unsafe {
            let sent = self.send(step);
            // A peer that has left because it disagrees has said so first.
            let moved = self.receive(step)? | sent?;
            if step.trades.iter().all(|trade| trade.outgoing.next.or(trade.incoming.next).is_none()) {
                if let Own::Copied { from, to } = step.own {
                    copy(pointer(from.address as usize), Span { address: to, ..from });
                }
                step.trades.iter().for_each(|trade| self.turns[trade.peer as usize] += 1);
                list.pop();
            }
            Ok(moved)
        }
    }

    unsafe fn send(&mut self, step: &mut Step) -> Outcome<bool> {
        let (limit, mut moved, mut failure) = (self.link.limit(), false, Ok(()));
        for trade in &mut step.trades {
            let Some(Span { address, len }) = trade.outgoing.chunk(limit) else { continue };
            let mut label = step.label;
            label.turn = self.turns[trade.peer as usize];
            let start = if len == 0 { std::ptr::dangling_mut() } else { pointer(address as usize) };
            // SAFETY: the caller vouches for the span.
            let data = unsafe { std::slice::from_raw_parts(start, len) };
            match self.link.send(trade.peer, step.lane, label, data) {
                Ok(false) => {}
                Ok(true) => {
                    trade.outgoing.advance(limit);
                    moved = true;
                }
                Err(cause) => failure = Err(cause),
            }
        }
        failure.map(|()| moved)
    }

    unsafe fn receive(&mut self, step: &mut Step) -> Outcome<bool> {
        let (limit, lane) = (self.link.limit(), step.lane.counterpart());
        // An operation in place may overwrite only what has been sent to all.
        let sent = step.trades.iter().filter_map(|trade| trade.outgoing.next).min().unwrap_or(usize::MAX);
        let (mut moved, mut failure) = (false, Ok(()));
        self.parts.clear();
        for trade in &mut step.trades {
            let Some(span) = trade.incoming.chunk(limit) else { continue };
            let chunk = match self.link.peek(trade.peer, lane) {
                Ok(Some(chunk)) => self.accept((&step.call, step.label), trade.peer, chunk, span.len)?,
                Ok(None) => continue,
                Err(cause) => {
                    failure = Err(cause);
                    continue;
                }
            };
            match step.own {
                _ if trade.incoming.next >= Some(sent) => {}
                Own::Reduced { .. } => self.parts.push(chunk),
                _ => {
                    // SAFETY: the chunk has the span's length, and the caller vouches for the span.
                    unsafe { copy(chunk, span) };
                    self.link.release(trade.peer, lane);
                    trade.incoming.advance(limit);
                    moved = true;
                }
            }
        }
        failure?;
        let flow = step.trades[0].incoming;
        if let (Own::Reduced { from, how }, Some(span)) = (step.own, flow.chunk(limit))
            && self.parts.len() == step.trades.len()
        {
            self.parts
                .insert(self.rank as usize, pointer((from + (span.address - flow.span.address)) as usize));
            // SAFETY: each chunk has the span's length, and the rank's own share is the span or apart from it.
            unsafe { arithmetic::reduce(how, &self.parts, pointer(span.address as usize), span.len) };
            for trade in &mut step.trades {
                self.link.release(trade.peer, lane);
                trade.incoming.advance(limit);
            }
            moved = true;
        }
        Ok(moved)
    }

    /// The data of a chunk, if it is the `len` bytes that our call expects.
    fn accept(
        &self,
        (call, label): (&Call, Label),
        peer: u32,
        chunk: Chunk,
        len: usize,
    ) -> Outcome<*const u8> {
        if !label.matches(&chunk.header.label) {
            Err(self.disagreement(call, peer, chunk.header.label))
        } else if chunk.header.len != len as u64 {
            let (peer, sent) = (self.names[peer as usize], chunk.header.len);
            Err(format!("rank {peer} sent {sent} bytes of {call} where {len} were due"))
        } else {
            prefetch::<false>(chunk.data, len);
            Ok(chunk.data)
        }
    }

    /// Fails if this rank and a peer are each in a single call, at the same turn, and these use different lanes.
    fn refuse_deadlock(&mut self, step: &Step) -> Outcome {
        let awaited =
            step.trades.iter().filter(|trade| step.label.alone == 1 && trade.incoming.next == Some(0));
        for peer in awaited.map(|trade| trade.peer) {
            for lane in Lane::ALL.into_iter().filter(|&lane| lane != step.lane.counterpart()) {
                if let Ok(Some(Chunk { header, .. })) = self.link.peek(peer, lane)
                    && header.label.alone == 1
                    && header.label.turn == self.turns[peer as usize]
                {
                    return Err(self.disagreement(&step.call, peer, header.label));
                }
            }
        }
        Ok(())
    }

    fn disagreement(&self, ours: &Call, peer: u32, theirs: Label) -> String {
        let ([rank, peer], theirs) =
            ([self.rank, peer].map(|rank| self.names[rank as usize]), theirs.describe(*ours));
        format!("ranks disagree: rank {rank} called {ours}, but rank {peer} called {theirs}")
    }
}

/// # Safety
/// `from` must have the length of `to`, which must be writable. The two are the same or apart.
unsafe fn copy(from: *const u8, to: Span) {
    if to.len > 0 && from.addr() as u64 != to.address {
        // SAFETY: passed on to the caller.
        unsafe { pointer::<u8>(to.address as usize).copy_from_nonoverlapping(from, to.len) }
    }
}
