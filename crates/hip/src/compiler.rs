//! hipRTC.

use std::ffi::c_char;
use std::path::{Component, Path, PathBuf};
use std::ptr::null;
use std::sync::{Mutex, PoisonError};

use anyaccel_core::driver::{
    CONSTANTS_APART, Compiled, DriverError, DriverResult, Failure, Library, LibraryReport, Search, Source,
    dependencies, portable_headers,
};
use anyaccel_core::{Settings, function_table};
use anyaccel_gpu::{Compile, Outcome, Output, Rtc, Status, Toolchain, call, static_text};

use crate::library::Api;
use crate::listing::architecture;
use crate::search::search;

/// As CUDA's fast maths, which unlike Clang's keeps infinities and NaNs. `-fapprox-func` would also approximate
/// `__fdiv_rn` and the quotients of doubles.
const FAST_MATH: [&str; 2] = ["-fgpu-flush-denormals-to-zero", "-fno-hip-fp32-correctly-rounded-divide-sqrt"];
/// ROCm 5.2 optimizes when it links, whatever the flags, but keeps a variable that has an annotation.
const KEEP_VARIABLES: &str =
    r#"#pragma clang attribute push(__attribute__((annotate("kept"))), apply_to = variable(is_global))"#;
/// As on NVIDIA and the CPU, a function then needs no `__device__`. Inline PTX is an error only where it is used.
const DEVICE_BY_DEFAULT: &str = "#pragma clang force_cuda_host_device begin\n";
/// Where the user's part of the source starts.
const START: &str = "#line 1 \"the defines\"";
/// The variables through which hipRTC and comgr take further options.
const VARIABLES: [&str; 3] =
    ["HIPRTC_COMPILE_OPTIONS_APPEND", "HIPRTC_LINK_OPTIONS_APPEND", "AMD_COMGR_DRIVER_OPTIONS_APPEND"];

function_table! {
    /// The compiler beneath hipRTC, which alone can tell the architectures that it knows.
    struct Comgr {
        required {
            fn amd_comgr_get_isa_count(*mut usize) -> Status;
            fn amd_comgr_get_isa_name(usize, *mut *const c_char) -> Status;
        }
    }
}

/// What to compile for.
pub(crate) struct Target {
    pub settings: Settings,
    pub api: Api,
    /// The file that the runtime was loaded from.
    pub runtime: String,
    /// Such as `gfx942:xnack-`.
    pub name: String,
}

impl Toolchain for Target {
    fn identity(&self) -> String {
        let files = searches(&self.api, &self.runtime).map(|search| search.fingerprint(&self.settings));
        format!("hipRTC {:?} {} {files:?} {:?}", self.api.version, self.name, VARIABLES.map(std::env::var_os))
    }

    fn load(&self) -> Result<Box<Compile>, String> {
        let (hiprtc, report) = Hiprtc::load(&self.settings, &self.api, &self.runtime);
        let hiprtc = hiprtc.ok_or_else(|| format!("kernel source without hipRTC: {}", report.failure()))?;
        let target = self.name.clone();
        Ok(Box::new(move |source| hiprtc.compile(source, &target)))
    }
}

pub(crate) struct Hiprtc {
    rtc: Rtc,
    output: Output,
    version: String,
    architectures: Vec<String>,
}

/// For the hipRTC and the comgr that go with the runtime, which was loaded from `runtime`.
fn searches(api: &Api, runtime: &str) -> [Search; 2] {
    let own = api.version.map(|(major, minor)| {
        if cfg!(windows) {
            format!("hiprtc{major:02}{minor:02}.dll")
        } else {
            format!("libhiprtc.so.{major}")
        }
    });
    // Up to ROCm 5.2 the compiler is inside the runtime.
    let inside = (api.version < Some((5, 3))).then(|| runtime.into());
    let files: Vec<_> = own.into_iter().chain(["libhiprtc.so".into()]).chain(inside).collect();
    [search("HIPRTC", &files), search("COMGR", &comgr_files(api))]
}

impl Hiprtc {
    /// Finds the compiler that goes with the runtime, which was loaded from `runtime`.
    pub fn load(settings: &Settings, api: &Api, runtime: &str) -> (Option<Self>, LibraryReport) {
        let [search, comgr] = searches(api, runtime);
        // SAFETY: the names are hipRTC's and comgr's.
        let (hiprtc, mut report) =
            unsafe { search.load(settings, |library| Self::accept(library, &comgr, settings)) };
        report.version = hiprtc.as_ref().map(|hiprtc| hiprtc.version.clone());
        (hiprtc, report)
    }

