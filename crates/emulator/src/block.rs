//! Runs one block's threads on one core, and lets them meet at barriers.

use std::ffi::CStr;
use std::sync::LazyLock;
use std::time::Instant;

use crate::abi::{Entry, Reason, Shared, Wait};
use crate::dynamic_shared::DynamicShared;
use crate::fiber::{Fiber, pause};
use crate::grid::{Run, Shape};

/// A block's result, or what its fault was.
pub(crate) type Outcome<T = ()> = Result<T, String>;

/// The lanes of a warp that have paused. All others have returned, once the warp has been started.
#[derive(Clone, Copy, Default)]
struct Warp {
    paused: u64,
    /// Of those, the ones that wait for other lanes.
    meeting: u64,
    /// And the ones that can go on at any time.
    polling: u64,
}

/// What one core needs to run a launch's blocks, one after another.
pub(crate) struct Block<'a> {
    run: &'a Run,
    entry: Entry,
    arguments: &'a [*const u8],
    /// Compiled code keeps this pointer, so no reference to it is held across a resumption.
    shared: *mut Shared,
    threads: u32,
    lanes: u32,
    /// By thread. These three are empty until one pauses.
    fibers: Vec<Fiber>,
    waits: Vec<Wait>,
    warps: Vec<Warp>,
}

impl<'a> Block<'a> {
    /// # Safety
    /// `entry` may be run with `arguments` for every thread of the launch.
    pub unsafe fn new(
        run: &'a Run,
        entry: Entry,
        arguments: &'a [*const u8],
        lanes: u32,
        dynamic: &DynamicShared,
    ) -> Self {
        let Shape { blocks: grid, threads: size, .. } = run.shape;
        let (index, words) = ([0; 3], [0; 64]);
        let shared = Shared {
            index,
            size,
            grid,
            first: 0,
            end: 0,
            last_block: 0,
            pause,
            clock,
            dynamic: dynamic.start,
            dynamic_bytes: dynamic.len,
            present: 0,
            count: 0,
            words,
        };
        let (shared, threads) = (Box::into_raw(Box::new(shared)), size.iter().product());
        let (fibers, waits, warps) = Default::default();
        Self { run, entry, arguments, shared, threads, lanes, fibers, waits, warps }
    }

    fn shared(&mut self) -> &mut Shared {
        // SAFETY: the box is ours, and no fiber runs while `self` is borrowed by this reference.
        unsafe { &mut *self.shared }
    }

    /// Runs the block at `index` to its end, and perhaps the next ones along x, up to `last`. After an error,
    /// `self` is fit only to be dropped.
    pub fn run(&mut self, index: [u32; 3], last: u32) -> Outcome {
        (self.shared().index, self.shared().last_block) = (index, last);
        let next = self.start(0, self.threads)?;
        self.shared().last_block = self.index()[0];
        if self.warps.iter().all(|warp| warp.paused == 0) { Ok(()) } else { self.schedule(next) }
    }

    /// The block that ran last.
    pub fn index(&mut self) -> [u32; 3] {
        self.shared().index
    }

    /// Runs threads from `first` until one pauses or `end` is reached. Gives the next that has not started.
    #[inline]
    fn start(&mut self, first: u32, end: u32) -> Outcome<u32> {
        (self.shared().first, self.shared().end) = (first, end);
        // SAFETY: the maker of `self` vouched for the call, and fibers are dropped before what they point to.
        let fiber = unsafe { Fiber::new(self.entry, self.shared, self.arguments.as_ptr()) };
        let mut fiber = fiber.map_err(|cause| format!("no room for a thread's stack ({cause})"))?;
        let Some(wait) = fiber.resume() else { return Ok(end) };
        if self.fibers.is_empty() {
            self.fibers.resize_with(self.threads as usize, || Fiber::NONE);
            self.waits.resize(self.threads as usize, Wait::default());
            self.warps.resize(self.threads.div_ceil(self.lanes) as usize, Warp::default());
        }
        self.note(wait.thread / self.lanes, wait.thread % self.lanes, wait)?;
        self.fibers[wait.thread as usize] = fiber;
        Ok(wait.thread + 1)
    }

    /// Records why a lane has paused.
    #[inline]
    fn note(&mut self, warp: u32, lane: u32, wait: Wait) -> Outcome {
        if wait.reason == Reason::Trap {
            return Err(trap(wait));
        }
        let (state, bit) = (&mut self.warps[warp as usize], 1 << lane);
        state.paused |= bit;
        match wait.reason {
            Reason::WarpBarrier | Reason::HalfWarpBarrier => state.meeting |= bit,
            Reason::Polling => state.polling |= bit,
            _ => {}
        }
        self.waits[(warp * self.lanes + lane) as usize] = wait;
        Ok(())
    }

    /// Goes on with a block in which the thread before `next` has paused. A warp at a time runs as far as it can.
    fn schedule(&mut self, mut next: u32) -> Outcome {
        let warps = self.warps.len() as u32;
        for warp in (next - 1) / self.lanes..warps {
            let end = self.threads.min((warp + 1) * self.lanes);
            while next < end {
                next = self.start(next, end)?;
            }
            self.settle(warp)?;
        }
        while self.warps.iter().any(|warp| warp.paused != 0) {
            let is_polling = self.warps.iter().any(|warp| warp.polling != 0);
            let count = if is_polling { self.run.poll().map(|()| 0) } else { self.pass_barrier() }?;
            for warp in 0..warps {
                let Warp { paused, polling, .. } = self.warps[warp as usize];
                self.shared().count = count;
                self.resume(warp, if is_polling { polling } else { paused })?;
                self.settle(warp)?;
            }
        }
        Ok(())
    }

