//! Loading a program on a device, and finding a kernel in it by any of its names.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use cpp_demangle::{DemangleOptions, Symbol};

use super::cache::{self, digest};
use super::code::Code;
use super::program::{Program, Text};
use crate::device::{Device, OpenDevice};
use crate::driver::{Compiled, Failure, KernelDriver, LaunchLimits, RawFunction, RawModule, Source, stamp};
use crate::{Error, Result};

type Function = (RawFunction, LaunchLimits);

pub(super) struct Module {
    pub raw: RawModule,
    /// The C++ names that it was compiled for.
    names: Vec<String>,
    compiled: Compiled,
    /// Of the headers that the compiler has read from disk.
    stamps: String,
    /// Each mangled symbol in its image, with its C++ name.
    demangled: BTreeMap<String, String>,
    /// Whether a kernel has been taken from it.
    is_used: AtomicBool,
}

#[derive(Clone, Copy)]
pub(super) struct Loader {
    pub open: &'static OpenDevice,
    pub kernels: &'static dyn KernelDriver,
}

impl Loader {
    pub fn of(device: Device) -> Result<Self> {
        let unsupported = || device.lacks("kernel launches", "kernels");
        let open =
            if device.manager().abilities().kernels { device.open()? } else { return Err(unsupported()) };
        Ok(Self { open, kernels: open.driver.kernels().ok_or_else(unsupported)? })
    }

    /// The function can be used for as long as the code lives.
    pub fn find(self, program: &Program, name: &str) -> Result<(Function, Arc<Code>)> {
        let share = |key| program.keep(Code::shared(self, key));
        match program.text() {
            Text::Source(text, origin) => {
                let source = program.prepare(text, origin, self.open.device.manager())?;
                let code = share(digest(&source));
                Ok((code.find(source, name)?, code))
            }
            Text::Binary(_) if program.has_options() => {
                Err(Error::invalid("a binary program is compiled already, and takes no options"))
            }
            Text::Binary(image) => {
                let code = share(digest(image));
                let module =
                    code.module(&[], || Ok(Compiled { image: image.to_vec(), ..Compiled::default() }))?;
                Ok((code.search(&module, name)??, code))
            }
        }
    }
}

impl Code {
    /// Tries the modules that are in use, then the program as it stands, and then has the compiler look the name up.
    fn find(&self, source: Source, name: &str) -> Result<Function> {
        let Loader { open, kernels } = self.loader;
        let compile = |source: &Source| {
            self.module(&source.names, || {
                open.call(|_| cache::compile(kernels.compiler()?, source, open.settings))
            })
        };
        let is_known =
            |names: &[String]| !name.contains('<') || names.iter().any(|known| same_name(known, name));
        let modules = self.modules.lock().clone();
        for module in modules.iter().filter(|module| module.is_used() && is_known(&module.names)) {
            if let Ok(found) = self.search(module, name)? {
                return Ok(found);
            }
        }
        let mut missing = None;
        if is_known(&source.names) {
            let module = compile(&source)?;
            match self.search(&module, name)? {
                Ok(found) => return self.claim(&module, name).map(|()| found),
                Err(error) => missing = Some(error),
            }
        }
        let module = match (compile(&Source { names: vec![name.into()], ..source }), missing) {
            // The source itself has compiled, so the name is at fault.
            (Err(Error::Compile { .. }), Some(missing)) => return Err(missing),
            (module, _) => module?,
        };
        let found = self.search(&module, name)??;
        self.claim(&module, name).map(|()| found)
    }

    /// Refuses kernels from two modules if each would have its own copy of a variable.
    fn claim(&self, module: &Arc<Module>, name: &str) -> Result<()> {
        let modules = self.modules.lock();
        let mut others = modules.iter().filter(|other| other.is_used() && !Arc::ptr_eq(other, module));
        if others.any(|other| other.compiled.has_variables || module.compiled.has_variables) {
            return Err(Error::invalid(format!(
                "the kernel {name:?} would be compiled apart from others of its program, and not share their \
                 __device__ and static variables; give each template and static kernel to Program::instantiate"
            )));
        }
        module.is_used.store(true, Ordering::Relaxed);
        Ok(())
    }

    /// The module for these names. Others can be compiled meanwhile.
    fn module(&self, names: &[String], compile: impl FnOnce() -> Result<Compiled>) -> Result<Arc<Module>> {
        let among = |modules: &[Arc<Module>]| modules.iter().find(|module| module.names == names).cloned();
        if let Some(module) = among(&self.modules.lock()) {
            return Ok(module);
        }
        let mut compiled = compile()?;
        compiled.image.push(0);
        let words = compiled.image.split(|&byte| !byte.is_ascii_alphanumeric() && byte != b'_');
        let demangled = words.filter(|word| word.starts_with(b"_Z")).filter_map(demangle).collect();
        let mut modules = self.modules.lock();
        if let Some(module) = among(&modules) {
            return Ok(module);
        }
        // SAFETY: source is checked by its compiler, the maker of a binary vouched for it, and the module keeps it.
        let raw = self.loader.open.call(|_| unsafe { self.loader.kernels.load_module(&compiled.image) })?;
        let module = Arc::new(Module {
            raw,
            names: names.into(),
            stamps: stamps(&compiled),
            compiled,
            demangled,
            is_used: false.into(),
        });
        modules.push(module.clone());
        Ok(module)
    }

    /// Takes `name` as one that was instantiated, as a symbol, or as the C++ name of just one kernel.
    ///
    /// The inner error says that the module has no such kernel.
    fn search(&self, module: &Module, name: &str) -> Result<Result<Function>> {
        let Loader { open, kernels } = self.loader;
        let function = |symbol: &str| {
            // SAFETY: the module is this device's, and is loaded while `self` lives.
            open.call(|_| match unsafe { kernels.function(module.raw, symbol) } {
                Err(error) if error.failure() == Failure::NoKernel => Ok(Err(open.report(error))),
                found => found.map(Ok),
            })
        };
        let known =
            module.names.iter().zip(&module.compiled.symbols).find(|(known, _)| same_name(known, name));
        let missing = match function(known.map_or(name, |(_, symbol)| symbol))? {
            Ok(found) => return Ok(Ok(found)),
            Err(missing) => missing,
        };
        let mut found = Vec::new();
        for (symbol, _) in module.demangled.iter().filter(|(_, known)| same_name(known, name)) {
            found.extend(function(symbol)?.ok());
        }
        match found[..] {
            [] => Ok(Err(missing)),
            [only] => Ok(Ok(only)),
            _ => Err(Error::invalid(format!(
                "several kernels are called {name:?}; give each a name of its own"
            ))),
        }
    }
}

impl Module {
    pub fn is_current(&self) -> bool {
        self.stamps == stamps(&self.compiled)
    }

    fn is_used(&self) -> bool {
        self.is_used.load(Ordering::Relaxed)
    }
}

fn stamps(compiled: &Compiled) -> String {
    compiled.headers.iter().flatten().map(|header| stamp(header)).collect()
}

fn same_name(a: &str, b: &str) -> bool {
    let [a, b] = [a, b].map(|name| name.replace(char::is_whitespace, ""));
    a.trim_start_matches("::") == b.trim_start_matches("::")
}

/// A symbol, and its name without the parameters.
fn demangle(symbol: &[u8]) -> Option<(String, String)> {
    let options = DemangleOptions::new().no_params().no_return_type();
    let name = Symbol::new(symbol).ok()?.demangle_with_options(&options).ok()?;
    Some((String::from_utf8_lossy(symbol).into(), name))
}
