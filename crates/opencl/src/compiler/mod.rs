//! CUDA C++ to SPIR-V, through a clang on `PATH`.
//!
//! Clang compiles the source to LLVM IR, `ir` edits that, clang optimizes it, `lower` edits it again, clang writes
//! SPIR-V, and [`spirv::finish`](crate::spirv::finish) adds what OpenCL has no words for.

mod ir;
mod lower;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{fs, io};

use anyaccel_core::Settings;
use anyaccel_core::driver::{
    Compiled, Compiler, DriverError, DriverResult, Failure, MOST_OUTPUT, PRELUDE, Source, compile_error,
};
pub(crate) use ir::DYNAMIC_SHARED;

/// The SPIR-V backend of 22 fails on some of our headers, and writes invalid code for others.
const OLDEST: u32 = 23;
/// Distributions put the version in the name. Those up to this one are looked for.
const NEWEST_NAME: u32 = 30;

const HEADERS: [(&str, &str); 4] = [
    ("anyaccel/cpu_elementary.h", include_str!("include/opencl_elementary.h")),
    ("anyaccel/opencl.h", include_str!("include/opencl.h")),
    ("anyaccel/opencl_atomics.h", include_str!("include/opencl_atomics.h")),
    ("anyaccel/opencl_warps.h", include_str!("include/opencl_warps.h")),
];
const FRONT_END: &str = "-x hip --offload=spirv64 --offload-device-only --no-default-config -nogpuinc -nogpulib \
    -nostdinc -Iinclude -DANYACCEL_OPENCL=1 -std=c++17 -w -fdeclspec -fno-exceptions -fno-rtti -fno-strict-aliasing \
    -fno-threadsafe-statics -fno-math-errno -ffp-contract=on -fno-discard-value-names -fno-color-diagnostics -O2 \
    -Xclang -disable-llvm-passes -Xclang -disable-lifetime-markers -MD -MF unit.d -S -emit-llvm source.cu";
/// A closed form for a loop's result would need an integer of 65 bits, and the pass that is left out makes one of 128 from
/// a long multiplication.
const OPTIMIZER: &str = "-cc1 -triple spirv64v1.3 -O2 -mllvm -replexitval=never \
    -mllvm -opt-disable=aggressive-instcombine -mllvm -opt-bisect-verbose=false -w -emit-llvm -x ir edited.ll";
/// CodeGenPrepare would bring back intrinsics that `lower` has expanded.
const BACK_END: &str =
    "-cc1 -triple spirv64v1.3 -O2 -disable-llvm-passes -mllvm -disable-cgp -w -emit-obj -x ir lowered.ll";
/// A change to these changes what is compiled.
const PASSES: [&str; 10] = [
    include_str!("ir.rs"),
    include_str!("lower/instruction.rs"),
    include_str!("lower/intrinsics.rs"),
    include_str!("lower/mod.rs"),
    include_str!("lower/widths.rs"),
    include_str!("../spirv/divergence.rs"),
    include_str!("../spirv/editor.rs"),
    include_str!("../spirv/finish.rs"),
    include_str!("../spirv/prune.rs"),
    include_str!("../spirv/rounds.rs"),
];

/// A clang that is recent enough.
#[derive(Clone)]
pub(crate) struct Clang {
    pub(crate) program: PathBuf,
    /// The first line of its `--version`.
    pub(crate) version: String,
}

impl Clang {
    pub(crate) fn find(settings: &Settings) -> DriverResult<Self> {
        let programs: Vec<PathBuf> = match &settings.opencl_compiler {
            // It runs in another folder.
            Some(path) if path.components().count() > 1 => {
                vec![std::path::absolute(path).unwrap_or(path.clone())]
            }
            Some(name) => vec![name.clone()],
            None => {
                let versioned = (OLDEST..=NEWEST_NAME).rev().map(|version| format!("clang-{version}").into());
                versioned.chain(["clang".into()]).collect()
            }
        };
        let mut cause = String::new();
        for program in programs {
            match Self::version_of(&program) {
                Ok(version) => return Ok(Self { program, version }),
                Err(error) => cause = format!("{program:?} {error}"),
            }
        }
        let advice =
            format!("install clang-{OLDEST} with apt or from conda-forge, or set ANYACCEL_OPENCL_COMPILER");
        let what = format!("kernel source without clang {OLDEST} or later ({cause}); {advice}");
        Err(DriverError::new(Failure::Unsupported, what))
    }

    fn version_of(program: &Path) -> Result<String, String> {
        let output = Command::new(program).arg("--version").stdin(Stdio::null()).output();
        let output = output.map_err(|cause| format!("does not run: {cause}"))?;
        let line = String::from_utf8_lossy(&output.stdout).lines().next().unwrap_or_default().to_owned();
        let number = line.split_once("clang version ").and_then(|(_, number)| number.split('.').next());
        match number.and_then(|number| number.parse::<u32>().ok()) {
            Some(OLDEST..) => Ok(line),
            Some(major) => Err(format!("is version {major}")),
            None => Err("is not clang".into()),
        }
    }

