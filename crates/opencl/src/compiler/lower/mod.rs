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
    let ir = rewrite(&ir, "widened", widths::widen);
    rewrite(&ir, "cleared", clear_fraction)
}

/// Intel's runtime for the CPU turns `(float)(int)x` into `trunc(x)`, which is -0 for a negative fraction. So a fraction
/// becomes +0 before it is converted.
fn clear_fraction(instruction: &Instruction) -> Option<String> {
    let ("fptosi", [t @ ("float" | "double"), x, "to", "i32"]) =
        (instruction.opcode, &instruction.parts[0][..])
    else {
        return None;
    };
    Some(format!(
        "%~magnitude = call {t} @llvm.fabs({t} {x})
         %~is_fraction = fcmp olt {t} %~magnitude, 1.0
         %~cleared = select i1 %~is_fraction, {t} 0.0, {t} {x}
         fptosi {t} %~cleared to i32"
    ))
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
