//! Rewrites what macros cannot: kernels, shared memory and inline assembly. Every token stays on its line.

use std::borrow::Cow;
use std::collections::HashSet;
use std::ops::Range;

use anyaccel_core::driver::{first_token, is_word};

use crate::parts::Part;

/// What `__launch_bounds__` has become.
const BOUNDS: &str = "__anyaccel_bounds__";

/// The definition of a kernel that is no template.
struct Definition<'a> {
    namespaces: Vec<&'a str>,
    name: &'a str,
    has_c_linkage: bool,
    /// The arguments of its `__launch_bounds__`.
    bounds: Option<&'a str>,
}

enum Scope<'a> {
    /// With no names if it is anonymous.
    Namespace(Vec<&'a str>),
    Linkage {
        is_c: bool,
    },
    Other,
}

struct Translation<'a> {
    text: &'a str,
    tokens: Vec<&'a str>,
    /// What each token becomes.
    output: Vec<Cow<'a, str>>,
    scopes: Vec<Scope<'a>>,
    /// The first token of the statement or declaration at hand.
    start: usize,
    kernels: Vec<Definition<'a>>,
    templates: HashSet<&'a str>,
    /// The dynamic shared arrays outside functions, which may be declared again.
    arrays: HashSet<(Vec<&'a str>, &'a str)>,
}

/// Gives plain C++ with an entry for each kernel that its name alone picks out, numbered from `first`, and their symbols.
/// Only those of `part` get their entries.
pub(crate) fn translate(text: &str, first: usize, part: Part) -> (String, Vec<String>) {
    let tokens = tokens(text);
    let output = tokens.iter().map(|&token| token.into()).collect();
    let (scopes, kernels, templates, arrays) = Default::default();
    let mut translation = Translation { text, tokens, output, scopes, start: 0, kernels, templates, arrays };
    (0..translation.tokens.len()).for_each(|at| translation.visit(at));

    let (mut unit, mut copied) = (String::with_capacity(text.len()), 0);
    for (token, output) in translation.tokens.iter().zip(&translation.output) {
        let offset = translation.offset(token);
        unit.extend([&text[copied..offset], output]);
        copied = offset + token.len();
    }
    unit += "\n# 1 \"the entries of the kernels\"\n";
    let mut symbols = Vec::new();
    for kernel in &translation.kernels {
        let overloads = translation
            .kernels
            .iter()
            .filter(|k| (k.name, &k.namespaces) == (kernel.name, &kernel.namespaces));
        if overloads.count() == 1 && !translation.templates.contains(kernel.name) {
            unit.extend(kernel.namespaces.iter().map(|name| format!("namespace {name} {{ ")));
            if part.has(kernel.name) {
                unit += &entry(first + symbols.len(), kernel.name, kernel.bounds);
            }
            unit += &"}".repeat(kernel.namespaces.len());
            symbols.push(kernel.symbol());
        }
    }
    (unit, symbols)
}

/// Each token is a part of `text`. Line markers and pragmas are left out.
fn tokens(text: &str) -> Vec<&str> {
    let (mut tokens, mut rest) = (Vec::new(), text.trim_start());
    while !rest.is_empty() {
        let token = first_token(rest);
        let len = if token == "#" { rest.find('\n').unwrap_or(rest.len()) } else { token.len() };
        tokens.extend((token != "#").then_some(token));
        rest = rest[len..].trim_start();
    }
    tokens
}

/// The function that runs `kernel`, and the record of its parameters.
pub(crate) fn entry(number: usize, kernel: &str, bounds: Option<&str>) -> String {
    let bounds = bounds.unwrap_or("1024");
    format!(
        "extern \"C\" __attribute__((__flatten__, __visibility__(\"default\"))) void anyaccel_entry_{number}(\
         ::anyaccel::cpu::Shared* anyaccel_block, const void* const* anyaccel_arguments) {{ \
         ::anyaccel::cpu::run<&{kernel}>(&{kernel}, anyaccel_block, anyaccel_arguments); }} \
         extern \"C\" __attribute__((__used__, __visibility__(\"default\"))) constexpr auto anyaccel_record_{number} = \
         ::anyaccel::cpu::describe(&{kernel}, {number}, {bounds});\n"
    )
}

impl Definition<'_> {
    /// As a GPU's compiler would name it, apart from the parameters.
    fn symbol(&self) -> String {
        let parts = self.namespaces.iter().chain([&self.name]);
        let mangled: String = parts.map(|part| format!("{}{part}", part.len())).collect();
        match (self.has_c_linkage, self.namespaces.is_empty()) {
            (true, _) => self.name.into(),
            (false, true) => format!("_Z{mangled}v"),
            (false, false) => format!("_ZN{mangled}Ev"),
        }
    }
}

impl<'a> Translation<'a> {
    fn visit(&mut self, at: usize) {
        match self.tokens[at] {
            "{" => {
                self.scopes.push(match &self.tokens[self.start..at] {
                    ["namespace", names @ ..] | ["inline", "namespace", names @ ..] => {
                        Scope::Namespace(names.iter().copied().filter(|name| is_word(name)).collect())
                    }
                    ["extern", language] => Scope::Linkage { is_c: *language == "\"C\"" },
                    _ => Scope::Other,
                });
                self.start = at + 1;
            }
            "}" => {
                self.scopes.pop();
                self.start = at + 1;
            }
            ";" => self.start = at + 1,
            "__global__" => self.kernel(at),
            "__shared__" => self.shared(at),
            "asm" | "__asm" | "__asm__" => self.assembly(at),
            BOUNDS => self.erase(at..self.past_brackets(at + 1)),
            _ => {}
        }
    }

