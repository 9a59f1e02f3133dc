//! Preprocessed C++ as tokens, and the ways to find things among them.

use std::ops::Range;

use anyaccel_core::driver::{first_token, is_word, portable_headers};

/// The longer come first.
const OPERATORS: [&str; 23] = [
    "<<=", ">>=", "...", "::", "->", "++", "--", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||", "+=", "-=",
    "*=", "/=", "%=", "&=", "|=", "^=",
];
pub(super) const ASSIGNMENTS: &[&str] = &["=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="];
pub(super) const INTEGERS: &[&str] = &["char", "short", "int", "long", "signed", "unsigned"];
pub(super) const OTHER_TYPES: &[&str] = &["float", "double", "bool", "void"];
/// Words whose parentheses hold no parameters.
pub(super) const ATTRIBUTES: &[&str] = &["__attribute__", "alignas", "__anyaccel_bounds__"];

/// A piece of source, or a name that the splitting makes. The numbers are those of variables.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Token<'a> {
    Text(&'a str),
    Number(usize),
    Variable(usize),
    TypeOf(usize),
    /// Every thread's copy of a variable.
    Copies(usize),
    /// The function that gives the types in a call of this one.
    SignatureOf(&'a str),
    /// The threads that have come to this place.
    Active,
}

pub(super) type Tokens<'a> = Vec<Token<'a>>;

impl<'a> Token<'a> {
    pub fn text(self) -> &'a str {
        if let Self::Text(text) = self { text } else { "" }
    }

    pub fn variable(self) -> Option<usize> {
        if let Self::Variable(variable) = self { Some(variable) } else { None }
    }

    pub fn is_word(self) -> bool {
        !self.text().is_empty() && is_word(self.text())
    }

    pub fn is_name(self) -> bool {
        self.is_word() || matches!(self, Self::Variable(_))
    }

    pub fn is_any(self, texts: &[&str]) -> bool {
        texts.contains(&self.text())
    }
}

impl PartialEq<&str> for Token<'_> {
    fn eq(&self, text: &&str) -> bool {
        self.text() == *text
    }
}

/// Where a token was before preprocessing.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Place<'a> {
    line: usize,
    /// With its quotes.
    file: &'a str,
}

impl Place<'_> {
    /// Makes what follows seem to be at this place.
    pub fn marker(self) -> String {
        format!("\n# {} {}\n", self.line, self.file)
    }

    /// Whether it is in a header that no program's own code uses.
    pub fn is_internal(self) -> bool {
        ["elementary", "entry", "split"]
            .iter()
            .any(|name| self.file == format!("\"include/anyaccel/cpu_{name}.h\""))
    }

    pub fn is_ours(self) -> bool {
        let name = self.file.trim_matches('"').strip_prefix("include/").unwrap_or_default();
        name.starts_with("anyaccel/")
            || (!name.is_empty() && portable_headers().any(|header| header.0 == name))
    }
}

/// A whole program. Line markers and pragmas are not among its tokens.
pub(super) struct Unit<'a> {
    text: &'a str,
    pub tokens: Tokens<'a>,
    pub places: Vec<Place<'a>>,
}

impl<'a> Unit<'a> {
    pub fn new(text: &'a str) -> Self {
        let (mut tokens, mut places, mut place, mut rest) = (Vec::new(), Vec::new(), Place::default(), text);
        while !rest.is_empty() {
            let token = &rest[..token_len(rest)];
            rest = &rest[token.len()..];
            if let Some(directive) = token.strip_prefix('#') {
                let (line, file) = directive.trim_start().split_once(' ').unwrap_or_default();
                if let Ok(line) = line.parse::<usize>() {
                    place = Place { line: line.saturating_sub(1), file: first_token(file) };
                }
            } else if !token.starts_with(char::is_whitespace) {
                tokens.push(Token::Text(token));
                places.push(place);
            }
            place.line += token.bytes().filter(|&byte| byte == b'\n').count();
        }
        Self { text, tokens, places }
    }

    /// The text with each range of tokens replaced. An empty range inserts before its token.
    pub fn edited(&self, mut edits: Vec<(Range<usize>, String)>) -> String {
        let offset = |at: usize| match self.tokens.get(at) {
            Some(token) => token.text().as_ptr().addr() - self.text.as_ptr().addr(),
            None => self.text.len(),
        };
        edits.sort_by_key(|edit| edit.0.start);
        let (mut text, mut copied) = (String::with_capacity(self.text.len()), 0);
        for (range, replacement) in edits {
            text.extend([&self.text[copied..offset(range.start)], &replacement]);
            text.extend(self.places.get(range.end).map(|place| place.marker()));
            copied = offset(range.end);
        }
        text + &self.text[copied..]
    }
}

