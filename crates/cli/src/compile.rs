//! `anyaccel compile`: checks kernel source, or makes code to ship, with no GPU.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyaccel::{DeviceManager, Error, Program, Result};

use crate::output::Report;

#[derive(clap::Args)]
pub struct Arguments {
    /// The CUDA C++ source
    file: PathBuf,
    /// What to compile for, with commas: sm_90, compute_80 (PTX), gfx942, spirv, cpu
    #[arg(long, required = true, value_delimiter = ',', value_name = "NAME")]
    arch: Vec<String>,
    /// Write the code into this folder, for Program::binary. Without it, the source is only checked
    #[arg(short, long, value_name = "FOLDER")]
    out: Option<PathBuf>,
    /// Define a macro
    #[arg(short = 'D', long, value_name = "NAME[=VALUE]")]
    define: Vec<String>,
    /// Look for headers in this folder
    #[arg(short = 'I', long, value_name = "FOLDER")]
    include: Vec<PathBuf>,
    /// Compile the kernel with this C++ name, such as 'scale<float>', and print its symbol
    #[arg(long, value_name = "NAME")]
    kernel: Vec<String>,
    /// Give one backend's compiler a flag, as in cuda=--maxrregcount=64
    #[arg(long, value_name = "BACKEND=FLAG", value_parser = backend_and_flag)]
    flag: Vec<(String, String)>,
    /// Let maths be less exact
    #[arg(long)]
    fast_math: bool,
    /// Let profilers show source lines
    #[arg(long)]
    line_info: bool,
}

/// How an architecture's name starts, its backend, and its files' extension.
const FAMILIES: [(&str, &str, Option<&str>); 5] = [
    ("sm_", "cuda", Some("cubin")),
    ("compute_", "cuda", Some("ptx")),
    ("gfx", "hip", Some("hsaco")),
    ("spirv", "opencl", Some("spv")),
    // Its code is for this very processor, and is not for shipping.
    ("cpu", "cpu", None),
];

fn backend_and_flag(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').filter(|(backend, _)| !backend.starts_with('-'));
    parts
        .map(|(backend, flag)| (backend.into(), flag.into()))
        .ok_or("name the backend first, as in cuda=-arch=sm_90a")
}

pub fn run(arguments: &Arguments) -> Report {
    let mut report = Report::default();
    let program = match arguments.program() {
        Ok(program) => program,
        Err(error) => {
            report.fail(error);
            return report;
        }
    };
    let names = arguments.arch.iter().map(|name| name.trim().to_ascii_lowercase());
    let (names, mut failed): (Vec<_>, _) = (names.filter(|name| !name.is_empty()).collect(), Vec::new());
    if names.is_empty() {
        report.fail("--arch names no architecture");
    }
    if names.iter().any(|name| name.starts_with("gfx")) {
        // ROCm from conda brings a newer C++ library than the system's, which NVRTC would load in its place.
        anyaccel::HipManager::new().availability();
    }
    for name in &names {
        if let Err(error) = arguments.compile(&program, name, &mut report) {
            let mut cause = Report::default();
            match error {
                Error::Compile { log, .. } => {
                    log.lines().for_each(|line| cause.line(line.replace('\t', "    ")))
                }
                other => cause.line(format!("{name}: {other}")),
            }
            cause.print_as_diagnostics();
            failed.push(name.as_str());
        }
        report.flush();
    }
    if !failed.is_empty() {
        report.fail(format!("{} did not compile for {}", arguments.file.display(), failed.join(", ")));
    }
    report
}

/// Replaces the file in one step, so that a failure leaves an earlier one as it was, or none.
fn write_whole(folder: &Path, path: &Path, contents: &[u8]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    // Made as any file is, so that others can read it.
    let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    file.write_all(contents)?;
    // A network's file system may report a full disk only now.
    file.as_file().sync_all()?;
    Ok(file.persist(path).map(drop)?)
}

impl Arguments {
    fn program(&self) -> Result<Program> {
        let mut program = Program::file(&self.file)?.fast_math(self.fast_math).line_info(self.line_info);
        for define in &self.define {
            let (name, value) = define.split_once('=').unwrap_or((define, "1"));
            program = program.define(name, value);
        }
        program = self.include.iter().fold(program, Program::include_dir);
        program = self.kernel.iter().fold(program, |program, name| program.instantiate(name));
        Ok(self.flag.iter().fold(program, |program, (backend, flag)| program.flag(backend, flag)))
    }

    fn compile(&self, program: &Program, architecture: &str, report: &mut Report) -> Result<()> {
        let family = FAMILIES.iter().find(|family| architecture.starts_with(family.0));
        let &(_, backend, extension) = family
            .ok_or_else(|| Error::host("it is not an architecture such as sm_90, gfx942, spirv or cpu"))?;
        let compiled = program.compile(anyaccel::manager_for(backend)?.backend(), architecture)?;
        match self.out.as_ref().zip(extension) {
            Some((folder, extension)) => {
                let mut name = self.file.file_stem().unwrap_or_default().to_owned();
                name.push(format!(".{}.{extension}", architecture.replace(':', "_")));
                let path = folder.join(name);
                // PTX is text, whose terminator `Program::binary` adds again.
                let image = compiled
                    .image
                    .strip_suffix(&[0])
                    .filter(|_| extension == "ptx")
                    .unwrap_or(&compiled.image);
                write_whole(folder, &path, image)
                    .map_err(|cause| Error::host(format!("cannot write {path:?}: {cause}")))?;
                report.line(format!("{architecture}: wrote {}", path.display()));
            }
            None => report.line(format!("{architecture}: ok")),
        }
        for (name, symbol) in self.kernel.iter().zip(&compiled.symbols).filter(|_| extension.is_some()) {
            report.line(format!("  {name} is {symbol}"));
        }
        Ok(())
    }
}
