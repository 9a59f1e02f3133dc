//! NVRTC.

use std::collections::BTreeSet;
use std::env;
use std::ffi::c_int;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use anyaccel_core::driver::{
    Compiled, DriverError, DriverResult, Failure, Library, LibraryReport, Search, Source, standard_headers,
};
use anyaccel_core::{Settings, function_table};
use anyaccel_gpu::{Compile, Failed, Outcome, Output, Rtc, Status, Toolchain, call, file_of, pip_folders};

use crate::toolkit;

const FILES: &[&str] = if cfg!(windows) {
    &["nvrtc64_130_0.dll", "nvrtc64_120_0.dll", "nvrtc64_112_0.dll"]
} else {
    &["libnvrtc.so.13", "libnvrtc.so.12", "libnvrtc.so.11.2", "libnvrtc.so"]
};

function_table! {
    struct Table {
        required {
            fn nvrtcGetNumSupportedArchs(*mut c_int) -> Status;
            fn nvrtcGetSupportedArchs(*mut c_int) -> Status;
        }
    }
}

/// What to compile for.
pub(crate) struct Target {
    pub settings: Settings,
    /// The newest CUDA version that the driver supports.
    pub driver: i32,
    pub architecture: Architecture,
}

#[derive(Debug)]
pub(crate) enum Architecture {
    /// A device's compute capability, such as 90. An NVRTC that is older than the device makes PTX.
    OfDevice(c_int),
    /// Exactly this, such as `sm_90a` or `compute_80`.
    Named(String),
}

impl Toolchain for Target {
    fn identity(&self) -> String {
        let files = search().fingerprint(&self.settings);
        format!("NVRTC {} {:?} {files}", self.driver / 1000, self.architecture)
    }

    fn load(&self) -> Result<Box<Compile>, String> {
        let capability =
            if let Architecture::OfDevice(capability) = self.architecture { Some(capability) } else { None };
        let (nvrtc, report) = Nvrtc::load(&self.settings, self.driver, capability);
        let mut nvrtc = nvrtc.ok_or_else(|| format!("kernel source without NVRTC: {}", report.failure()))?;
        if let Architecture::Named(name) = &self.architecture {
            nvrtc.target = name.clone();
        }
        Ok(Box::new(move |source| nvrtc.compile(source)))
    }
}

/// A compiler, set up for one architecture.
pub(crate) struct Nvrtc {
    rtc: Rtc,
    cubin: Output,
    ptx: Output,
    version: String,
    /// Such as `sm_90`.
    target: String,
    /// Where the toolkit's headers may be.
    include_dirs: Vec<PathBuf>,
}

fn search() -> Search {
    Search::new("NVRTC", FILES.iter().copied()).folders(folders())
}

impl Nvrtc {
    /// Finds the newest compiler whose code runs on this driver and, if one is given, this architecture.
    pub fn load(
        settings: &Settings,
        driver: i32,
        architecture: Option<c_int>,
    ) -> (Option<Self>, LibraryReport) {
        // SAFETY: the names are NVRTC's, whose signatures the table declares.
        let (mut nvrtc, mut report) =
            unsafe { search().load(settings, |library| Self::accept(library, driver, architecture)) };
        report.version = nvrtc.as_ref().map(|nvrtc| nvrtc.version.clone());
        if let (Some(file), Some(nvrtc)) = (&report.loaded, &mut nvrtc) {
            let file = file_of(nvrtc.rtc.compile.1 as *const _).unwrap_or_else(|| file.into());
            load_builtins(&file, &nvrtc.version);
            nvrtc.include_dirs = toolkit::candidates(&file);
        }
        (nvrtc, report)
    }

    /// # Safety
    /// The library is NVRTC.
    unsafe fn accept(library: &Library, driver: i32, architecture: Option<c_int>) -> Result<Self, String> {
        // SAFETY: passed on to the caller.
        let (table, (rtc, [major, minor]), cubin, ptx) = unsafe {
            let cubin = Output::load(library, "nvrtc", ["GetCUBINSize", "GetCUBIN"])?;
            let ptx = Output::load(library, "nvrtc", ["GetPTXSize", "GetPTX"])?;
            (Table::load(library)?, Rtc::load(library, "nvrtc")?, cubin, ptx)
        };
        let known = table.architectures().map_err(Failed::refusal)?;
        let driver = driver / 1000;
        if major > driver {
            return Err(format!("is for CUDA {major}, which the driver cannot run; install NVRTC {driver}"));
        }
        let wanted = architecture.unwrap_or(c_int::MAX);
        let Some(nearest) = known.into_iter().filter(|&known| known <= wanted).max() else {
            return Err(format!("no longer compiles for sm_{wanted}; install an older NVRTC"));
        };
        // A cubin loads on any driver of the same major version. PTX needs a driver as new as its compiler.
        let target = format!("{}_{nearest}", if nearest == wanted { "sm" } else { "compute" });
        Ok(Self { rtc, cubin, ptx, version: format!("{major}.{minor}"), target, include_dirs: Vec::new() })
    }

