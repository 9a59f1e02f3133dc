//! Turns GPU source into a shared object with the machine's C++ compiler.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Component, Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io};

use anyaccel_core::driver::{
    CONSTANTS_APART, Compiled, Compiler, DriverError, DriverResult, Failure, MOST_OUTPUT, PRELUDE, Source,
    compile_error, dependencies, has_variables, portable_headers,
};
use tempfile::TempDir;

use crate::module::Image;
use crate::parts::{self, Part};
use crate::translate::{entry, translate};
use crate::{SHARED_BYTES, faults, fiber, sanitize, split, static_shared};

/// Its own headers. The OpenCL backend borrows those for maths.
pub const HEADERS: [(&str, &str); 7] = [
    ("anyaccel/cpu.h", include_str!("include/cpu.h")),
    ("anyaccel/cpu_atomics.h", include_str!("include/cpu_atomics.h")),
    ("anyaccel/cpu_elementary.h", include_str!("include/cpu_elementary.h")),
    ("anyaccel/cpu_entry.h", include_str!("include/cpu_entry.h")),
    ("anyaccel/cpu_maths.h", include_str!("include/cpu_maths.h")),
    ("anyaccel/cpu_special.h", include_str!("include/cpu_special.h")),
    ("anyaccel/cpu_split.h", include_str!("include/cpu_split.h")),
];
/// A program adds none: a flag can make a compiler run other code.
const FLAGS: [&str; 13] = [
    "-std=c++17",
    "-O3",
    "-w",
    "-fPIC",
    "-fvisibility=hidden",
    "-fsigned-char",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-threadsafe-statics",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-fno-stack-protector",
];
/// The sections show which shared variables each kernel reaches.
const ELF: &[&str] = if cfg!(target_os = "linux") {
    &["-fstack-clash-protection", "-ffunction-sections", "-fdata-sections"]
} else {
    &[]
};
const LINK: &[&str] = if cfg!(target_os = "linux") {
    &["-shared", "-Wl,-z,defs", "-Wl,-Bsymbolic", "-Wl,--as-needed"]
} else {
    &["-shared"]
};
const NATIVE: &str = if cfg!(target_arch = "x86_64") { "-march=native" } else { "-mcpu=native" };
/// The translation's own source, since a change to it changes what is compiled.
const TRANSLATION: &str =
    concat!(include_str!("translate.rs"), include_str!("parts.rs"), include_str!("faults.rs"));

/// GCC or Clang, set up for one size of warp.
pub struct HostCompiler {
    /// The program, and the arguments that come before ours.
    command: Vec<OsString>,
    lanes: u32,
    /// The macros that it defines, which tell its version and the processor's features.
    macros: String,
}

/// A compiled part of a program, which has not been linked.
struct Unit {
    /// Where it is, as `unit.o`.
    folder: PathBuf,
    object: Vec<u8>,
    /// The symbols of the whole program's plain kernels.
    found: Vec<String>,
}

impl HostCompiler {
    /// Takes `chosen`, or else `$CXX`, or else the first of `c++`, `g++` and `clang++` that works.
    pub fn find(chosen: Option<&Path>, lanes: u32) -> DriverResult<Self> {
        if !fiber::IS_SUPPORTED {
            let what =
                "kernel source on this system; use Linux, macOS or WSL, or give the kernel a Rust body";
            return Err(DriverError::new(Failure::Unsupported, what));
        }
        let from_variable = env::var_os("CXX").filter(|value| !value.to_string_lossy().trim().is_empty());
        let (commands, place) = match (chosen, from_variable) {
            (Some(path), _) => (vec![path.into()], "ANYACCEL_CPU_COMPILER="),
            (None, Some(value)) => (vec![value], "CXX="),
            (None, None) => (["c++", "g++", "clang++"].map(OsString::from).into(), ""),
        };
        let mut causes = Vec::new();
        for command in commands {
            match Self::probe(words(&command), lanes) {
                Ok(compiler) => return Ok(compiler),
                Err(cause) => causes.push(format!("{place}{command:?} does not work: {cause}")),
            }
        }
        let advice = "install g++ or clang (`apt install g++`, `xcode-select --install`), or set ANYACCEL_CPU_COMPILER";
        let what = format!("kernel source without a C++ compiler ({}); {advice}", causes.join("; "));
        Err(DriverError::new(Failure::Unsupported, what))
    }

