//! Integers of odd widths, which come from bit-fields, from structs such as `char3`, and from the optimizer's idioms.
//!
//! The backend of Clang 23 keeps one in the next wider type, and clears the spare bits only in constants and for `trunc`.
//! So whatever could set those bits, or needs the sign, is done in 64 bits and truncated. It would also load and store
//! the whole wider type, which overwrites what lies next to the value.

use std::fmt::Write;

use super::instruction::{Instruction, is_odd, width};

pub(super) fn widen(instruction: &Instruction) -> Option<String> {
    let (opcode, first) = (instruction.opcode, &instruction.parts[0][..]);
    let second = || instruction.parts.get(1).map(|words| words.join(" "));
    Some(match (opcode, first) {
        ("add" | "sub" | "mul" | "shl" | "ashr" | "sdiv" | "srem", [t, a @ ..]) if is_odd(t) => format!(
            "{}\n{}
             %~result = {opcode} i64 %~a, %~b
             trunc i64 %~result to {t}",
            signed("a", t, &a.join(" "))?,
            signed("b", t, &second()?)?
        ),
        ("icmp", [relation, t, a @ ..]) if relation.starts_with('s') && is_odd(t) => format!(
            "{}\n{}
             icmp {relation} i64 %~a, %~b",
            signed("a", t, &a.join(" "))?,
            signed("b", t, &second()?)?
        ),
        ("sext", [t, a @ .., "to", to]) if is_odd(t) || is_odd(to) => {
            let cast = if *to == "i64" { "bitcast" } else { "trunc" };
            format!("{}\n{cast} i64 %~a to {to}", signed("a", t, &a.join(" "))?)
        }
        // The backend makes 1 of a true `i1`, and not -1.
        ("sitofp", [t, a @ .., "to", to]) if is_odd(t) || *t == "i1" => {
            format!("{}\nsitofp i64 %~a to {to}", signed("a", t, &a.join(" "))?)
        }
        ("fptosi" | "fptoui", [from @ .., "to", to]) if is_odd(to) || *to == "i1" => format!(
            "%~wide = {opcode} {} to i64
             trunc i64 %~wide to {to}",
            from.join(" ")
        ),
        ("load" | "store", _) => {
            let (opcode, value) = match first {
                ["volatile", value @ ..] => (format!("{opcode} volatile"), value),
                _ => (opcode.to_owned(), first),
            };
            let t = value.first().filter(|t| is_odd(t))?;
            let access = Access { opcode, address: instruction.parts.get(1)?, bytes: width(t)?.div_ceil(8) };
            if value.len() == 1 { access.load(t) } else { access.store(&value.join(" ")) }
        }
        _ => return None,
    })
}

/// Defines `%~name` as `value` with its sign, in 64 bits.
fn signed(name: &str, t: &str, value: &str) -> Option<String> {
    let spare = 64 - width(t)?;
    Some(format!(
        "%~{name}.low = zext {t} {value} to i64
         %~{name}.high = shl i64 %~{name}.low, {spare}
         %~{name} = ashr i64 %~{name}.high, {spare}"
    ))
}

/// A load or a store, one byte at a time.
struct Access<'a> {
    opcode: String,
    /// The words of its type and its value.
    address: &'a [&'a str],
    bytes: u32,
}

impl Access<'_> {
    /// Adds a line that finds a byte, and gives the operand for it.
    fn place(&self, lines: &mut String, byte: u32) -> String {
        let space = self.address.get(1).filter(|word| word.starts_with("addrspace(")).unwrap_or(&"");
        _ = writeln!(lines, "%~place{byte} = getelementptr i8, {}, i64 {byte}", self.address.join(" "));
        format!("ptr {space} %~place{byte}, align 1")
    }

    fn load(&self, t: &str) -> String {
        let (mut lines, mut so_far) = (String::new(), "0".to_owned());
        for byte in 0..self.bytes {
            let place = self.place(&mut lines, byte);
            _ = writeln!(
                lines,
                "%~byte{byte} = {} i8, {place}
                 %~wide{byte} = zext i8 %~byte{byte} to i64
                 %~up{byte} = shl i64 %~wide{byte}, {}
                 %~sum{byte} = or i64 {so_far}, %~up{byte}",
                self.opcode,
                8 * byte
            );
            so_far = format!("%~sum{byte}");
        }
        format!("{lines}trunc i64 {so_far} to {t}")
    }

    fn store(&self, value: &str) -> String {
        let mut lines = format!("%~wide = zext {value} to i64\n");
        for byte in 0..self.bytes {
            let place = self.place(&mut lines, byte);
            _ = writeln!(
                lines,
                "%~down{byte} = lshr i64 %~wide, {}
                 %~byte{byte} = trunc i64 %~down{byte} to i8
                 {} i8 %~byte{byte}, {place}",
                8 * byte,
                self.opcode
            );
        }
        lines
    }
}
