//! The intrinsics that must not reach the backend of Clang 23, as plain instructions.

use std::fmt::Write;

use super::instruction::{Instruction, is_odd, parts, width};

pub(super) fn expand(call: &Instruction) -> Option<String> {
    let words = call.parts.first().filter(|_| call.opcode == "call")?;
    let at = words.iter().position(|word| word.starts_with("@llvm."))?;
    let (name, list) = words[at].strip_prefix("@llvm.")?.strip_suffix(')')?.split_once('(')?;
    let (returned, arguments) = (words[..at].last()?, parts(list));
    let t = *arguments.first()?.first()?;
    let [a, b, c] = [0, 1, 2].map(|at| arguments.get(at).map_or(String::new(), |words| words[1..].join(" ")));
    let operation = name.split('.').next()?;
    match operation {
        "memmove" => move_in_a_loop(&arguments),
        // These become `fmin` and `fmax`, which drop a NaN and may give either zero.
        "minimum" | "maximum" if ["float", "double"].contains(&t) => {
            let beats = if operation == "minimum" { "olt" } else { "ogt" };
            Some(format!(
                "%~sign = call {t} @llvm.copysign({t} 1.0, {t} {a})
                 %~by_sign = fcmp {beats} {t} %~sign, 0.0
                 %~by_value = fcmp {beats} {t} {a}, {b}
                 %~is_tie = fcmp oeq {t} {a}, {b}
                 %~wins = select i1 %~is_tie, i1 %~by_sign, i1 %~by_value
                 %~is_nan = fcmp uno {t} {a}, {a}
                 %~is_first = or i1 %~wins, %~is_nan
                 select i1 %~is_first, {t} {a}, {t} {b}"
            ))
        }
        // The result may have an odd width.
        "scmp" | "ucmp" if width(t).is_some() => {
            let sign = &operation[..1];
            Some(format!(
                "%~is_less = icmp {sign}lt {t} {a}, {b}
                 %~differs = icmp ne {t} {a}, {b}
                 %~otherwise = zext i1 %~differs to {returned}
                 select i1 %~is_less, {returned} -1, {returned} %~otherwise"
            ))
        }
        _ => Operands { t, bits: width(t)?, a, b, c }.expand(name, operation),
    }
}

/// The backend writes a loop only if the size is no constant and both pointers have one address space. Otherwise it uses
/// `OpCopyMemorySized`, whose ranges may not overlap.
fn move_in_a_loop(arguments: &[Vec<&str>]) -> Option<String> {
    let [to, from, size, is_volatile] = arguments else { return None };
    let generic = |pointer: &[&str]| {
        let cast = if pointer.contains(&"addrspace(4)") { "bitcast" } else { "addrspacecast" };
        format!("{cast} {} to ptr addrspace(4)", pointer.join(" "))
    };
    Some(format!(
        "%~to = {}
         %~from = {}
         %~size = freeze {}
         call void @llvm.memmove(ptr addrspace(4) %~to, ptr addrspace(4) %~from, {} %~size, {})",
        generic(to),
        generic(from),
        size.join(" "),
        size[0],
        is_volatile.join(" ")
    ))
}

/// Those of an intrinsic for integers of the type `t`.
struct Operands<'a> {
    t: &'a str,
    bits: u32,
    a: String,
    b: String,
    c: String,
}

