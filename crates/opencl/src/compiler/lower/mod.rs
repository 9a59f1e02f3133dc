//! Rewrites what the optimizer makes of plain source, where the SPIR-V backend or a runtime would get it wrong.
//!
//! Each rule gives simpler instructions that mean the same, so it stays right once a compiler is mended. A runtime
//! optimizes the code again, and finds its own instructions for them.

mod instruction;
mod intrinsics;
mod widths;

use std::fmt::Write;

use instruction::Instruction;

pub(super) fn lower(ir: &str) -> String {
    // The backend lacks these, so they become calls of the C library.
    let ir = ir.replace("@llvm.ldexp.f32.i32", "@ldexpf").replace("@llvm.ldexp.f64.i32", "@ldexp");
    // An intrinsic of an odd width expands to instructions of that width.
    let ir = rewrite(&ir, "expanded", intrinsics::expand);
    rewrite(&ir, "widened", widths::widen)
}

/// Replaces each instruction for which `rule` gives lines. The last of them gets the instruction's result, and the names
/// in them that start with `%~` are made unique.
fn rewrite(ir: &str, prefix: &str, rule: fn(&Instruction) -> Option<String>) -> String {
    let mut text = String::new();
    for (number, line) in ir.lines().enumerate() {
        let (result, operation) = match line.split_once(" = ") {
            Some((name, operation)) if name.starts_with("  %") => (format!("{name} = "), operation),
            _ => ("  ".into(), line),
        };
        let instruction = Instruction::parse(operation).filter(|_| line.starts_with("  "));
        let Some(replacement) = instruction.and_then(|instruction| rule(&instruction)) else {
            _ = writeln!(text, "{line}");
            continue;
        };
        let replacement = replacement.replace("%~", &format!("%{prefix}{number}."));
        let mut lines = replacement.lines().map(str::trim).peekable();
        while let Some(line) = lines.next() {
            _ = writeln!(text, "{}{line}", if lines.peek().is_some() { "  " } else { &result });
        }
    }
    text
}
