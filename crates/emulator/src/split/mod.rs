//! Rewrites a kernel so that one call runs a whole block: as loops over its threads, split where threads meet.
//!
//! That needs no fibers, and lets the compiler run several threads in one vector instruction. A strided loop goes
//! outside the loop over threads, so that memory is read in order. This is no C++ compiler: it knows no types, and
//! leaves those to `decltype`. A kernel that it does not fully understand stays as it is, and so does the whole
//! program if the result does not compile.
//!
//! - `outline` finds the program's functions, and which of them pause.
//! - `parse` and `meetings` make a `tree` of a kernel's statements, with those functions written out in it.
//! - `control` and `region` write the new body, on what `analysis` and `loops` tell, for `include/cpu_split.h`.
//! - `storage` chooses how each variable is kept between the loops over threads, and `prefetch` what is loaded early.

mod analysis;
mod control;
mod loops;
mod meetings;
mod outline;
mod parse;
mod prefetch;
mod region;
mod storage;
mod tokens;
mod tree;

use std::collections::BTreeMap;

use crate::parts::Part;
use analysis::Analysis;
use outline::{Function, Outline};
use parse::Parser;
use tokens::Unit;
use tree::{Attempt, require};

/// This module's own source, since a change to it changes what is compiled.
pub(crate) const SOURCE: [&str; 12] = [
    include_str!("analysis.rs"),
    include_str!("control.rs"),
    include_str!("loops.rs"),
    include_str!("meetings.rs"),
    include_str!("mod.rs"),
    include_str!("outline.rs"),
    include_str!("parse.rs"),
    include_str!("prefetch.rs"),
    include_str!("region.rs"),
    include_str!("storage.rs"),
    include_str!("tokens.rs"),
    include_str!("tree.rs"),
];

/// Gives the preprocessed `text` with every kernel of `part` split that can be, or `None` if nothing changes.
pub(crate) fn split(text: &str, is_for_gcc: bool, part: Part) -> Option<String> {
    let unit = Unit::new(text);
    let outline = Outline::new(&unit);
    let (mut edits, mut signatures) = (Vec::new(), BTreeMap::new());
    for function in outline.functions.iter().filter(|function| !function.is_ours) {
        let is_wanted = function.is_kernel() && part.has(function.name);
        match is_wanted.then(|| split_kernel(&unit, &outline, function, is_for_gcc)) {
            Some(Ok((body, used))) => {
                edits.push((function.body.clone(), body));
                signatures.extend(used);
            }
            _ if is_for_gcc => {
                let pragmas = loops::unrollings(&outline, function);
                edits.extend(pragmas.into_iter().map(|(at, pragma)| (at..at, pragma)));
            }
            _ => {}
        }
    }
    edits.extend(signatures.into_iter().map(|(at, signature)| (at..at, signature)));
    (!edits.is_empty()).then(|| unit.edited(edits))
}

/// The kernel's new body, and the functions that it needs, each with the token before which it goes.
fn split_kernel<'a>(
    unit: &'a Unit<'a>,
    outline: &'a Outline<'a>,
    kernel: &'a Function<'a>,
    is_for_gcc: bool,
) -> Attempt<(String, Vec<(usize, String)>)> {
    require(!outline.has_hidden_effects, "an operator or a constructor that depends on its thread")?;
    require(!outline.spinning.contains(kernel.name), "a loop in which a thread may wait for another")?;
    require(
        !outline.is_given_pausing_function(kernel.name),
        "a function that pauses as a template's argument",
    )?;
    let mut parser = Parser::new(unit, outline, kernel);
    let statements = parser.kernel()?;
    let body = control::write(&Analysis { outline, variables: &parser.variables }, &statements, is_for_gcc)?;
    let mut signatures = Vec::new();
    for &helper in parser.helpers.iter().flat_map(|name| outline.definitions(name)) {
        signatures.push((outline.functions[helper].body.end, meetings::signature(&parser, helper)?));
    }
    Ok((body, signatures))
}
