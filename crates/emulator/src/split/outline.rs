//! What a program declares outside its functions, and which functions reach what.
//!
//! Everything goes by bare names. Where several things share one, what holds for any of them is assumed of all.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::tokens::{ATTRIBUTES, INTEGERS, OTHER_TYPES, Search, Token, Unit};

/// Stands for the name of code that can run without being named: operators, constructors and initializers.
const UNNAMED: &str = "operator";
/// The same for a functor's body, which runs only where parentheses follow.
const FUNCTOR: &str = "operator()";
/// And for a constructor that needs several arguments, so that no conversion runs it.
const CONSTRUCTOR: &str = "constructor()";

type Names<'a> = HashSet<&'a str>;

/// A function's definition.
pub(super) struct Function<'a> {
    pub name: &'a str,
    pub namespace: Vec<&'a str>,
    /// Whether it is a member, has a qualified name, or is a template's specialization.
    pub is_special: bool,
    pub is_ours: bool,
    /// The parameters of its template.
    pub template: &'a [Token<'a>],
    /// What stands between those and its name.
    pub specifiers: &'a [Token<'a>],
    pub parameters: &'a [Token<'a>],
    /// Its tokens in the unit, with the braces.
    pub body: Range<usize>,
}

impl Function<'_> {
    pub fn is_kernel(&self) -> bool {
        self.specifiers.has(&["__global__"])
    }
}

