//! NVRTC.

use std::env;
use std::ffi::{c_char, c_int};
use std::path::{Path, PathBuf};

use anyaccel_core::driver::{DriverResult, Library, LibraryReport, Search};
use anyaccel_core::{Settings, function_table};
use anyaccel_gpu::{Compiler, Failed, Outcome, Output, Program, Status, call, named, pip_folders};

const FILES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll", "nvrtc64_112_0.dll"]
} else {
    &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2", "libnvrtc.so"]
};

function_table! {
    struct Table {
        required {
            fn nvrtcVersion(*mut c_int, *mut c_int) -> Status;
            fn nvrtcGetErrorString(Status) -> *const c_char;
            fn nvrtcGetNumSupportedArchs(*mut c_int) -> Status;
            fn nvrtcGetSupportedArchs(*mut c_int) -> Status;
            fn nvrtcCreateProgram(
                *mut Program, *const c_char, *const c_char, c_int, *const *const c_char, *const *const c_char
            ) -> Status;
            fn nvrtcCompileProgram(Program, c_int, *const *const c_char) -> Status;
            fn nvrtcDestroyProgram(*mut Program) -> Status;
            fn nvrtcGetProgramLogSize(Program, *mut usize) -> Status;
            fn nvrtcGetProgramLog(Program, *mut c_char) -> Status;
            fn nvrtcGetCUBINSize(Program, *mut usize) -> Status;
            fn nvrtcGetCUBIN(Program, *mut c_char) -> Status;
            fn nvrtcGetPTXSize(Program, *mut usize) -> Status;
            fn nvrtcGetPTX(Program, *mut c_char) -> Status;
        }
    }
}

/// A compiler, set up for one architecture.
pub(crate) struct Nvrtc {
    compiler: Compiler,
    version: String,
    target: String,
    output: Output,
}

impl Nvrtc {
    /// Finds the newest compiler whose code runs on this driver and, if one is given, this architecture.
    pub fn load(
        settings: &Settings,
        driver: i32,
        architecture: Option<c_int>,
    ) -> (Option<Self>, LibraryReport) {
        let search = Search::new("NVRTC", FILES.iter().copied()).folders(folders());
        // SAFETY: the names are NVRTC's, whose signatures the table declares.
        let (nvrtc, mut report) =
            unsafe { search.load(settings, |library| Self::accept(library, driver, architecture)) };
        report.version = nvrtc.as_ref().map(|nvrtc| nvrtc.version.clone());
        if let (Some(file), Some(version)) = (&report.loaded, &report.version) {
            load_builtins(Path::new(file), version);
        }
        (nvrtc, report)
    }

    /// # Safety
    /// The library is NVRTC.
    unsafe fn accept(library: &Library, driver: i32, architecture: Option<c_int>) -> Result<Self, String> {
        // SAFETY: passed on to the caller.
        let table = unsafe { Table::load(library) }?;
        let (major, minor, known) = table.facts().map_err(Failed::refusal)?;
        let driver = driver / 1000;
        if major > driver {
            return Err(format!("is for CUDA {major}, which the driver cannot run; install NVRTC {driver}"));
        }
        let wanted = architecture.unwrap_or(c_int::MAX);
        let Some(nearest) = known.into_iter().filter(|&known| known <= wanted).max() else {
            return Err(format!("no longer compiles for sm_{wanted}; install an older NVRTC"));
        };
        // A cubin loads on any driver of the same major version. PTX needs a driver as new as its compiler.
        let (kind, output) = if nearest == wanted {
            ("sm", Output { size: named!(table.nvrtcGetCUBINSize), read: named!(table.nvrtcGetCUBIN) })
        } else {
            ("compute", Output { size: named!(table.nvrtcGetPTXSize), read: named!(table.nvrtcGetPTX) })
        };
        let compiler = Compiler {
            create: named!(table.nvrtcCreateProgram),
            compile: named!(table.nvrtcCompileProgram),
            destroy: named!(table.nvrtcDestroyProgram),
            describe: table.nvrtcGetErrorString,
            log: Output {
                size: named!(table.nvrtcGetProgramLogSize),
                read: named!(table.nvrtcGetProgramLog),
            },
        };
        let target = format!("--gpu-architecture={kind}_{nearest}");
        Ok(Self { compiler, version: format!("{major}.{minor}"), target, output })
    }

    pub fn compile(&self, source: &str) -> DriverResult<Vec<u8>> {
        // SAFETY: all functions come from one library, which has said that it knows the target.
        unsafe { self.compiler.build(source, &self.target, self.output) }
    }
}

impl Table {
    /// The major and minor version, and the architectures that it compiles for.
    fn facts(&self) -> Outcome<(c_int, c_int, Vec<c_int>)> {
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: the pointers are to locals, and the list has the length that the library asks for.
        unsafe {
            call!(self, nvrtcVersion(&mut major, &mut minor))?;
            call!(self, nvrtcGetNumSupportedArchs(&mut count))?;
            let mut known = vec![0; count.max(0) as usize];
            call!(self, nvrtcGetSupportedArchs(known.as_mut_ptr()))?;
            Ok((major, minor, known))
        }
    }
}

pub(crate) fn folders() -> Vec<PathBuf> {
    let named =
        ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(env::var_os).map(PathBuf::from);
    let toolkits = named.chain(["/usr/local/cuda", "/opt/cuda"].map(PathBuf::from));
    let inside = if cfg!(windows) { ["bin", "bin/x64"] } else { ["lib64", "lib"] };
    toolkits.flat_map(|toolkit| inside.map(|folder| toolkit.join(folder))).chain(pip_folders()).collect()
}

/// NVRTC opens its built-ins by name when it compiles, and does not always look in its own folder.
fn load_builtins(nvrtc: &Path, version: &str) {
    let file = nvrtc.with_file_name(format!("libnvrtc-builtins.so.{version}"));
    if let Some(file) = file.to_str().filter(|_| file.is_absolute()) {
        // SAFETY: the name is that of NVRTC's companion. If it is missing, NVRTC's log will say so.
        unsafe { Search::new("NVRTC_BUILTINS", [file]).load(&Settings::default(), |_| Ok(())) };
    }
}
