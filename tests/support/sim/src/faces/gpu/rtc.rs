//! NVRTC, and hipRTC with the little of comgr that lists its targets.

use std::ffi::{CStr, CString, c_char};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};
use std::{fs, io};

use anyaccel_core::driver::{Source, standard_headers};

use super::card::warp_size;
use crate::abi::{In, Out, always, exports};
use crate::engine::{Table, Vendor};
use crate::kernel::{Built, compile};
use crate::status::{Result, Status, require};

const INVALID_INPUT: Status = Status(3);
const INVALID_PROGRAM: Status = Status(4);
const INVALID_OPTION: Status = Status(5);
const COMPILATION: Status = Status(6);
const ARCHITECTURES: [i32; 7] = [75, 80, 86, 89, 90, 100, 120];
/// What comgr, the compiler beneath hipRTC, knows.
const AMD_TARGETS: [&CStr; 4] = [
    c"amdgcn-amd-amdhsa--gfx1030",
    c"amdgcn-amd-amdhsa--gfx90a",
    c"amdgcn-amd-amdhsa--gfx942",
    c"amdgcn-amd-amdhsa--gfx1100",
];

#[derive(Default)]
struct Compilation {
    source: Source,
    log: String,
    image: Option<String>,
    symbols: Vec<CString>,
}

static COMPILATIONS: LazyLock<Mutex<Table<Compilation>>> = LazyLock::new(Mutex::default);

fn with<T>(handle: usize, body: impl FnOnce(&mut Compilation) -> Result<T>) -> Result<T> {
    body(COMPILATIONS.lock().unwrap().get(handle).map_err(|_| INVALID_PROGRAM)?)
}

fn image(handle: usize) -> Result<String> {
    with(handle, |compilation| compilation.image.clone().ok_or(INVALID_PROGRAM))
}

/// The image, and after it the note by which an AMD code object marks a kernel that runs on loading or unloading.
fn code(vendor: Vendor, handle: usize) -> Result<Vec<u8>> {
    let (mut code, source) = (image(handle)?.into_bytes(), with(handle, |it| Ok(it.source.text.clone()))?);
    code.push(0);
    for (attribute, kind) in [("((constructor))", b"init"), ("((destructor))", b"fini")] {
        if vendor == Vendor::Hip && source.contains(attribute) {
            code.extend(b"\xa5.kind\xa4".iter().chain(kind));
        }
    }
    Ok(code)
}

fn log(handle: usize) -> Result<String> {
    with(handle, |compilation| Ok(compilation.log.clone()))
}

fn texts(list: &In<In<u8>>, count: i32) -> Result<Vec<String>> {
    let texts = list.take(count.max(0) as usize).and_then(|list| list.iter().map(In::text).collect());
    texts.map_err(|_| INVALID_INPUT)
}

/// The source with the vendor's macros, and with what the options say.
fn with_options(vendor: Vendor, source: &Source, options: &[String]) -> Result<Source> {
    let mut macros = match vendor {
        Vendor::Cuda => vec!["__CUDACC__", "__CUDACC_RTC__", "__CUDA_ARCH__=900"],
        _ => vec!["__HIPCC__", "__HIPCC_RTC__", "__HIP_DEVICE_COMPILE__", "__HIP_PLATFORM_AMD__"],
    };
    require(options.iter().all(|option| option.starts_with('-')), INVALID_OPTION)?;
    macros.extend(options.iter().filter_map(|option| option.strip_prefix("-D")));
    let macros = macros.iter().map(|text| text.split_once('=').unwrap_or((text, "1")));
    let mut source = source.clone();
    source
        .text
        .insert_str(0, &macros.map(|(name, value)| format!("#define {name} {value}\n")).collect::<String>());
    // The emulator has its own standard headers, so copies of ours are left out, in memory or in a folder. The cache's
    // key then does not depend on where they were.
    source.headers.retain(|(name, text)| name.contains('.') || !is_standard(name, text));
    let folders = options.iter().filter_map(|option| option.strip_prefix("-I")).map(PathBuf::from);
    source.include_dirs =
        folders.filter(|folder| !has_only_standard_headers(folder).unwrap_or(false)).collect();
    Ok(source)
}

fn is_standard(name: &str, text: &str) -> bool {
    standard_headers().any(|ours| ours == (name, text))
}

