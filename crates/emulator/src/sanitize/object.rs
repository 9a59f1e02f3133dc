//! What an instrumented shared object tells of itself: its shared variables, and its lines.

use std::fs;
use std::ops::Range;
use std::process::Command;

use libloading::Library;
use object::{Object, ObjectSymbol, SymbolKind};

use super::{Hook, hook};
use crate::compiler::scratch;
use crate::static_shared::NOT_SHARED;

const ANCHOR: &str = "anyaccel_anchor";
const HOOK: &str = "anyaccel_sanitizer";

pub(crate) struct Instrumented {
    object: Vec<u8>,
    /// What loading has added to its addresses.
    base: usize,
    /// The anchor's offset in thread-local storage, and those of the shared variables, in order. Only ELF tells them.
    anchor: usize,
    dynamic: Option<usize>,
    /// The variable that points to dynamic shared memory.
    dynamic_start: Option<usize>,
    variables: Vec<Range<usize>>,
}

impl Instrumented {
    /// Has `library`, which was loaded from `object`, call the sanitizer. `None` if it is not instrumented.
    ///
    /// # Safety
    /// The library is of our compiler's making, and none of its kernels is running.
    pub unsafe fn attach(library: &Library, object: &[u8]) -> Option<Self> {
        // SAFETY: `hooks.cpp` gives the variable this type, and nothing reads it yet.
        let slot = unsafe {
            let slot = *library.get::<*mut Hook>(HOOK).ok()?;
            slot.write(hook);
            slot
        };
        let mut code = Self {
            object: object.into(),
            base: 0,
            anchor: 0,
            dynamic: None,
            dynamic_start: None,
            variables: Vec::new(),
        };
        let file = object::File::parse(object).ok();
        for symbol in file.iter().flat_map(|file| file.symbols()) {
            let (name, start) = (symbol.name().unwrap_or_default(), symbol.address() as usize);
            let is_dynamic = name.starts_with("_ZN8anyaccel3cpuL14dynamic_shared");
            code.dynamic = code.dynamic.or(is_dynamic.then_some(start));
            let is_shared = is_dynamic || !NOT_SHARED.iter().any(|it| name.starts_with(it));
            match name {
                HOOK => code.base = slot.addr() - start,
                _ if name.starts_with("_ZN8anyaccel3cpuL13dynamic_start") => code.dynamic_start = Some(start),
                ANCHOR => code.anchor = start,
                _ if symbol.kind() == SymbolKind::Tls && symbol.size() > 0 && is_shared => {
                    code.variables.push(start..start + symbol.size() as usize);
                }
                _ => {}
            }
        }
        code.variables.sort_by_key(|variable| variable.start);
        Some(code)
    }

    /// The number of the shared variable that lies at `offset` from the anchor, and which of its bytes `size` covers.
    pub(super) fn shared_variable(&self, offset: usize, size: usize) -> Option<(usize, Range<usize>)> {
        let offset = offset.wrapping_add(self.anchor);
        let number = self.variables.partition_point(|variable| variable.end <= offset);
        let variable = self.variables.get(number).filter(|variable| variable.contains(&offset))?;
        let start = offset - variable.start;
        Some((number, start..start.saturating_add(size).min(variable.len())))
    }

    pub(super) fn is_dynamic_variable(&self, number: usize) -> bool {
        self.dynamic == Some(self.variables[number].start)
    }

    /// Whether `pointer` leads to the start of dynamic shared memory. An `extern __shared__` array outside a function is such a
    /// pointer in thread-local storage, which its first user sets.
    pub(super) fn is_dynamic(&self, pointer: usize, anchor: usize) -> bool {
        self.dynamic_start == Some(pointer.wrapping_sub(anchor).wrapping_add(self.anchor))
    }

    /// Such as " at scale.cu:7", for the user's own code that made the call which returns to `caller`. It is empty
    /// without `addr2line`, which comes with GCC's linker.
    pub(super) fn line(&self, caller: usize) -> String {
        let find = || {
            let folder = scratch().ok()?;
            let (file, address) = (folder.path().join("kernels.so"), caller.checked_sub(self.base + 1)?);
            fs::write(&file, &self.object).ok()?;
            let output =
                Command::new("addr2line").args(["-i", "-e"]).arg(file).arg(format!("{address:#x}")).output();
            // One line for each function that has been inlined, the innermost first.
            let frames = String::from_utf8_lossy(&output.ok()?.stdout).into_owned();
            let mut places = frames.lines().map(|place| place.trim_start_matches("./"));
            let place =
                places.find(|place| !place.starts_with("include/"))?.split(" (discriminator").next()?;
            (!place.contains('?')).then(|| format!(" at {place}"))
        };
        find().unwrap_or_default()
    }
}
