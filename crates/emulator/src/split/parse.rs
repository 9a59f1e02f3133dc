//! Reads a function's statements and declarations, and ties each local name to its variable.

use super::outline::{Function, Outline, statement_end, template_parameters};
use super::tokens::{ATTRIBUTES, INTEGERS, OTHER_TYPES, Place, Search, Token, Tokens, Unit};
use super::tree::{Attempt, Branch, Form, Jump, Loop, Role, Statement, Variable, require};

const STORAGE: &[&str] = &["static", "extern", "__shared__", "thread_local", "__thread"];
const QUALIFIERS: &[&str] = &["const", "volatile", "constexpr", "typedef", "typename", "register", "struct"];
/// Bounds on the recursion here, and on how much helpers that call helpers can multiply.
const MOST_NESTING: usize = 48;
const MOST_VARIABLES: usize = 2000;

pub(super) struct Parser<'a> {
    pub unit: &'a Unit<'a>,
    pub outline: &'a Outline<'a>,
    pub kernel: &'a Function<'a>,
    pub variables: Vec<Variable<'a>>,
    /// The helpers that have been written out.
    pub helpers: Vec<&'a str>,
    pub frame: Frame<'a>,
    /// How many loops and calls have a number.
    pub numbered: usize,
    nesting: usize,
}

/// What belongs to the function that is being read.
#[derive(Default)]
pub(super) struct Frame<'a> {
    /// The variables in scope. The innermost come last.
    pub names: Vec<usize>,
    /// For a helper, the variables for its types and its result.
    pub signature: Option<usize>,
    pub result: Option<usize>,
    pub place: Place<'a>,
}

/// One name of a declaration.
pub(super) struct Declarator<'a> {
    pub name: usize,
    /// All that comes before the initializer, with the specifiers.
    pub declaration: Tokens<'a>,
    pub initializer: &'a [Token<'a>],
}

impl<'a> Parser<'a> {
    pub fn new(unit: &'a Unit<'a>, outline: &'a Outline<'a>, kernel: &'a Function<'a>) -> Self {
        let frame = Frame { place: unit.places[kernel.body.start], ..Frame::default() };
        let (variables, helpers) = Default::default();
        Self { unit, outline, kernel, variables, helpers, frame, numbered: 0, nesting: 0 }
    }

