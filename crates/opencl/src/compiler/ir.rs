//! Turns what clang makes of CUDA C++ into LLVM IR that its SPIR-V backend takes. It is edited as text, one line at a
//! time and before any optimization, where its form is plainest.

use std::collections::HashMap;
use std::fmt::Write;

/// The variables that hold the address of each kernel that was asked for by its C++ name. A number follows.
pub(super) const NAMES: &str = "anyaccel_name_";
/// The one array that stands for every `extern __shared__`.
pub(crate) const DYNAMIC_SHARED: &str = "anyaccel_dynamic_shared";
const PRINTF: &str = "@_Z18__spirv_ocl_printfPU3AS2Kcz";

#[derive(Default)]
pub(super) struct Unit {
    pub(super) text: String,
    /// The symbol of each name, in their order.
    pub(super) symbols: Vec<String>,
    pub(super) kernels: Vec<String>,
    /// The most threads in a block, by the symbol of each kernel that has `__launch_bounds__`.
    pub(super) bounds: HashMap<String, u32>,
    pub(super) has_variables: bool,
}

pub(super) fn prepare(ir: &str) -> Unit {
    let globals: HashMap<&str, &str> =
        ir.lines().filter(|line| line.starts_with('@')).filter_map(|line| line.split_once(" = ")).collect();
    let mut unit = Unit { bounds: bounds(&globals), ..Unit::default() };
    while let Some(address) = globals.get(format!("@{NAMES}{}", unit.symbols.len()).as_str()) {
        unit.symbols
            .extend(address.split_once('@').map(|(_, rest)| word(rest).to_owned()).or(Some("".into())));
    }
    let is_dynamic =
        |definition: &str| definition.starts_with("external") && definition.contains("addrspace(3)");
    let dynamic: Vec<&str> =
        globals.iter().filter(|global| is_dynamic(global.1)).map(|global| *global.0).collect();

    let (mut at_entry, mut literals) = (String::new(), HashMap::new());
    for line in ir.lines() {
        let mut line = line.to_owned();
        if let Some((name, definition)) = line.split_once(" = ").filter(|_| line.starts_with('@')) {
            let is_ours =
                ["@llvm.", "@__hip_cuid_", &format!("@{NAMES}")].iter().any(|start| name.starts_with(start));
            if is_ours || definition.contains("section \"llvm.metadata\"") || is_dynamic(definition) {
                continue;
            }
            if let Some(space) = definition.find("addrspace(").filter(|_| !definition.starts_with("external"))
            {
                let definition = definition[space..].replacen(" externally_initialized", "", 1);
                unit.has_variables |= definition.starts_with("addrspace(1) global");
                line = format!("{name} = internal {definition}");
            }
        } else if line.starts_with('^') {
            continue;
        } else if line.starts_with("define ") {
            unit.kernels.extend(line.split_once(" spir_kernel void @").map(|(_, rest)| word(rest).into()));
            line = definition(&line, &mut at_entry);
        } else if let Some(rest) = line.strip_prefix("declare hidden ") {
            line = format!("declare {rest}");
        } else if line.starts_with("attributes ") {
            line = line.replace(" noinline", "").replace(" optnone", "");
        } else if line == "entry:" {
            line += &std::mem::take(&mut at_entry);
        } else if let Some(cast) = pointer_parameter(&line) {
            line = cast;
        } else if line.starts_with(' ') && line.contains("@printf(") {
            line = printf(&line, &globals, &mut literals);
        }
        for name in &dynamic {
            line = replace_word(&line, name, &format!("@{DYNAMIC_SHARED}"));
        }
        // SPIR-V has no arrays of no elements. The length does not matter to an index into the first.
        if line.contains("getelementptr") {
            line = line.replace("[0 x ", "[1 x ");
        }
        _ = writeln!(unit.text, "{line}");
    }
    _ = writeln!(unit.text, "@{DYNAMIC_SHARED} = external addrspace(3) global [1048576 x i32], align 128");
    _ = writeln!(unit.text, "declare spir_func i32 {PRINTF}(ptr addrspace(2), ...)");
    let mut literals: Vec<_> = literals.into_values().collect();
    literals.sort();
    unit.text += &literals.concat();
    unit
}

/// The name at the start of `text`.
fn word(text: &str) -> &str {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && !"_.$".contains(c));
    &text[..end.unwrap_or(text.len())]
}

fn replace_word(line: &str, name: &str, by: &str) -> String {
    let mut pieces = line.split(name);
    let mut result = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        result += if word(piece).is_empty() { by } else { name };
        result += piece;
    }
    result
}