fn token_len(text: &str) -> usize {
    let (first, bytes) = (first_token(text), text.as_bytes());
    if first == "#" {
        return text.find('\n').unwrap_or(text.len());
    }
    if bytes[0].is_ascii_digit() || (first == "." && bytes.get(1).is_some_and(u8::is_ascii_digit)) {
        let goes_on = |pair: &[u8]| match pair[1] {
            b'+' | b'-' => b"eEpP".contains(&pair[0]),
            next => next.is_ascii_alphanumeric() || b"_.'".contains(&next),
        };
        return 1 + bytes.windows(2).take_while(|pair| goes_on(pair)).count();
    }
    let after = &text[first.len()..];
    if matches!(first, "L" | "u" | "U" | "u8") && after.starts_with(['"', '\'']) {
        return first.len() + first_token(after).len();
    }
    let can_join = first.len() == 1 && bytes[0].is_ascii_punctuation();
    let operator =
        if can_join { OPERATORS.iter().find(|operator| text.starts_with(**operator)) } else { None };
    operator.map_or(first.len(), |operator| operator.len())
}

/// Finds things in a list of tokens. Beyond either end, each token is empty.
pub(super) trait Search<'a> {
    fn at(&self, at: usize) -> Token<'a>;
    fn before(&self, at: usize) -> Token<'a>;
    fn has(&self, texts: &[&str]) -> bool;
    /// The next token, or the one after its partner if this one opens a bracket.
    fn past(&self, at: usize) -> usize;
    /// The token after the template's arguments that start at `at`. `None` if that is no `<`, or has no partner.
    fn past_angles(&self, at: usize) -> Option<usize>;
    /// The first of `texts` from `at` on that is in no bracket that opens on the way.
    fn find_outer(&self, at: usize, texts: &[&str]) -> Option<usize>;
    /// The innermost bracket that is open at `at`.
    fn opener(&self, at: usize) -> Option<usize>;
    /// What the brackets that open at `at` hold.
    fn inside(&self, at: usize) -> &[Token<'a>];
    /// Whether they are a lambda that is not called on the spot.
    fn is_lambda(&self) -> bool;
    /// The parts between commas. A name with angle brackets is one piece if `is_template` says so.
    fn parts(&self, is_template: impl Fn(Token<'a>) -> bool) -> Vec<&[Token<'a>]>;
}

impl<'a> Search<'a> for [Token<'a>] {
    fn at(&self, at: usize) -> Token<'a> {
        self.get(at).copied().unwrap_or(Token::Text(""))
    }

    fn before(&self, at: usize) -> Token<'a> {
        self.at(at.wrapping_sub(1))
    }

    fn has(&self, texts: &[&str]) -> bool {
        self.iter().any(|token| token.is_any(texts))
    }

    fn past(&self, mut at: usize) -> usize {
        let mut depth = 0;
        loop {
            match self.at(at).text() {
                "(" | "[" | "{" => depth += 1,
                ")" | "]" | "}" => depth -= 1,
                _ => {}
            }
            at += 1;
            if depth <= 0 || at >= self.len() {
                return at;
            }
        }
    }

    fn past_angles(&self, mut at: usize) -> Option<usize> {
        let mut depth = 0;
        while at < self.len() {
            match self[at].text() {
                "<" => depth += 1,
                _ if depth == 0 => return None,
                ">" => depth -= 1,
                ">>" => depth -= 2,
                ";" | "{" | "}" | ")" | "]" => return None,
                _ => {}
            }
            at = self.past(at);
            if depth <= 0 {
                return Some(at);
            }
        }
        None
    }

    fn find_outer(&self, mut at: usize, texts: &[&str]) -> Option<usize> {
        while at < self.len() && !self[at].is_any(texts) {
            at = self.past(at);
        }
        (at < self.len()).then_some(at)
    }

    fn opener(&self, at: usize) -> Option<usize> {
        let mut depth = 0;
        (0..at).rev().find(|&at| {
            depth +=
                i32::from(self[at].is_any(&[")", "]", "}"])) - i32::from(self[at].is_any(&["(", "[", "{"]));
            depth < 0
        })
    }

    fn inside(&self, at: usize) -> &[Token<'a>] {
        self.get(at + 1..self.past(at) - 1).unwrap_or_default()
    }

    fn is_lambda(&self) -> bool {
        self.at(0) == "[" && self.find_outer(0, &["{"]).is_some_and(|body| self.past(body) == self.len())
    }

    fn parts(&self, is_template: impl Fn(Token<'a>) -> bool) -> Vec<&[Token<'a>]> {
        let (mut parts, mut start, mut at) = (Vec::new(), 0, 0);
        while at < self.len() {
            if self[at] == "," {
                parts.push(&self[start..at]);
                start = at + 1;
            }
            let arguments =
                if self.at(at + 1) == "<" && is_template(self[at]) { self.past_angles(at + 1) } else { None };
            at = arguments.unwrap_or_else(|| self.past(at));
        }
        parts.extend((!self.is_empty()).then(|| &self[start..]));
        parts
    }
}
