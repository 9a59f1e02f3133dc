//! Loading a program on a device, and finding a kernel in it by any of its names.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use cpp_demangle::{DemangleOptions, Symbol};

use super::cache::{self, digest};
use super::code::Code;
use super::program::{Program, Text};
use super::signature::{Parameter, Signatures, Signing};
use crate::device::{Device, OpenDevice};
use crate::driver::{
    Compiled, DriverError, Failure, KernelDriver, LaunchLimits, RawFunction, RawModule, Source, is_word,
    kernels_in, stamp,
};
use crate::{Error, Result};

/// A kernel that has been found.
pub(super) struct Function {
    pub raw: RawFunction,
    pub limits: LaunchLimits,
    module: Arc<Module>,
    symbol: String,
}

pub(super) struct Module {
    pub raw: RawModule,
    /// The C++ names that it was compiled for.
    names: Vec<String>,
    compiled: Compiled,
    /// Of the headers that the compiler has read from disk.
    stamps: String,
    /// Each mangled symbol in its image, with its C++ name.
    demangled: BTreeMap<String, String>,
    signatures: Signatures,
    /// Those of all its plain kernels, if one that `signatures` lacks has been asked for.
    probed: OnceLock<Signatures>,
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
                code.source.get_or_init(|| source.clone());
                Ok((code.find(source, name)?, code))
            }
            Text::Binary(_) if program.has_options() => {
                Err(Error::invalid("a binary program is compiled already, and takes no options"))
            }
            Text::Binary(image) => {
                let code = share(digest(image));
                let ready =
                    || Compiled { image: image.to_vec(), kernels: kernels_in(image), ..Compiled::default() };
                let module = code.module(&[], || Ok(ready()))?;
                Ok((code.search(&module, name)??, code))
            }
        }
    }
}

impl Code {
    /// Tries the modules that are in use, then the program as it stands, and then has the compiler look the name up.
    fn find(&self, source: Source, name: &str) -> Result<Function> {
        let compile = |source: &Source| {
            self.module(&source.names, || {
                self.compile(source, false).map_err(|error| super::host_code::explain(error, source))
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

    fn compile(&self, source: &Source, is_probe: bool) -> Result<Compiled> {
        let Loader { open, kernels } = self.loader;
        open.call(|_| {
            cache::compile(&Signing { compiler: kernels.compiler()?, is_probe }, source, open.settings)
        })
    }

    /// What is known of the parameters of a function that was found by `name`.
    pub fn parameters(&self, function: &Function, name: &str) -> Result<Option<Vec<Parameter>>> {
        if let Some(signature) = self.signature(function, name)? {
            return Ok(Some(signature));
        }
        let Loader { open, kernels } = self.loader;
        // CUDA tells their number only by refusing a call, which the tool would report.
        if open.traits.is_under_memory_checker {
            return Ok(None);
        }
        // SAFETY: the function has come from this driver, and its module is loaded.
        let sizes = open.call(|_| unsafe { kernels.parameter_sizes(function.raw) })?;
        Ok(sizes.map(|sizes| sizes.into_iter().map(Parameter::of_size).collect()))
    }

    fn signature(
        &self,
        Function { module, symbol, .. }: &Function,
        name: &str,
    ) -> Result<Option<Vec<Parameter>>> {
        let is_instance = module.names.iter().any(|known| same_name(known, name));
        let name = if is_instance { name } else { module.name_of(symbol) };
        let found = module.signatures.of(name);
        let (None, Some(source)) = (&found, self.source.get()) else { return Ok(found) };
        let probe = |names: Vec<String>| {
            let compiled = self.compile(&Source { names, ..source.clone() }, true)?;
            Ok::<_, Error>(Signatures::among(symbols(&compiled.image)))
        };
        let Compiled { kernels, symbols: instances, .. } = &module.compiled;
        let names = kernels.iter().filter(|&it| !instances.contains(it)).map(|it| module.name_of(it));
        let plain: Vec<String> = names.filter(|name| name.split("::").all(is_word)).map(Into::into).collect();
        if module.probed.get().is_none() && plain.len() > 1 && plain.iter().any(|known| known == name) {
            let _ = module.probed.set(probe(plain)?);
        }
        let found = match module.probed.get().and_then(|probed| probed.of(name)) {
            None => probe(vec![name.into()])?.of(name),
            found => found,
        };
        if found.is_none() {
            tracing::warn!(
                "the types of kernel {name:?}'s arguments are not checked, as that name alone does not pick it out"
            );
        }
        Ok(found)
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
        let demangled = symbols(&compiled.image).filter_map(demangle).collect();
        let signatures = Signatures::among(symbols(&compiled.image));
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
            signatures,
            probed: OnceLock::new(),
            is_used: false.into(),
        });
        modules.push(module.clone());
        Ok(module)
    }

    /// Takes `name` as one that was instantiated, as a symbol, or as the C++ name of just one kernel.
    ///
    /// The inner error says that the module has no such kernel.
    fn search(&self, module: &Arc<Module>, name: &str) -> Result<Result<Function>> {
        let Loader { open, kernels } = self.loader;
        let function = |symbol: &str| {
            // Tools report each call that the driver refuses.
            let listed = &module.compiled.kernels;
            if !listed.is_empty() && !listed.iter().any(|known| known == symbol) {
                let missing =
                    DriverError::new(Failure::NoKernel, format!("the code has no kernel {symbol:?}"));
                return Ok(Err(open.report(missing)));
            }
            // SAFETY: the module is this device's, and is loaded while `self` lives.
            open.call(|_| match unsafe { kernels.function(module.raw, symbol) } {
                Err(error) if error.failure() == Failure::NoKernel => Ok(Err(open.report(error))),
                found => found.map(|(raw, limits)| {
                    Ok(Function { raw, limits, module: module.clone(), symbol: symbol.into() })
                }),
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
        match (found.pop(), found.is_empty()) {
            (None, _) => Ok(Err(missing)),
            (Some(only), true) => Ok(Ok(only)),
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

    /// The C++ name of a symbol.
    fn name_of<'a>(&'a self, symbol: &'a str) -> &'a str {
        self.demangled.get(symbol).map_or(symbol, String::as_str)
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

/// The words of an image that may be mangled symbols.
fn symbols(image: &[u8]) -> impl Iterator<Item = &[u8]> {
    image.split(|&byte| !byte.is_ascii_alphanumeric() && byte != b'_').filter(|word| word.starts_with(b"_Z"))
}

/// A symbol, and its name without the parameters.
fn demangle(symbol: &[u8]) -> Option<(String, String)> {
    let options = DemangleOptions::new().no_params().no_return_type();
    let name = Symbol::new(symbol).ok()?.demangle_with_options(&options).ok()?;
    Some((String::from_utf8_lossy(symbol).into(), name))
}
