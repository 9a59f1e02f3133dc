//! Takes the calls in which threads meet out of expressions. Ours become statements, and helpers are written out.

use std::mem;

use super::outline::{Function, template_parameters};
use super::parse::{Frame, Parser};
use super::tokens::Token::{self, Active, Copies, Number, SignatureOf, Text, TypeOf};
use super::tokens::{Search, Tokens};
use super::tree::{Attempt, Form, Meeting, Role, Statement, Variable, require};

/// A call whose arguments have no meetings left.
struct Call<'a> {
    name: &'a str,
    /// The name as it was written, with its namespaces.
    callee: Tokens<'a>,
    /// With the angle brackets.
    template: Tokens<'a>,
    arguments: Vec<Tokens<'a>>,
}

impl<'a> Call<'a> {
    fn of(&self, callee: &[Token<'a>]) -> Tokens<'a> {
        [callee, &self.template, &[Text("(")], &self.arguments.join(&Text(",")), &[Text(")")]].concat()
    }
}

impl<'a> Parser<'a> {
    pub fn first_meeting(&self, tokens: &[Token<'a>]) -> Option<usize> {
        (0..tokens.len()).find(|&at| self.outline.uses(&self.outline.pausing, tokens, at))
    }

    /// Adds to `out` what must run before the expression, and gives what is left of it.
    pub fn take_out_meetings(
        &mut self,
        mut tokens: Tokens<'a>,
        out: &mut Vec<Statement<'a>>,
    ) -> Attempt<Tokens<'a>> {
        while let Some(at) = self.first_meeting(&tokens) {
            let open = tokens.past_angles(at + 1).unwrap_or(at + 1);
            require(tokens.at(open) == "(", "a function that pauses and is not called")?;
            let mut start = at;
            while tokens.before(start) == "::" {
                start -= 1 + usize::from(tokens.before(start - 1).is_word());
            }
            let (name, callee, template) =
                (tokens[at].text(), tokens[start..=at].into(), tokens[at + 1..open].into());
            let mut call = Call { name, callee, template, arguments: Vec::new() };
            if name == "sync" && self.is_block(tokens.inside(open)) {
                call.name = "__syncthreads";
            } else if name == "sync"
                && tokens.before(at) == "."
                && at >= 2
                && self.is_block(&tokens[at - 2..at - 1])
            {
                (start, call.name) = (at - 2, "__syncthreads");
            } else {
                require(
                    !tokens.before(start).is_any(&[".", "->", ">", "template"])
                        || start == at && tokens[at - 1] == ">",
                    "a method that pauses",
                )?;
                for argument in tokens.inside(open).parts(|token| self.outline.is_template(token)) {
                    let argument = self.take_out_meetings(argument.into(), out)?;
                    call.arguments.push(argument);
                }
            }
            require(always_runs_first(&tokens, start), "a meeting that is not sure to run first")?;
            let value = match self.built_in(&call, out)? {
                Some(value) => value,
                None => self.write_out(call, out)?,
            };
            tokens.splice(start..tokens.past(open), value);
        }
        Ok(tokens)
    }

    /// Whether `tokens` are a variable that holds the cooperative group of the block.
    fn is_block(&self, tokens: &[Token<'a>]) -> bool {
        let &[Token::Variable(group)] = tokens else { return false };
        self.variables[group].initializer.ends_with(&["this_thread_block", "(", ")"].map(Text))
    }

    /// A variable that no name of the source refers to.
    fn temporary(&mut self, role: Role, kind: &[Token<'a>], value: &[Token<'a>]) -> usize {
        let declaration = [kind, &[Token::Variable(self.variables.len())]].concat();
        let (initializer, place) = ([&[Text("=")], value].concat(), self.frame.place);
        let form = if value.is_lambda() { Form::Lambda } else { Form::Deduced };
        self.variables.push(Variable { role, form, declaration, initializer, place, ..Variable::default() });
        self.variables.len() - 1
    }

    /// Each thread's value, which a meeting reads.
    fn offer(&mut self, kind: &[Token<'a>], value: &[Token<'a>], out: &mut Vec<Statement<'a>>) -> usize {
        let offered = self.temporary(Role::Value, kind, value);
        out.push(Statement::Declaration(offered));
        offered
    }

    /// The value of a call of a function that `cpu_split.h` does for a whole block.
    fn built_in(&mut self, call: &Call<'a>, out: &mut Vec<Statement<'a>>) -> Attempt<Option<Tokens<'a>>> {
        let is_named_ours = call.callee.has(&["anyaccel"]) || self.outline.is_only_ours(call.name);
        let kind = match &call.template[..] {
            _ if !is_named_ours => return Ok(None),
            [] => &[Text("auto")],
            [_, kind @ .., Text(">")] if !kind.has(&[","]) => kind,
            _ => return Ok(None),
        };
        let method = |name, arguments: &[&[Token<'a>]]| {
            let arguments = [&[&[Active][..]], arguments].concat().join(&Text(","));
            [&[Text("anyaccel_block."), Text(name), Text("(")], &arguments[..], &[Text(")")]].concat()
        };
        let vote = |yes: &[Token<'a>], is_reversed| {
            [&[Text(if is_reversed { "!(int)(" } else { "!!(int)(" })], yes, &[Text(")")]].concat()
        };
        let mut meeting = Meeting { is_for_block: false, call: Vec::new(), mask: Vec::new(), result: None };
        let value = match (call.name, &call.arguments[..]) {
            ("__syncthreads", []) => {
                (meeting.is_for_block, meeting.call) = (true, method("barrier", &[]));
                vec![Text("void()")]
            }
            ("__syncthreads_count" | "__syncthreads_or" | "__syncthreads_and", [yes]) => {
                let votes = self.offer(&[Text("int")], &vote(yes, call.name.ends_with("and")), out);
                let count = self.temporary(Role::Outcome, &[], &[]);
                (meeting.is_for_block, meeting.result) = (true, Some(count));
                meeting.call = method("count", &[&[Copies(votes)]]);
                outcome(call.name, count)
            }
            ("__syncwarp", [] | [_]) => {
                meeting.mask = call.arguments.first().cloned().unwrap_or(vec![Text("~0u")]);
                meeting.call = method("meet", &[&meeting.mask]);
                vec![Text("void()")]
            }
            ("__ballot_sync" | "__any_sync" | "__all_sync", [mask, yes]) => {
                let ballot = [Text("::anyaccel::detail::Ballot")];
                let votes = self.offer(&ballot, &vote(yes, call.name == "__all_sync"), out);
                (meeting.mask, meeting.call) = (mask.clone(), method("vote", &[mask, &[Copies(votes)]]));
                outcome(call.name, votes)
            }
            (
                "__shfl_sync" | "__shfl_up_sync" | "__shfl_down_sync" | "__shfl_xor_sync",
                [mask, value, rest @ ..],
            ) => {
                let offered = Copies(self.offer(kind, value, out));
                (meeting.mask, meeting.call) = (mask.clone(), method("exchange", &[mask, &[offered]]));
                let source = match call.name {
                    "__shfl_sync" => ".read<::anyaccel::detail::lane_at>(anyaccel_thread,",
                    "__shfl_up_sync" => ".read<::anyaccel::detail::lane_up>(anyaccel_thread,",
                    "__shfl_down_sync" => ".read<::anyaccel::detail::lane_down>(anyaccel_thread,",
                    _ => ".read<::anyaccel::detail::lane_xor>(anyaccel_thread,",
                };
                [&[offered, Text(source)], &rest.join(&Text(","))[..], &[Text(")")]].concat()
            }
            (name, [value, rest @ ..]) if name.starts_with("warp_") || name.starts_with("block_") => {
                let op = match (name.split_once('_').unwrap_or_default().1, rest) {
                    ("sum", []) => &[Text("::anyaccel::detail::Sum()")],
                    ("max", []) => &[Text("::anyaccel::detail::Max()")],
                    ("min", []) => &[Text("::anyaccel::detail::Min()")],
                    ("reduce", [op]) => &op[..],
                    _ => return Ok(None),
                };
                let values = self.offer(kind, value, out);
                meeting.is_for_block = name.starts_with("block_");
                meeting.result = meeting.is_for_block.then(|| self.temporary(Role::Outcome, &[], &[]));
                let name = if meeting.is_for_block { "reduce" } else { "reduce_warps" };
                meeting.call = method(name, &[&[Copies(values)], op]);
                vec![Token::Variable(meeting.result.unwrap_or(values))]
            }
            _ => return Ok(None),
        };
        out.push(Statement::Meeting(meeting));
        Ok(Some(value))
    }

    /// The number of the overload that a call seems to mean. The compiler is made to check that.
    fn choose(&self, call: &Call<'a>) -> Attempt<usize> {
        let definitions = self.outline.definitions(call.name);
        let mut best = None;
        for &number in definitions {
            let function = &self.outline.functions[number];
            let is_plain = !function.is_special
                && function.namespace == self.outline.functions[definitions[0]].namespace;
            require(
                is_plain && function.body.end <= self.kernel.body.start,
                "a helper that cannot be told from others",
            )?;
            let (mut fits, mut matches) = (true, 0);
            let parameters = self.parameters(function)?;
            for (at, parameter) in parameters.iter().enumerate() {
                let Some(parameter) = parameter else { continue };
                match call.arguments.get(at).map(Vec::as_slice) {
                    None => fits &= !parameter.initializer.is_empty(),
                    Some(&[Token::Variable(argument)]) => {
                        matches += 2 * usize::from(
                            self.variables[argument].written == self.describe(parameter, true).written,
                        );
                    }
                    Some(_) => {}
                }
            }
            let score = matches + usize::from(!function.template.is_empty());
            if fits && call.arguments.len() <= parameters.len() && best.is_none_or(|(most, _)| score > most) {
                best = Some((score, number));
            }
        }
        best.map(|best| best.1).ok_or("a call that fits no helper")
    }

    /// Puts a helper's body in place of its call, and gives the call's value.
    fn write_out(&mut self, mut call: Call<'a>, out: &mut Vec<Statement<'a>>) -> Attempt<Tokens<'a>> {
        let number = self.choose(&call)?;
        let helper = &self.outline.functions[number];
        require(!helper.is_ours || !helper.namespace.contains(&"cpu"), "a meeting that only fibers have")?;
        require(!helper.specifiers.has(&["&", "decltype"]), "a helper that may give a reference")?;
        self.check_namespace(helper)?;
        self.helpers.push(call.name);
        for argument in call.arguments.iter_mut().filter(|argument| argument.is_lambda()) {
            *argument = vec![Token::Variable(self.offer(&[Text("auto")], argument, out))];
        }
        let path: Tokens<'a> = helper.namespace.iter().flat_map(|name| [Text("::"), Text(name)]).collect();
        let probe = call.of(&[&path[..], &[Text("::"), SignatureOf(call.name)]].concat());
        let signature = self.temporary(Role::TypeOnly, &[Text("auto")], &probe);
        let has_result = !helper.specifiers.has(&["void"]) || helper.specifiers.has(&["*", "<"]);
        let result =
            has_result.then(|| self.temporary(Role::Result, &[Text("auto")], &call.of(&call.callee)));
        out.extend([signature].into_iter().chain(result).map(Statement::Declaration));

        let place = self.unit.places[helper.body.start];
        let caller = mem::replace(
            &mut self.frame,
            Frame { names: Vec::new(), signature: Some(signature), result, place },
        );
        let listed =
            |at| [Text("::anyaccel::cpu::Listed<"), TypeOf(signature), Text(","), Number(at), Text(">")];
        let check =
            [&[Text("static_assert(")], &listed(0)[..], &[Text("::value =="), Number(number), Text(")")]];
        let mut body = vec![Statement::Common(check.concat(), place)];
        if !path.is_empty() {
            body.push(Statement::Common([&[Text("using namespace")], &path[..]].concat(), place));
        }
        let template = template_parameters(helper.template);
        for (at, &(name, is_type)) in template.iter().enumerate() {
            let role = if is_type { Role::Type } else { Role::Constant };
            let own = Token::Variable(self.add(Variable { name, role, ..Variable::default() }));
            let (start, end) = if is_type { ("using", "") } else { ("constexpr auto", "::value") };
            body.push(Statement::Common(
                [&[Text(start), own, Text("=")], &listed(1 + at)[..], &[Text(end)]].concat(),
                place,
            ));
        }
        for (at, parameter) in self.parameters(helper)?.iter().enumerate() {
            let argument = call.arguments.get(at);
            let Some(parameter) = parameter else {
                body.extend(argument.map(|argument| Statement::Expression(argument.clone(), place)));
                continue;
            };
            let mut variable = self.describe(parameter, true);
            variable.initializer = match argument {
                Some(argument) => [&[Text("=")], &argument[..]].concat(),
                None => self.resolve(parameter.initializer)?,
            };
            require(self.first_meeting(&variable.initializer).is_none(), "a meeting in a default argument")?;
            variable.declaration = listed(1 + template.len() + at).into();
            // Each copy of a lambda's text has a type of its own.
            if variable.initializer.len() == 2
                && variable.initializer[1]
                    .variable()
                    .is_some_and(|given| self.variables[given].form == Form::Lambda)
            {
                (variable.form, variable.declaration) = (Form::Lambda, vec![Text("auto")]);
            }
            variable.declaration.push(Token::Variable(self.variables.len()));
            body.push(Statement::Declaration(self.add(variable)));
        }
        self.statement(helper.body.start, &mut body)?;
        self.frame = caller;
        self.numbered += 1;
        out.push(Statement::Call(self.numbered, body));
        Ok(vec![result.map_or(Text("void()"), Token::Variable)])
    }

    /// A helper's names must mean in the kernel's namespace what they mean in its own.
    fn check_namespace(&self, helper: &Function<'a>) -> Attempt {
        let own = [&helper.namespace, &self.kernel.namespace];
        let is_seen_by_one = |home: &Vec<&str>| own[0].starts_with(home) != own[1].starts_with(home);
        let is_ambiguous = |token: &Token<'a>| {
            self.outline
                .homes
                .get(token.text())
                .is_some_and(|homes| homes.len() > 1 && homes.iter().any(is_seen_by_one))
        };
        let mut words = self.unit.tokens[helper.body.clone()].iter().filter(|token| token.is_word());
        require(!words.any(is_ambiguous), "a helper's name that means something else to the kernel")
    }
}

/// The function that tells, for a call of `helper`, its number and the arguments of its template, and its
/// parameters' types.
pub(super) fn signature(parser: &Parser<'_>, number: usize) -> Attempt<String> {
    let helper = &parser.outline.functions[number];
    let mut types = format!("::anyaccel::cpu::Constant<{number}>");
    for (name, is_type) in template_parameters(helper.template) {
        types += &if is_type { format!(", {name}") } else { format!(", ::anyaccel::cpu::Constant<{name}>") };
    }
    for parameter in parser.parameters(helper)? {
        types += &parameter
            .map_or(", void".into(), |own| format!(", decltype({})", own.declaration[own.name].text()));
    }
    let text = |tokens: &[Token<'_>]| tokens.iter().map(|token| token.text()).collect::<Vec<_>>().join(" ");
    let template = match helper.template {
        [] => String::new(),
        [.., Text(">>")] => format!("template <{}", text(helper.template)),
        _ => format!("template <{} >", text(helper.template)),
    };
    let (name, parameters) = (helper.name, text(helper.parameters));
    Ok(format!(
        "{template} inline auto anyaccel_signature_{name}({parameters}) -> ::anyaccel::cpu::List<{types}> {{ return {{}}; }}"
    ))
}

/// What a vote gives, from the count or the ballot in `votes`. For "all", the votes were reversed.
fn outcome(name: &str, votes: usize) -> Tokens<'static> {
    let test = match name {
        "__syncthreads_or" | "__any_sync" => "!=",
        "__syncthreads_and" | "__all_sync" => "==",
        _ => return vec![Token::Variable(votes)],
    };
    vec![Text("int"), Text("("), Token::Variable(votes), Text(test), Text("0"), Text(")")]
}

/// Whether the operand at `at` is sure to be evaluated, and nothing else of the expression is sure to come first.
fn always_runs_first(tokens: &[Token<'_>], mut at: usize) -> bool {
    loop {
        let open = tokens.opener(at);
        let level = &tokens[open.map_or(0, |open| open + 1)..at];
        let is_call = open.is_some_and(|open| tokens[open] == "(" && tokens.before(open).is_name());
        if level.find_outer(0, &["&&", "||", "?", ";"]).is_some()
            || (!is_call && level.find_outer(0, &[","]).is_some())
        {
            return false;
        }
        let Some(open) = open else { return true };
        let is_lambda = tokens[open] == "{" && tokens[..open].has(&["["]);
        if is_lambda || tokens.before(open).is_any(&["sizeof", "decltype"]) {
            return false;
        }
        at = open;
    }
}