/// Each annotation names a function, its own text, a file and its arguments.
fn bounds(globals: &HashMap<&str, &str>) -> HashMap<String, u32> {
    let definition = |name: &str| globals.get(format!("@{name}").as_str()).copied().unwrap_or_default();
    let mut bounds = HashMap::new();
    for annotation in definition("llvm.global.annotations").split('}') {
        let names: Vec<_> = annotation.split('@').skip(1).map(word).collect();
        if let [function, text, _, arguments] = names[..]
            && definition(text).contains("anyaccel_bounds")
            && let Some((_, threads)) = definition(arguments).split_once("} { i32 ")
            && let Ok(threads) = word(threads).parse()
        {
            bounds.insert(function.to_owned(), threads);
        }
    }
    bounds
}

/// Keeps every kernel, and has all other functions inlined, so that the passes over SPIR-V see each kernel whole.
fn definition(line: &str, at_entry: &mut String) -> String {
    if let Some((_, kernel)) = line.split_once(" spir_kernel ") {
        // OpenCL takes no `bool` as an argument.
        let mut pieces = kernel.split("i1 noundef zeroext %");
        let mut line = format!("define spir_kernel {}", pieces.next().unwrap_or_default());
        for piece in pieces {
            let name = word(piece);
            _ = write!(line, "i8 %byte.{piece}");
            _ = write!(at_entry, "\n  %{name} = icmp ne i8 %byte.{name}, 0");
        }
        return line;
    }
    match line.split_once(" spir_func ").and_then(|(_, rest)| rest.rsplit_once(" #")) {
        // No kernel calls these yet.
        Some((head, tail)) if head.contains("@anyaccel_meet_") => format!("define spir_func {head} #{tail}"),
        Some((head, tail)) => format!("define internal spir_func {head} alwaysinline #{tail}"),
        None => line.to_owned(),
    }
}

/// Clang makes a global pointer generic by storing and loading it. After a cast, a runtime can still tell its space.
fn pointer_parameter(line: &str) -> Option<String> {
    let rest = line.strip_prefix("  store ptr addrspace(1) %")?;
    let name = word(rest);
    name.contains(".coerce").then(|| {
        format!(
            "  %generic.{name} = addrspacecast ptr addrspace(1) %{name} to ptr addrspace(4)\n  \
             store ptr addrspace(4) %generic.{rest}"
        )
    })
}

/// OpenCL's `printf` takes its format and strings from constant memory, so each literal gets a copy there.
fn printf(line: &str, globals: &HashMap<&str, &str>, literals: &mut HashMap<String, String>) -> String {
    const LITERAL: &str = "ptr addrspace(4) noundef addrspacecast (ptr addrspace(1) @";
    let Some((before, arguments)) = line.split_once(&format!("(ptr addrspace(4), ...) @printf({LITERAL}"))
    else {
        return line.to_owned();
    };
    let mut call = format!("{before}(ptr addrspace(2), ...) {PRINTF}(");
    for (index, piece) in arguments.split(LITERAL).enumerate() {
        let name = word(piece);
        let text = globals.get(format!("@{name}").as_str()).and_then(|global| global.split('"').nth(1));
        let (Some(text), Some(rest)) = (text, piece[name.len()..].strip_prefix(" to ptr addrspace(4))"))
        else {
            return line.to_owned();
        };
        let (copy, text) = match index {
            0 => (format!("@format{name}"), portable_format(text)),
            _ => (format!("@string{name}"), text.to_owned()),
        };
        // An escape is `\\`, or a backslash and two digits.
        let escaped = text.replace("\\\\", "_");
        let len = escaped.len() - 2 * escaped.matches('\\').count();
        _ = write!(call, "ptr addrspace(2) {copy}{rest}");
        literals.insert(
            copy.clone(),
            format!("{copy} = internal addrspace(2) constant [{len} x i8] c\"{text}\"\n"),
        );
    }
    call
}

/// OpenCL's `long` has 64 bits, and it has no `%lld` or `%zu`.
fn portable_format(format: &str) -> String {
    let (mut result, mut is_in_conversion) = (String::new(), false);
    for c in format.chars() {
        let is_long = is_in_conversion && "lzjt".contains(c);
        if !(is_long && result.ends_with('l')) {
            result.push(if is_long { 'l' } else { c });
        }
        is_in_conversion =
            if is_in_conversion { is_long || "0123456789.-+ #h".contains(c) } else { c == '%' };
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_conversions_become_opencls_and_other_text_stays() {
        assert_eq!(
            portable_format("all %lld %-8llu %zu %%lld %5.2f jazz"),
            "all %ld %-8lu %lu %%lld %5.2f jazz"
        );
    }

    #[test]
    fn a_name_is_replaced_only_where_it_is_whole() {
        assert_eq!(replace_word("@s, @sum, @s.1 (@s)", "@s", "@t"), "@t, @sum, @s.1 (@t)");
    }
}
