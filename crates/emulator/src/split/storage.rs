//! Keeps each variable in the cheapest way that is right, and does once the writes that all threads do alike.

use super::analysis::Level;
use super::region::{Kind, Writer};
use super::tokens::{ASSIGNMENTS, Search, Token};
use super::tree::{Attempt, Form, Role, Variable, require};

impl Writer<'_> {
    fn choose(&self, number: usize) -> Kind {
        let variable = self.variable(number);
        let value = variable.value().unwrap_or_default();
        let is_other_variable = matches!(value, [Token::Variable(_)]);
        let level = match variable.form {
            _ if self.facts.varying.contains(&number) || value.is_empty() => Level::Varying,
            _ if variable.role == Role::Parameter => Level::Uniform,
            Form::Array | Form::Lambda => Level::Varying,
            Form::Reference if !variable.is_const || !is_other_variable => Level::Varying,
            _ if variable.role == Role::Result
                || variable.declaration.has(&["volatile"]) && variable.form != Form::Pointer =>
            {
                Level::Varying
            }
            _ => self.level(value),
        };
        match level {
            Level::Uniform | Level::Loaded => Kind::Uniform,
            Level::Indexed if self.facts.strided.contains(&number) => Kind::Strided,
            Level::Indexed => Kind::Formula,
            _ if variable.form == Form::Reference && is_other_variable => Kind::Alias,
            _ if variable.form == Form::Lambda && self.can_repeat_lambda(number) => Kind::Alias,
            _ if variable.role == Role::Result || self.facts.layout.stored.contains(&number) => Kind::Stored,
            _ => Kind::Local,
        }
    }

    /// Whether a lambda captures the same wherever it is declared.
    fn can_repeat_lambda(&self, number: usize) -> bool {
        let text = self.analysis.lambda(number);
        let is_fixed = |captured: usize| {
            !self.kinds.contains_key(&captured)
                || !(self.facts.changed.contains(&captured)
                    || matches!(self.variable(captured).form, Form::Array | Form::Reference))
        };
        match text.inside(0) {
            [] | [Token::Text("&")] => true,
            [_, _, ..] if text.inside(0)[1..].has(&["=", "(", "{"]) => false,
            _ => !text.has(&["mutable"]) && text.iter().filter_map(|token| token.variable()).all(is_fixed),
        }
    }

    /// Gives a variable's type a name.
    fn name_type(&mut self, number: usize) {
        let Variable { declaration, initializer, place, .. } = self.variable(number);
        let has_variables = declaration
            .iter()
            .filter_map(|token| token.variable())
            .any(|other| other != number && self.kinds.contains_key(&other));
        let has_open_bound = declaration.windows(2).any(|pair| pair[0] == "[" && pair[1] == "]");
        if has_variables || has_open_bound || declaration.has(&["auto", "alignas", "__attribute__"]) {
            let bindings =
                self.bindings(&[&declaration[..], initializer].concat(), &mut [number].into(), true);
            let (definition, name) = (self.definition(number), self.name(number));
            self.text += &format!(
                "auto anyaccel_probe_{number} = [&] {{ {bindings}{definition} return ::anyaccel::detail::Same<decltype({name})>(); }}; \
                 typedef typename decltype(anyaccel_probe_{number}())::type anyaccel_type_{number};"
            );
        } else {
            let rename =
                |&token| if token == Token::Variable(number) { Token::TypeOf(number) } else { token };
            let alias = self.print(&declaration.iter().map(rename).collect::<Vec<_>>(), false);
            self.text += &format!("{}typedef {alias};", place.marker());
        }
    }

    /// A declaration that is not within a thread's own statement.
    pub fn declare(&mut self, number: usize) -> Attempt {
        let (variable, kind) = (self.variable(number), self.choose(number));
        if variable.role == Role::TypeOnly {
            self.name_type(number);
            return Ok(());
        }
        self.note_reference(variable);
        self.note_uses(&variable.initializer);
        if matches!(kind, Kind::Stored | Kind::Strided) || self.facts.layout.typed.contains(&number) {
            self.name_type(number);
        }
        match kind {
            Kind::Uniform => {
                if variable.role == Role::Value
                    && self.level(variable.value().unwrap_or_default()) == Level::Loaded
                {
                    self.flush();
                }
                self.text += &self.definition(number);
            }
            Kind::Formula | Kind::Alias => {}
            Kind::Strided => {
                self.text +=
                    &format!("::anyaccel::cpu::Offset<anyaccel_type_{number}> anyaccel_offset_{number} = 0;")
            }
            Kind::Local => {
                self.prepare_definition(number);
                self.region += &self.definition(number);
            }
            Kind::Stored => self.store(number)?,
        }
        self.kinds.insert(number, kind);
        self.open.push(number);
        if kind == Kind::Uniform {
            self.text += &self.guard(number);
        }
        Ok(())
    }

    fn store(&mut self, number: usize) -> Attempt {
        let (variable, copies) = (self.variable(number), format!("anyaccel_copies_{number}"));
        let kind = format!("::anyaccel::cpu::Copies<anyaccel_type_{number}>");
        self.text += &format!(
            "char anyaccel_room_{number}[anyaccel_block.room({kind}::size)]; \
             {kind} {copies}(anyaccel_block, anyaccel_room_{number}, sizeof anyaccel_room_{number});"
        );
        if variable.role == Role::Result {
            return Ok(());
        }
        require(
            !variable.initializer.contains(&Token::Variable(number)),
            "a variable in its own initializer",
        )?;
        self.keep_referents(variable);
        self.prepare_definition(number);
        self.bound.remove(&number);
        self.region += &match (variable.form, variable.value()) {
            (Form::Reference, Some(value)) => {
                format!("{copies}.refer(anyaccel_thread, ({}));", self.print(value, true))
            }
            (Form::Reference, None) => return Err("a reference with no `=`"),
            (_, _) => {
                let condition = if variable.initializer.is_empty() {
                    format!("if constexpr ({kind}::has_constructor)")
                } else {
                    String::new()
                };
                format!(
                    "{condition} {{ {} {copies}.set(anyaccel_thread, {}); }}",
                    self.definition(number),
                    self.name(number)
                )
            }
        };
        Ok(())
    }

    /// Stores the variables to which a stored reference, or an object with one, may refer. A formula lasts for one loop.
    fn keep_referents(&mut self, variable: &Variable<'_>) {
        let tokens = &variable.initializer[..];
        for (at, token) in tokens.iter().enumerate() {
            let Some(other) = token.variable().filter(|&other| self.kind(other) != Kind::Uniform) else {
                continue;
            };
            let may_be_referent = match variable.form {
                Form::Reference => {
                    let is_index = tokens.opener(at).is_some_and(|open| tokens[open] == "[");
                    !is_index && !tokens.at(at + 1).is_any(&["[", "->"])
                }
                Form::Unknown | Form::Deduced => {
                    let is_of_function =
                        |open| !self.analysis.outline.definitions(tokens.before(open).text()).is_empty();
                    tokens.before(at).is_any(&["(", "{", ","])
                        && tokens.at(at + 1).is_any(&[")", "}", ","])
                        && !tokens.opener(at).is_some_and(is_of_function)
                }
                _ => false,
            };
            if may_be_referent {
                self.facts.varying.insert(other);
                self.facts.addressed.insert(other);
            }
        }
    }

    /// Whether a lambda would have to be stored, which its type does not allow.
    pub fn stores_lambda(&self) -> bool {
        self.facts.layout.stored.iter().any(|&number| self.variable(number).form == Form::Lambda)
    }

    /// The variable that `tokens` change, if they do the same to it in every thread and nothing else.
    pub fn uniform_write(&self, tokens: &[Token<'_>]) -> Option<usize> {
        let (number, is_addition) = match *tokens {
            [Token::Variable(number), Token::Text("++" | "--")]
            | [Token::Text("++" | "--"), Token::Variable(number)] => (number, true),
            [Token::Variable(number), assignment, ref value @ ..] if assignment.is_any(ASSIGNMENTS) => {
                (self.level(value) <= Level::Loaded).then_some((number, assignment.is_any(&["+=", "-="])))?
            }
            _ => return None,
        };
        let (kind, form) = (self.kind(number), self.variable(number).form);
        let is_exact = matches!(form, Form::Integer | Form::Pointer);
        (kind == Kind::Uniform || (matches!(kind, Kind::Formula | Kind::Strided) && is_addition && is_exact))
            .then_some(number)
    }

    /// What the block changes in a write to a variable.
    pub fn uniform_part(&self, number: usize) -> String {
        match self.kind(number) {
            Kind::Uniform => self.name(number),
            _ => format!("anyaccel_offset_{number}"),
        }
    }

    /// Whether a write that `uniform_write` found can be undone, and gives the same when it is done again.
    pub fn can_repeat_write(&self, number: usize, tokens: &[Token<'_>]) -> bool {
        matches!(self.variable(number).form, Form::Integer | Form::Number | Form::Pointer)
            && self.level(&tokens[2..]) == Level::Uniform
    }

    /// Does for the block the write that `uniform_write` found.
    pub fn write_uniform(&mut self, number: usize, tokens: &[Token<'_>]) {
        self.flush();
        self.facts.changed.insert(number);
        for &other in &self.open {
            if other != number && self.variable(other).initializer.contains(&Token::Variable(number)) {
                match self.kind(other) {
                    Kind::Uniform if self.variable(other).form == Form::Reference => {
                        self.facts.varying.insert(number)
                    }
                    Kind::Formula | Kind::Strided => self.facts.varying.insert(other),
                    _ => false,
                };
            }
        }
        let target = self.uniform_part(number);
        if self.kind(number) != Kind::Uniform {
            self.facts.strided.insert(number);
        }
        let text = match tokens {
            [Token::Variable(_), rest @ ..] => format!("{target} {};", self.uniform(rest)),
            _ => format!("{} {target};", tokens[0].text()),
        };
        self.text += &text;
    }
}
