//! The order of work within a capture.
//!
//! While a thread captures, each stream that it uses is stood in for by a private capture stream. So the step's code
//! is the same as outside a capture, and other threads that use those streams are not caught in it. Work is ordered by
//! its addresses, which also puts a buffer behind the temporaries that had its memory before.

use rangemap::RangeMap;
use rustc_hash::FxHashMap;

use super::handle::Stream;
use crate::device::OpenDevice;
use crate::driver::{GraphDriver, RawEvent, RawStream};
use crate::order::{Access, destroy_event};
use crate::{Error, Result};

/// The number of an event in the capture. Later ones have higher numbers.
type Node = usize;

/// One capture stream.
struct Branch {
    stands_for: Stream,
    raw: RawStream,
    /// By address, the event behind its last read and its last write.
    reads: RangeMap<u64, Node>,
    writes: RangeMap<u64, Node>,
    /// The last event of each other branch that it has waited for.
    followed: FxHashMap<usize, Node>,
}

pub(super) struct Branches {
    open: &'static OpenDevice,
    graphs: &'static dyn GraphDriver,
    /// The first is the one on which the capture began.
    branches: Vec<Branch>,
    /// The first marks the start.
    events: Vec<RawEvent>,
}

impl Branches {
    pub(super) fn new(stream: &Stream, graphs: &'static dyn GraphDriver) -> Result<Self> {
        let mut new = Self { open: stream.open(), graphs, branches: Vec::new(), events: Vec::new() };
        new.add(stream).map(|_| new)
    }

    pub(super) fn raw(&self, branch: usize) -> RawStream {
        self.branches[branch].raw
    }

    fn add(&mut self, stream: &Stream) -> Result<usize> {
        let mut idle = self.open.capture_streams.lock();
        let raw = match idle.iter().position(|&(priority, _)| priority == stream.0.priority) {
            Some(index) => idle.swap_remove(index).1,
            None => self.open.call(|driver| driver.create_stream(stream.0.priority))?,
        };
        let (reads, writes, followed) = Default::default();
        self.branches.push(Branch { stands_for: stream.clone(), raw, reads, writes, followed });
        Ok(self.branches.len() - 1)
    }

    /// The branch that takes the work of `stream`.
    pub(super) fn of(&mut self, stream: &Stream) -> Result<usize> {
        if stream.device() != self.open.device {
            return Err(Error::NotCapturable { what: "work on another device" });
        }
        let takes_it = |branch: &Branch| branch.stands_for == *stream || !self.graphs.allows_branches();
        if let Some(known) = self.branches.iter().position(takes_it) {
            return Ok(known);
        }
        let branch = self.add(stream)?;
        // Waiting for the start is what makes it part of the capture; without that its work would really run.
        self.wait(branch, 0).inspect_err(|_| drop(self.branches.pop()))?;
        Ok(branch)
    }

    /// Whether the capture has used any of the range.
    pub(super) fn has_used(&self, range: &std::ops::Range<u64>) -> bool {
        self.branches.iter().any(|branch| branch.reads.overlaps(range) || branch.writes.overlaps(range))
    }

    /// Puts a branch's next work behind the work on other branches that `accesses` conflict with.
    pub(super) fn follow_uses(&mut self, branch: usize, accesses: &[Access<'_>]) -> Result<()> {
        for other in (0..self.branches.len()).filter(|&other| other != branch) {
            let (Branch { reads, writes, .. }, mut last) = (&self.branches[other], None);
            for access in accesses {
                let Some(range) = access.target().and_then(|(_, extent)| extent.range()) else { continue };
                let conflicting = [Some(writes), access.writes().then_some(reads)].into_iter().flatten();
                last = last
                    .max(conflicting.flat_map(|uses| uses.overlapping(&range)).map(|(_, &node)| node).max());
            }
            if let Some(node) = last {
                self.follow(branch, other, node)?;
            }
        }
        Ok(())
    }

    /// Notes that the branch's work so far includes `accesses`.
    pub(super) fn note_uses(&mut self, branch: usize, accesses: &[Access<'_>]) -> Result<()> {
        let node = self.record(branch)?;
        let Branch { reads, writes, .. } = &mut self.branches[branch];
        for access in accesses {
            if let Some(range) = access.target().and_then(|(_, extent)| extent.range()) {
                if access.writes() { &mut *writes } else { &mut *reads }.insert(range, node);
            }
        }
        Ok(())
    }

    /// Puts the later work of `second` behind all of `first` so far.
    pub(super) fn order(&mut self, first: usize, second: usize) -> Result<()> {
        let node = self.record(first)?;
        if first == second { Ok(()) } else { self.follow(second, first, node) }
    }

    /// Has the first branch wait for all others.
    pub(super) fn join(&mut self) -> Result<()> {
        (1..self.branches.len()).try_for_each(|branch| self.order(branch, 0))
    }

    /// No circle can form if branches wait directly only for those that began before them. The first may wait for
    /// any, so it passes the other waits on, at the price of ordering its own work with them.
    fn follow(&mut self, branch: usize, source: usize, node: Node) -> Result<()> {
        // A second wait would be a second edge, and a node with two starts 1.4 µs later on an H200.
        if self.branches[branch].followed.get(&source) >= Some(&node) {
            return Ok(());
        }
        if self.graphs.allows_circular_waits() || branch == 0 || source < branch {
            self.wait(branch, node)?;
        } else {
            self.follow(0, source, node)?;
            self.order(0, branch)?;
        }
        self.branches[branch].followed.insert(source, node);
        Ok(())
    }

    fn record(&mut self, branch: usize) -> Result<Node> {
        let event = self.open.call(|driver| driver.create_event(false))?;
        self.events.push(event);
        // SAFETY: both handles are this capture's own.
        self.open.call(|driver| unsafe { driver.record_event(event, self.raw(branch)) })?;
        Ok(self.events.len() - 1)
    }

    fn wait(&self, branch: usize, node: Node) -> Result<()> {
        // SAFETY: both handles are this capture's own, and the event is recorded.
        self.open.call(|driver| unsafe { driver.wait_event(self.raw(branch), self.events[node]) })
    }

    /// For capture streams that may still be capturing, and so must not serve again.
    pub(super) fn abandon(&mut self) {
        self.branches.clear();
    }
}

impl Drop for Branches {
    fn drop(&mut self) {
        for &event in &self.events {
            // SAFETY: the capture has ended, and nothing else has the event.
            unsafe { destroy_event(self.open, event) };
        }
        let streams = self.branches.iter().map(|branch| (branch.stands_for.0.priority, branch.raw));
        self.open.capture_streams.lock().extend(streams);
    }
}
