//! Turns GPU source into a shared object with the host's C++ compiler.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use super::MAX_SHARED_BYTES;
use crate::settings::SETTINGS;

const SHIM: &str = include_str!("shim.h");
const QUALIFIERS: [&str; 8] = [
    "-D__device__=",
    "-D__host__=",
    "-D__constant__=",
    "-D__noinline__=",
    "-D__forceinline__=inline",
    "-D__launch_bounds__(...)=",
    "-D__align__(n)=__attribute__((aligned(n)))",
    "-std=c++17",
];
const BUILD: [&str; 9] = [
    "-std=c++17",
    "-O2",
    "-w",
    "-shared",
    "-fPIC",
    "-fno-builtin",
    "-fno-strict-aliasing",
    "-fno-semantic-interposition",
    "-Wl,-Bsymbolic",
];

#[derive(Clone, Default, Hash)]
pub struct Source {
    pub name: String,
    pub text: String,
    /// Each header's name and text.
    pub headers: Vec<(String, String)>,
    /// `-D`, `-U` and `-I` options.
    pub options: Vec<String>,
    pub warp: u32,
}

/// The path of the shared object, or the compiler's log.
pub fn compile(source: &Source) -> Result<PathBuf, String> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap();
    let mut hasher = DefaultHasher::new();
    (source, SHIM, QUALIFIERS, BUILD, &SETTINGS.compiler).hash(&mut hasher);
    let object = SETTINGS.cache.join(format!("kernel-{:016x}.so", hasher.finish()));
    if !object.exists() {
        let folder = object.with_extension(std::process::id().to_string());
        let built = build(source, &folder, &object);
        let _ = fs::remove_dir_all(folder);
        built.map_err(|error| error.to_string())?;
    }
    Ok(object)
}

fn build(source: &Source, folder: &Path, object: &Path) -> Result<(), Box<dyn std::error::Error>> {
    let run = |command: &mut Command| -> Result<String, Box<dyn std::error::Error>> {
        let output = command.current_dir(folder).env("LC_ALL", "C").output()?;
        if !output.status.success() {
            return Err(String::from_utf8_lossy(&output.stderr).into());
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    };
    fs::create_dir_all(folder)?;
    for (name, text) in &source.headers {
        fs::write(folder.join(Path::new(name).file_name().ok_or("a header has no name")?), text)?;
    }
    fs::write(folder.join("sim_source.cpp"), format!("#line 1 {:?}\n{}\n", source.name, source.text))?;
    // Macros can declare kernels, so they are looked for after preprocessing.
    let mut preprocess = Command::new(&SETTINGS.compiler);
    let text = run(preprocess
        .args(["-E", "-nostdinc", "-I.", "sim_source.cpp"])
        .args(QUALIFIERS)
        .args(&source.options))?;
    let exports: String = kernel_names(&text).iter().map(|name| format!("SIM_EXPORT({name})\n")).collect();
    fs::write(folder.join("sim_unit.cpp"), format!("{SHIM}\n{}\n{exports}", bind_dynamic_shared(&text)))?;
    let sizes = [format!("-DSIM_WARP={}", source.warp), format!("-DSIM_SHARED_BYTES={MAX_SHARED_BYTES}")];
    run(Command::new(&SETTINGS.compiler).args(BUILD).args(sizes).args([
        "sim_unit.cpp",
        "-o",
        "sim_unit.so",
    ]))?;
    Ok(fs::rename(folder.join("sim_unit.so"), object)?)
}

/// The `__global__` functions that are no templates.
fn kernel_names(text: &str) -> std::collections::BTreeSet<&str> {
    let name = |(at, _)| {
        let (before, after): (&str, &str) = text.split_at(at);
        let is_template = before.rsplit([';', '{', '}']).next()?.contains("template");
        let name = after.split('(').next()?.split_whitespace().next_back()?;
        (!is_template && name.chars().all(|c| c.is_alphanumeric() || c == '_')).then_some(name)
    };
    text.match_indices("__global__").filter_map(name).collect()
}

/// Makes each `extern __shared__` array a name for the block's dynamic shared memory.
fn bind_dynamic_shared(text: &str) -> String {
    let mut parts = text.split("extern __shared__");
    let mut bound = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        bound += "extern __thread";
        bound += &part.replacen(';', " __asm__(\"sim_dynamic_shared\");", 1);
    }
    bound
}