    fn probe(command: Vec<OsString>, lanes: u32) -> io::Result<Self> {
        let with = |command| {
            let compiler = Self { command, lanes, macros: String::new() };
            let mut ask = Command::new(&compiler.command[0]);
            let output = compiler.set_up(&mut ask).args(["-x", "c++", "-dM", "-E", "-"]).output()?;
            let macros = String::from_utf8_lossy(&output.stdout).into_owned();
            if !macros.contains("__cplusplus") {
                return Err(io::Error::other(
                    format!("it is no C++ compiler. {}", compile_error(&output.stderr)).trim(),
                ));
            }
            Ok(Self { macros, ..compiler })
        };
        with([&command[..], &[NATIVE.into()]].concat()).or_else(|_| with(command))
    }

    fn set_up<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.args(&self.command[1..]).args(FLAGS).args(ELF).env("LC_ALL", "C").stdin(Stdio::null());
        // These would bring in folders that the cache knows nothing of.
        command.env_remove("CPATH").env_remove("CPLUS_INCLUDE_PATH")
    }

    /// Runs the compiler in `folder`, and gives the `product` that it has made there. The system stops it once a file
    /// is too long, and its messages go to a file too. Source that it refuses is an error of the kind `InvalidData`.
    fn run(&self, folder: &Path, arguments: &[impl AsRef<OsStr>], product: &str) -> io::Result<Vec<u8>> {
        self.run_and_read(folder, arguments, product, None)
    }

    /// The same, where `reader` gets each line of its standard output, which then has no limit.
    fn run_and_read(
        &self,
        folder: &Path,
        arguments: &[impl AsRef<OsStr>],
        product: &str,
        reader: Option<&mut dyn FnMut(&str)>,
    ) -> io::Result<Vec<u8>> {
        let limit = format!("ulimit -c 0; ulimit -f {} 2>/dev/null; exec \"$@\"", MOST_OUTPUT / 512);
        let mut command = Command::new("/bin/sh");
        command.args(["-c", &limit, "sh"]).arg(&self.command[0]).current_dir(folder).env("TMPDIR", folder);
        let messages = File::create(folder.join("log"))?;
        let output = if reader.is_some() { Stdio::piped() } else { messages.try_clone()?.into() };
        command.stdout(output).stderr(messages);
        let mut child = self.set_up(&mut command).args(arguments).args(["-o", product]).spawn()?;
        let mut reading = Ok(());
        if let Some((reader, output)) = reader.zip(child.stdout.take()) {
            let mut lines = BufReader::new(output).split(b'\n');
            reading = lines.try_for_each(|line| line.map(|line| reader(&String::from_utf8_lossy(&line))));
        }
        let status = child.wait()?;
        reading?;
        if status.success() {
            return fs::read(folder.join(product));
        }
        let mut log = Vec::new();
        File::open(folder.join("log"))?.take(1 << 20).read_to_end(&mut log)?;
        let is_too_long = status.to_string().contains("SIGXFSZ")
            || ["size limit exceeded", "File too large"]
                .iter()
                .any(|mark| String::from_utf8_lossy(&log).contains(mark));
        if is_too_long {
            let note = format!("the compiler's output is past the limit of {} MiB\n", MOST_OUTPUT >> 20);
            log.splice(..0, note.into_bytes());
        } else if log.is_empty() {
            return Err(io::Error::other(format!("it ended with {status}")));
        }
        Err(io::Error::new(io::ErrorKind::InvalidData, compile_error(&log)))
    }

    /// GCC compiles the unit again, with a remedy, for each of its [`faults`] that its reports show.
    fn compile_unit(&self, folder: &Path, flags: &[String]) -> io::Result<Vec<u8>> {
        if self.macros.contains("__clang__") {
            return self.run(folder, flags, "unit.o");
        }
        let version =
            self.macros.lines().find_map(|line| line.strip_prefix("#define __GNUC__ ")?.parse().ok());
        let parse = |more: &[&str], reader: &mut dyn FnMut(&str)| {
            let flags: Vec<&str> = flags.iter().map(String::as_str).chain(more.iter().copied()).collect();
            // This makes no object, and compiling gives any error again.
            let _ = self.run_and_read(folder, &flags, "unit.o", Some(reader));
        };
        let mut flags = [flags, &faults::REPORTS.map(String::from)].concat();
        flags.extend(faults::remedy_for_parser(parse, version).map(String::from));
        loop {
            // The reports can have tens of megabytes for one kernel.
            let mut remedies = BTreeSet::new();
            let mut reader = |line: &str| remedies.extend(faults::remedy(line, version).map(String::from));
            let object = self.run_and_read(folder, &flags, "unit.o", Some(&mut reader));
            remedies.retain(|remedy| !flags.contains(remedy));
            if remedies.is_empty() {
                return object;
            }
            flags.extend(remedies);
        }
    }

    /// The source with `prefix` before it, preprocessed.
    fn preprocess(&self, folder: &Path, source: &Source, prefix: &str) -> io::Result<String> {
        // Names may use the program's macros, so their entries are preprocessed with it.
        let entries: String =
            source.names.iter().enumerate().map(|(number, name)| entry(number, name, None)).collect();
        let text = format!("{PRELUDE}{prefix}{}\n#line 1 \"the name of a kernel\"\n{entries}", source.text);
        fs::write(folder.join("source.cpp"), text)?;
        // Left to itself, GCC goes on through headers that include each other.
        let preprocess = ["source.cpp", "-E", "-Wfatal-errors", "-MD", "-MFunit.d", "-nostdinc", "-Iinclude"];
        let mut preprocess = preprocess.map(OsString::from).to_vec();
        preprocess.push("-DANYACCEL_CPU=1".into());
        preprocess.push(format!("-DANYACCEL_WARP_SIZE={}", self.lanes).into());
        preprocess.push(format!("-DANYACCEL_SHARED_BYTES={SHARED_BYTES}").into());
        preprocess.extend(source.sanitize.then(|| "-DANYACCEL_SANITIZE=1".into()));
        preprocess.extend(source.include_dirs.iter().flat_map(|include| ["-I".into(), include.into()]));
        Ok(String::from_utf8_lossy(&self.run(folder, &preprocess, "source.ii")?).into_owned())
    }

    /// Compiles a part of preprocessed `text`.
    fn object(&self, folder: &Path, source: &Source, text: &str, part: Part) -> io::Result<Unit> {
        let (unit, found) = translate(text, source.names.len(), part);
        fs::write(folder.join("unit.ii"), unit)?;
        let lines = if source.line_info { "-g1" } else { "-g0" };
        let object = self.compile_unit(folder, &sanitize::compile_flags(source, folder, lines)?)?;
        Ok(Unit { folder: folder.into(), object, found })
    }

    /// Whether the program has variables, or may have.
    fn has_variables(&self, folder: &Path, source: &Source) -> bool {
        // This object is never run, so it needs no remedy for a fault.
        let plain = self.preprocess(folder, source, CONSTANTS_APART).and_then(|text| {
            fs::write(folder.join("unit.ii"), translate(&text, source.names.len(), Part::WHOLE).0)?;
            self.run(folder, &sanitize::compile_flags(source, folder, "-O0")?, "unit.o")
        });
        plain.ok().and_then(|object| has_variables(&object)).unwrap_or(true)
    }

    fn build(&self, source: &Source) -> io::Result<Compiled> {
        let scratch = scratch()?;
        let folder = scratch.path();
        write_headers(folder, source, &HEADERS)?;
        let text = self.preprocess(folder, source, "")?;
        let mut compiled = Compiled::default();
        compiled.headers = headers_on_disk(folder);

        let is_gcc = !self.macros.contains("__clang__");
        let split = |part| if source.sanitize { None } else { split::split(&text, is_gcc, part) };
        let compile = |folder: &Path, part, faster: Option<String>| {
            let object = |text| self.object(folder, source, text, part);
            // If the split source is refused, the source as it was written either works or gives the right messages.
            match faster.as_deref().map(object) {
                Some(Ok(unit)) => Ok(unit),
                _ => object(&text),
            }
        };
        let faster = split(Part::WHOLE);
        let count = parts::count(faster.as_ref().map_or(0, |faster| faster.len().saturating_sub(text.len())));
        // Each part would have its own copy of a variable, and of a kernel that was asked for by name.
        let units = if count > 1 && source.names.is_empty() && !self.has_variables(folder, source) {
            parts::build_all(count, |part| {
                let folder = folder.join(part.number.to_string());
                fs::create_dir(&folder)?;
                compile(&folder, part, split(part))
            })?
        } else {
            vec![compile(folder, Part::WHOLE, faster)?]
        };

        let objects: Vec<&[u8]> = units.iter().map(|unit| &unit.object[..]).collect();
        let found = &units[0].found;
        static_shared::check(&objects, &[&source.names[..], found].concat())
            .map_err(|log| io::Error::new(io::ErrorKind::InvalidData, log))?;
        let (strip, mut libraries) = ((!source.line_info).then_some("-s"), Vec::new());
        for Unit { folder, .. } in &units {
            let hooks = sanitize::link_flags(source, folder)?;
            libraries.push(self.run(
                folder,
                &[&["unit.o"], strip.as_slice(), hooks, LINK].concat(),
                "unit.so",
            )?);
        }

        compiled.symbols = (0..source.names.len()).map(|number| format!("anyaccel_entry_{number}")).collect();
        compiled.has_variables = !source.names.is_empty() && self.has_variables(folder, source);
        compiled.kernels = [&compiled.symbols[..], found].concat();
        let image: Image<'_> =
            (self.lanes, compiled.kernels.clone(), libraries.iter().map(Vec::as_slice).collect());
        compiled.image = postcard::to_stdvec(&image).map_err(io::Error::other)?;
        Ok(compiled)
    }
}