#[derive(Default)]
pub(super) struct Outline<'a> {
    tokens: &'a [Token<'a>],
    pub functions: Vec<Function<'a>>,
    definitions: HashMap<&'a str, Vec<usize>>,
    /// Each name, code that runs when it is used, and whether that is ours.
    code: Vec<(&'a str, &'a [Token<'a>], bool)>,
    /// The namespaces in which each name is declared.
    pub homes: HashMap<&'a str, HashSet<Vec<&'a str>>>,
    pub types: Names<'a>,
    /// Other names for built-in types, and whether each is an integer.
    pub numbers: HashMap<&'a str, bool>,
    constants: Names<'a>,
    variables: Names<'a>,
    /// Functions that can change an argument.
    pub by_reference: Names<'a>,
    /// Functions that reach a barrier or a warp function.
    pub pausing: Names<'a>,
    /// Functions that reach a loop in which a thread may wait for another.
    pub spinning: Names<'a>,
    /// Whether a function's text may not show all that it does with other threads.
    pub has_hidden_effects: bool,
}

impl<'a> Outline<'a> {
    pub fn new(unit: &'a Unit<'a>) -> Self {
        let mut outline = Self { tokens: &unit.tokens, ..Self::default() };
        outline.scan(unit, 0..unit.tokens.len(), &[], None);
        outline.pausing = outline.reaching(["pause"].into(), &["fail", "poll"]);
        let polling = outline.reaching(["poll"].into(), &[]);
        let theirs = outline.functions.iter().filter(|function| !function.is_ours);
        let spins = theirs.filter(|function| spins(&outline, outline.body(function), &polling));
        outline.spinning = outline.reaching(spins.map(|function| function.name).collect(), &[]);
        let is_hidden =
            |names: &Names<'_>| [UNNAMED, FUNCTOR, CONSTRUCTOR].iter().any(|name| names.contains(name));
        outline.has_hidden_effects |= is_hidden(&outline.pausing)
            || is_hidden(&outline.spinning)
            || outline.reaching(["threadIdx"].into(), &["fail", "poll"]).contains(UNNAMED);
        outline
    }

    /// The numbers of the functions with this name.
    pub fn definitions(&self, name: &str) -> &[usize] {
        self.definitions.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn body(&self, function: &Function<'_>) -> &'a [Token<'a>] {
        &self.tokens[function.body.clone()]
    }

    pub fn is_only_ours(&self, name: &str) -> bool {
        self.definitions(name).iter().all(|&function| self.functions[function].is_ours)
    }

    pub fn is_constant(&self, name: &str) -> bool {
        self.constants.contains(name) && !self.variables.contains(name)
    }

    pub fn is_type(&self, token: Token<'_>) -> bool {
        let is_named = self.types.contains(token.text()) && !self.variables.contains(token.text());
        token.is_any(INTEGERS) || token.is_any(OTHER_TYPES) || is_named
    }

    /// Whether a `<` after this token starts a template's arguments.
    pub fn is_template(&self, token: Token<'_>) -> bool {
        self.types.contains(token.text()) || self.definitions.contains_key(token.text())
    }

    /// Whether the token at `at` uses one of `names`. Our own names are common words, and are only ever called.
    pub fn uses(&self, names: &Names<'_>, tokens: &[Token<'_>], at: usize) -> bool {
        let name = tokens[at].text();
        let can_be_passed =
            |&number: &usize| !self.functions[number].is_ours && !self.functions[number].is_kernel();
        let is_called = || tokens.at(tokens.past_angles(at + 1).unwrap_or(at + 1)) == "(";
        names.contains(name)
            && (is_called() || name == "threadIdx" || self.definitions(name).iter().any(can_be_passed))
    }

    /// Whether an instance of this kernel may have a function that pauses or spins among its template's arguments.
    pub fn is_given_pausing_function(&self, kernel: &str) -> bool {
        let tokens = self.tokens;
        (0..tokens.len()).filter(|&at| tokens[at] == kernel).any(|at| {
            let mut arguments = at + 1..tokens.past_angles(at + 1).unwrap_or(at);
            arguments.any(|at| self.uses(&self.pausing, tokens, at) || self.uses(&self.spinning, tokens, at))
        })
    }

    /// `names` with every function that reaches one of them by a way that avoids `except`.
    fn reaching(&self, mut names: Names<'a>, except: &[&str]) -> Names<'a> {
        let mut count = 0;
        while count < names.len() {
            count = names.len();
            for &(name, code, is_ours) in &self.code {
                let is_visible = |token: Token<'_>| {
                    let mut definitions = self.definitions(token.text()).iter();
                    !is_ours
                        || token == "threadIdx"
                        || definitions.any(|&number| self.functions[number].is_ours)
                };
                let reaches = |at| self.uses(&names, code, at) && is_visible(code[at]);
                let is_spared = is_ours && except.contains(&name);
                if !is_spared && !names.contains(name) && (0..code.len()).any(reaches) {
                    names.insert(name);
                }
            }
        }
        names
    }

    /// Goes through the declarations of a namespace or a class.
    fn scan(&mut self, unit: &Unit<'a>, range: Range<usize>, namespace: &[&'a str], class: Option<&'a str>) {
        let (tokens, mut start, mut at) = (&self.tokens[..range.end], range.start, range.start);
        while let Some(stop) = tokens.find_outer(at, &[";", "{"]) {
            at = tokens.past(stop);
            let (template, head) = self.take_template(&tokens[start..stop]);
            let inside = stop + 1..(at - 1).max(stop + 1);
            let (function, is_ours) = (function_name(head), unit.places[stop].is_ours());
            if unit.places[stop].is_internal() {
                // Its names would only be mistaken for the program's.
            } else if tokens[stop] == ";" {
                if let Some(value) =
                    head.find_outer(0, &["=", "{"]).filter(|_| !is_ours && function.is_none())
                {
                    self.code.extend((head[0] != "using").then_some((UNNAMED, &head[value..], false)));
                }
                self.declare(head, function, namespace, class.is_some());
            } else if head.at(0) == "namespace" || head.at(1) == "namespace" {
                let names =
                    head.iter().filter(|name| name.is_word() && !name.is_any(&["inline", "namespace"]));
                let inner: Vec<_> = namespace.iter().copied().chain(names.map(|name| name.text())).collect();
                self.constants.extend(&inner);
                self.scan(unit, inside, &inner, None);
            } else if head.at(0) == "extern" && head.len() == 2 {
                self.scan(unit, inside, namespace, None);
            } else if let Some((name, open)) = function {
                let initializes_member =
                    head.find_outer(open, &[":"]).is_some() && !head.before(head.len()).is_any(&[")", "}"]);
                if initializes_member {
                    continue;
                }
                let is_constructor =
                    Some(head[name].text()) == class || head.at(name.wrapping_sub(2)) == head[name];
                let text = match head[name].text() {
                    "operator" if head.at(name + 1) == "(" => FUNCTOR,
                    _ if is_constructor && needs_several(head.inside(open)) => CONSTRUCTOR,
                    _ if is_constructor => UNNAMED,
                    text => text,
                };
                // Splitting would end a variable's life too soon.
                self.has_hidden_effects |= head.before(name) == "~" && !inside.is_empty() && !is_ours;
                self.declare(head, function, namespace, class.is_some());
                let is_kernel = head.has(&["__global__"]);
                // Our own constructors and operators hide nothing.
                if !is_ours || ![UNNAMED, FUNCTOR, CONSTRUCTOR].contains(&text) {
                    let code = &tokens[stop - head.len() + open..at];
                    self.code.push((text, code, is_ours));
                    self.code.extend((text == CONSTRUCTOR).then_some((head[name].text(), code, is_ours)));
                }
                self.definitions.entry(text).or_default().push(self.functions.len());
                let is_specialization = template.is_empty() && tokens[start..stop].has(&["template"]);
                self.functions.push(Function {
                    name: text,
                    namespace: namespace.into(),
                    is_special: class.is_some()
                        || (!is_kernel && (is_specialization || head.before(name) == "::")),
                    is_ours,
                    template,
                    specifiers: &head[..name],
                    parameters: head.inside(open),
                    body: stop..at,
                });
            } else if let Some(key) =
                head.find_outer(0, &["=", "enum", "struct", "class", "union"]).filter(|&key| head[key] != "=")
            {
                let mut name = key + 1 + usize::from(head.at(key + 1).is_any(&["class", "struct"]));
                while head.at(name).is_any(ATTRIBUTES) {
                    name = head.past(name + 1);
                }
                let name = head.at(name).text();
                self.types.insert(name);
                self.add_home(name, namespace);
                if head[key] == "enum" {
                    for part in tokens[inside].parts(|_| false) {
                        self.constants.insert(part.at(0).text());
                        self.add_home(part.at(0).text(), namespace);
                    }
                } else {
                    self.scan(unit, inside, namespace, Some(name));
                }
                if head.has(&["typedef"]) {
                    self.types.insert(tokens.at(at).text());
                    at = tokens.find_outer(at, &[";"]).unwrap_or(at);
                }
            } else {
                // The braces are an initializer's.
                continue;
            }
            start = at;
        }
    }

    /// Notes the parameters of a declaration's template. Gives them, and the rest of it.
    fn take_template(&mut self, mut head: &'a [Token<'a>]) -> (&'a [Token<'a>], &'a [Token<'a>]) {
        while head.at(0).is_any(&["public", "private", "protected"]) {
            head = head.get(2..).unwrap_or_default();
        }
        let Some(end) = head.past_angles(1).filter(|_| head[0] == "template") else { return (&[], head) };
        // Where the list ends in `>>`, the first half is its last parameter's.
        let template = &head[2..if head[end - 1] == ">" { end - 1 } else { end }];
        for (name, is_type) in template_parameters(template) {
            if is_type { &mut self.types } else { &mut self.constants }.insert(name);
        }
        (template, &head[end..])
    }

    fn declare(
        &mut self,
        head: &'a [Token<'a>],
        function: Option<(usize, usize)>,
        namespace: &[&'a str],
        is_member: bool,
    ) {
        if let Some((name, open)) = function {
            if takes_reference(head.inside(open)) {
                self.by_reference.insert(head[name].text());
            }
            if !is_member {
                self.add_home(head[name].text(), namespace);
            }
            return;
        }
        if head.at(0) == "using" && head.at(2) != "=" || head.at(0) == "static_assert" {
            return;
        }
        let is_type = head.has(&["typedef", "using"]);
        let specifiers = &head[..head.find_outer(0, &["="]).unwrap_or(head.len())];
        let is_constant = specifiers.has(&["constexpr"])
            || (specifiers.has(&["const"]) && !specifiers.has(&["*", "&", "<", "volatile"]));
        for part in head.parts(|token| token.is_word()) {
            let end = part.find_outer(0, &["=", "[", "{"]).unwrap_or(part.len());
            let name = part.before(end).text();
            if is_type {
                self.types.insert(name);
                self.note_number(name, head);
            } else if is_constant {
                self.constants.insert(name);
            } else if !is_member || head.has(&["static"]) {
                self.variables.insert(name);
            }
            if !is_member {
                self.add_home(name, namespace);
            }
        }
    }

    fn note_number(&mut self, name: &'a str, alias: &[Token<'a>]) {
        let mut words = alias.iter().filter(|token| !token.is_any(&["typedef", "using", "=", name]));
        let is_integer =
            |token: &Token<'_>| token.is_any(INTEGERS) || self.numbers.get(token.text()) == Some(&true);
        if words.clone().all(is_integer) {
            self.numbers.entry(name).or_insert(true);
        } else if words.all(|token| token.is_any(OTHER_TYPES)) || self.numbers.contains_key(name) {
            self.numbers.insert(name, false);
        }
    }

    fn add_home(&mut self, name: &'a str, namespace: &[&'a str]) {
        self.homes.entry(name).or_default().insert(namespace.into());
    }
}