    /// # Safety
    /// The library is hipRTC, and `comgr` finds comgr.
    unsafe fn accept(library: &Library, comgr: &Search, settings: &Settings) -> Result<Self, String> {
        // SAFETY: passed on to the caller.
        unsafe {
            let (rtc, [major, minor]) = Rtc::load(library, "hiprtc")?;
            let output = Output::load(library, "hiprtc", ["GetCodeSize", "GetCode"])?;
            // ROCm 7 links comgr. Earlier ones open it by name, and so get the one that is loaded here.
            let comgr = Comgr::load(library).or_else(|_| {
                let (comgr, report) = comgr.load(settings, |library| Comgr::load(library));
                comgr.ok_or_else(|| format!("needs comgr: {}", report.failure()))
            })?;
            let architectures = comgr.architectures().map_err(|failed| failed.refusal())?;
            Ok(Self { rtc, output, version: format!("{major}.{minor}"), architectures })
        }
    }

    pub fn knows(&self, architecture: &str) -> bool {
        self.architectures.iter().any(|known| known == architecture)
    }

    /// Compiles for a target such as `gfx942:xnack-`.
    pub fn compile(&self, source: &Source, target: &str) -> DriverResult<Compiled> {
        // ROCm 5.2's crashes when two threads compile at once.
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let mut lenient = source.clone();
        lenient.text = source.text.replacen(START, &format!("{DEVICE_BY_DEFAULT}{START}"), 1);
        match self.build(&lenient, target) {
            // Under that pragma Clang cannot explicitly instantiate or specialize a kernel.
            Err(error) if error.to_string().contains("attributes are not compatible") => {
                self.build(source, target)
            }
            built => built,
        }
    }

    fn build(&self, source: &Source, target: &str) -> DriverResult<Compiled> {
        // hipRTC ends the process when it is given an architecture that it does not know.
        let is_feature = |feature| ["xnack+", "xnack-", "sramecc+", "sramecc-"].contains(&feature);
        if !self.knows(architecture(target)) || !target.split(':').skip(1).all(is_feature) {
            let what = format!("kernel source for {target:?} with this hipRTC; install a newer ROCm");
            return Err(DriverError::new(Failure::Unsupported, what));
        }
        if let Some(flag) = source.flags.iter().find(|flag| !is_harmless(flag)) {
            let log = format!(
                "hipRTC takes -D, -U, -O, -W, -g, -std=, and -f and -m options for code generation, not {flag:?}"
            );
            return Err(DriverError::new(Failure::Compile, log));
        }
        let mut options = vec![format!("--offload-arch={target}")];
        // hipRTC brings all the headers that it needs, and the host's would only clash with them.
        options.push("-nostdinc".into());
        options.extend(FAST_MATH.iter().filter(|_| source.fast_math).map(|&option| option.into()));
        options.extend(source.line_info.then(|| "-gline-tables-only".into()));
        options.extend(source.flags.iter().cloned());
        // SAFETY: all functions come from one library, which knows the target, and the flags are harmless.
        let build = |source, more: &[String], inspected| unsafe {
            self.rtc.build(source, portable_headers(), [&options, more].concat(), self.output, inspected)
        };
        let rule = tempfile::NamedTempFile::new().ok().map(|file| file.into_temp_path());
        let list = rule.iter().flat_map(|path| ["-MD".into(), format!("-MF{}", path.display())]);
        let mut compiled = build(source, &list.collect::<Vec<_>>(), None)?;
        refuse_implicit_kernels(&compiled.image)?;
        compiled.headers = rule.and_then(|path| headers_in(&path));
        let mut plain = source.clone();
        plain.text =
            format!("{CONSTANTS_APART}{KEEP_VARIABLES}\n{}\n#pragma clang attribute pop\n", source.text);
        compiled.has_variables = !source.names.is_empty()
            && build(&plain, &["-O0".into()], Some(self.output)).ok().is_none_or(|plain| plain.has_variables);
        Ok(compiled)
    }
}

/// The files that Clang has read, apart from those that comgr wrote for it. The first is one of those.
fn headers_in(rule: &Path) -> Option<Vec<PathBuf>> {
    let mut files = dependencies(&std::fs::read_to_string(rule).ok()?)?;
    let is_comgrs = |folder: &&Path| {
        folder.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"comgr-"))
    };
    let folder = files.first()?.ancestors().find(is_comgrs)?.to_owned();
    let leads_out = |rest: &Path| rest.components().any(|part| part == Component::ParentDir);
    files.retain(|file| file.strip_prefix(&folder).ok().is_none_or(leads_out));
    Some(files)
}

