//! Refuses more static shared memory than a GPU would give. It is thread-local storage in the compiler's output.

use std::collections::HashSet;

use object::{
    File, Object, ObjectSection, ObjectSymbol, RelocationTarget, Section, SectionIndex, SectionKind,
};

/// What NVIDIA gives a kernel, which is the least of any GPU.
const MOST_FOR_KERNEL: u64 = 48 << 10;
/// Each core has a copy for all of a program's kernels.
const MOST_FOR_PROGRAM: u64 = 64 << 20;

/// How the symbols of thread-local variables start that are ours or the compiler's, and are no shared memory.
pub(crate) const NOT_SHARED: [&str; 9] = [
    "_ZN8anyaccel3cpu",
    "_ZZN8anyaccel3cpu",
    "_ZL9threadIdx",
    "_ZL8blockIdx",
    "_ZL8blockDim",
    "_ZL7gridDim",
    "_ZGV",
    "__tls_guard",
    "anyaccel_anchor",
];

/// `kernels` has the name for each entry of the `objects`.
pub(crate) fn check(objects: &[&[u8]], kernels: &[String]) -> Result<(), String> {
    // A compiler that was told to optimize when it links makes a format of its own.
    let files: Vec<_> = objects.iter().filter_map(|&object| File::parse(object).ok()).collect();
    let bytes = files
        .iter()
        .flat_map(|file| file.sections())
        .fold(0, |sum: u64, section| sum.saturating_add(shared_bytes(&section)));
    if bytes > MOST_FOR_PROGRAM {
        let (size, most) = (bytes >> 20, MOST_FOR_PROGRAM >> 20);
        return Err(format!(
            "the kernels have {size} MiB of static shared memory, and the limit on the CPU is {most} MiB"
        ));
    }
    // Only ELF has a section for each function and variable.
    if bytes <= MOST_FOR_KERNEL || !cfg!(target_os = "linux") {
        return Ok(());
    }
    for (number, kernel) in kernels.iter().enumerate() {
        let symbol = format!("anyaccel_entry_{number}");
        let entry =
            files.iter().find_map(|file| Some((file, file.symbol_by_name(&symbol)?.section_index()?)));
        let bytes = entry.map_or(0, |(file, entry)| reached_from(file, entry));
        if bytes > MOST_FOR_KERNEL {
            return Err(format!(
                "kernel {kernel:?} has {bytes} bytes of static shared memory, and the limit is {MOST_FOR_KERNEL}, as on \
                 NVIDIA's GPUs; use `extern __shared__` for more"
            ));
        }
    }
    Ok(())
}

fn shared_bytes(section: &Section<'_, '_>) -> u64 {
    let variable = section.name().unwrap_or_default().splitn(3, '.').nth(2).unwrap_or_default();
    let is_thread_local = matches!(section.kind(), SectionKind::Tls | SectionKind::UninitializedTls);
    if is_thread_local && !NOT_SHARED.iter().any(|start| variable.starts_with(start)) {
        section.size()
    } else {
        0
    }
}

/// The shared memory that a function refers to, by itself or through others.
fn reached_from(file: &File<'_>, function: SectionIndex) -> u64 {
    let (mut seen, mut next, mut bytes) = (HashSet::from([function]), vec![function], 0);
    while let Some(index) = next.pop() {
        let Ok(section) = file.section_by_index(index) else { continue };
        bytes += shared_bytes(&section);
        for (_, relocation) in section.relocations() {
            let RelocationTarget::Symbol(symbol) = relocation.target() else { continue };
            let target = file.symbol_by_index(symbol).ok().and_then(|symbol| symbol.section_index());
            next.extend(target.filter(|&target| seen.insert(target)));
        }
    }
    bytes
}
