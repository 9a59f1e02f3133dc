//! Writes the loops over threads, and keeps each variable in the cheapest way that is right.

use std::collections::{HashMap, HashSet};
use std::mem;

use super::analysis::{Analysis, Level, Use};
use super::loops::unrolling;
use super::tokens::{Search, Token};
use super::tree::{Attempt, Form, Jump, Role, Statement, Variable, require};

const INDICES: &[&str] = &["threadIdx", "blockIdx", "blockDim"];

/// How a thread's variable is kept.
#[derive(Debug, Clone, Copy, PartialEq, Default)]
pub(super) enum Kind {
    /// Once for the block.
    Uniform,
    /// Not at all: each loop works it out from the thread's index, so the compiler sees which accesses are adjacent.
    Formula,
    /// As a formula, and an offset for the block. This is the counter of a strided loop.
    Strided,
    /// A reference or a lambda, which each loop declares again.
    Alias,
    /// Within the one loop that uses it.
    #[default]
    Local,
    /// In an array with a copy for each thread.
    Stored,
}

/// What has been learnt of the variables. The body is written on the best assumptions, and again until none fails.
#[derive(Default, Clone, PartialEq)]
pub(super) struct Facts {
    varying: HashSet<usize>,
    strided: HashSet<usize>,
    changed: HashSet<usize>,
    /// A pointer to it may be kept.
    addressed: HashSet<usize>,
    /// The loops and calls that only some threads leave by a jump.
    pub divergent: HashSet<(usize, Jump)>,
    pub layout: Layout,
}

/// The facts that follow from where the loops over threads are.
#[derive(Default, Clone, PartialEq)]
pub(super) struct Layout {
    stored: HashSet<usize>,
    /// Its type needs a name outside the loops.
    typed: HashSet<usize>,
}

#[derive(Clone)]
pub(super) struct Writer<'a> {
    pub analysis: &'a Analysis<'a>,
    pub facts: Facts,
    wants_pragmas: bool,
    /// The code for the block.
    pub text: String,
    /// The statements for the next loop over threads, and the variables that they have declared.
    region: String,
    bound: HashSet<usize>,
    has_static: bool,
    /// The variables that were declared outside any thread's own statement, and those of them that are in scope.
    kinds: HashMap<usize, Kind>,
    pub open: Vec<usize>,
    /// The name of the set of active threads.
    pub active: String,
}

impl<'a> Writer<'a> {
    pub fn new(analysis: &'a Analysis<'a>, facts: Facts, wants_pragmas: bool) -> Self {
        let (text, region, bound, has_static, kinds, open, active) = Default::default();
        Self { analysis, facts, wants_pragmas, text, region, bound, has_static, kinds, open, active }
    }

    pub fn variable(&self, number: usize) -> &'a Variable<'a> {
        &self.analysis.variables[number]
    }

    pub fn kind(&self, number: usize) -> Kind {
        self.kinds.get(&number).copied().unwrap_or_default()
    }

