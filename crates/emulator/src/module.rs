//! Compiled source, its kernels, and their launches.

use std::error::Error;
use std::fs;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use anyaccel_core::driver::{Bounds, DriverError, DriverResult, Failure};
use libloading::Library;

use crate::abi::Entry;
use crate::compiler::scratch;
use crate::fiber::catch_crashes;
use crate::grid::{self, Shape};
use crate::sanitize::{Instrumented, Sanitizer};

/// Starts each `Record` of `include/cpu_entry.h`.
const MARK: &[u8; 16] = b"\x7fanyaccel-entry\0";

/// What [`HostCompiler`](crate::HostCompiler) makes: the warp's size, each entry's symbol, and shared objects.
pub(crate) type Image<'a> = (u32, Vec<String>, Vec<&'a [u8]>);

/// None of its code is loaded before the first launch, since loading runs its constructors.
struct Module {
    lanes: u32,
    object: Vec<u8>,
    library: OnceLock<Result<Library, String>>,
    instrumented: OnceLock<Option<Arc<Instrumented>>>,
}

/// One kernel of an image. The code stays loaded while any of its kernels or calls lives.
#[derive(Clone)]
pub struct Kernel {
    /// Its name if it is `extern "C"`, and otherwise a mangled one.
    pub symbol: String,
    /// The most threads in a block, by its `__launch_bounds__`.
    pub most_threads: u32,
    /// Its parameters.
    pub parameters: Vec<Parameter>,
    module: Arc<Module>,
    number: u32,
    entry: OnceLock<Result<Entry, String>>,
}

/// One parameter of a kernel.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub struct Parameter {
    pub size: u32,
    pub alignment: u32,
    pub is_pointer: bool,
}

impl Kernel {
    /// The kernels of an image, or `None` if it was not compiled for the CPU.
    pub fn read_all(image: &[u8]) -> Option<Vec<Self>> {
        let (lanes, symbols, objects): Image<'_> = postcard::from_bytes(image).ok()?;
        let mut records = Vec::new();
        for object in objects {
            let module = Arc::new(Module {
                lanes,
                object: object.into(),
                library: OnceLock::new(),
                instrumented: OnceLock::new(),
            });
            let marks = object.windows(MARK.len()).enumerate().filter(|(_, bytes)| bytes == MARK);
            records.extend(marks.map(|(at, _)| (module.clone(), &object[at + MARK.len()..])));
        }
        let mut kernels = Vec::new();
        for (number, symbol) in (0u32..).zip(symbols) {
            let (module, record) = records
                .iter()
                .find_map(|(module, record)| Some((module, record.strip_prefix(&number.to_ne_bytes())?)))?;
            let mut words = record.as_chunks().0.iter().map(|&word| u32::from_ne_bytes(word));
            let (most_threads, mut parameters) = (words.next()?.min(1024), Vec::new());
            for _ in 0..words.next()? {
                let (size, alignment, is_pointer) = (words.next()?, words.next()?, words.next()? != 0);
                parameters.push(Parameter { size, alignment, is_pointer });
            }
            let (module, entry) = (module.clone(), OnceLock::new());
            kernels.push(Self { symbol, most_threads, parameters, module, number, entry });
        }
        Some(kernels)
    }

    /// Binds the bytes of each argument, and loads the code if that has not been done.
    ///
    /// # Safety
    /// The code's constructors may be run.
    pub unsafe fn bind(&self, shape: Shape, arguments: Vec<Vec<u8>>) -> DriverResult<Call> {
        // SAFETY: passed on to the caller. The translation gives each entry this type, and a call keeps it loaded.
        let entry = self.entry.get_or_init(|| unsafe {
            let library = self.module.library.get_or_init(|| open(&self.module.object)).as_ref()?;
            self.module
                .instrumented
                .get_or_init(|| Instrumented::attach(library, &self.module.object).map(Arc::new));
            let entry = library.get::<Entry>(format!("anyaccel_entry_{}", self.number));
            entry.map(|entry| *entry).map_err(|cause| cause.to_string())
        });
        let failed = |cause| DriverError::new(Failure::Call, format!("cannot load the kernels: {cause}"));
        let (entry, module) = (*entry.as_ref().map_err(failed)?, self.module.clone());
        Ok(Call { entry, lanes: module.lanes, shape, arguments: arguments.into(), sanitizer: None, module })
    }
}

/// Loads a shared object from a temporary file, which a debugger can read, or else from memory.
///
/// # Safety
/// Its constructors may be run.
unsafe fn open(object: &[u8]) -> Result<Library, String> {
    let load = |path: &Path| {
        fs::write(path, object).map_err(|cause| format!("cannot write {path:?}: {cause}"))?;
        // SAFETY: passed on to the caller.
        unsafe { Library::new(path) }.map_err(|error| error.source().unwrap_or(&error).to_string())
    };
    let folder = scratch().map_err(|cause| cause.to_string());
    let library = folder.and_then(|folder| load(&folder.path().join("kernels.so")));
    // A folder for temporary files may forbid running them.
    #[cfg(target_os = "linux")]
    let library =
        library.or_else(|error| in_memory().and_then(|(_open, path)| load(path.as_ref()).ok()).ok_or(error));
    library.inspect(|_| catch_crashes())
}

/// A file that is in no folder, and a path that leads to it while it is open.
#[cfg(target_os = "linux")]
fn in_memory() -> Option<(std::os::fd::OwnedFd, String)> {
    use std::os::fd::AsRawFd;
    use std::sync::atomic::{AtomicU32, Ordering};

    let file = rustix::fs::memfd_create("anyaccel-kernels", rustix::fs::MemfdFlags::CLOEXEC).ok()?;
    // The loader knows a library by its path, and descriptors' numbers are used again. So each path
    // spells, in `/` and `./`, a count and the counter's own address.
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let bits = format!("{:b}{:064b}", COUNT.fetch_add(1, Ordering::Relaxed), (&raw const COUNT).addr());
    let path = format!("/proc/self/fd/{}{}", bits.replace('0', "/").replace('1', "./"), file.as_raw_fd());
    Some((file, path))
}

/// A launch that is ready to run, any number of times.
#[derive(Clone)]
pub struct Call {
    pub(crate) entry: Entry,
    pub(crate) lanes: u32,
    pub(crate) shape: Shape,
    arguments: Arc<[Vec<u8>]>,
    pub(crate) sanitizer: Option<Arc<Sanitizer>>,
    module: Arc<Module>,
}

impl Call {
    /// Has it checked for mistakes, if its code was compiled for that.
    #[must_use]
    pub fn sanitized(self, buffers: &[Bounds]) -> Self {
        let code = self.module.instrumented.get().cloned().flatten();
        Self { sanitizer: code.map(|code| Arc::new(Sanitizer { code, buffers: buffers.into() })), ..self }
    }

    pub(crate) fn arguments(&self) -> Vec<*const u8> {
        self.arguments.iter().map(Vec::as_ptr).collect()
    }

    /// Runs it on up to `cores` threads. An error describes the first fault.
    ///
    /// # Safety
    /// The arguments have the parameters' sizes, and the kernel may be run with them in this shape.
    pub unsafe fn run(&self, cores: usize) -> Result<(), String> {
        // SAFETY: passed on to the caller.
        unsafe { grid::run(self, cores) }
    }
}
