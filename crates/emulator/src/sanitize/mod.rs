//! Finds mistakes in kernels, under `ANYACCEL_SANITIZE`.
//!
//! The compiler is asked for ThreadSanitizer's and UBSan's instrumentation, which calls a function before each access to
//! memory and at each bad conversion or shift. `hooks.cpp` passes those calls here, where a mistake becomes a trap.

mod object;
mod races;

use std::cell::RefCell;
use std::ffi::{CString, c_void};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::{fs, io};

use anyaccel_core::driver::{Bounds, Source};

pub(crate) use self::object::Instrumented;
use self::races::{Access, Race, Races};
use crate::abi::{Reason, Shared};
use crate::dynamic_shared::OVERRUN;
use crate::fiber;

pub(crate) const HOOKS: &str = include_str!("hooks.cpp");

/// The flags that compile `unit.ii` in `folder`, with `last` at their end, and instrument it if `source` asks for that.
pub(crate) fn compile_flags(source: &Source, folder: &Path, last: &str) -> io::Result<Vec<String>> {
    let mut flags = vec!["-c".into(), "unit.ii".into()];
    if source.sanitize {
        // With more optimization, accesses and their lines are lost.
        flags.extend(["-O1", "-fsanitize=thread,shift-exponent,float-cast-overflow"].map(String::from));
        flags.extend(["memcpy", "memmove", "memset"].map(|function| format!("-fno-builtin-{function}")));
        flags.push(format!("-fdebug-prefix-map={}=.", folder.canonicalize()?.display()));
    }
    flags.push(last.into());
    Ok(flags)
}

/// What to add when the unit is linked.
pub(crate) fn link_flags(source: &Source, folder: &Path) -> io::Result<&'static [&'static str]> {
    if !source.sanitize {
        return Ok(&[]);
    }
    fs::write(folder.join("hooks.cpp"), HOOKS)?;
    Ok(&["-O1", "-fno-builtin", "hooks.cpp"])
}

#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
#[allow(dead_code, reason = "compiled code makes the values")]
enum Event {
    /// Its address is that of the anchor, its size the thread's number, and its caller the block's `Shared`.
    Starts,
    Ends,
    Reads,
    Writes,
    ReadsAtomically,
    WritesAtomically,
    Fences,
    BadShift,
    BadConversion,
}

type Hook = extern "C" fn(Event, *const u8, usize, *mut c_void);

/// What a launch of instrumented code is checked against.
pub(crate) struct Sanitizer {
    pub code: Arc<Instrumented>,
    pub buffers: Vec<Bounds>,
}

/// One core's part in a launch.
struct Core {
    launch: Arc<Sanitizer>,
    /// The number of the running thread, or `None` between threads.
    thread: Option<u32>,
    block: *mut Shared,
    anchor: usize,
    races: Races,
    /// The running thread's writes that race with another's, with the bytes before them. Writing the same is harmless.
    rewrites: Vec<(Race, *const u8, Vec<u8>)>,
}

thread_local!(static CORE: RefCell<Option<Core>> = const { RefCell::new(None) });

/// While it lives, the blocks that this core runs are checked.
pub(crate) struct Watch(());

impl Sanitizer {
    pub fn watch(self: &Arc<Self>, lanes: u32) -> Watch {
        let (launch, block, races) = (self.clone(), std::ptr::null_mut(), Races::new(lanes));
        CORE.set(Some(Core { launch, thread: None, block, anchor: 0, races, rewrites: Vec::new() }));
        Watch(())
    }

    /// Describes an access that is within the allocation of an argument, but within no argument.
    fn stray(&self, bytes: &Range<u64>) -> Option<String> {
        let holds = |buffer: &Bounds| buffer.own.start <= bytes.start && bytes.end <= buffer.own.end;
        if self.buffers.iter().any(holds) {
            return None;
        }
        let distance = |it: &&Bounds| bytes.start.abs_diff(bytes.start.clamp(it.own.start, it.own.end));
        let near = self.buffers.iter().filter(|buffer| buffer.allocation.contains(&bytes.start));
        let Bounds { argument, own, .. } = near.min_by_key(distance)?;
        let side = if bytes.start < own.start { "before the start" } else { "past the end" };
        let (offset, len) = (bytes.start.wrapping_sub(own.start) as i64, own.end - own.start);
        Some(format!("{side} of argument {} (at byte {offset} of {len})", argument + 1))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        CORE.set(None);
    }
}

