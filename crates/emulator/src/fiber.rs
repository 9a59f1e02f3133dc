//! The stacks on which kernel code runs, and the ways off them: pausing, and crashing.

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, ptr};

use corosensei::stack::{Stack, StackPointer};
use corosensei::{Coroutine, CoroutineResult, Yielder};

use crate::abi::{Entry, Reason, Shared, Wait};

pub(crate) const IS_SUPPORTED: bool = true;
/// A GPU gives a thread up to 512 KiB. Only the pages that are touched take memory.
const STACK_BYTES: usize = 640 << 10;
const GUARD_BYTES: usize = 64 << 10;
const DYNAMIC_GUARD_BYTES: usize = 320 << 10;
const _: () = assert!(GUARD_BYTES + crate::SHARED_BYTES as usize + DYNAMIC_GUARD_BYTES <= STACK_BYTES);
/// A guarded stack takes two of the 65,530 mappings that Linux allows a process. Unguarded ones merge.
const MOST_GUARDED: usize = 16 << 10;

static STACKS_ALIVE: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    /// The way out of the running fiber; null outside kernel code.
    static YIELDER: Cell<*const Yielder<(), Wait>> = const { Cell::new(ptr::null()) };
    /// Where the guard after this thread's dynamic shared memory starts, or 0.
    static GUARD: Cell<usize> = const { Cell::new(0) };
    static DYNAMIC: OnceCell<Mapping> = const { OnceCell::new() };
    static IDLE: RefCell<Vec<Mapping>> = const { RefCell::new(Vec::new()) };
}

struct Mapping {
    start: StackPointer,
    top: StackPointer,
}

impl Mapping {
    #[cold]
    fn new() -> io::Result<Self> {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANON);
        // SAFETY: a new anonymous mapping touches no memory that is in use.
        let mapped =
            unsafe { libc::mmap(ptr::null_mut(), STACK_BYTES, access, flags | libc::MAP_NORESERVE, -1, 0) };
        let start = StackPointer::new(mapped.expose_provenance()).filter(|_| mapped != libc::MAP_FAILED);
        let start = start.ok_or_else(io::Error::last_os_error)?;
        let number = STACKS_ALIVE.fetch_add(1, Ordering::Relaxed);
        // Tops at one offset in their pages would all compete for the same few lines of the cache.
        let mapping = Self { start, top: start.saturating_add(STACK_BYTES - number % 128 * 448) };
        // SAFETY: the guard is the lowest part of the new mapping.
        if number < MOST_GUARDED && unsafe { libc::mprotect(mapped, GUARD_BYTES, libc::PROT_NONE) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        STACKS_ALIVE.fetch_sub(1, Ordering::Relaxed);
        // SAFETY: the mapping is ours, and no fiber runs on it any more.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.start.get()), STACK_BYTES) };
    }
}

// SAFETY: the range is writable above its guard, and both ends are aligned to 64 bytes. Whoever launches a
// kernel vouches for it, which covers overflowing one of the rare stacks that have no guard.
unsafe impl Stack for Mapping {
    fn base(&self) -> StackPointer {
        self.top
    }

    fn limit(&self) -> StackPointer {
        self.start
    }
}

/// The end of this thread's room for dynamic shared memory. On Linux, where a crash is caught, a guard starts there.
pub(crate) fn guard() -> io::Result<*mut u8> {
    if GUARD.get() == 0 {
        let mapping = Mapping::new()?;
        let guard = mapping.start.get() + STACK_BYTES - DYNAMIC_GUARD_BYTES;
        let protect = || {
            // SAFETY: the guard is the highest part of the new mapping, which no fiber gets.
            unsafe {
                libc::mprotect(ptr::with_exposed_provenance_mut(guard), DYNAMIC_GUARD_BYTES, libc::PROT_NONE)
            }
        };
        if cfg!(target_os = "linux") && protect() != 0 {
            return Err(io::Error::last_os_error());
        }
        DYNAMIC.with(|kept| drop(kept.set(mapping)));
        GUARD.set(guard);
    }
    Ok(ptr::with_exposed_provenance_mut(GUARD.get()))
}

/// Kernel code that has started and not ended.
pub(crate) struct Fiber(Option<Coroutine<(), Wait, (), Mapping>>);

impl Fiber {
    pub const NONE: Self = Self(None);