    pub fn compile(&self, source: &Source) -> DriverResult<Compiled> {
        let target = source.flags.iter().rev().find_map(|flag| architecture_in(flag)).unwrap_or(&self.target);
        let mut options = vec![format!("--gpu-architecture={target}")];
        // As on the CPU, a function needs no `__device__`.
        options.push("--device-as-default-execution-space".into());
        options.extend(source.fast_math.then(|| "--use_fast_math".into()));
        options.extend(source.line_info.then(|| "--generate-line-info".into()));
        options.extend(source.flags.iter().filter(|flag| architecture_in(flag).is_none()).cloned());
        let headers: Vec<_> =
            self.include_dirs.iter().filter(|folder| toolkit::has_headers(folder)).collect();
        options.extend(headers.iter().map(|folder| format!("-I{}", folder.display())));
        let bare = toolkit::bare_headers().ok();
        options.extend(bare.iter().map(|folder| format!("-I{}", folder.path().display())));
        let ours = || standard_headers().filter(|header| bare.is_none() || !toolkit::is_bare(header.0));
        let output = if target.starts_with("sm_") { self.cubin } else { self.ptx };
        let inspected = (!source.names.is_empty()).then_some(self.ptx);
        // SAFETY: all functions come from one library, which refuses options that it does not know.
        let build = |options| unsafe { self.rtc.build(source, ours(), options, output, inspected) };
        // NVRTC has no documented way to tell which files it reads, but its front end can list them, from 11.8 to 13.
        // Where that fails the code is only not cached.
        let listing = tempfile::NamedTempFile::new().ok().map(|file| file.into_temp_path());
        let list = listing.as_ref().map(|path| format!("-Xcudafe=--list={}", path.display()));
        let is_about_listing =
            |log: String| ["-Xcudafe", "--list", "listing file"].iter().any(|mark| log.contains(mark));
        let built = match build([&options, list.as_slice()].concat()) {
            Err(error) if is_about_listing(error.to_string()) => build(options),
            built => built,
        };
        let mut compiled = built.map_err(|error| self.advise(error))?;
        compiled.headers = listing.and_then(|path| headers_in(&path, source));
        if let (Some(files), Some(bare)) = (&mut compiled.headers, &bare) {
            files.retain(|file| !file.starts_with(bare));
        }
        compiled.inputs.extend(self.include_dirs.iter().cloned());
        Ok(compiled)
    }

    /// Says what to install if a header is missing and so is a part of the toolkit.
    fn advise(&self, error: DriverError) -> DriverError {
        let is_whole = toolkit::MARKS
            .iter()
            .all(|mark| self.include_dirs.iter().any(|folder| folder.join(mark).exists()));
        if is_whole || !error.to_string().contains("open source file") {
            return error;
        }
        let advice = "not all of the toolkit's headers are beside NVRTC; install the CUDA toolkit, or from pip \
                      `cuda-toolkit[nvrtc,cudart,cccl,crt]`, in the version";
        DriverError::new(Failure::Compile, format!("{error}\nnote: {advice} {}", self.version))
    }
}

/// The files on disk that a listing enters, as in `L 1 "/a/b.h" 1`; `None` unless it goes on to the end of the source.
fn headers_in(listing: &Path, source: &Source) -> Option<Vec<PathBuf>> {
    let (mut files, mut is_whole) = (BTreeSet::new(), false);
    for line in BufReader::new(File::open(listing).ok()?).split(b'\n') {
        let line = line.ok()?;
        let Some(place) = line.trim_ascii_end().strip_prefix(b"L 1 \"") else { continue };
        is_whole |= place == b"the name of a kernel\"";
        files.extend(place.strip_suffix(b"\" 1").map(|file| String::from_utf8_lossy(file).into_owned()));
    }
    standard_headers().for_each(|(name, _)| _ = files.remove(name));
    source.headers.iter().for_each(|(name, _)| _ = files.remove(name));
    is_whole.then(|| files.into_iter().filter(|file| !file.starts_with("__nv")).map(Into::into).collect())
}

/// The `sm_90a` of `-arch=sm_90a`, or of `sm_90a` alone.
fn architecture_in(flag: &str) -> Option<&str> {
    let rest = ["-arch", "--gpu-architecture"].iter().find_map(|start| flag.strip_prefix(start));
    let name = rest.map_or(flag, |rest| rest.trim_start_matches(['=', ' ']));
    (name.starts_with("sm_") || name.starts_with("compute_")).then_some(name)
}

impl Table {
    fn architectures(&self) -> Outcome<Vec<c_int>> {
        let mut count = 0;
        // SAFETY: the pointers are to locals, and the list has the length that the library asks for.
        unsafe {
            call!(self, nvrtcGetNumSupportedArchs(&mut count))?;
            let mut known = vec![0; count.max(0) as usize];
            call!(self, nvrtcGetSupportedArchs(known.as_mut_ptr()))?;
            Ok(known)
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
    let file = nvrtc.with_file_name(match cfg!(windows) {
        true => format!("nvrtc-builtins64_{}.dll", version.replace('.', "")),
        false => format!("libnvrtc-builtins.so.{version}"),
    });
    if let Some(file) = file.to_str().filter(|_| file.is_absolute()) {
        // SAFETY: the name is that of NVRTC's companion. If it is missing, NVRTC's log will say so.
        unsafe { Search::new("NVRTC_BUILTINS", [file]).load(&Settings::default(), |_| Ok(())) };
    }
}