/// Each parameter that has a name, and whether it is a type.
pub(super) fn template_parameters<'a>(template: &[Token<'a>]) -> Vec<(&'a str, bool)> {
    let mut parameters = Vec::new();
    for part in template.parts(Token::is_word) {
        let part = &part[..part.find_outer(0, &["="]).unwrap_or(part.len())];
        let name = part.before(part.len());
        if part.len() > 1 && name.is_word() && !name.is_any(INTEGERS) && part.before(part.len() - 1) != "::" {
            parameters.push((name.text(), part.len() <= 3 && part[0].is_any(&["class", "typename"])));
        }
    }
    parameters
}

/// Whether any of a function's parameters is a reference through which it can write.
pub(super) fn takes_reference(parameters: &[Token<'_>]) -> bool {
    let can_write =
        |part: &&[Token<'_>]| part.has(&["&", "&&"]) && (!part.has(&["const"]) || part.has(&["*"]));
    parameters.parts(Token::is_word).iter().any(can_write)
}

fn needs_several(parameters: &[Token<'_>]) -> bool {
    parameters.parts(Token::is_word).get(1).is_some_and(|second| !second.has(&["=", "..."]))
}

/// Where a function's name is, and where its parameters open, if `head` declares one.
fn function_name(head: &[Token<'_>]) -> Option<(usize, usize)> {
    let mut at = 0;
    while at < head.len() && !head[at].is_any(&["=", ":", "typedef", "using", "static_assert"]) {
        if head[at] == "operator" {
            return Some((at, head.find_outer(head.past(at + 1), &["("])?));
        }
        let next = head.past_angles(at + 1).unwrap_or_else(|| head.past(at));
        let is_name = head[at].is_word() && !head[at].is_any(ATTRIBUTES) && head[at] != "decltype";
        if is_name && head.at(next) == "(" && !head.at(next + 1).is_any(&["*", "&"]) {
            return Some((at, next));
        }
        at = next;
    }
    None
}

/// Whether a loop polls memory. One that counts, and drops what its atomics give, does not.
fn spins(outline: &Outline<'_>, body: &[Token<'_>], polling: &Names<'_>) -> bool {
    let polls = |range: Range<usize>, counts: bool| {
        range.into_iter().any(|at| {
            let starts_statement = body.before(at).is_any(&[";", "{", "}", ")", "else"])
                && body.opener(at).is_some_and(|open| body[open] == "{");
            let is_dropped = starts_statement && body[at].text().starts_with("atomic");
            outline.uses(polling, body, at) && !(counts && is_dropped)
        })
    };
    (0..body.len()).any(|at| match body[at].text() {
        "goto" => polls(0..body.len(), false),
        "do" => polls(at..statement_end(body, at + 1), false),
        "for" | "while" => {
            let head = body.inside(at + 1);
            let counts = body[at] == "for" && head.before(head.len()) != ";";
            polls(at..statement_end(body, at), counts)
        }
        _ => false,
    })
}

/// The token after the statement that starts at `at`.
pub(super) fn statement_end(tokens: &[Token<'_>], mut at: usize) -> usize {
    // Without recursion, as a chain of `else if` can have any length.
    loop {
        at = match tokens.at(at).text() {
            "if" | "for" | "while" | "switch" => {
                at = tokens.past(at + 1 + usize::from(tokens.at(at + 1) == "constexpr"));
                continue;
            }
            "{" => tokens.past(at),
            _ => tokens.find_outer(at, &[";"]).map_or(tokens.len(), |end| end + 1),
        };
        if tokens.at(at) != "else" {
            return at.min(tokens.len());
        }
        at += 1;
    }
}
