//! Shares a launch's blocks among the cores.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use anyaccel_core::driver::parallel;
use parking_lot::{Condvar, Mutex};

use crate::block::{Block, Outcome};
use crate::dynamic_shared::{DynamicShared, OVERRUN};
use crate::module::Call;

/// The blocks and threads of a launch. No size is zero, and a block has at most 1,024 threads.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Shape {
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    /// Each block's dynamic shared memory: at most [`SHARED_BYTES`](crate::SHARED_BYTES).
    pub shared_bytes: u32,
    /// Whether all blocks run at once, each on a thread of its own, so that they can wait for each other.
    pub cooperative: bool,
}

/// One run of a launch.
pub(crate) struct Run {
    pub shape: Shape,
    call: Call,
    blocks: u64,
    /// Blocks are taken in order, this many at a time, so one may wait for an earlier one.
    batch: u64,
    next: AtomicU64,
    fault: OnceLock<String>,
    cores: Mutex<Cores>,
    changed: Condvar,
}

#[derive(Default)]
struct Cores {
    /// Those that may still be running a block.
    working: u64,
    /// Those at the grid's barrier, and how often it has been passed.
    waiting: u64,
    passes: u64,
}

/// Runs every block, on up to `cores` threads, of which the caller is one.
///
/// # Safety
/// As for [`Call::run`].
pub(crate) unsafe fn run(call: &Call, cores: usize) -> Outcome {
    let blocks: u64 = call.shape.blocks.iter().map(|&size| u64::from(size)).product();
    let cores = if call.shape.cooperative { blocks } else { blocks.min(cores.max(1) as u64) };
    let run = Run {
        shape: call.shape,
        call: call.clone(),
        blocks,
        // Small batches only serve to keep several cores equally busy.
        batch: (if cores == 1 { blocks } else { blocks / (16 * cores) }).clamp(1, 1024),
        next: AtomicU64::new(0),
        fault: OnceLock::new(),
        cores: Mutex::default(),
        changed: Condvar::new(),
    };
    // SAFETY: passed on to the caller. Both return only when every block has ended.
    unsafe { if call.shape.cooperative { run.all_at_once() } else { run.with_helpers(cores as usize) } };
    run.fault.get().cloned().map_or(Ok(()), Err)
}

/// # Safety of the methods
/// As for [`Call::run`].
impl Run {
    unsafe fn with_helpers(&self, cores: usize) {
        parallel(cores, |_| {
            self.cores.lock().working += 1;
            // SAFETY: passed on to the caller.
            unsafe { self.work(|| self.take()) }
        });
    }

    unsafe fn all_at_once(&self) {
        self.cores.lock().working = self.blocks;
        std::thread::scope(|scope| {
            for block in 0..self.blocks {
                let mut mine = Some(block..block + 1);
                // SAFETY: passed on to the caller.
                let work = move || unsafe { self.work(|| mine.take()) };
                let thread = std::thread::Builder::new().name("anyaccel-blocks".into());
                if let Err(cause) = thread.spawn_scoped(scope, work) {
                    self.fault.get_or_init(|| format!("no thread for block {block} ({cause})"));
                    self.leave();
                }
            }
        });
    }

    fn take(&self) -> Option<std::ops::Range<u64>> {
        let first = self.next.fetch_add(self.batch, Ordering::Relaxed);
        (first < self.blocks).then(|| first..self.blocks.min(first + self.batch))
    }

    /// Runs the blocks that `take` gives, on a core that has been counted as working.
    unsafe fn work(&self, mut take: impl FnMut() -> Option<std::ops::Range<u64>>) {
        let (arguments, [width, height, _]) = (self.call.arguments(), self.shape.blocks);
        let _watch = self.call.sanitizer.as_ref().map(|sanitizer| sanitizer.watch(self.call.lanes));
        let dynamic = match DynamicShared::new(self.shape.shared_bytes.min(crate::SHARED_BYTES) as usize) {
            Ok(dynamic) => dynamic,
            Err(cause) => {
                self.fault.get_or_init(|| format!("no room for shared memory ({cause})"));
                return self.leave();
            }
        };
        // SAFETY: passed on to the caller.
        let mut block = unsafe { Block::new(self, self.call.entry, &arguments, self.call.lanes, &dynamic) };
        let (width, height, mut batch) = (u64::from(width), u64::from(height), 0..0);
        while self.fault.get().is_none() {
            if batch.is_empty() {
                let Some(next) = take() else { break };
                batch = next;
            }
            let (row, first) = (batch.start / width, batch.start % width);
            let last = width.min(first + (batch.end - batch.start)) - 1;
            let outcome =
                block.run([first, row % height, row / height].map(|index| index as u32), last as u32);
            let [x, y, z] = block.index();
            batch.start += u64::from(x) - first + 1;
            if let Err(cause) = outcome {
                self.fault.get_or_init(|| format!("{cause}, in block ({x}, {y}, {z})"));
            } else if dynamic.is_overrun() {
                self.fault.get_or_init(|| OVERRUN.to_string_lossy().into());
            }
        }
        self.leave();
    }

    fn leave(&self) {
        self.cores.lock().working -= 1;
        self.changed.notify_all();
    }

    fn check(&self) -> Outcome {
        self.fault.get().map_or(Ok(()), |_| Err("another block's fault".into()))
    }

    /// Gives way for a moment. What a block is polling for may never come once another has faulted.
    pub fn poll(&self) -> Outcome {
        std::thread::yield_now();
        self.check()
    }

    /// Waits for every block that has not ended.
    pub fn pass_barrier(&self) -> Outcome {
        if !self.shape.cooperative {
            return Err("a barrier for the grid in a launch that is not cooperative".into());
        }
        let mut cores = self.cores.lock();
        let passes = cores.passes;
        cores.waiting += 1;
        self.changed.wait_while(&mut cores, |cores| cores.passes == passes && cores.waiting < cores.working);
        if cores.passes == passes {
            (cores.passes, cores.waiting) = (passes + 1, 0);
            self.changed.notify_all();
        }
        self.check()
    }
}