    fn token(&self, at: usize) -> &'a str {
        self.tokens.get(at).copied().unwrap_or_default()
    }

    fn offset(&self, token: &str) -> usize {
        token.as_ptr().addr() - self.text.as_ptr().addr()
    }

    fn erase(&mut self, range: Range<usize>) {
        self.output[range].fill("".into());
    }

    /// The token after the one at `at`, or after its partner if it opens a bracket.
    fn past_brackets(&self, mut at: usize) -> usize {
        let mut depth = 0;
        while at < self.tokens.len() {
            depth += i32::from(matches!(self.tokens[at], "(" | "["))
                - i32::from(matches!(self.tokens[at], ")" | "]"));
            at += 1;
            if depth <= 0 {
                break;
            }
        }
        at.min(self.tokens.len())
    }

    /// The tokens of the declaration at hand that are outside brackets, up to its `;` or `{`.
    fn declaration(&self) -> Vec<usize> {
        let more = |&at: &usize| (!matches!(self.token(at), ";" | "{" | "")).then(|| self.past_brackets(at));
        std::iter::successors(Some(self.start), more).collect()
    }

    fn namespaces(&self) -> Vec<&'a str> {
        let names =
            |scope: &Scope<'a>| if let Scope::Namespace(names) = scope { names.clone() } else { Vec::new() };
        self.scopes.iter().flat_map(names).collect()
    }

    fn kernel(&mut self, at: usize) {
        let declaration = self.declaration();
        let find = |word| declaration.iter().copied().find(|&at| self.token(at) == word);
        let is_name = |&at: &usize| {
            let token = self.token(at);
            self.token(at + 1) == "("
                && is_word(token)
                && !["__attribute__", "alignas", BOUNDS].contains(&token)
        };
        let name = declaration.iter().copied().filter(|&name| name > at).find(is_name);
        let is_template = find("template").is_some();
        // Being inline, a kernel is compiled within its entry only.
        let becomes = if is_template || find("inline").is_some() { "" } else { "inline" };
        let is_defined = declaration.last().is_some_and(|&end| self.token(end) == "{");
        let bounds = find(BOUNDS).and_then(|at| self.tokens.get(at + 2..self.past_brackets(at + 1) - 1));
        let bounds = bounds.and_then(|bounds| {
            Some(&self.text[self.offset(bounds.first()?)..self.offset(bounds.last()?) + bounds.last()?.len()])
        });
        let has_c_linkage =
            find("\"C\"").is_some() || matches!(self.scopes.last(), Some(Scope::Linkage { is_c: true }));
        self.output[at] = becomes.into();
        let Some(name) = name else { return };
        if is_template {
            self.templates.insert(self.token(name));
        } else if is_defined {
            let mut namespaces = self.namespaces();
            let qualifiers =
                self.tokens[..name].rchunks_exact(3).take_while(|three| three[1..] == [":", ":"]);
            namespaces.extend(qualifiers.map(|three| three[0]).collect::<Vec<_>>().into_iter().rev());
            self.kernels.push(Definition { namespaces, name: self.token(name), has_c_linkage, bounds });
        }
    }

    /// Makes `extern __shared__ T name[];` a pointer to the block's dynamic shared memory.
    fn shared(&mut self, at: usize) {
        let declaration = self.declaration();
        let Some(external) = declaration.iter().copied().find(|&at| self.token(at) == "extern") else {
            self.output[at] = "thread_local".into();
            return;
        };
        let in_function = matches!(self.scopes.last(), Some(Scope::Other));
        self.output[external] = "".into();
        self.output[at] = if in_function { "" } else { "static thread_local" }.into();
        let (reference, source) =
            if in_function { ("", "DynamicShared") } else { ("&", "LastingDynamicShared") };
        let mut is_open = false;
        for &at in &declaration {
            let token = self.token(at);
            if !is_open && is_word(token) && (self.token(at + 1), self.token(at + 2)) == ("[", "]") {
                if !in_function && !self.arrays.insert((self.namespaces(), token)) {
                    return self.erase(self.start..declaration[declaration.len() - 1]);
                }
                self.output[at] = format!("(*const {reference}{token})").into();
                self.erase(at + 1..at + 3);
                is_open = true;
            } else if is_open && matches!(token, "," | ";") {
                self.output[at] = format!(" = ::anyaccel::cpu::{source}(){token}").into();
                is_open = false;
            }
        }
    }

    /// Makes assembly an error wherever a kernel reaches it. An empty one only restrains the compiler, and stays.
    fn assembly(&mut self, at: usize) {
        let open = at + 1 + usize::from(is_word(self.token(at + 1)));
        let is_empty = self.token(open + 1) == "\"\"" && matches!(self.token(open + 2), ":" | ")");
        if self.token(open) == "(" && !is_empty && matches!(self.scopes.last(), Some(Scope::Other)) {
            self.erase(at..self.past_brackets(open));
            self.output[at] = "::anyaccel::cpu::inline_assembly()".into();
        }
    }
}