impl Operands<'_> {
    fn expand(&self, name: &str, operation: &str) -> Option<String> {
        let Self { t, bits, a, b, c } = self;
        let last = bits - 1;
        Some(match operation {
            // In PoCL, `abs` of the least number is undefined.
            "abs" => format!(
                "%~negated = sub {t} 0, {a}
                 %~is_negative = icmp slt {t} {a}, 0
                 select i1 %~is_negative, {t} %~negated, {t} {a}"
            ),
            // The backend's function for these shifts by the whole width for a count of 0. Runtimes also refuse it, and
            // the one for `bswap`: they take it for the intrinsic by its name, and that may not be internal.
            "fshl" | "fshr" => {
                let [near, far] = if operation == "fshl" { ["shl", "lshr"] } else { ["lshr", "shl"] };
                let [kept, entering] = if operation == "fshl" { [a, b] } else { [b, a] };
                format!(
                    "%~count = urem {t} {c}, {bits}
                     %~rest = sub {t} {last}, %~count
                     %~kept = {near} {t} {kept}, %~count
                     %~once = {far} {t} {entering}, 1
                     %~entering = {far} {t} %~once, %~rest
                     or {t} %~kept, %~entering"
                )
            }
            "bswap" => self.swapped(),
            // No runtime has all of `OpIAddCarry`, `OpUMulExtended` and the like.
            _ if name.contains(".with.overflow.") => format!(
                "{}
                 %~first = insertvalue {{ {t}, i1 }} poison, {t} %~wrapped, 0
                 insertvalue {{ {t}, i1 }} %~first, i1 %~overflows, 1",
                self.overflow(operation)?
            ),
            // PoCL's overflow a signed number as they work out its limits.
            "sadd" | "ssub" if name.contains(".sat.") => format!(
                "{}
                 %~sign = ashr {t} {a}, {last}
                 %~limit = xor {t} %~sign, {}
                 select i1 %~overflows, {t} %~limit, {t} %~wrapped",
                self.overflow(operation)?,
                !self.least()
            ),

            // The rest are right, but for an odd width the backend would use the next wider type's.
            _ if !is_odd(t) => return None,
            "uadd" | "usub" if name.contains(".sat.") => format!(
                "{}
                 select i1 %~overflows, {t} {}, {t} %~wrapped",
                self.overflow(operation)?,
                if operation == "uadd" { -1 } else { 0 }
            ),
            "smin" | "smax" => format!(
                "%~wins = icmp {} {t} {a}, {b}
                 select i1 %~wins, {t} {a}, {t} {b}",
                if operation == "smin" { "slt" } else { "sgt" }
            ),
            "bitreverse" => format!(
                "%~wide = zext {t} {a} to i64
                 %~reversed = call i64 @llvm.bitreverse(i64 %~wide)
                 %~low = lshr i64 %~reversed, {}
                 trunc i64 %~low to {t}",
                64 - bits
            ),
            "ctlz" => format!(
                "%~wide = zext {t} {a} to i64
                 %~all = call i64 @llvm.ctlz(i64 %~wide, i1 false)
                 %~count = sub i64 %~all, {}
                 trunc i64 %~count to {t}",
                64 - bits
            ),
            "cttz" => format!(
                "%~wide = zext {t} {a} to i64
                 %~stopped = or i64 %~wide, {}
                 %~count = call i64 @llvm.cttz(i64 %~stopped, i1 false)
                 trunc i64 %~count to {t}",
                1u64 << bits
            ),
            _ => return None,
        })
    }

    fn least(&self) -> i64 {
        -1 << (self.bits - 1)
    }

    /// Defines `%~wrapped` and `%~overflows`.
    fn overflow(&self, operation: &str) -> Option<String> {
        let Self { t, a, b, .. } = self;
        let test = match operation {
            "uadd" => format!("%~overflows = icmp ult {t} %~wrapped, {a}"),
            "usub" => format!("%~overflows = icmp ult {t} {a}, {b}"),
            // The result is on the wrong side of `a`.
            "sadd" | "ssub" => format!(
                "%~falls = icmp slt {t} %~wrapped, {a}
                 %~should_fall = icmp {} {t} {b}, 0
                 %~overflows = xor i1 %~falls, %~should_fall",
                if operation == "sadd" { "slt" } else { "sgt" }
            ),
            "umul" => format!(
                "%~is_factor = icmp ne {t} {a}, 0
                 %~divisor = select i1 %~is_factor, {t} {a}, {t} 1
                 %~quotient = udiv {t} %~wrapped, %~divisor
                 %~differs = icmp ne {t} %~quotient, {b}
                 %~overflows = and i1 %~is_factor, %~differs"
            ),
            // Dividing by 0 or -1 could trap. Of those two, only -1 times the least number overflows.
            "smul" => format!(
                "%~next = add {t} {a}, 1
                 %~is_divisor = icmp ugt {t} %~next, 1
                 %~divisor = select i1 %~is_divisor, {t} {a}, {t} 1
                 %~quotient = sdiv {t} %~wrapped, %~divisor
                 %~differs = icmp ne {t} %~quotient, {b}
                 %~is_least = icmp eq {t} %~wrapped, {}
                 %~overflows = select i1 %~is_divisor, i1 %~differs, i1 %~is_least",
                self.least()
            ),
            _ => return None,
        };
        Some(format!("%~wrapped = {} {t} {a}, {b}\n{test}", &operation[1..]))
    }

    /// Reverses the bytes of `a`. Six are reversed as eight, or Intel's compiler for GPUs would find `bswap` again, at a
    /// width on which it fails.
    fn swapped(&self) -> String {
        let Self { t, bits, a, .. } = self;
        let whole = bits.next_power_of_two();
        let [widen, narrow] = if whole == *bits { ["bitcast"; 2] } else { ["zext", "trunc"] };
        let (mut lines, mut so_far) = (format!("%~wide = {widen} {t} {a} to i{whole}\n"), "0".to_owned());
        for from in (0..*bits).step_by(8) {
            _ = writeln!(
                lines,
                "%~down{from} = lshr i{whole} %~wide, {from}
                 %~byte{from} = and i{whole} %~down{from}, 255
                 %~up{from} = shl i{whole} %~byte{from}, {}
                 %~sum{from} = or i{whole} {so_far}, %~up{from}",
                whole - 8 - from
            );
            so_far = format!("%~sum{from}");
        }
        format!(
            "{lines}%~low = lshr i{whole} {so_far}, {}
             {narrow} i{whole} %~low to {t}",
            whole - bits
        )
    }
}
