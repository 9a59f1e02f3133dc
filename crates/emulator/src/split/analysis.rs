//! What an expression's value depends on, and what it does to its variables.

use super::outline::{Outline, takes_reference};
use super::tokens::{ASSIGNMENTS, Search, Token};
use super::tree::{Form, Role, Variable};

const BUILT_IN: &[&str] = &["blockIdx", "blockDim", "gridDim", "true", "false", "nullptr", "__null"];
/// Words that are part of a type or a cast, and do nothing.
const INERT: &[&str] = &[
    "const",
    "volatile",
    "typename",
    "sizeof",
    "alignof",
    "static_cast",
    "reinterpret_cast",
    "const_cast",
    "__builtin_inff",
    "__builtin_inf",
];
/// Functions of ours that only compute.
const PURE: &[&str] =
    &["min", "max", "umin", "umax", "abs", "sqrtf", "rsqrtf", "fminf", "fmaxf", "expf", "logf"];

/// How a value differs among the threads of a block.
#[derive(Debug, Clone, Copy, PartialEq, PartialOrd, Eq, Ord)]
pub(super) enum Level {
    /// Not at all.
    Uniform,
    /// Not at all, if they read it from memory at one moment.
    Loaded,
    /// By arithmetic on their indices, so that it can be worked out again at any time.
    Indexed,
    Varying,
}

impl Level {
    fn and(self, other: Self) -> Self {
        if (self.min(other), self.max(other)) == (Self::Loaded, Self::Indexed) {
            Self::Varying
        } else {
            self.max(other)
        }
    }
}

/// What one mention may do to a variable.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Use {
    Read,
    /// It is a write if the variable is no pointer and holds none, which its text does not show.
    Doubtful,
    Write,
    /// A pointer or a reference to it may be kept.
    Escape,
}

pub(super) struct Analysis<'a> {
    pub outline: &'a Outline<'a>,
    pub variables: &'a [Variable<'a>],
}

