//! Loading cuDNN, and its descriptors.

use std::ffi::{CStr, c_char, c_void};
use std::ptr::null_mut;

use anyaccel_core::driver::{Library, Search};
use anyaccel_core::{Backend, Result, Settings, function_table};

pub(super) type Raw = *mut c_void;

const FILE: &str = if cfg!(windows) { "cudnn64_9.dll" } else { "libcudnn.so.9" };
/// Earlier ones have known faults in attention, or want other graphs.
const OLDEST: usize = 91002;

function_table! {
    pub(super) struct Cudnn {
        required {
            fn cudnnGetVersion() -> usize;
            fn cudnnGetCudartVersion() -> usize;
            fn cudnnGetErrorString(i32) -> *const c_char;
            fn cudnnGetLastErrorString(*mut c_char, usize);
            fn cudnnCreate(*mut Raw) -> i32;
            fn cudnnSetStream(Raw, Raw) -> i32;
            fn cudnnBackendCreateDescriptor(i32, *mut Raw) -> i32;
            fn cudnnBackendDestroyDescriptor(Raw) -> i32;
            fn cudnnBackendSetAttribute(Raw, i32, i32, i64, *const c_void) -> i32;
            fn cudnnBackendGetAttribute(Raw, i32, i32, i64, *mut i64, *mut c_void) -> i32;
            fn cudnnBackendFinalize(Raw) -> i32;
            fn cudnnBackendExecute(Raw, Raw, Raw) -> i32;
        }
    }
}

/// What cuDNN answered, or why there is none.
pub(super) type Outcome<T> = std::result::Result<T, String>;

impl Cudnn {
    pub fn find(backend: Backend) -> Result<Outcome<Self>> {
        // A process can hold only one version. That of the Python environment, which PyTorch runs, is usually the newer.
        let folders = backend.library_folders();
        let wheels =
            folders.iter().filter(|folder| folder.parent().is_some_and(|package| package.ends_with("cudnn")));
        let files =
            wheels.filter_map(|folder| Some(folder.join(FILE).to_str()?.to_owned())).chain([FILE.into()]);
        let search = Search::new("CUDNN", files).folders(&folders);
        let accept = |library: &Library| {
            // SAFETY: the name is cuDNN's, whose signatures the table declares.
            let cudnn = unsafe { Self::load(library) }?;
            match cudnn.version() {
                OLDEST.. => cudnn.load_products(backend).map(|()| cudnn),
                old => Err(format!("is version {old}, and {OLDEST} or later is needed")),
            }
        };
        // SAFETY: the name is cuDNN's.
        let (cudnn, report) = unsafe { search.load(backend.settings()?, accept) };
        Ok(cudnn.ok_or_else(|| report.failure()))
    }

    /// cuDNN opens cuBLASLt by name when it first plans, and ends the process if it finds none.
    fn load_products(&self, backend: Backend) -> Outcome<()> {
        // SAFETY: it takes nothing.
        let cuda = unsafe { (self.cudnnGetCudartVersion)() } / 1000;
        let file =
            if cfg!(windows) { format!("cublasLt64_{cuda}.dll") } else { format!("libcublasLt.so.{cuda}") };
        let search = Search::new("CUBLASLT", [&file]).folders(backend.library_folders());
        // SAFETY: the name is cuBLASLt's.
        let (found, _) = unsafe { search.load(&Settings::default(), |_| Ok(())) };
        found.ok_or_else(|| format!("needs {file}, which is not installed"))
    }

    /// 91002 is 9.10.2.
    pub fn version(&self) -> usize {
        // SAFETY: it takes nothing.
        unsafe { (self.cudnnGetVersion)() }
    }

    pub fn check(&self, status: i32) -> Outcome<()> {
        if status == 0 {
            return Ok(());
        }
        let mut detail = [0; 512];
        // SAFETY: the first gives static text for any status, and the second ends its text within the size given.
        let (name, detail) = unsafe {
            (self.cudnnGetLastErrorString)(detail.as_mut_ptr(), detail.len() - 1);
            (CStr::from_ptr((self.cudnnGetErrorString)(status)), CStr::from_ptr(detail.as_ptr()))
        };
        Err(format!("{} {}", name.to_string_lossy(), detail.to_string_lossy().trim()))
    }
}

