//! Finds two accesses to shared memory by different threads, of which one writes, with no barrier between them.
//!
//! A block's threads run one at a time, so one clock numbers all that they do.

use std::ops::Range;

use crate::abi::Reason;

const MOST_THREADS: usize = 1024;

#[derive(Clone, Copy)]
pub(super) struct Access {
    pub thread: u32,
    pub writes: bool,
    pub is_atomic: bool,
    /// The address of the code that made it.
    pub caller: usize,
}

impl Access {
    pub fn verb(self) -> &'static str {
        if self.writes { "write" } else { "read" }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Race {
    pub earlier: Access,
    pub later: Access,
}

/// The last write of a byte, and its first and last reads since a barrier, each with its time.
type Byte = [Option<(Access, u64)>; 3];

#[derive(Clone)]
struct Thread {
    /// When it last passed a fence. Threads that order themselves by fences and flags are trusted.
    fenced: u64,
    /// Whether it is at a barrier that no thread has been let through yet.
    is_waiting: bool,
    /// For each lane of its warp, the time before which all that it did is known to this thread.
    has_met: [u64; 64],
}

pub(super) struct Races {
    lanes: u32,
    now: u64,
    /// When the block started, or last passed its barrier.
    barrier: u64,
    /// Those that have started.
    threads: Vec<Thread>,
    /// Of each shared variable, as far as it has been used.
    variables: Vec<Vec<Byte>>,
}

impl Races {
    pub fn new(lanes: u32) -> Self {
        Self { lanes, now: 0, barrier: 0, threads: Vec::with_capacity(MOST_THREADS), variables: Vec::new() }
    }

    fn tick(&mut self) -> u64 {
        self.now += 1;
        self.now
    }

    pub fn start(&mut self, thread: u32) {
        if thread == 0 {
            self.barrier = self.tick();
        }
        let count = self.threads.len().max(thread as usize + 1);
        self.threads.resize_with(count, || Thread { fenced: 0, is_waiting: false, has_met: [0; 64] });
    }

    pub fn fence(&mut self, thread: u32) {
        self.threads[thread as usize].fenced = self.tick();
    }

    pub fn pause(&mut self, thread: u32, reason: Reason) {
        self.threads[thread as usize].is_waiting = reason != Reason::Polling;
    }

    /// The first thread to go on notes the meeting for all, as the others have done nothing since.
    ///
    /// In a warp, the lanes of `mask` that are not `present` have returned.
    pub fn resume(&mut self, thread: u32, reason: Reason, mask: u64, present: u64) {
        if !self.threads[thread as usize].is_waiting {
            return;
        }
        let now = self.tick();
        if matches!(reason, Reason::BlockBarrier | Reason::GridBarrier) {
            self.barrier = now;
            return self.threads.iter_mut().for_each(|thread| thread.is_waiting = false);
        }
        let (lanes, first) = (self.lanes as usize, (thread - thread % self.lanes) as usize);
        let is_present = |lane: usize| present >> lane & 1 == 1;
        let mut known: [u64; 64] = std::array::from_fn(|lane| now * ((mask | present) >> lane & 1));
        for lane in (0..lanes).filter(|&lane| is_present(lane)) {
            let theirs = &self.threads[first + lane].has_met;
            known.iter_mut().zip(theirs).for_each(|(known, &theirs)| *known = theirs.max(*known));
        }
        for lane in (0..lanes).filter(|&lane| is_present(lane)) {
            (self.threads[first + lane].has_met, self.threads[first + lane].is_waiting) = (known, false);
        }
    }

    /// Notes an access to `bytes` of a variable. A race with a read is given before one with a write.
    pub fn access(&mut self, later: Access, variable: usize, bytes: Range<usize>) -> Option<Race> {
        let (now, mut race) = (self.tick(), None::<Race>);
        self.variables.resize(self.variables.len().max(variable + 1), Vec::new());
        let len = self.variables[variable].len().max(bytes.end);
        self.variables[variable].resize(len, [None; 3]);
        for at in bytes {
            let mut byte =
                self.variables[variable][at].map(|past| past.filter(|&(_, time)| time > self.barrier));
            for (earlier, time) in byte.into_iter().flatten() {
                let conflicts = (earlier.writes || later.writes) && !(earlier.is_atomic && later.is_atomic);
                if conflicts
                    && race.is_none_or(|it| it.earlier.writes)
                    && !self.precedes(earlier, time, later)
                {
                    race = Some(Race { earlier, later });
                }
            }
            let is_first_reader = byte[1].is_none_or(|(first, _)| first.thread == later.thread);
            let slot = if later.writes { 0 } else { 2 - usize::from(is_first_reader) };
            byte[slot] = Some((later, now));
            self.variables[variable][at] = byte;
        }
        race
    }

    fn precedes(&self, earlier: Access, time: u64, later: Access) -> bool {
        let [theirs, ours] = [earlier, later].map(|access| &self.threads[access.thread as usize]);
        let is_same_warp = earlier.thread / self.lanes == later.thread / self.lanes;
        earlier.thread == later.thread
            || theirs.fenced.max(ours.fenced) > time
            || (is_same_warp && ours.has_met[(earlier.thread % self.lanes) as usize] > time)
    }
}