impl Core {
    /// The error completes "the kernel met".
    fn note(
        &mut self,
        event: Event,
        address: *const u8,
        size: usize,
        caller: *mut c_void,
    ) -> Result<(), String> {
        if event == Event::Starts {
            (self.thread, self.anchor, self.block) = (Some(size as u32), address.addr(), caller.cast());
            // SAFETY: it is the running block's, and the scheduler has no reference to it while a fiber runs.
            unsafe { (*self.block).pause = pause };
            self.races.start(size as u32);
            return Ok(());
        }
        let Some(thread) = self.thread else { return Ok(()) };
        let line = || self.launch.code.line(caller.addr());
        match event {
            Event::Ends => self.leave(),
            Event::Fences => {
                self.races.fence(thread);
                Ok(())
            }
            Event::BadShift => {
                Err(format!("a shift by a negative count, or by its type's width or more,{}", line()))
            }
            Event::BadConversion => {
                Err(format!("a conversion of a float that its integer cannot hold{}", line()))
            }
            _ if size == 0 => Ok(()),
            _ => {
                let writes = matches!(event, Event::Writes | Event::WritesAtomically);
                let is_atomic = matches!(event, Event::ReadsAtomically | Event::WritesAtomically);
                self.access(Access { thread, writes, is_atomic, caller: caller.addr() }, address, size)
            }
        }
    }

    fn access(&mut self, access: Access, address: *const u8, size: usize) -> Result<(), String> {
        let code = &self.launch.code;
        let Some((variable, bytes)) = code.shared_variable(address.addr().wrapping_sub(self.anchor), size)
        else {
            let start = address.addr() as u64;
            let Some(place) = self.launch.stray(&(start..start.saturating_add(size as u64))) else {
                return Ok(());
            };
            return Err(format!("a {} {place}{}", access.verb(), code.line(access.caller)));
        };
        // SAFETY: as in `note`.
        if code.is_dynamic_variable(variable) && bytes.end > unsafe { (*self.block).dynamic_bytes } {
            return Err(format!("{}{}", OVERRUN.to_string_lossy(), code.line(access.caller)));
        }
        let len = bytes.len();
        let Some(race) = self.races.access(access, variable, bytes) else { return Ok(()) };
        // SAFETY: the bytes lie in a shared variable.
        let contents = unsafe { std::slice::from_raw_parts(address, len) };
        if race.earlier.writes && access.writes {
            self.rewrites.push((race, address, contents.to_vec()));
        } else if !contents
            .try_into()
            .is_ok_and(|bytes| code.is_dynamic(usize::from_ne_bytes(bytes), self.anchor))
        {
            return Err(self.describe(race));
        }
        Ok(())
    }

    /// The running thread pauses or ends.
    fn leave(&mut self) -> Result<(), String> {
        for (race, address, before) in std::mem::take(&mut self.rewrites) {
            // SAFETY: the bytes lie in a shared variable.
            if unsafe { std::slice::from_raw_parts(address, before.len()) } != before {
                return Err(self.describe(race));
            }
        }
        self.thread = None;
        Ok(())
    }

    fn describe(&self, Race { earlier, later }: Race) -> String {
        let [first, second] =
            [earlier, later].map(|it| format!("a {}{}", it.verb(), self.launch.code.line(it.caller)));
        format!(
            "a missing barrier in shared memory, between {first} in thread {} and {second}",
            earlier.thread
        )
    }
}

/// Stops the running thread if `check` fails.
fn with_core(check: impl FnOnce(&mut Core) -> Result<(), String>) {
    let failed = CORE.with_borrow_mut(|core| {
        let core = core.as_mut()?;
        check(core).err().zip(core.thread)
    });
    if let Some((cause, thread)) = failed {
        // A device has one fault, so this is leaked once.
        let cause = CString::new(cause).unwrap_or_default().into_raw();
        fiber::pause(Reason::Trap, thread, 0, cause.expose_provenance() as u64, 0);
    }
}

extern "C" fn hook(event: Event, address: *const u8, size: usize, caller: *mut c_void) {
    with_core(|core| core.note(event, address, size, caller));
}

/// Stands between a thread and the scheduler, to learn whom it has met.
extern "C" fn pause(reason: Reason, thread: u32, lanes: u64, word: u64, operation: u32) {
    with_core(|core| {
        core.races.pause(thread, reason);
        core.leave()
    });
    fiber::pause(reason, thread, lanes, word, operation);
    with_core(|core| {
        core.thread = Some(thread);
        // SAFETY: as in `note`.
        core.races.resume(thread, reason, lanes, unsafe { (*core.block).present });
        Ok(())
    });
}