/// The values of an attribute, by their `cudnnBackendAttributeType_t`.
#[derive(Clone, Copy)]
pub(super) enum Value<'a> {
    Handle(Raw),
    DataType(i32),
    Boolean(bool),
    Integers(&'a [i64]),
    Addresses(&'a [u64]),
    HeuristicMode(i32),
    PointwiseMode(i32),
    Descriptors(&'a [Raw]),
    Descriptor(Raw),
    Reduction(i32),
    #[cfg(test)]
    Text(&'a str),
}

impl Value<'_> {
    /// The type, the count and the first.
    fn parts(&self) -> (i32, usize, *const c_void) {
        fn one<T>(kind: i32, value: &T) -> (i32, usize, *const c_void) {
            (kind, 1, std::ptr::from_ref(value).cast())
        }
        match self {
            Self::Handle(handle) => one(0, handle),
            Self::DataType(kind) => one(1, kind),
            Self::Boolean(truth) => one(2, truth),
            Self::Integers(all) => (INTEGER, all.len(), all.as_ptr().cast()),
            Self::Addresses(all) => (6, all.len(), all.as_ptr().cast()),
            Self::HeuristicMode(mode) => one(8, mode),
            Self::PointwiseMode(mode) => one(14, mode),
            Self::Descriptors(all) => (DESCRIPTOR, all.len(), all.as_ptr().cast()),
            Self::Descriptor(descriptor) => one(DESCRIPTOR, descriptor),
            Self::Reduction(operator) => one(18, operator),
            #[cfg(test)]
            Self::Text(text) => (24, text.len(), text.as_ptr().cast()),
        }
    }
}

const INTEGER: i32 = 3;
const DESCRIPTOR: i32 = 15;

pub(super) struct Descriptor {
    cudnn: &'static Cudnn,
    pub raw: Raw,
}

// SAFETY: a descriptor is host memory that belongs to no thread.
unsafe impl Send for Descriptor {}

impl Descriptor {
    pub fn empty(cudnn: &'static Cudnn, kind: i32) -> Outcome<Self> {
        let mut raw = null_mut();
        // SAFETY: the pointer is to a local.
        cudnn.check(unsafe { (cudnn.cudnnBackendCreateDescriptor)(kind, &mut raw) })?;
        Ok(Self { cudnn, raw })
    }

    /// Makes a finished one.
    ///
    /// # Safety
    /// The handles and descriptors among the values are live, and outlive it.
    pub unsafe fn new(cudnn: &'static Cudnn, kind: i32, attributes: &[(i32, Value)]) -> Outcome<Self> {
        let made = Self::empty(cudnn, kind)?;
        for (name, value) in attributes {
            let (kind, count, first) = value.parts();
            // SAFETY: `first` points to `count` values of that type, which cuDNN checks against the name.
            cudnn.check(unsafe {
                (cudnn.cudnnBackendSetAttribute)(made.raw, *name, kind, count as i64, first)
            })?;
        }
        // SAFETY: the descriptor is live.
        cudnn.check(unsafe { (cudnn.cudnnBackendFinalize)(made.raw) })?;
        Ok(made)
    }

    pub fn integer(&self, name: i32) -> Outcome<i64> {
        let mut value = [0];
        self.get(name, INTEGER, &mut value).map(|_| value[0])
    }

    /// Has cuDNN fill in the first of `results`, and drops the others.
    pub fn descriptors(&self, name: i32, mut results: Vec<Self>) -> Outcome<Vec<Self>> {
        let mut raws: Vec<Raw> = results.iter().map(|result| result.raw).collect();
        results.truncate(self.get(name, DESCRIPTOR, &mut raws)?);
        Ok(results)
    }

    fn get<T>(&self, name: i32, kind: i32, values: &mut [T]) -> Outcome<usize> {
        let (mut count, room, first) = (0, values.len() as i64, values.as_mut_ptr().cast());
        // SAFETY: both callers give room for values of that type.
        let status =
            unsafe { (self.cudnn.cudnnBackendGetAttribute)(self.raw, name, kind, room, &mut count, first) };
        self.cudnn.check(status).map(|()| count as usize)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it came from this library, and is destroyed only here.
        unsafe { (self.cudnn.cudnnBackendDestroyDescriptor)(self.raw) };
    }
}