    fn paused(&self) -> impl Iterator<Item = &Wait> {
        let warps = self.warps.iter().zip(self.waits.chunks(self.lanes as usize));
        warps.flat_map(|(warp, waits)| lanes_of(warp.paused).map(|lane| &waits[lane as usize]))
    }

    /// With no thread able to run, all must be at one barrier. Gives the sum of their words.
    fn pass_barrier(&self) -> Outcome<u64> {
        let (mut at_block, mut at_grid, mut at_warp, mut count) = (0, 0, 0, 0);
        for wait in self.paused() {
            match wait.reason {
                Reason::BlockBarrier => (at_block, count) = (at_block + 1, count + wait.word),
                Reason::GridBarrier => at_grid += 1,
                _ => at_warp += 1,
            }
        }
        match (at_block, at_grid, at_warp) {
            (_, 0, 0) => Ok(count),
            (0, _, 0) => self.run.pass_barrier().map(|()| 0),
            _ => {
                let meeting =
                    |wait: &&Wait| matches!(wait.reason, Reason::WarpBarrier | Reason::HalfWarpBarrier);
                let example = self
                    .paused()
                    .find(meeting)
                    .map(|wait| format!(", such as thread {} for the mask {:#x}", wait.thread, wait.lanes));
                Err(format!(
                    "a deadlock: {at_block} threads wait for their block, {at_grid} for the grid and \
                     {at_warp} for lanes of their warp{}",
                    example.unwrap_or_default()
                ))
            }
        }
    }

    #[inline]
    fn resume(&mut self, warp: u32, lanes: u64) -> Outcome {
        let state = &mut self.warps[warp as usize];
        *state = Warp {
            paused: state.paused & !lanes,
            meeting: state.meeting & !lanes,
            polling: state.polling & !lanes,
        };
        for lane in lanes_of(lanes) {
            if let Some(wait) = self.fibers[(warp * self.lanes + lane) as usize].resume() {
                self.note(warp, lane, wait)?;
            }
        }
        Ok(())
    }

    /// Lets the lanes of a warp meet until none can any more.
    fn settle(&mut self, warp: u32) -> Outcome {
        let first = (warp * self.lanes) as usize;
        while let Some(lanes) = next_meeting(self.warps[warp as usize], &self.waits[first..]) {
            let (mut words, mut votes) = ([0; 64], 0);
            for lane in lanes_of(lanes) {
                words[lane as usize] = self.waits[first + lane as usize].word;
                votes |= u64::from(words[lane as usize] != 0) << lane;
            }
            let shared = self.shared();
            (shared.present, shared.count, shared.words) = (lanes, votes, words);
            self.resume(warp, lanes)?;
        }
        Ok(())
    }
}

impl Drop for Block<'_> {
    fn drop(&mut self) {
        self.fibers.clear();
        // SAFETY: it came from a box, and no fiber is left to use it.
        drop(unsafe { Box::from_raw(self.shared) });
    }
}

/// Lanes in the same operation, with the same mask, of which none is missing. One that has returned is not missed.
///
/// Those that need not wait for the whole warp go last, which gives the rest the chance to join them.
fn next_meeting(warp: Warp, waits: &[Wait]) -> Option<u64> {
    const HALVES: [u64; 2] = [0xffff_ffff, 0xffff_ffff << 32];
    let (mut rest, mut half, mut unmasked) = (warp.meeting, None, None);
    while let Some(leader) = lanes_of(rest).next() {
        let key = |lane: u32| (waits[lane as usize].lanes, waits[lane as usize].operation);
        let group =
            lanes_of(rest).filter(|&lane| key(lane) == key(leader)).fold(0, |all, lane| all | 1 << lane);
        let Wait { reason, lanes, .. } = waits[leader as usize];
        let missing = lanes & warp.paused & !group;
        if lanes == 0 {
            unmasked = unmasked.or(Some(group));
        } else if missing == 0 {
            return Some(group);
        } else if reason == Reason::HalfWarpBarrier {
            let whole = HALVES.into_iter().find(|half| missing & half == 0 && group & half != 0);
            half = half.or(whole.map(|half| group & half));
        }
        rest &= !group;
    }
    half.or(unmasked)
}

#[inline]
fn lanes_of(mut mask: u64) -> impl Iterator<Item = u32> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| mask.trailing_zeros());
        mask &= mask.wrapping_sub(1);
        lane
    })
}

#[cold]
fn trap(wait: Wait) -> String {
    // SAFETY: a trap's word is the address of a static C string.
    let cause = unsafe { CStr::from_ptr(std::ptr::with_exposed_provenance(wait.word as usize)) };
    match wait.thread {
        u32::MAX => cause.to_string_lossy().into(),
        thread => format!("{} in thread {thread}", cause.to_string_lossy()),
    }
}

/// Nanoseconds. Kernels read the clock while they spin, so this also lets other work have the core.
extern "C" fn clock() -> i64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    std::thread::yield_now();
    START.elapsed().as_nanos() as i64
}