    /// # Safety
    /// `entry` may be called with these pointers for as long as the fiber is resumed.
    #[inline]
    pub unsafe fn new(entry: Entry, shared: *mut Shared, arguments: *const *const u8) -> io::Result<Self> {
        let stack = IDLE.with_borrow_mut(Vec::pop).map_or_else(Mapping::new, Ok)?;
        Ok(Self(Some(Coroutine::with_stack(stack, move |yielder, ()| {
            YIELDER.set(yielder);
            // SAFETY: passed on to the caller.
            unsafe { entry(shared, arguments) };
            YIELDER.set(ptr::null());
        }))))
    }

    /// Runs it until it pauses, or with `None` until it has ended.
    #[inline]
    pub fn resume(&mut self) -> Option<Wait> {
        if let CoroutineResult::Yield(wait) = self.0.as_mut()?.resume(()) {
            return Some(wait);
        }
        let stack = self.0.take()?.into_stack();
        IDLE.with_borrow_mut(|idle| idle.push(stack));
        None
    }
}

impl Drop for Fiber {
    fn drop(&mut self) {
        if let Some(coroutine) = &mut self.0 {
            // SAFETY: its stack holds kernel code and `pause`, and nothing that needs dropping.
            unsafe { coroutine.force_reset() };
        }
    }
}

pub(crate) extern "C" fn pause(reason: Reason, thread: u32, lanes: u64, word: u64, operation: u32) {
    let yielder = YIELDER.replace(ptr::null());
    // SAFETY: only kernel code gets here, and its fiber set `YIELDER` to a value on its own stack.
    unsafe { &*yielder }.suspend(Wait { reason, thread, lanes, word, operation });
    YIELDER.set(yielder);
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn catch_crashes() {}

#[cfg(target_os = "linux")]
pub(crate) use crashes::catch_crashes;

#[cfg(target_os = "linux")]
mod crashes {
    use std::ffi::{CStr, c_int, c_void};
    use std::mem;
    use std::sync::OnceLock;

    use super::*;

    const CRASHES: [(c_int, &CStr); 5] = [
        (libc::SIGSEGV, c"an illegal or misaligned address"),
        (libc::SIGBUS, c"an illegal or misaligned address"),
        (libc::SIGILL, c"an illegal instruction"),
        (libc::SIGTRAP, c"a trap"),
        (libc::SIGFPE, c"an integer division by zero"),
    ];
    static EARLIER: OnceLock<[libc::sigaction; CRASHES.len()]> = OnceLock::new();

    /// Makes a crash in kernel code a trap. Any other goes to the handler that was there before.
    pub(crate) fn catch_crashes() {
        EARLIER.get_or_init(|| {
            // SAFETY: zeros are a valid `sigaction`, and `on_signal` has the type that `SA_SIGINFO` asks for.
            CRASHES.map(|(signal, _)| unsafe {
                let [mut action, mut earlier]: [libc::sigaction; 2] = mem::zeroed();
                action.sa_sigaction = on_signal as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO | libc::SA_NODEFER | libc::SA_ONSTACK;
                libc::sigaction(signal, &action, &mut earlier);
                earlier
            })
        });
    }

    extern "C" fn on_signal(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
        let Some(index) = CRASHES.iter().position(|crash| crash.0 == signal) else { return };
        // SAFETY: the kernel passes a valid description.
        let was_sent = unsafe { (*info).si_code } <= 0;
        if !was_sent && !YIELDER.get().is_null() {
            // SAFETY: the same description, which for these signals has an address.
            let is_overrun =
                unsafe { (*info).si_addr() }.addr().wrapping_sub(GUARD.get()) < DYNAMIC_GUARD_BYTES;
            let cause = if is_overrun { crate::dynamic_shared::OVERRUN } else { CRASHES[index].1 };
            pause(Reason::Trap, u32::MAX, 0, cause.as_ptr().expose_provenance() as u64, 0);
        }
        // While the handlers are being installed, the instruction runs again and gets here again.
        let Some(earlier) = EARLIER.get().map(|earlier| &earlier[index]) else { return };
        // SAFETY: `earlier` came from `sigaction` for this signal, and its flags tell its handler's type.
        unsafe {
            match earlier.sa_sigaction {
                libc::SIG_IGN if was_sent => {}
                libc::SIG_DFL | libc::SIG_IGN => {
                    libc::signal(signal, libc::SIG_DFL);
                    libc::raise(signal);
                }
                handler if earlier.sa_flags & libc::SA_SIGINFO != 0 => {
                    type Handler = extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
                    mem::transmute::<usize, Handler>(handler)(signal, info, context);
                }
                handler => mem::transmute::<usize, extern "C" fn(c_int)>(handler)(signal),
            }
        }
    }
}
