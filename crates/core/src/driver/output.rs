//! Reading what compilers put out.

use std::path::PathBuf;

use super::{DriverError, Failure};

/// The most bytes that a compiler may give as code, as preprocessed source or as messages.
pub const MOST_OUTPUT: usize = 128 << 20;
const MOST_LOG: usize = 64 << 10;

/// Goes before source that is compiled for [`has_variables`]. No kernel can change a `__constant__` variable, but GCC
/// and Clang put it among those that can.
pub const CONSTANTS_APART: &str = r#"
#ifndef ANYACCEL_CUDA
#ifdef __MACH__
#define ANYACCEL_SECTION_NAMED(number) section("__DATA,constant_" #number)
#else
#define ANYACCEL_SECTION_NAMED(number) section("constant_" #number)
#endif
#define ANYACCEL_SECTION(number) ANYACCEL_SECTION_NAMED(number)
#undef __constant__
#define __constant__ __attribute__((constant, ANYACCEL_SECTION(__COUNTER__)))
#endif
"#;

/// The error for a compiler's log, of which a long one keeps its start.
pub fn compile_error(log: &[u8]) -> DriverError {
    let kept = String::from_utf8_lossy(&log[..log.len().min(MOST_LOG)]);
    let rest = if log.len() > MOST_LOG { "\n(the compiler's further messages are left out)" } else { "" };
    DriverError::new(Failure::Compile, format!("{}{rest}", kept.trim()))
}

/// The files in the rule for Make that GCC and Clang write when they are given `-MD`.
pub fn dependencies(rule: &str) -> Option<Vec<PathBuf>> {
    let files = rule.split_once(": ")?.1.replace("\\ ", "\0").replace("\\#", "#").replace("$$", "$");
    let files = files.split_whitespace().filter(|&word| word != "\\");
    Some(files.map(|file| file.replace('\0', " ").into()).collect())
}

/// Whether an object file has a variable that is not constant; `None` if it is no object file.
///
/// It must not be optimized, which drops a variable that this file only reads or only writes.
#[cfg(feature = "kernels")]
pub fn has_variables(object: &[u8]) -> Option<bool> {
    use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};

    let file = object::File::parse(object).ok()?;
    for symbol in file.symbols().filter(|symbol| symbol.kind() == SymbolKind::Data) {
        let Some(section) = symbol.section_index() else { continue };
        let section = file.section_by_index(section).ok()?.name().ok()?;
        let starts = |name: &str, starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        let is_writable = starts(section, &[".data", ".bss", "__data", "__bss", "__common"])
            && !starts(section, &[".data.rel.ro"]);
        let is_hiprtcs = ["__hip_cuid_", "__hiprtc_", "__amdgcn_name_expr_"]
            .iter()
            .any(|mark| symbol.name().is_ok_and(|name| name.contains(mark)));
        if is_writable && !is_hiprtcs {
            return Some(true);
        }
    }
    Some(false)
}

/// The symbols of the kernels in PTX, a cubin or an AMD code object. Other code gives none.
#[cfg(feature = "kernels")]
pub(crate) fn kernels_in(image: &[u8]) -> Vec<String> {
    use object::{Object, ObjectSymbol, SymbolFlags};

    /// Marks a kernel among a cubin's functions.
    const CUDA_ENTRY: u8 = 0x10;
    let mut kernels = Vec::new();
    if let Ok(file) = object::File::parse(image) {
        for symbol in file.symbols().chain(file.dynamic_symbols()) {
            let name = symbol.name().unwrap_or_default();
            let is_entry =
                matches!(symbol.flags(), SymbolFlags::Elf { st_other, .. } if st_other.0 & CUDA_ENTRY != 0);
            kernels.extend(if is_entry { Some(name) } else { name.strip_suffix(".kd") }.map(String::from));
        }
    } else if let Ok(ptx) = str::from_utf8(image) {
        for rest in ptx.split(".entry").skip(1) {
            kernels.extend(
                rest.trim_start().split(|c: char| c == '(' || c.is_whitespace()).next().map(String::from),
            );
        }
    }
    kernels.sort();
    kernels.dedup();
    kernels
}

/// Without the feature `kernels` there is no program to ask about.
#[cfg(not(feature = "kernels"))]
pub fn has_variables(_object: &[u8]) -> Option<bool> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rule_gives_its_files_whatever_their_names() {
        let files = dependencies("C:\\out.o: \\\r\n  C:\\in.cu /a\\ b/$$\\#.h \\\n c.h\n").unwrap();
        assert_eq!(files, ["C:\\in.cu", "/a b/$#.h", "c.h"].map(PathBuf::from));
    }
}