/// hipRTC is Clang within this process, where other flags could load a plug-in, read other files or end the process.
fn is_harmless(flag: &str) -> bool {
    let starts = |starts: &[&str]| starts.iter().any(|start| flag.starts_with(start));
    let is_switch = starts(&["-f", "-m", "-W"])
        && !flag.contains(['=', ','])
        && !starts(&["-mllvm", "-fplugin", "-fsyntax"]);
    !flag.contains(char::is_whitespace)
        && flag.len() > 1
        && (is_switch || starts(&["-D", "-U", "-O", "-g", "-std=", "-ffp-contract="]))
}

/// The runtime launches a code object's constructors when it loads it, and its destructors when it lets it go.
/// Only an unsafe launch may run device code.
fn refuse_implicit_kernels(image: &[u8]) -> DriverResult {
    // As the kernels' metadata has them, in MessagePack.
    for (mark, what) in [(b"\xa5.kind\xa4init", "constructor"), (b"\xa5.kind\xa4fini", "destructor")] {
        if image.windows(mark.len()).any(|bytes| bytes == mark) {
            let message =
                format!("the source has a global {what}, which would run without a launch; make it a kernel");
            return Err(DriverError::new(Failure::Compile, message));
        }
    }
    Ok(())
}

impl Comgr {
    fn architectures(&self) -> Outcome<Vec<String>> {
        let mut count = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, amd_comgr_get_isa_count(&mut count)) }?;
        let architecture = |index| {
            let mut name = null();
            // SAFETY: the index is in range, and comgr stores a static string.
            let name =
                unsafe { call!(self, amd_comgr_get_isa_name(index, &mut name)).map(|()| static_text(name)) }?;
            // As in "amdgcn-amd-amdhsa--gfx942".
            Ok(name.unwrap_or_default().rsplit("--").next().unwrap_or_default().to_owned())
        };
        (0..count).map(architecture).collect()
    }
}

/// comgr 3 came with ROCm 6.4.
fn comgr_files(api: &Api) -> Vec<String> {
    let majors = if api.version.is_some_and(|version| version < (6, 4)) { [2, 3] } else { [3, 2] };
    if !cfg!(windows) {
        return majors.map(|major| format!("libamd_comgr.so.{major}")).into();
    }
    let own = api.version.map(|(major, minor)| format!("amd_comgr{major:02}{minor:02}.dll"));
    own.into_iter()
        .chain(majors.map(|major| format!("amd_comgr_{major}.dll")))
        .chain(["amd_comgr.dll".into()])
        .collect()
}

#[cfg(test)]
mod tests {
    use std::{env, fs};

    use super::*;

    fn source(text: &str) -> Source {
        let mut source = Source::default();
        source.text = text.into();
        source
    }

    fn real() -> Hiprtc {
        let settings = Settings::from_env().unwrap();
        let (api, runtime) = Api::load(&settings);
        let api = api.unwrap_or_else(|| panic!("{}", runtime.failure()));
        let (hiprtc, report) = Hiprtc::load(&settings, &api, &runtime.loaded.unwrap());
        hiprtc.unwrap_or_else(|| panic!("{}", report.failure()))
    }

    #[test]
    #[ignore = "needs ROCm before 6.4"]
    fn an_unknown_architecture_is_an_error_and_the_process_lives() {
        let error = real().compile(&source(""), "gfx950").unwrap_err();
        assert_eq!(error.failure(), Failure::Unsupported, "{error}");
    }

    #[test]
    #[ignore = "needs ROCm 6 or later, and a source file in KERNEL_SOURCE"]
    fn hiprtc_compiles_for_instinct_cards() {
        let (hiprtc, text) = (real(), fs::read_to_string(env::var("KERNEL_SOURCE").unwrap()).unwrap());
        for target in ["gfx90a", "gfx942:sramecc+:xnack-"] {
            let image = hiprtc.compile(&source(&text), target).unwrap_or_else(|log| panic!("{log}")).image;
            let wanted = architecture(target).as_bytes();
            assert!(
                image.starts_with(b"\x7fELF") && image.windows(wanted.len()).any(|bytes| bytes == wanted)
            );
        }
        let error = hiprtc.compile(&source("__global__ void f() { nonsense(); }"), "gfx90a").unwrap_err();
        assert!(error.failure() == Failure::Compile && error.to_string().contains("nonsense"), "{error}");
        for kind in ["constructor", "destructor"] {
            let text = format!("__device__ int n; __attribute__(({kind})) __device__ void f() {{ n += 1; }}");
            let error = hiprtc.compile(&source(&text), "gfx90a").unwrap_err();
            assert!(error.to_string().contains(&format!("has a global {kind}")), "{error}");
        }
    }
}
