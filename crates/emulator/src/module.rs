//! Compiled source, its kernels, and their launches.

use std::error::Error;
use std::fs::File;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyaccel_core::driver::{DriverError, DriverResult, Failure};
use libloading::Library;

use crate::abi::Entry;
use crate::fiber::catch_crashes;
use crate::grid::{self, Shape};
use crate::image::{Image, Parameter, Signature};
use crate::scratch::Scratch;

/// What [`HostCompiler`](crate::HostCompiler) made. None of its code is loaded before the first launch, since
/// loading runs its constructors. It then stays loaded.
pub struct Module {
    image: Image,
    entries: OnceLock<Result<Vec<Entry>, String>>,
}

impl Module {
    /// Reads an image, and keeps it for the life of the process.
    pub fn read(image: &[u8]) -> DriverResult<&'static Self> {
        let image = Image::read(image)
            .ok_or_else(|| DriverError::new(Failure::Call, "the code was not compiled for the CPU"))?;
        Ok(Box::leak(Box::new(Self { image, entries: OnceLock::new() })))
    }

    /// Its kernels.
    pub fn kernels(&'static self) -> impl Iterator<Item = Kernel> {
        (0..self.image.kernels.len()).map(move |entry| Kernel { module: self, entry })
    }

    /// # Safety
    /// The object's constructors may be run.
    unsafe fn load(&self) -> Result<Vec<Entry>, Box<dyn Error>> {
        // SAFETY: passed on to the caller.
        let library = Box::leak(Box::new(unsafe { open(&self.image.object) }?));
        catch_crashes();
        // SAFETY: the translation gives each entry this type, and the library stays open.
        let entry = |number| Ok(*unsafe { library.get::<Entry>(format!("anyaccel_entry_{number}")) }?);
        (0..self.image.kernels.len()).map(entry).collect()
    }
}

/// Loads a shared object from a temporary file, which a debugger can read, or else from memory.
///
/// # Safety
/// Its constructors may be run.
unsafe fn open(object: &[u8]) -> Result<Library, Box<dyn Error>> {
    let load = |path: PathBuf| {
        // SAFETY: passed on to the caller.
        unsafe { Library::new(path) }.map_err(|error| error.source().unwrap_or(&error).to_string())
    };
    let from_a_file = || {
        let folder = Scratch::new()?;
        Ok(load(folder.write("kernels.so", object)?)?)
    };
    // A folder for temporary files may forbid running them.
    from_a_file().or_else(|error: Box<dyn Error>| {
        in_memory(object).and_then(|(_open, path)| load(path).ok()).ok_or(error)
    })
}

/// A file that is in no folder, and a path that leads to it while it is open.
#[cfg(target_os = "linux")]
fn in_memory(contents: &[u8]) -> Option<(File, PathBuf)> {
    use std::io::Write;
    use std::os::fd::FromRawFd;
    use std::sync::atomic::{AtomicU32, Ordering};

    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"anyaccel-kernels".as_ptr(), libc::MFD_CLOEXEC) };
    // SAFETY: the descriptor is new, and ours.
    let mut file = (descriptor >= 0).then(|| unsafe { File::from_raw_fd(descriptor) })?;
    file.write_all(contents).ok()?;
    // The loader knows a library by its path for good, and descriptors' numbers are used again. So each path
    // spells, in `/` and `./`, a count and the counter's own address.
    static COUNT: AtomicU32 = AtomicU32::new(0);
    let bits = format!("{:b}{:064b}", COUNT.fetch_add(1, Ordering::Relaxed), (&raw const COUNT).addr());
    Some((file, format!("/proc/self/fd/{}{descriptor}", bits.replace('0', "/").replace('1', "./")).into()))
}

#[cfg(not(target_os = "linux"))]
fn in_memory(_: &[u8]) -> Option<(File, PathBuf)> {
    None
}

/// One kernel of a module.
#[derive(Clone, Copy)]
pub struct Kernel {
    module: &'static Module,
    entry: usize,
}

impl Kernel {
    fn signature(self) -> &'static Signature {
        &self.module.image.kernels[self.entry]
    }

    /// Its name if it is `extern "C"`, and otherwise a mangled one.
    pub fn symbol(self) -> &'static str {
        &self.signature().symbol
    }

    /// Its parameters.
    pub fn parameters(self) -> &'static [Parameter] {
        &self.signature().parameters
    }

    /// The most threads in a block, by its `__launch_bounds__`.
    pub fn most_threads(self) -> u32 {
        self.signature().most_threads.min(1024)
    }

    /// Binds the bytes of each argument, and loads the module if that has not been done.
    ///
    /// # Safety
    /// The module's constructors may be run.
    pub unsafe fn bind(self, shape: Shape, arguments: Vec<Vec<u8>>) -> DriverResult<Call> {
        // SAFETY: passed on to the caller.
        let load =
            || unsafe { self.module.load() }.map_err(|cause| format!("cannot load the kernels: {cause}"));
        let entries = self.module.entries.get_or_init(load);
        let entry = entries.as_ref().map_err(|cause| DriverError::new(Failure::Call, cause))?[self.entry];
        Ok(Call { entry, lanes: self.module.image.lanes, shape, arguments: arguments.into() })
    }
}

/// A launch that is ready to run, any number of times.
#[derive(Clone)]
pub struct Call {
    pub(crate) entry: Entry,
    pub(crate) lanes: u32,
    pub(crate) shape: Shape,
    arguments: Arc<[Vec<u8>]>,
}

impl Call {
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