impl Compiler for HostCompiler {
    fn identity(&self) -> String {
        let texts: String = HEADERS
            .iter()
            .map(|header| header.1)
            .chain([TRANSLATION, sanitize::HOOKS])
            .chain(split::SOURCE)
            .collect();
        format!("{:?} {FLAGS:?} {LINK:?} {} {}{texts}", self.command, self.lanes, self.macros)
    }

    fn compile(&self, source: &Source) -> DriverResult<Compiled> {
        self.build(source).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => DriverError::new(Failure::Compile, error.to_string()),
            _ => DriverError::new(Failure::Call, format!("cannot run the C++ compiler: {error}")),
        })
    }
}

/// Writes the source's headers, the portable ones and `more` into `include` within `folder`.
pub fn write_headers(folder: &Path, source: &Source, more: &[(&str, &str)]) -> io::Result<()> {
    let theirs = source.headers.iter().map(|(name, text)| (name.as_str(), text.as_str()));
    let portable = portable_headers().map(|(name, text)| (name as &str, text as &str));
    for (name, text) in theirs.chain(portable).chain(more.iter().copied()) {
        if !is_within(Path::new(name)) {
            return Err(io::Error::other(format!("{name:?} is not a plain relative path")));
        }
        let path = folder.join("include").join(name);
        fs::create_dir_all(path.parent().unwrap_or(&path))?;
        fs::write(path, text)?;
    }
    Ok(())
}

