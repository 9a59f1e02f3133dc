//! Writes the loops over threads, and gives the code in them its variables.

use std::collections::{HashMap, HashSet};
use std::mem;

use super::analysis::{Analysis, Level, Use};
use super::loops::unrolling;
use super::tokens::{Search, Token};
use super::tree::{Form, Jump, Role, Statement, Variable};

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
    pub varying: HashSet<usize>,
    pub strided: HashSet<usize>,
    pub changed: HashSet<usize>,
    /// A pointer to it may be kept.
    pub addressed: HashSet<usize>,
    /// The loops and calls that only some threads leave by a jump.
    pub divergent: HashSet<(usize, Jump)>,
    pub layout: Layout,
}

/// The facts that follow from where the loops over threads are.
#[derive(Default, Clone, PartialEq)]
pub(super) struct Layout {
    pub stored: HashSet<usize>,
    /// Its type needs a name outside the loops.
    pub typed: HashSet<usize>,
}

#[derive(Clone)]
pub(super) struct Writer<'a> {
    pub analysis: &'a Analysis<'a>,
    pub facts: Facts,
    wants_pragmas: bool,
    /// The code for the block.
    pub text: String,
    /// The statements for the next loop over threads, and the variables that they have declared.
    pub region: String,
    pub bound: HashSet<usize>,
    has_static: bool,
    /// Code for after each run of that loop, which asks for the memory that it will need later.
    pub prefetches: Vec<String>,
    /// The variables that were declared outside any thread's own statement, and those of them that are in scope.
    pub kinds: HashMap<usize, Kind>,
    pub open: Vec<usize>,
    /// The name of the set of active threads.
    pub active: String,
}

impl<'a> Writer<'a> {
    pub fn new(analysis: &'a Analysis<'a>, facts: Facts, wants_pragmas: bool) -> Self {
        let (text, region, bound, has_static, prefetches, kinds, open, active) = Default::default();
        Self {
            analysis,
            facts,
            wants_pragmas,
            text,
            region,
            bound,
            has_static,
            prefetches,
            kinds,
            open,
            active,
        }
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
        let (region, prefetches) = (mem::take(&mut self.region), mem::take(&mut self.prefetches).concat());
        let threads = format!(
            "for (::anyaccel::cpu::Run anyaccel_run : anyaccel_block.runs({})) {{ anyaccel_position.enter(anyaccel_run); \
             for (int anyaccel_x = anyaccel_run.begin & 1023; anyaccel_x < (anyaccel_run.end & 2047); ++anyaccel_x) {{ \
             const int anyaccel_thread = anyaccel_run.row + anyaccel_x; ::threadIdx.x = anyaccel_x; {region} }} {prefetches} }}\n",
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

    pub fn name(&self, number: usize) -> String {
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

    pub fn guard(&self, number: usize) -> String {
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

    pub fn definition(&self, number: usize) -> String {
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
    pub fn bindings(
        &mut self,
        tokens: &[Token<'_>],
        bound: &mut HashSet<usize>,
        is_for_types: bool,
    ) -> String {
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
    pub fn note_uses(&mut self, tokens: &[Token<'_>]) {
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

    pub fn prepare_definition(&mut self, number: usize) {
        let variable = self.variable(number);
        self.note_reference(variable);
        self.bound.insert(number);
        self.for_thread(&[&variable.declaration[..], &variable.initializer].concat());
    }

    pub fn note_reference(&mut self, variable: &Variable<'_>) {
        if variable.form == Form::Reference {
            self.facts.addressed.extend(variable.initializer.iter().filter_map(|token| token.variable()));
            if !variable.is_const {
                self.note_uses(
                    &[&[Token::Text("&")], variable.initializer.get(1..).unwrap_or_default()].concat(),
                );
            }
        }
    }
}