    /// Runs it in `folder`, and gives the `product` that it has made there. Its refusal is of the kind `InvalidData`.
    fn run(&self, folder: &Path, fixed: &str, more: &[OsString], product: &str) -> io::Result<Vec<u8>> {
        let mut command = Command::new(&self.program);
        command.args(fixed.split_whitespace()).args(more).args(["-o", product]).current_dir(folder);
        // The first two would bring in folders that the cache knows nothing of. A crash leaves its files in the third.
        command.env_remove("CPATH").env_remove("CPLUS_INCLUDE_PATH").env("TMPDIR", folder);
        let output = command.stdin(Stdio::null()).output()?;
        let refuse = |log: &[u8]| Err(io::Error::new(io::ErrorKind::InvalidData, compile_error(log)));
        if !output.status.success() {
            return refuse(
                &[&output.stderr, format!("clang ended with {}", output.status).as_bytes()].concat(),
            );
        }
        if fs::metadata(folder.join(product))?.len() > MOST_OUTPUT as u64 {
            return refuse(
                format!("the compiler's output is past the limit of {} MiB", MOST_OUTPUT >> 20).as_bytes(),
            );
        }
        fs::read(folder.join(product))
    }
}

/// Compiles for devices with sub-groups of 32, or for any.
pub(crate) struct SpirvCompiler {
    pub(crate) clang: Clang,
    pub(crate) has_subgroups: bool,
}

impl SpirvCompiler {
    fn front_end(&self, folder: &Path, source: &Source, prefix: &str) -> io::Result<Vec<u8>> {
        let mut text = format!("{PRELUDE}{prefix}{}\n#line 1 \"the name of a kernel\"\n", source.text);
        for (number, name) in source.names.iter().enumerate() {
            text += &format!("__attribute__((device, used)) auto* {}{number} = &{name};\n", ir::NAMES);
        }
        fs::write(folder.join("source.cu"), text)?;
        let mut flags: Vec<OsString> = source.flags.iter().map(Into::into).collect();
        flags.extend(self.has_subgroups.then(|| "-DANYACCEL_SUBGROUPS=1".into()));
        flags.extend(source.include_dirs.iter().flat_map(|include| ["-I".into(), include.into()]));
        self.clang.run(folder, FRONT_END, &flags, "unit.ll")
    }

    fn build(&self, source: &Source) -> io::Result<Compiled> {
        let scratch = anyaccel_emulator::scratch()?;
        let folder = scratch.path();
        anyaccel_emulator::write_headers(
            folder,
            source,
            &[&anyaccel_emulator::HEADERS[..], &HEADERS].concat(),
        )?;
        let ir = match self.front_end(folder, source, "#pragma clang force_cuda_host_device begin\n") {
            // Under that pragma a function needs no `__device__`, but clang refuses `template __global__ …`.
            Err(error) if error.to_string().contains("'global' and 'device' attributes") => {
                self.front_end(folder, source, "")
            }
            outcome => outcome,
        };
        let unit = ir::prepare(&String::from_utf8_lossy(&ir?));
        fs::write(folder.join("edited.ll"), &unit.text)?;
        let optimized = self.clang.run(folder, OPTIMIZER, &[], "optimized.ll")?;
        fs::write(folder.join("lowered.ll"), lower::lower(&String::from_utf8_lossy(&optimized)))?;
        let spirv = self.clang.run(folder, BACK_END, &[], "unit.spv")?;

        let mut compiled = Compiled::default();
        compiled.image = crate::spirv::finish(&spirv, &unit.bounds)
            .map_err(|cause| io::Error::new(io::ErrorKind::InvalidData, cause))?;
        (compiled.symbols, compiled.has_variables) = (unit.symbols, unit.has_variables);
        (compiled.kernels, compiled.headers) = (unit.kernels, anyaccel_emulator::headers_on_disk(folder));
        Ok(compiled)
    }
}

impl Compiler for SpirvCompiler {
    fn identity(&self) -> String {
        let headers = anyaccel_emulator::HEADERS.iter().chain(&HEADERS).map(|header| header.1);
        let texts: String = headers.chain(PASSES).collect();
        format!("{} {FRONT_END} {OPTIMIZER} {BACK_END} {} {texts}", self.clang.version, self.has_subgroups)
    }

    fn compile(&self, source: &Source) -> DriverResult<Compiled> {
        // Others could make clang run other code.
        let is_harmless = |flag: &&String| ["-D", "-U", "-std="].iter().any(|start| flag.starts_with(start));
        if let Some(flag) = source.flags.iter().find(|flag| !is_harmless(flag)) {
            let log =
                format!("OpenCL's compiler takes only -D, -U and -std= from a program, and not {flag:?}");
            return Err(DriverError::new(Failure::Compile, log));
        }
        self.build(source).map_err(|error| match error.kind() {
            io::ErrorKind::InvalidData => DriverError::new(Failure::Compile, error.to_string()),
            _ => DriverError::new(Failure::Call, format!("cannot run {:?}: {error}", self.clang.program)),
        })
    }
}