fn has_only_standard_headers(folder: &Path) -> io::Result<bool> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        if !entry.file_type()?.is_file()
            || !is_standard(&name.to_string_lossy(), &fs::read_to_string(entry.path())?)
        {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Writes the files that were read where the options ask for them, each vendor in its own form.
fn list(vendor: Vendor, options: &[String], headers: &[PathBuf]) -> io::Result<()> {
    let files = headers.iter().map(|file| file.display().to_string());
    let (option, text) = if vendor == Vendor::Cuda {
        let files =
            ["__nv_nvrtc_builtin_header.h".into(), "anyaccel/prelude.h".into()].into_iter().chain(files);
        let lines: String = files.map(|file| format!("L 1 \"{file}\" 1\n")).collect();
        ("-Xcudafe=--list=", lines + "L 1 \"the name of a kernel\"\n")
    } else {
        let files: String = files.map(|file| format!(" \\\n  {}", file.replace(' ', "\\ "))).collect();
        ("-MF", format!("/tmp/comgr-0/output/program.cu.o: /tmp/comgr-0/input/program.cu{files}\n"))
    };
    options.iter().find_map(|given| given.strip_prefix(option)).map_or(Ok(()), |path| fs::write(path, text))
}

fn error_text(code: i32) -> *const c_char {
    let text = match Status(code) {
        Status(0) => c"success",
        INVALID_INPUT => c"invalid input",
        INVALID_PROGRAM => c"invalid program",
        INVALID_OPTION => c"invalid option",
        COMPILATION => c"compilation failed",
        _ => c"unknown error",
    };
    text.as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn nvrtcGetErrorString(code: i32) -> *const c_char {
    error_text(code)
}

#[unsafe(no_mangle)]
extern "C" fn hiprtcGetErrorString(code: i32) -> *const c_char {
    error_text(code)
}

exports! {
    vendor => |_, body| always(body);

    fn nvrtcVersion | hiprtcVersion(major: Out<i32>, minor: Out<i32>) {
        major.set(if vendor == Vendor::Cuda { 13 } else { 9 }).and(minor.set(0))
    }
    fn nvrtcCreateProgram | hiprtcCreateProgram(
        out: Out<usize>, text: In<u8>, name: In<u8>, count: i32, headers: In<In<u8>>, names: In<In<u8>>,
    ) {
        let (mut source, name) = (Source::default(), name.text().unwrap_or_else(|_| "default_program".into()));
        source.text = format!("#line 1 {name:?}\n{}", text.text().map_err(|_| INVALID_INPUT)?);
        source.headers = texts(&names, count)?.into_iter().zip(texts(&headers, count)?).collect();
        out.set(COMPILATIONS.lock().unwrap().insert(Compilation { source, ..Compilation::default() }))
    }
    fn nvrtcDestroyProgram | hiprtcDestroyProgram(handle: Out<usize>) {
        COMPILATIONS.lock().unwrap().remove(handle.get()?).map_err(|_| INVALID_PROGRAM)?;
        handle.set(0)
    }
    fn nvrtcCompileProgram | hiprtcCompileProgram(handle: usize, count: i32, options: In<In<u8>>) {
        with(handle, |compilation| {
            let options = texts(&options, count)?;
            match compile(&with_options(vendor, &compilation.source, &options)?, warp_size(vendor)) {
                Ok(Built { image, symbols, headers }) => {
                    // On a full disk the list is cut short.
                    let _ = list(vendor, &options, &headers);
                    compilation.symbols = symbols.into_iter().flat_map(CString::new).collect();
                    compilation.image = Some(image);
                }
                Err(log) => compilation.log = log,
            }
            require(compilation.image.is_some(), COMPILATION)
        })
    }
    fn nvrtcAddNameExpression | hiprtcAddNameExpression(handle: usize, name: In<u8>) {
        let name = name.text().map_err(|_| INVALID_INPUT)?;
        with(handle, |compilation| {
            compilation.source.names.push(name);
            Ok(())
        })
    }
    fn nvrtcGetLoweredName | hiprtcGetLoweredName(handle: usize, name: In<u8>, out: Out<*const c_char>) {
        let name = name.text().map_err(|_| INVALID_INPUT)?;
        with(handle, |compilation| {
            let index = compilation.source.names.iter().position(|known| *known == name);
            out.set(index.and_then(|index| compilation.symbols.get(index)).ok_or(INVALID_INPUT)?.as_ptr())
        })
    }
    fn nvrtcGetProgramLogSize | hiprtcGetProgramLogSize(handle: usize, out: Out<usize>) {
        out.set(log(handle)?.len() + 1)
    }
    fn nvrtcGetProgramLog | hiprtcGetProgramLog(handle: usize, out: Out<u8>) {
        out.set_text(&log(handle)?, usize::MAX)
    }
    fn nvrtcGetCUBINSize | hiprtcGetCodeSize(handle: usize, out: Out<usize>) {
        out.set(code(vendor, handle)?.len())
    }
    fn nvrtcGetCUBIN | hiprtcGetCode(handle: usize, out: Out<u8>) {
        code(vendor, handle)?.into_iter().enumerate().try_for_each(|(index, byte)| out.element(index).set(byte))
    }
}

exports! {
    always;

    fn amd_comgr_get_isa_count(out: Out<usize>) {
        out.set(AMD_TARGETS.len())
    }
    fn amd_comgr_get_isa_name(index: usize, out: Out<*const c_char>) {
        out.set(AMD_TARGETS.get(index).ok_or(Status::INVALID_VALUE)?.as_ptr())
    }
    fn nvrtcGetPTXSize(handle: usize, out: Out<usize>) {
        out.set(image(handle)?.len() + 1)
    }
    fn nvrtcGetPTX(handle: usize, out: Out<u8>) {
        out.set_text(&image(handle)?, usize::MAX)
    }
    fn nvrtcGetNumSupportedArchs(out: Out<i32>) {
        out.set(ARCHITECTURES.len() as i32)
    }
    fn nvrtcGetSupportedArchs(out: Out<[i32; ARCHITECTURES.len()]>) {
        out.set(ARCHITECTURES)
    }
}