    pub fn level(&self, tokens: &[Token<'_>]) -> Level {
        self.analysis.level(tokens, &|number| match self.kind(number) {
            Kind::Uniform => Level::Uniform,
            Kind::Formula | Kind::Strided => Level::Indexed,
            _ => Level::Varying,
        })
    }

    /// Ends the loop over threads that has been gathered.
    pub fn flush(&mut self) {
        let region = mem::take(&mut self.region);
        let threads = format!(
            "for (::anyaccel::cpu::Run anyaccel_run : anyaccel_block.runs({})) {{ anyaccel_position.enter(anyaccel_run); \
             for (int anyaccel_x = anyaccel_run.begin & 1023; anyaccel_x < (anyaccel_run.end & 2047); ++anyaccel_x) {{ \
             const int anyaccel_thread = anyaccel_run.row + anyaccel_x; ::threadIdx.x = anyaccel_x; {region} }} }}\n",
            self.active
        );
        // An unsigned counter can wrap, so its accesses are not known to be adjacent unless its offset is seen to be small.
        let can_wrap = |number: &&usize| {
            let kind = &self.variable(**number).written;
            self.kind(**number) == Kind::Strided
                && kind.has(&["unsigned", "uint", "uint32_t"])
                && !kind.has(&["long", "*"])
        };
        match self.open.iter().filter(|number| self.bound.contains(number)).rfind(can_wrap) {
            _ if region.is_empty() => {}
            // A thread's static variable must not be declared twice.
            Some(number) if !self.has_static => {
                let offset = format!("anyaccel_offset_{number}");
                self.text += &format!(
                    "if ({offset} < 1 << 30) {{ const auto anyaccel_small = {offset} & 0x3fffffff; \
                     {{ const auto {offset} = anyaccel_small; {threads} }} }} else {{ ::anyaccel::cpu::rarely(); {threads} }}"
                );
            }
            _ => self.text += &threads,
        }
        self.has_static = false;
        for &number in &self.open {
            let may_be_pointed_to = self.facts.addressed.contains(&number)
                || matches!(self.variable(number).form, Form::Array | Form::Deduced | Form::Unknown);
            if self.kind(number) == Kind::Local && may_be_pointed_to {
                self.facts.layout.stored.insert(number);
            }
        }
        self.bound.clear();
    }

    fn name(&self, number: usize) -> String {
        match self.variable(number).role {
            Role::HelperMemory { signature, token } => {
                format!(
                    "::anyaccel::helpers_shared<anyaccel_type_{signature}, {token}, anyaccel_type_{number}>"
                )
            }
            _ => format!("anyaccel_{number}_{}", self.variable(number).name),
        }
    }

    /// Threads see a variable that has no copy for each as a constant. So if a write to it has been overlooked, the
    /// result does not compile.
    fn is_guarded(&self, number: usize) -> bool {
        matches!(self.kind(number), Kind::Uniform | Kind::Formula | Kind::Strided)
            && !self.variable(number).is_const
    }

    fn guard(&self, number: usize) -> String {
        let guard = || format!("const auto& anyaccel_guarded_{number} = {};", self.name(number));
        self.is_guarded(number).then(guard).unwrap_or_default()
    }

    /// The text of an expression that is the same for all threads.
    pub fn uniform(&mut self, tokens: &[Token<'_>]) -> String {
        self.note_uses(tokens);
        self.print(tokens, true)
    }

    pub fn print(&self, tokens: &[Token<'_>], guards: bool) -> String {
        let print = |token: &Token<'_>| match *token {
            Token::Text(text) => text.into(),
            Token::Number(number) => number.to_string(),
            Token::Variable(number) if guards && self.is_guarded(number) => {
                format!("anyaccel_guarded_{number}")
            }
            Token::Variable(number) => self.name(number),
            Token::TypeOf(number) => format!("anyaccel_type_{number}"),
            Token::Copies(number) => format!("anyaccel_copies_{number}"),
            Token::SignatureOf(name) => format!("anyaccel_signature_{name}"),
            Token::Active => self.active.clone(),
        };
        tokens.iter().map(print).collect::<Vec<String>>().join(" ")
    }

    fn definition(&self, number: usize) -> String {
        let Variable { declaration, initializer, place, .. } = self.variable(number);
        let mut value = Vec::new();
        let is_signed =
            matches!(self.kind(number), Kind::Formula | Kind::Strided) && self.is_plain_index(number);
        for &token in initializer {
            value.extend((is_signed && token.is_any(INDICES)).then_some(Token::Text("(int)")));
            value.push(token);
        }
        format!("{}{} {};", place.marker(), self.print(declaration, false), self.print(&value, true))
    }

    /// Whether an `int` is a sum of indices times constants. That is the same in signed arithmetic, in which GCC sees
    /// that it grows evenly from thread to thread.
    fn is_plain_index(&self, number: usize) -> bool {
        let (variable, value) = (self.variable(number), self.variable(number).value().unwrap_or_default());
        let is_plain = |(at, &token): (usize, &Token<'_>)| match token {
            Token::Variable(_) => {
                self.is_constant(token) || (value.before(at) != "*" && value.at(at + 1) != "*")
            }
            _ => {
                token.is_any(&["+", "*", "(", ")", ".", "x", "y", "z"])
                    || token.is_any(INDICES)
                    || self.is_constant(token)
                    || token.text().parse().is_ok_and(|factor: u32| factor <= 1024)
            }
        };
        variable.written == [Token::Text("int")] && value.iter().enumerate().all(is_plain)
    }

    /// The declarations that give one thread the variables that `tokens` mention, apart from those in `bound`.
    /// Code that is there only for its types gets no real copies.
    fn bindings(&mut self, tokens: &[Token<'_>], bound: &mut HashSet<usize>, is_for_types: bool) -> String {
        let mut text = String::new();
        for token in tokens {
            if let Token::Copies(number) = *token {
                self.facts.varying.insert(number);
                self.facts.layout.stored.insert(number);
            }
            let Some(number) = token.variable().filter(|number| self.kinds.contains_key(number)) else {
                continue;
            };
            if self.kind(number) == Kind::Uniform || !bound.insert(number) {
                continue;
            }
            let (name, kind) = (self.name(number), self.kind(number));
            match kind {
                Kind::Formula | Kind::Strided | Kind::Alias => {
                    let Variable { declaration, initializer, .. } = self.variable(number);
                    text += &self.bindings(&[&declaration[..], initializer].concat(), bound, is_for_types);
                    text += &self.definition(number);
                }
                _ if is_for_types => {
                    self.facts.layout.typed.insert(number);
                    text += &format!("auto& {name} = ::anyaccel::cpu::some<anyaccel_type_{number}>();");
                }
                _ => {
                    self.facts.layout.stored.insert(number);
                    text += &format!("auto& {name} = anyaccel_copies_{number}[anyaccel_thread];");
                }
            }
            if kind == Kind::Strided {
                self.facts.layout.typed.insert(number);
                text += &format!("{name} += anyaccel_offset_{number};");
            }
            text += &self.guard(number);
        }
        text
    }

    /// Learns from what a thread's own code does to the variables.
    fn note_uses(&mut self, tokens: &[Token<'_>]) {
        for (number, how) in self.analysis.uses(tokens) {
            if how != Use::Read {
                self.facts.changed.insert(number);
            }
            if how == Use::Escape {
                self.facts.addressed.insert(number);
            }
            let is_thread_value = matches!(self.kind(number), Kind::Uniform | Kind::Formula | Kind::Strided);
            if matches!(how, Use::Write | Use::Escape) && is_thread_value {
                self.facts.varying.insert(number);
            }
        }
    }

    /// Makes `tokens` fit to be run in the loop that is being gathered, and gives their text.
    pub fn for_thread(&mut self, tokens: &[Token<'_>]) -> String {
        self.note_uses(tokens);
        let mut bound = mem::take(&mut self.bound);
        let bindings = self.bindings(tokens, &mut bound, false);
        self.region += &bindings;
        self.bound = bound;
        self.print(tokens, true)
    }

    /// An expression that the block runs once, with the first thread's variables.
    pub fn for_block(&mut self, tokens: &[Token<'_>]) -> String {
        let bindings = self.bindings(tokens, &mut HashSet::new(), false);
        format!("[&] {{ {bindings} return {}; }}()", self.print(tokens, true))
    }

    pub fn add_to_region(&mut self, text: &str) {
        self.region += text;
    }

    /// A statement that each thread runs by itself, from start to end.
    pub fn thread_statement(&mut self, statement: &Statement<'_>) -> String {
        match statement {
            Statement::Declaration(number) => {
                self.prepare_definition(*number);
                self.definition(*number)
            }
            Statement::Common(tokens, place) | Statement::Expression(tokens, place) => {
                self.has_static |= tokens.has(&["static", "__shared__", "thread_local", "__thread"]);
                format!("{}{};", place.marker(), self.for_thread(tokens))
            }
            Statement::Block(body) => self.thread_block(body),
            Statement::If(branch) => {
                let (marker, constexpr) =
                    (branch.place.marker(), if branch.is_constexpr { "constexpr" } else { "" });
                let (condition, then) = (self.for_thread(&branch.condition), self.thread_block(&branch.then));
                format!(
                    "{marker}if {constexpr} ({condition}) {then} else {}",
                    self.thread_block(&branch.otherwise)
                )
            }
            Statement::Loop(repeated) => {
                let start: String =
                    repeated.start.iter().map(|statement| self.thread_statement(statement)).collect();
                let steps = repeated.steps.join(&Token::Text(","));
                let is_loop = |statement: &Statement<'_>| matches!(statement, Statement::Loop(_));
                let is_innermost = !statement.children().any(|child| child.any(&is_loop));
                let pragma = unrolling(&repeated.condition, &steps, |token| self.is_constant(token));
                let pragma = pragma.filter(|_| is_innermost && self.wants_pragmas).unwrap_or_default();
                let (condition, steps) = (self.for_thread(&repeated.condition), self.for_thread(&steps));
                let (marker, body) = (repeated.place.marker(), self.thread_block(&repeated.body));
                match repeated.tests_first {
                    true => format!("{{ {start}{pragma}{marker}for (; {condition}; {steps}) {body} }}"),
                    false => format!("do {body}{marker}while ({condition});"),
                }
            }
            Statement::Jump(Jump::Break) => "break;".into(),
            Statement::Jump(Jump::Continue) => "continue;".into(),
            Statement::Jump(Jump::Return) | Statement::Call(..) | Statement::Meeting(_) => {
                unreachable!("these are always the block's")
            }
        }
    }

    fn thread_block(&mut self, body: &[Statement<'_>]) -> String {
        format!("{{ {} }}", body.iter().map(|statement| self.thread_statement(statement)).collect::<String>())
    }

    pub fn is_constant(&self, token: Token<'_>) -> bool {
        match token.variable() {
            Some(number) => self.variable(number).role == Role::Constant,
            None => self.analysis.outline.is_constant(token.text()),
        }
    }

    fn prepare_definition(&mut self, number: usize) {
        let variable = self.variable(number);
        self.note_reference(variable);
        self.bound.insert(number);
        self.for_thread(&[&variable.declaration[..], &variable.initializer].concat());
    }

    fn note_reference(&mut self, variable: &Variable<'_>) {
        if variable.form == Form::Reference {
            self.facts.addressed.extend(variable.initializer.iter().filter_map(|token| token.variable()));
            if !variable.is_const {
                self.note_uses(
                    &[&[Token::Text("&")], variable.initializer.get(1..).unwrap_or_default()].concat(),
                );
            }
        }
    }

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
            [Token::Variable(number), assignment, ref value @ ..]
                if assignment.is_any(super::tokens::ASSIGNMENTS) =>
            {
                (self.level(value) <= Level::Loaded).then_some((number, assignment.is_any(&["+=", "-="])))?
            }
            _ => return None,
        };
        let (kind, form) = (self.kind(number), self.variable(number).form);
        let is_exact = matches!(form, Form::Integer | Form::Pointer);
        (kind == Kind::Uniform || (matches!(kind, Kind::Formula | Kind::Strided) && is_addition && is_exact))
            .then_some(number)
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
        let mut target = self.name(number);
        if self.kind(number) != Kind::Uniform {
            self.facts.strided.insert(number);
            target = format!("anyaccel_offset_{number}");
        }
        let text = match tokens {
            [Token::Variable(_), rest @ ..] => format!("{target} {};", self.uniform(rest)),
            _ => format!("{} {target};", tokens[0].text()),
        };
        self.text += &text;
    }
}
