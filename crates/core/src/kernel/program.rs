//! Device code, with what its compiler is to be told.

use std::collections::{BTreeMap, HashMap};
use std::fmt::{self, Display};
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use super::code::Code;
use super::host_code;
use super::includes::{self, Includes, Origin, header_name};
use super::signature::Signing;
use crate::device::Backend;
use crate::driver::{Compiled, Compiler, Source};
use crate::{Error, Result, Selector};

/// CUDA C++ with one or more `__global__` functions, or ready code. Clones are cheap.
///
/// Each device compiles or loads a program once, when its first kernel is made. A mistake in an option is an error
/// then. Equal programs share that code and its variables. It is unloaded when they, their kernels and the graphs that
/// launch those have all been dropped, and the launches have run.
///
/// ```
/// use anyaccel::Program;
///
/// let program = Program::source("#include \"step.h\"\n__global__ void add(Real* x) { *x += STEP; }")
///     .named("add.cu")
///     .header("step.h", "#define STEP 2")
///     .define("Real", "float")
///     .fast_math(true);
/// ```
#[derive(Clone)]
pub struct Program {
    recipe: Arc<Recipe>,
    /// By the id of each device that has loaded it.
    loaded: Arc<Mutex<HashMap<u32, Arc<Code>>>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Text {
    Source(Arc<str>, Origin),
    Binary(Arc<[u8]>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Recipe {
    text: Text,
    options: Options,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Options {
    defines: BTreeMap<String, String>,
    include_dirs: Vec<PathBuf>,
    headers: BTreeMap<String, String>,
    names: Vec<String>,
    /// Each with its backend's name.
    flags: Vec<(String, String)>,
    fast_math: bool,
    line_info: bool,
}

impl Program {
    /// Source, to be compiled for the device at hand.
    pub fn source(text: &str) -> Self {
        Self::new(Text::Source(text.into(), Origin::Memory("kernel.cu".into())))
    }

    /// Reads source from a file. It can include the headers beside it, which are read when it is compiled.
    pub fn file(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let read = || Ok::<_, std::io::Error>((includes::read(path)?, std::path::absolute(path)?));
        let (text, path) =
            read().map_err(|cause| Error::invalid(format!("cannot read {path:?}: {cause}")))?;
        Ok(Self::new(Text::Source(text.into(), Origin::Disk(path))))
    }

    /// Ready PTX, a cubin or an AMD code object, which needs no compiler library and takes no options.
    ///
    /// # Safety
    /// Drivers trust the sizes within an image: a cubin or code object must be whole. ROCm runs a code
    /// object's constructors when it loads it.
    pub unsafe fn binary(image: &[u8]) -> Self {
        Self::new(Text::Binary(image.into()))
    }

    fn new(text: Text) -> Self {
        Self { recipe: Arc::new(Recipe { text, options: Options::default() }), loaded: Arc::default() }
    }

    /// Once changed, it is another program.
    fn change(&mut self) -> &mut Recipe {
        self.loaded = Arc::default();
        Arc::make_mut(&mut self.recipe)
    }

    fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(&mut self.change().options);
        self
    }

    /// Gives source from a string the file name that its errors show. A [`file`](Self::file) keeps its path.
    #[must_use]
    pub fn named(mut self, file: &str) -> Self {
        if let Text::Source(_, Origin::Memory(name)) = &mut self.change().text {
            *name = file.into();
        }
        self
    }

    /// Defines a macro, in place of any earlier one of this name.
    #[must_use]
    pub fn define(self, name: &str, value: impl Display) -> Self {
        self.with(|options| drop(options.defines.insert(name.into(), value.to_string())))
    }

    /// Adds a folder in which to look for headers.
    #[must_use]
    pub fn include_dir(self, folder: impl AsRef<Path>) -> Self {
        let folder = std::path::absolute(&folder).unwrap_or_else(|_| folder.as_ref().into());
        self.with(|options| options.include_dirs.push(folder))
    }

    /// Adds a header that is in memory, under a relative path such as `ops/gelu.cuh`.
    #[must_use]
    pub fn header(self, name: &str, text: &str) -> Self {
        let name = header_name(&name.replace('\\', "/")).unwrap_or_else(|| name.into());
        self.with(|options| drop(options.headers.insert(name, text.into())))
    }

    /// Compiles the kernel with this C++ name, such as `scale<float>`, along with the rest.
    ///
    /// Otherwise each instance of a template costs a compilation of its own, when its kernel is made.
    #[must_use]
    pub fn instantiate(self, name: &str) -> Self {
        self.with(|options| options.names.push(name.into()))
    }

    /// Lets a GPU flush tiny floats to zero, and approximate division, roots and other functions.
    #[must_use]
    pub fn fast_math(self, on: bool) -> Self {
        self.with(|options| options.fast_math = on)
    }

    /// Lets profilers and debuggers show source lines.
    #[must_use]
    pub fn line_info(self, on: bool) -> Self {
        self.with(|options| options.line_info = on)
    }

    /// Gives one backend's compiler a flag, as in `flag("cuda", "-arch=sm_90a")`. The CPU's takes none.
    #[must_use]
    pub fn flag(self, backend: &str, flag: &str) -> Self {
        self.with(|options| options.flags.push((backend.into(), flag.trim().into())))
    }

    /// Compiles for an architecture of `backend`, such as `sm_90`, with no device and without the cache.
    ///
    /// The symbols are those of the names given to [`instantiate`](Self::instantiate).
    pub fn compile(&self, backend: Backend, architecture: &str) -> Result<Compiled> {
        let Text::Source(text, origin) = self.text() else {
            return Err(Error::invalid("a binary program is compiled already"));
        };
        let source = self.prepare(text, origin, backend)?;
        let compiler = backend
            .driver()
            .compiler(architecture, backend.settings()?)
            .map_err(|error| error.at(backend))?;
        Signing { compiler: &*compiler, is_probe: false }
            .compile(&source)
            .map_err(|error| host_code::explain(error.at(architecture), &source))
    }

    /// Holds on to its code for a device, so that its variables last from one kernel to the next.
    pub(super) fn keep(&self, code: Arc<Code>) -> Arc<Code> {
        let mut loaded = self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        loaded.insert(code.loader.open.device.id(), code.clone());
        code
    }

    pub(super) fn text(&self) -> &Text {
        &self.recipe.text
    }

    pub(super) fn has_options(&self) -> bool {
        self.recipe.options != Options::default()
    }

    /// Checks the options, and reads the headers.
    pub(super) fn prepare(&self, text: &str, origin: &Origin, backend: Backend) -> Result<Source> {
        let options = &self.recipe.options;
        options.check()?;
        let mut includes = Includes::new(&options.headers, &options.include_dirs);
        let mut defines: String =
            options.defines.iter().map(|(name, value)| format!("#define {name} {value}\n")).collect();
        if options.defines.contains_key("NDEBUG") {
            defines += "#include <assert.h>\n";
        }
        let text = format!("#line 1 \"the defines\"\n{defines}{}", includes.rewrite(origin, text)?);
        let headers = includes.headers()?;
        let text = format!("{}{text}", includes.implicit());
        let mut include_dirs = Vec::new();
        if includes.is_incomplete {
            include_dirs.extend(match origin {
                Origin::Disk(file) => file.parent().map(PathBuf::from),
                Origin::Memory(_) => Some(std::env::current_dir().unwrap_or_else(|_| "/".into())),
            });
            include_dirs.extend(options.include_dirs.iter().cloned());
        }
        let mut flags = Vec::new();
        for (name, flag) in &options.flags {
            let selector: Selector = name.parse()?;
            if selector.name() == "cpu" {
                return Err(Error::invalid(format!(
                    "the host's compiler takes no flags from a program, such as {flag:?}"
                )));
            }
            flags.extend(selector.matches(backend.label(), backend.abilities().kind).then(|| flag.clone()));
        }
        let sanitize = backend.settings()?.sanitize;
        let (names, fast_math, line_info) =
            (options.names.clone(), options.fast_math, options.line_info || sanitize);
        Ok(Source { text, headers, include_dirs, names, fast_math, line_info, sanitize, flags })
    }
}

impl Options {
    fn check(&self) -> Result<()> {
        let refuse = |problem| Err(Error::invalid(problem));
        for (name, value) in &self.defines {
            let (word, _parameters) = name.split_once('(').unwrap_or((name, ""));
            if !is_identifier(word) || !is_one_line(name) {
                return refuse(format!("{name:?} is not the name of a macro"));
            }
            if !is_one_line(value) {
                return refuse(format!("the macro {name} must be one line, not {value:?}"));
            }
        }
        if let Some(name) =
            self.headers.keys().find(|&name| header_name(name).is_none() || !is_one_line(name))
        {
            return refuse(format!("the name of a header must be a relative path, not {name:?}"));
        }
        if let Some(folder) = self.include_dirs.iter().find(|folder| !folder.is_dir()) {
            return refuse(format!("the include folder {folder:?} is not a folder"));
        }
        if let Some((_, flag)) = self.flags.iter().find(|(_, flag)| flag.is_empty() || !is_one_line(flag)) {
            return refuse(format!("{flag:?} is not a compiler's flag"));
        }
        self.names.iter().try_for_each(|name| check_name(name))
    }
}

pub(super) fn check_name(name: &str) -> Result<()> {
    if name.trim().is_empty() || !is_one_line(name) {
        return Err(Error::invalid(format!("{name:?} is not the name of a kernel")));
    }
    Ok(())
}

fn is_identifier(word: &str) -> bool {
    word.starts_with(|c: char| !c.is_ascii_digit()) && word.chars().all(|c| c.is_alphanumeric() || c == '_')
}

fn is_one_line(text: &str) -> bool {
    !text.contains(['\0', '\n', '\r']) && !text.trim_end().ends_with('\\')
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        self.recipe == other.recipe
    }
}

impl Eq for Program {}

impl Hash for Program {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.recipe.hash(state);
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.text() {
            Text::Source(text, _) => write!(f, "Program({} bytes of source)", text.len()),
            Text::Binary(image) => write!(f, "Program({} bytes of binary)", image.len()),
        }
    }
}