/// The files from outside `folder` that a compiler has listed in `unit.d` there.
pub fn headers_on_disk(folder: &Path) -> Option<Vec<PathBuf>> {
    let files = dependencies(&fs::read_to_string(folder.join("unit.d")).ok()?)?;
    Some(files.into_iter().filter(|file| !is_within(file)).collect())
}

fn is_within(path: &Path) -> bool {
    path.components().all(|part| matches!(part, Component::Normal(_)))
}

/// A temporary folder that only this user can enter.
pub fn scratch() -> io::Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    let folder = builder.prefix("anyaccel-").tempdir();
    folder.map_err(|cause| io::Error::other(format!("cannot make a temporary folder: {cause}; set TMPDIR")))
}

/// A path, or a command such as `ccache g++`.
fn words(value: &OsString) -> Vec<OsString> {
    let mut words: Vec<OsString> = match value.to_str() {
        Some(text) if !Path::new(text).exists() && !text.trim().is_empty() => {
            text.split_whitespace().map(Into::into).collect()
        }
        _ => vec![value.clone()],
    };
    // The compiler runs in another folder.
    if words[0].as_encoded_bytes().contains(&b'/') {
        words[0] = std::path::absolute(&words[0]).map_or(words[0].clone(), Into::into);
    }
    words
}
