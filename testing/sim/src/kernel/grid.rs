//! Runs a grid, block by block.
//!
//! A fiber runs a block's threads one after another. When one of them stops at a barrier, a new fiber
//! takes over the rest, so a kernel without barriers needs one fiber for each block.

use std::cell::{Cell, RefCell};
use std::ffi::{c_int, c_void};
use std::sync::{LazyLock, OnceLock};
use std::time::Instant;
use std::{mem, ptr};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};

use crate::status::{Result, Status};

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
pub const MAX_SHARED_BYTES: u32 = 227 << 10;
const STACK_BYTES: usize = 128 << 10;

/// Why a fiber pauses, as the shim numbers it.
const BLOCK_BARRIER: c_int = 0;
const WARP_BARRIER: c_int = 1;
const FAULT: c_int = 2;

#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub shared_bytes: u32,
}

impl Shape {
    pub fn is_valid(&self) -> bool {
        let within =
            |sizes: [u32; 3], limits: [u32; 3]| (0..3).all(|axis| (1..=limits[axis]).contains(&sizes[axis]));
        within(self.grid, MAX_GRID)
            && within(self.block, MAX_BLOCK)
            && self.block.iter().product::<u32>() <= MAX_THREADS
    }
}

/// The same as `sim_block` in the shim.
#[repr(C)]
pub struct Block {
    thread: [u32; 3],
    next: [u32; 3],
    index: [u32; 3],
    size: [u32; 3],
    grid: [u32; 3],
    pause: extern "C" fn(c_int),
    clock: extern "C" fn() -> i64,
}

pub type Entry = unsafe extern "C" fn(*mut Block, *const *const u8);
type Fiber = Coroutine<(), c_int, (), DefaultStack>;

thread_local! {
    /// The way out of the running fiber; null outside kernel code.
    static YIELDER: Cell<*const Yielder<(), c_int>> = const { Cell::new(ptr::null()) };
    static STACKS: RefCell<Vec<DefaultStack>> = const { RefCell::new(Vec::new()) };
}

extern "C" fn pause(reason: c_int) {
    let yielder = YIELDER.replace(ptr::null());
    // SAFETY: only kernel code gets here, and its fiber set `YIELDER` to a value on its own stack.
    unsafe { &*yielder }.suspend(reason);
    YIELDER.set(yielder);
}

/// Nanoseconds. Kernels read the clock while they spin, so this also lets other threads run.
extern "C" fn clock() -> i64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    std::thread::yield_now();
    START.elapsed().as_nanos() as i64
}

pub fn run(entry: Entry, shape: Shape, arguments: &[*const u8]) -> Result {
    catch_signals();
    let Shape { grid, block: size, .. } = shape;
    for z in 0..grid[2] {
        for y in 0..grid[1] {
            for x in 0..grid[0] {
                let mut block =
                    Block { thread: [0; 3], next: [0; 3], index: [x, y, z], size, grid, pause, clock };
                run_block(entry, &raw mut block, arguments.as_ptr())?;
            }
        }
    }
    Ok(())
}

fn run_block(entry: Entry, block: *mut Block, arguments: *const *const u8) -> Result {
    let mut paused = Paused::default();
    // SAFETY: `block` outlives this function, and no fiber is running.
    let has_new_threads = || unsafe { (*block).next[2] < (*block).size[2] };
    while has_new_threads() {
        let stack = STACKS.with_borrow_mut(Vec::pop).map_or_else(|| DefaultStack::new(STACK_BYTES), Ok);
        paused.resume(Fiber::with_stack(stack.map_err(|_| Status::LAUNCH_FAILED)?, move |yielder, ()| {
            YIELDER.set(yielder);
            // SAFETY: there is one argument of the right size for each parameter, and both pointers
            // outlive the fiber. Whoever launched the kernel vouches for what it does.
            unsafe { entry(block, arguments) };
            YIELDER.set(ptr::null());
        }))?;
    }
    while let Some(barrier) =
        [WARP_BARRIER, BLOCK_BARRIER].into_iter().find(|&at| !paused.0[at as usize].is_empty())
    {
        let mut waiting = Paused::default();
        mem::swap(&mut waiting.0[0], &mut paused.0[barrier as usize]);
        waiting.0[0].reverse();
        while let Some(fiber) = waiting.0[0].pop() {
            paused.resume(fiber)?;
        }
    }
    Ok(())
}

/// Fibers by the reason that they paused for.
#[derive(Default)]
struct Paused([Vec<Fiber>; 3]);

impl Paused {
    fn resume(&mut self, mut fiber: Fiber) -> Result {
        match fiber.resume(()) {
            CoroutineResult::Return(()) => STACKS.with_borrow_mut(|stacks| stacks.push(fiber.into_stack())),
            CoroutineResult::Yield(reason) => self.0[reason as usize].push(fiber),
        }
        crate::status::require(self.0[FAULT as usize].is_empty(), Status::ILLEGAL_ADDRESS)
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        for fiber in self.0.iter_mut().flatten() {
            // SAFETY: the fiber's stack holds kernel code and `pause`, and nothing that needs dropping.
            unsafe { fiber.force_reset() };
        }
    }
}

const SIGNALS: [c_int; 4] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGTRAP];
static EARLIER_HANDLERS: OnceLock<[libc::sigaction; 4]> = OnceLock::new();

/// Turns a crash in kernel code into a device fault.
fn catch_signals() {
    EARLIER_HANDLERS.get_or_init(|| {
        // SAFETY: zeros are a valid `sigaction`, and `on_signal` has the type that `SA_SIGINFO` asks for.
        SIGNALS.map(|signal| unsafe {
            let [mut action, mut earlier]: [libc::sigaction; 2] = mem::zeroed();
            action.sa_sigaction = on_signal as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_NODEFER | libc::SA_ONSTACK;
            libc::sigaction(signal, &action, &mut earlier);
            earlier
        })
    });
}

extern "C" fn on_signal(signal: c_int, _: *mut libc::siginfo_t, _: *mut c_void) {
    if !YIELDER.get().is_null() {
        pause(FAULT);
    }
    // Not a kernel's crash: the instruction runs again, under the handler that was there before.
    for (_, earlier) in SIGNALS.iter().zip(EARLIER_HANDLERS.wait()).filter(|(caught, _)| **caught == signal) {
        // SAFETY: `earlier` came from `sigaction` for this signal.
        unsafe { libc::sigaction(signal, earlier, ptr::null_mut()) };
    }
}