    pub fn kernel(&mut self) -> Attempt<Vec<Statement<'a>>> {
        let mut statements = Vec::new();
        for parameter in self.parameters(self.kernel)?.iter().flatten() {
            let name = parameter.declaration[parameter.name];
            let mut variable = self.describe(parameter, true);
            variable.role = Role::Parameter;
            let number = self.add(variable);
            let kind = if self.variables[number].is_const { "const auto" } else { "auto" };
            self.variables[number].declaration = vec![Token::Text(kind), Token::Variable(number)];
            self.variables[number].initializer = vec![Token::Text("="), name];
            statements.push(Statement::Declaration(number));
        }
        self.statement(self.kernel.body.start, &mut statements)?;
        Ok(statements)
    }

    /// Those with no name are `None`.
    pub fn parameters(&self, function: &Function<'a>) -> Attempt<Vec<Option<Declarator<'a>>>> {
        require(
            !function.parameters.has(&["..."]) && !function.template.has(&["..."]),
            "a pack of parameters",
        )?;
        let parts = function.parameters.parts(Token::is_word);
        let named = |part: &'a [Token<'a>]| self.declarators(part)?.pop();
        Ok(parts.into_iter().filter(|part| **part != [Token::Text("void")]).map(named).collect())
    }

    /// Whether the kernel's own parameters would hide this name from a helper's body.
    pub fn is_hidden(&self, name: Token<'a>) -> bool {
        let is_parameter =
            |variable: &Variable<'_>| variable.role == Role::Parameter && name == variable.name;
        self.variables.iter().any(is_parameter)
            || template_parameters(self.kernel.template).iter().any(|parameter| name == parameter.0)
    }

    /// Reads the statement at `at`, and gives the token after it.
    pub fn statement(&mut self, at: usize, out: &mut Vec<Statement<'a>>) -> Attempt<usize> {
        self.nesting += 1;
        require(self.nesting < MOST_NESTING && self.variables.len() < MOST_VARIABLES, "too large a body")?;
        let tokens = &self.unit.tokens[..];
        require(at < tokens.len(), "a body with no end")?;
        let place = self.unit.places[at];
        self.frame.place = place;
        let end = match tokens[at].text() {
            "{" => {
                let (outer, end, mut body, mut next) =
                    (self.frame.names.len(), tokens.past(at), Vec::new(), at + 1);
                while next + 1 < end {
                    next = self.statement(next, &mut body)?;
                }
                self.frame.names.truncate(outer);
                out.push(Statement::Block(body));
                end
            }
            "if" => self.branch(at, out)?,
            "for" if tokens.inside(at + 1).find_outer(0, &[";"]).is_some() => self.repeat(at, out)?,
            "while" | "do" => self.repeat(at, out)?,
            "for" | "switch" => {
                let end = tokens.past(at + 1);
                let is_plain =
                    tokens.at(end) == "{" || !tokens[end..statement_end(tokens, end)].has(&["else", "do"]);
                let end = if tokens.at(end) == "{" { tokens.past(end) } else { statement_end(tokens, end) };
                let whole = self.without_meetings(&tokens[at..end])?;
                require(
                    is_plain && !whole.has(&["return", "continue", "goto"]),
                    "a jump out of a switch or a range's loop",
                )?;
                out.push(Statement::Expression(whole, place));
                end
            }
            _ => {
                let end = tokens.find_outer(at, &[";"]).ok_or("a statement with no end")?;
                self.simple(at, end, out)?;
                end + 1
            }
        };
        self.nesting -= 1;
        Ok(end)
    }

    /// The statements of a branch or a loop, which have a scope even without braces.
    fn scoped(&mut self, at: usize) -> Attempt<(Vec<Statement<'a>>, usize)> {
        let (outer, mut body) = (self.frame.names.len(), Vec::new());
        let end = self.statement(at, &mut body)?;
        self.frame.names.truncate(outer);
        if let [Statement::Block(inner)] = &mut body[..] {
            body = std::mem::take(inner);
        }
        Ok((body, end))
    }

    fn branch(&mut self, at: usize, out: &mut Vec<Statement<'a>>) -> Attempt<usize> {
        let (tokens, place) = (&self.unit.tokens[..], self.frame.place);
        let is_constexpr = tokens.at(at + 1) == "constexpr";
        let open = at + 1 + usize::from(is_constexpr);
        let condition = self.resolve(self.condition(tokens.inside(open))?)?;
        let condition = self.take_out_meetings(condition, out)?;
        let (then, end) = self.scoped(tokens.past(open))?;
        let (otherwise, end) =
            if tokens.at(end) == "else" { self.scoped(end + 1)? } else { (Vec::new(), end) };
        out.push(Statement::If(Branch { is_constexpr, condition, place, then, otherwise }));
        Ok(end)
    }

    fn repeat(&mut self, at: usize, out: &mut Vec<Statement<'a>>) -> Attempt<usize> {
        let (tokens, place, outer) = (&self.unit.tokens[..], self.frame.place, self.frame.names.len());
        let (tests_first, mut start, mut steps) = (tokens[at] != "do", Vec::new(), Vec::new());
        let mut condition = tokens.inside(at + 1);
        if tokens[at] == "for" {
            let after = self.statement(at + 2, &mut start)?;
            let rest = condition.get(after - (at + 2)..).unwrap_or_default();
            let end = rest.find_outer(0, &[";"]).ok_or("a loop with no condition")?;
            let all = self.without_meetings(&rest[end + 1..])?;
            steps = all.parts(|token| self.outline.is_template(token)).into_iter().map(Vec::from).collect();
            condition = &rest[..end];
        }
        let (body, mut end) = self.scoped(if tests_first { tokens.past(at + 1) } else { at + 1 })?;
        if !tests_first {
            (condition, end) = (tokens.inside(end + 1), tokens.past(end + 1) + 1);
        }
        let mut condition = self.without_meetings(self.condition(condition)?)?;
        if condition.is_empty() {
            condition.push(Token::Text("true"));
        }
        self.frame.names.truncate(outer);
        self.numbered += 1;
        out.push(Statement::Loop(Loop {
            number: self.numbered,
            start,
            condition,
            place,
            tests_first,
            steps,
            body,
        }));
        Ok(end)
    }

    fn condition(&self, tokens: &'a [Token<'a>]) -> Attempt<&'a [Token<'a>]> {
        let declares = self
            .declarators(tokens)
            .is_some_and(|all| !all[0].initializer.is_empty() && all[0].initializer[0] != "(");
        require(!declares && !tokens.has(&[";"]), "a declaration in a condition")?;
        Ok(tokens)
    }

    /// A statement that holds no other, from `at` to its semicolon.
    fn simple(&mut self, at: usize, end: usize, out: &mut Vec<Statement<'a>>) -> Attempt {
        let (tokens, place) = (&self.unit.tokens[at..end], self.frame.place);
        match tokens.at(0).text() {
            "" => {}
            "break" => out.push(Statement::Jump(Jump::Break)),
            "continue" => out.push(Statement::Jump(Jump::Continue)),
            "return" => {
                let value = self.resolve(&tokens[1..])?;
                let mut value = self.take_out_meetings(value, out)?;
                if let Some(result) = self.frame.result {
                    let (open, close) = if value.at(0) == "{" { (",", ")") } else { (", (", "))") };
                    let put =
                        [Token::Text("::anyaccel::cpu::put("), Token::Variable(result), Token::Text(open)];
                    value = [&put[..], &value, &[Token::Text(close)]].concat();
                }
                out.extend((!value.is_empty()).then_some(Statement::Expression(value, place)));
                out.push(Statement::Jump(Jump::Return));
            }
            "using" | "static_assert" | "namespace" => {
                let mut resolved = self.resolve(tokens)?;
                if tokens[0] == "using" && tokens.at(2) == "=" {
                    let alias = Variable { name: tokens[1].text(), role: Role::Type, ..Variable::default() };
                    resolved[1] = Token::Variable(self.add(alias));
                }
                out.push(Statement::Common(resolved, place));
            }
            "struct" | "union"
                if tokens.find_outer(0, &["=", "{"]).is_some_and(|open| tokens[open] == "{") =>
            {
                self.define_struct(at, end, out)?;
            }
            "goto" | "[" => return Err("a jump or an attribute"),
            _ if tokens.at(1) == ":" => return Err("a label"),
            _ => match self.declarators(tokens) {
                Some(declarators) => {
                    for (number, declarator) in declarators.iter().enumerate() {
                        self.declare(declarator, at + number, out)?;
                    }
                }
                None => {
                    let makes_object =
                        tokens.at(1) == "{" || tokens.at(2) == ")" || tokens.at(tokens.past(1)) == ".";
                    let starts_type =
                        self.is_type(tokens[0]) && !tokens.at(1).is_any(&["::", "<"]) && !makes_object;
                    let keywords = [QUALIFIERS, STORAGE, &["auto", "union", "enum", "class", "decltype"]];
                    require(!starts_type && !tokens[0].is_any(&keywords.concat()), "an unusual declaration")?;
                    for part in self.resolve(tokens)?.parts(|token| self.outline.is_template(token)) {
                        let part = self.take_out_meetings(part.into(), out)?;
                        if part != [Token::Text("void()")] {
                            out.push(Statement::Expression(part, place));
                        }
                    }
                }
            },
        }
        Ok(())
    }

    /// A struct that has only data, and any variables that follow it.
    fn define_struct(&mut self, at: usize, end: usize, out: &mut Vec<Statement<'a>>) -> Attempt {
        let tokens = &self.unit.tokens[at..end];
        let open = tokens.find_outer(0, &["{"]).unwrap_or_default();
        let (members, rest) = tokens.split_at(tokens.past(open));
        let name = tokens.before(open);
        let has_code = members.inside(open).find_outer(0, &["=", "{", "(", "static"]).is_some();
        require(open >= 2 && name.is_word() && !has_code && !members.has(&[":"]), "an unusual struct")?;
        self.add(Variable { name: name.text(), role: Role::Type, ..Variable::default() });
        // A member may have the name of one of the function's variables.
        let tie = |(at, &token): (usize, &Token<'a>)| match self.find(token) {
            Some(local) if at < open || !members.at(at + 1).is_any(&[";", ",", "["]) => {
                Token::Variable(local)
            }
            _ => token,
        };
        out.push(Statement::Common(members.iter().enumerate().map(tie).collect(), self.frame.place));
        if !rest.is_empty() {
            let declarators = self.declarators_after(&[name], rest).ok_or("an unusual declaration")?;
            for (number, declarator) in declarators.iter().enumerate() {
                self.declare(declarator, at + number, out)?;
            }
        }
        Ok(())
    }

    fn is_type(&self, token: Token<'a>) -> bool {
        self.find(token).map_or(self.outline.is_type(token), |local| self.variables[local].role == Role::Type)
    }

    /// `None` unless `tokens` are a declaration.
    fn declarators(&self, tokens: &'a [Token<'a>]) -> Option<Vec<Declarator<'a>>> {
        let (specifiers, rest) = tokens.split_at(self.specifiers_end(tokens)?);
        self.declarators_after(specifiers, rest)
    }

    fn declarators_after(
        &self,
        specifiers: &[Token<'a>],
        rest: &'a [Token<'a>],
    ) -> Option<Vec<Declarator<'a>>> {
        let mut declarators = Vec::new();
        let is_template = |token| self.find(token).is_none() && self.outline.is_template(token);
        for part in rest.parts(is_template) {
            let is_grouped =
                part.at(0) == "(" && part.at(1).is_any(&["*", "&"]) && part.at(part.past(0)) == "[";
            let is_prefix = |token: &&Token<'_>| token.is_any(&["*", "&", "&&", "const", "volatile"]);
            let name = usize::from(is_grouped)
                + part[usize::from(is_grouped)..].iter().take_while(is_prefix).count();
            let mut end = name + 1 + usize::from(is_grouped);
            while part.at(end) == "[" || part.at(end).is_any(ATTRIBUTES) {
                end = part.past(end + usize::from(part[end] != "["));
            }
            if !part.at(name).is_word() || end > part.len() || !part.at(end).is_any(&["", "=", "(", "{"]) {
                return None;
            }
            let declaration = [specifiers, &part[..end]].concat();
            declarators.push(Declarator {
                name: specifiers.len() + name,
                declaration,
                initializer: &part[end..],
            });
        }
        (!declarators.is_empty()).then_some(declarators)
    }

    /// Where the type ends with which `tokens` start.
    fn specifiers_end(&self, tokens: &[Token<'a>]) -> Option<usize> {
        let (mut at, mut has_type) = (0, false);
        loop {
            let token = tokens.at(at);
            if token.is_any(ATTRIBUTES) || token == "decltype" {
                has_type |= token == "decltype";
                at = tokens.past(at + 1);
            } else if token.is_any(QUALIFIERS) || token.is_any(STORAGE) {
                at += 1;
            } else if token.is_any(INTEGERS) || token.is_any(OTHER_TYPES) || token == "auto" {
                (at, has_type) = (at + 1, true);
            } else if token == "::" && tokens.at(at + 1).is_word() {
                at += 2 + usize::from(tokens[at + 1] == "template");
                (at, has_type) = (tokens.past_angles(at).unwrap_or(at), true);
            } else if token.is_word() && !has_type {
                let is_value = self.find(token).is_some() && !self.is_type(token);
                if is_value
                    || token.is_any(&["asm", "__asm", "__asm__", "new", "delete", "union", "enum", "class"])
                {
                    return None;
                }
                (at, has_type) = (tokens.past_angles(at + 1).unwrap_or(at + 1), true);
            } else {
                return (has_type && at <= tokens.len()).then_some(at);
            }
        }
    }

    /// What the text shows of a variable.
    pub fn describe(&self, declarator: &Declarator<'a>, is_parameter: bool) -> Variable<'a> {
        let (before, after) = declarator.declaration.split_at(declarator.name);
        let mut sigils = before.iter().rev().skip_while(|token| token.is_any(&["const", "volatile"]));
        let last = sigils.next().map_or("", |token| token.text());
        let written: Tokens<'a> = before.iter().copied().filter(|token| !token.is_any(QUALIFIERS)).collect();
        let number = |token: &Token<'a>| match token.is_any(INTEGERS) || token.is_any(OTHER_TYPES) {
            true => Some(token.is_any(INTEGERS)),
            false => self.outline.numbers.get(token.text()).copied().filter(|_| self.find(*token).is_none()),
        };
        let form = match (last, written.iter().map(number).collect::<Option<Vec<bool>>>()) {
            _ if after.at(1) == "[" => {
                if is_parameter {
                    Form::Pointer
                } else {
                    Form::Array
                }
            }
            ("&" | "&&", _) => Form::Reference,
            ("*", _) => Form::Pointer,
            ("auto", _) if declarator.initializer.get(1..).is_some_and(Search::is_lambda) => Form::Lambda,
            ("auto", _) => Form::Deduced,
            (_, Some(integers)) => {
                if integers.contains(&false) {
                    Form::Number
                } else {
                    Form::Integer
                }
            }
            _ => Form::Unknown,
        };
        let own = before.iter().rposition(|token| *token == "*").map_or(before, |star| &before[star..]);
        let is_const = own.find_outer(0, &["const", "<"]).is_some_and(|at| own[at] == "const");
        Variable {
            name: after[0].text(),
            form,
            is_const,
            written,
            place: self.frame.place,
            ..Variable::default()
        }
    }

    /// `token` is a place in the unit that no other declarator has.
    fn declare(
        &mut self,
        declarator: &Declarator<'a>,
        token: usize,
        out: &mut Vec<Statement<'a>>,
    ) -> Attempt {
        let (head, mut variable) = (&declarator.declaration, self.describe(declarator, false));
        variable.role = match self.frame.signature {
            _ if head.has(&["typedef"]) => Role::Type,
            _ if head.has(&["constexpr"]) || (head.has(&["static"]) && variable.is_const) => Role::Constant,
            _ if !head.has(STORAGE) => Role::Value,
            Some(signature) if !head.has(&["extern"]) => {
                require(head.has(&["__shared__"]), "a helper's static variable")?;
                Role::HelperMemory { signature, token }
            }
            _ => {
                require(head.has(&["__shared__"]) || !head.has(&["extern"]), "an external variable")?;
                Role::Memory
            }
        };
        let (role, place) = (variable.role, variable.place);
        let (before, after) = (self.tie(&head[..declarator.name])?, self.tie(&head[declarator.name + 1..])?);
        let number = self.add(variable);
        let mut declaration = [before, vec![Token::Variable(number)], after].concat();
        let initializer = self.resolve(declarator.initializer)?;
        let initializer = self.take_out_meetings(initializer, out)?;
        out.push(match role {
            Role::Value => {
                declaration.retain(|token| *token != "register");
                (self.variables[number].declaration, self.variables[number].initializer) =
                    (declaration, initializer);
                Statement::Declaration(number)
            }
            Role::HelperMemory { .. } => {
                declaration[declarator.name] = Token::TypeOf(number);
                declaration.retain(|token| !token.is_any(STORAGE));
                Statement::Common([vec![Token::Text("typedef")], declaration].concat(), place)
            }
            _ => Statement::Common([declaration, initializer].concat(), place),
        });
        Ok(())
    }

    /// Brings a variable into scope.
    pub fn add(&mut self, variable: Variable<'a>) -> usize {
        self.frame.names.push(self.variables.len());
        self.variables.push(variable);
        self.variables.len() - 1
    }

    fn find(&self, name: Token<'a>) -> Option<usize> {
        self.frame
            .names
            .iter()
            .rev()
            .copied()
            .find(|&variable| name.is_word() && name == self.variables[variable].name)
    }

    /// Ties the names in an expression to their variables. Its text may be repeated, so it can have no static ones.
    pub fn resolve(&self, tokens: &[Token<'a>]) -> Attempt<Tokens<'a>> {
        require(!tokens.has(STORAGE), "a static variable in a lambda or a switch")?;
        self.tie(tokens)
    }

    fn tie(&self, tokens: &[Token<'a>]) -> Attempt<Tokens<'a>> {
        let mut tied = Vec::with_capacity(tokens.len());
        for (at, &token) in tokens.iter().enumerate() {
            let is_free = token.is_word() && !tokens.before(at).is_any(&[".", "->", "::", "template"]);
            let local = self.find(token).filter(|&local| {
                is_free && (tokens.at(at + 1) != "::" || self.variables[local].role == Role::Type)
            });
            let is_captured =
                is_free && local.is_none() && self.frame.signature.is_some() && self.is_hidden(token);
            require(!is_captured, "a helper's name that the kernel also has")?;
            // A thread's variable becomes a reference to its copy.
            let is_value = local
                .is_some_and(|local| matches!(self.variables[local].role, Role::Value | Role::Parameter));
            let is_asked_for_type = tokens.at(at.wrapping_sub(2)) == "decltype" && tokens.at(at + 1) == ")";
            require(!(is_value && is_asked_for_type), "the `decltype` of a variable")?;
            tied.push(local.map_or(token, Token::Variable));
        }
        Ok(tied)
    }

    fn without_meetings(&self, tokens: &[Token<'a>]) -> Attempt<Tokens<'a>> {
        let tokens = self.resolve(tokens)?;
        require(self.first_meeting(&tokens).is_none(), "a meeting in a loop's head or a switch")?;
        Ok(tokens)
    }
}
