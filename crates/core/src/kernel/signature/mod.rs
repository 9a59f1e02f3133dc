//! The types of a kernel's parameters, as its own compiler sees them.
//!
//! Lines are added to the source that make any C++ compiler spell those types in one symbol, so they travel with the
//! code, through the cache and into a ready binary. The lines must name each kernel. A glance at the source finds most;
//! the rest, such as those that macros define, are named in a second compilation that makes no code for them.

mod definitions;
mod parameter;

use std::collections::HashMap;
use std::fmt::Write;

pub(super) use self::definitions::parameter_text;
pub(super) use self::parameter::Parameter;
use super::cache::digest;
use crate::driver::{Compiled, Compiler, DriverResult, Failure, Source, kernels_in};

const CODES: &str = include_str!("codes.h");
/// The file in which a compiler sees the added lines.
const PLACE: &str = "the signatures of the kernels";
const SYMBOL: &[u8] = b"_Z19anyaccel_signatures";
/// Among the codes, marks one that stands for a kernel's name. Its parameters follow.
const IS_NAME: u64 = 1 << 62;

const NARROW_FLOATS: &str =
    "ANYACCEL_SIGNATURE_OF(__float2half, f16) ANYACCEL_SIGNATURE_OF(__float2half2_rn, f16)
ANYACCEL_SIGNATURE_OF(__float2bfloat16, bf16) ANYACCEL_SIGNATURE_OF(__float2bfloat162_rn, bf16)\n";
/// After this, a kernel is an inline function that nothing calls.
const WITHOUT_CODE: &str = "#undef __global__\n#define __global__ inline __device__\n\
    #undef __launch_bounds__\n#define __launch_bounds__(...)\n#undef __grid_constant__\n#define __grid_constant__\n";

/// A compiler whose code has signatures.
pub(super) struct Signing<'a> {
    pub compiler: &'a dyn Compiler,
    /// Whether only the signatures of the source's names are wanted, and no code.
    pub is_probe: bool,
}

impl Compiler for Signing<'_> {
    fn identity(&self) -> String {
        let texts = digest((CODES, NARROW_FLOATS, WITHOUT_CODE));
        format!("{} {} {texts}", self.compiler.identity(), self.is_probe)
    }

    fn compile(&self, source: &Source) -> DriverResult<Compiled> {
        let mut compiled = if self.is_probe { self.probe(source) } else { self.sign(source) }?;
        if compiled.kernels.is_empty() {
            compiled.kernels = kernels_in(&compiled.image);
        }
        Ok(compiled)
    }
}

impl Signing<'_> {
    fn sign(&self, source: &Source) -> DriverResult<Compiled> {
        let mut kernels = definitions::plain_kernels(&source.text);
        kernels.extend(source.names.iter().map(|name| (name.clone(), name.clone())));
        if kernels.is_empty() {
            return self.compiler.compile(source);
        }
        match self.compiler.compile(&with_signatures(source, &kernels, "")) {
            // The glance was wrong, or the user's mistake has spread to our lines, which the log should not show.
            Err(error) if error.failure() == Failure::Compile && error.to_string().contains(PLACE) => {
                self.compiler.compile(source)
            }
            compiled => compiled,
        }
    }

    /// If the names cannot be used, it gives the program as it stands, so that the cache has an answer next time.
    fn probe(&self, source: &Source) -> DriverResult<Compiled> {
        let kernels: Vec<_> = source.names.iter().map(|name| (name.clone(), name.clone())).collect();
        let source = Source { names: Vec::new(), ..source.clone() };
        for prefix in [WITHOUT_CODE, ""] {
            match self.compiler.compile(&with_signatures(&source, &kernels, prefix)) {
                Err(error) if error.failure() == Failure::Compile => {}
                compiled => return compiled,
            }
        }
        self.compiler.compile(&source)
    }
}

/// Each of `kernels` is the name by which it will be asked for, and the one that C++ knows at the end of the source.
fn with_signatures(source: &Source, kernels: &[(String, String)], prefix: &str) -> Source {
    let place = format!("#line 1 \"{PLACE}\"\n");
    let mut text = [&place, CODES, prefix, &source.text, "\n", &place, NARROW_FLOATS].concat();
    let mut types = Vec::new();
    for (number, (name, expression)) in kernels.iter().enumerate() {
        let _ = writeln!(text, "ANYACCEL_SIGNATURE({number}, {}ull, {expression})", code_of(name));
        types.push(format!("anyaccel_Signature{number}"));
    }
    let _ = writeln!(text, "ANYACCEL_SIGNATURES({})", types.join(", "));
    Source { text, ..source.clone() }
}

fn code_of(name: &str) -> u64 {
    let name = name.replace(char::is_whitespace, "");
    IS_NAME + digest(name.trim_start_matches("::")) as u64 % IS_NAME
}

/// Those of one image, by the codes of their kernels' names.
#[derive(Default)]
pub(super) struct Signatures(HashMap<u64, Vec<Parameter>>);

impl Signatures {
    /// Takes the words of an image that may be symbols.
    pub fn among<'a>(mut words: impl Iterator<Item = &'a [u8]>) -> Self {
        let mut signatures = Self::default();
        let Some(symbol) = words.find(|word| word.starts_with(SYMBOL)) else { return signatures };
        let symbol = String::from_utf8_lossy(symbol);
        // A template's argument of the type `unsigned long long` is mangled as in `Ly42E`.
        let numbers = symbol.split("Ly").skip(1).filter_map(|rest| rest.split_once('E')?.0.parse().ok());
        let codes: Vec<u64> = numbers.collect();
        for kernel in codes.chunk_by(|_, next| next & IS_NAME == 0) {
            signatures.0.insert(kernel[0], kernel[1..].iter().map(|&code| Parameter::decode(code)).collect());
        }
        signatures
    }

    pub fn of(&self, name: &str) -> Option<Vec<Parameter>> {
        self.0.get(&code_of(name)).cloned()
    }
}