impl Analysis<'_> {
    /// Anything that is not known to be free of effects is `Varying`. `of` gives the level of a thread's variable.
    pub fn level(&self, tokens: &[Token<'_>], of: &dyn Fn(usize) -> Level) -> Level {
        self.level_within(tokens, of, 0)
    }

    fn level_within(&self, tokens: &[Token<'_>], of: &dyn Fn(usize) -> Level, depth: usize) -> Level {
        let mut level = Level::Uniform;
        for (at, &token) in tokens.iter().enumerate() {
            let (before, after) = (tokens.before(at), tokens.at(at + 1));
            let is_called =
                after == "(" || (after == "<" && !self.outline.definitions(token.text()).is_empty());
            level = level.and(match token {
                Token::Variable(number) => match self.variables[number].role {
                    Role::Type => Level::Uniform,
                    _ if is_called => Level::Varying,
                    Role::Constant | Role::Outcome => Level::Uniform,
                    Role::Memory | Role::HelperMemory { .. }
                        if self.variables[number].form == Form::Array =>
                    {
                        Level::Uniform
                    }
                    Role::Memory | Role::HelperMemory { .. } => Level::Loaded,
                    _ => of(number),
                },
                Token::Text(name) if token.is_word() => match name {
                    _ if before.is_any(&[".", "->"]) => {
                        if is_called {
                            Level::Varying
                        } else {
                            Level::Uniform
                        }
                    }
                    "threadIdx" => Level::Indexed,
                    "new" | "delete" | "asm" | "__asm" | "__asm__" => Level::Varying,
                    _ if token.is_any(BUILT_IN) || token.is_any(INERT) => Level::Uniform,
                    _ if is_called && !self.outline.definitions(name).is_empty() => {
                        self.of_function(name, depth)
                    }
                    _ if self.outline.is_type(token) => Level::Uniform,
                    _ if is_called => Level::Varying,
                    _ if self.outline.is_constant(name) => Level::Uniform,
                    _ => Level::Loaded,
                },
                // With no function's name before them, several arguments may be a constructor's.
                Token::Text("(")
                    if self.outline.definitions(before.text()).is_empty()
                        && tokens.inside(at).find_outer(0, &[","]).is_some() =>
                {
                    Level::Varying
                }
                Token::Text("->") => Level::Loaded,
                Token::Text("[") if !self.is_only_address(tokens, at) => Level::Loaded,
                Token::Text("*")
                    if !self.ends_operand(tokens, at) && !after.is_any(&[")", ">", "*", "const"]) =>
                {
                    Level::Loaded
                }
                Token::Text("(") if before == "]" || (before == ")" && self.ends_operand(tokens, at)) => {
                    Level::Varying
                }
                Token::Text("++" | "--" | "{") | Token::Copies(_) => Level::Varying,
                // Generated code is not looked into.
                Token::Text(text)
                    if token.is_any(ASSIGNMENTS) || (text.len() > 1 && text.ends_with(['(', ')'])) =>
                {
                    Level::Varying
                }
                _ => Level::Uniform,
            });
        }
        level
    }

    /// What a call adds to its arguments' level. Only a body that is one `return` is looked into.
    fn of_function(&self, name: &str, depth: usize) -> Level {
        if PURE.contains(&name) && self.outline.is_only_ours(name) {
            return Level::Uniform;
        }
        let mut level = Level::Uniform;
        for &number in self.outline.definitions(name) {
            let function = &self.outline.functions[number];
            let [_, Token::Text("return"), value @ .., Token::Text(";"), _] = self.outline.body(function)
            else {
                return Level::Varying;
            };
            if depth > 4
                || function.is_special
                || function.parameters.has(&["=", "&", "&&"])
                || function.specifiers.has(&["&"])
            {
                return Level::Varying;
            }
            let parts = function.parameters.parts(Token::is_word);
            let is_parameter = |token: Token<'_>| {
                token.is_word() && parts.iter().any(|part| part.len() > 1 && part.last() == Some(&token))
            };
            let mut value = value.to_vec();
            for at in 0..value.len() {
                if is_parameter(value[at]) && value.at(at + 1) != "(" {
                    value[at] = Token::Number(0);
                }
            }
            level = level.and(self.level_within(&value, &|_| Level::Varying, depth + 1));
        }
        level
    }

    /// Whether the bracket at `at` is that of `&pointer[index]`.
    fn is_only_address(&self, tokens: &[Token<'_>], at: usize) -> bool {
        let is_indexable = |number: usize| matches!(self.variables[number].form, Form::Pointer | Form::Array);
        at >= 2
            && tokens[at - 2] == "&"
            && tokens[at - 1].variable().is_some_and(is_indexable)
            && !self.ends_operand(tokens, at - 2)
            && !tokens.at(tokens.past(at)).is_any(&["[", ".", "->"])
            && !tokens[..at - 2].before(at - 2).is_any(&[")", ">"])
    }

    /// Whether an operand is sure to end before `at`, so that a `*` or `&` there has two.
    fn ends_operand(&self, tokens: &[Token<'_>], at: usize) -> bool {
        match tokens.before(at) {
            Token::Text(")") => {
                let Some(open) = tokens.opener(at - 1) else { return false };
                let is_call =
                    tokens.before(open).is_name() && !tokens.before(open).is_any(&["return", "else"]);
                let is_value = |token: Token<'_>| match token {
                    Token::Variable(number) => self.variables[number].role != Role::Type,
                    Token::Number(_) => true,
                    _ => {
                        token.is_any(&[")", "]", "x", "y", "z"])
                            || token.text().starts_with(|c: char| c.is_ascii_digit())
                            || self.outline.is_constant(token.text())
                    }
                };
                let is_statement = tokens.before(open).is_any(&["if", "for", "while"]);
                !is_statement && (is_call || is_value(tokens.before(at - 1)))
            }
            Token::Text(text) => {
                text == "]"
                    || (text.ends_with(|c: char| c.is_alphanumeric() || c == '_' || c == '.')
                        && !matches!(text, "return" | "else" | "."))
            }
            _ => true,
        }
    }

    /// Each mention of a variable, and what it may do.
    pub fn uses(&self, tokens: &[Token<'_>]) -> Vec<(usize, Use)> {
        let mentions = tokens.iter().enumerate().filter_map(|(at, token)| Some((at, token.variable()?)));
        mentions.map(|(at, number)| (number, self.use_at(tokens, at, &self.variables[number]))).collect()
    }

    fn use_at(&self, tokens: &[Token<'_>], mut start: usize, variable: &Variable<'_>) -> Use {
        // Widens the mention to the part of the variable that is meant, with any parentheses around it.
        let (mut end, mut is_indexed) = (start + 1, false);
        loop {
            let is_grouped = tokens.before(start) == "("
                && tokens.at(end) == ")"
                && !tokens.before(start - 1).is_name()
                && tokens.before(start - 1) != ">";
            match tokens.at(end).text() {
                "[" | "->" if variable.form == Form::Pointer => return Use::Read,
                "[" => (end, is_indexed) = (tokens.past(end), true),
                "->" => return Use::Read,
                "." if tokens.at(end + 2).is_any(&["(", "<"])
                    && !self.outline.definitions(tokens.at(end + 1).text()).is_empty() =>
                {
                    return Use::Escape;
                }
                "." => end += 2,
                "(" if variable.form != Form::Lambda => return Use::Escape,
                _ if is_grouped => (start, end) = (start - 1, end + 1),
                _ => break,
            }
        }
        let (before, after) = (tokens.before(start), tokens.at(end));
        let is_cast = |close: usize| tokens.at(close).is_any(&[")", ">"]) && tokens.before(close) == "&";
        let is_cast_to_reference =
            is_cast(start.wrapping_sub(1)) || (before == "(" && is_cast(start.wrapping_sub(2)));
        let is_bound = before == "=" && start >= 3 && tokens[start - 3].is_any(&["&", "&&"]);
        let is_argument = before.is_any(&["(", ",", "{"]) && after.is_any(&[")", ",", "}"]);
        let is_through_pointer = before == "*" && variable.form == Form::Pointer;
        let found = if (before == "&" && !self.ends_operand(tokens, start - 1))
            || is_cast_to_reference
            || is_bound
            || (is_argument && self.can_change_arguments(tokens, start))
        {
            Use::Escape
        } else if before.is_any(&["++", "--"])
            || after.is_any(&["++", "--"])
            || (after.is_any(ASSIGNMENTS) && !is_through_pointer)
        {
            Use::Write
        } else {
            Use::Read
        };
        match variable.form {
            _ if variable.is_const && found == Use::Write => Use::Read,
            Form::Unknown if is_indexed && variable.role != Role::Parameter && !variable.is_const => {
                Use::Escape
            }
            Form::Unknown | Form::Deduced if is_indexed && found != Use::Read => Use::Doubtful,
            _ => found,
        }
    }

    /// Whether the call with an argument at `at` may take it by reference.
    fn can_change_arguments(&self, tokens: &[Token<'_>], at: usize) -> bool {
        let Some(open) = tokens.opener(at) else { return false };
        let has_arguments = |name: &usize| tokens.past_angles(name + 1) == Some(open);
        let name = if tokens.before(open).is_any(&[">", ">>"]) {
            (0..open).rev().find(has_arguments)
        } else {
            open.checked_sub(1)
        };
        match name.map(|name| tokens[name]) {
            Some(Token::Variable(callee)) if self.variables[callee].form == Form::Lambda => {
                let text = self.lambda(callee);
                takes_reference(text.inside(text.past(0)))
            }
            Some(Token::Variable(callee)) if self.variables[callee].role != Role::Type => {
                self.outline.by_reference.contains("operator")
            }
            Some(Token::Text(name)) => self.outline.by_reference.contains(name),
            _ => false,
        }
    }

    /// The text of the lambda that a variable holds.
    pub fn lambda(&self, number: usize) -> &[Token<'_>] {
        match self.variables[number].value().unwrap_or_default() {
            &[Token::Variable(other)] => self.lambda(other),
            text => text,
        }
    }
}
