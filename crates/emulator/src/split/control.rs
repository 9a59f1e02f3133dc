//! Writes the control flow of a whole block. Where threads part, a set says which of them are active.
//!
//! On fibers, a thread that skips a meeting goes on to its next one, and may meet the others there. Here it could
//! not. So a kernel is refused unless that next one is a barrier after a warp's meeting, which is a deadlock if the
//! thread was waited for, or there is none.

use std::collections::HashMap;

use super::analysis::{Analysis, Level};
use super::loops::{is_strided, upper_bound};
use super::region::{Facts, Kind, Layout, Writer};
use super::tokens::{Place, Search, Token};
use super::tree::{Attempt, Branch, Form, Jump, Loop, Meeting, Role, Statement, require};

/// Where the rows of a block share their memory, it must still be in the cache when the next row comes to it.
const MOST_ROUNDS_AHEAD: usize = 32;

/// What some threads may have skipped.
#[derive(Clone, Copy, Default, PartialEq)]
struct Skipped {
    /// Since the last barrier.
    warp_meeting: bool,
    barrier: bool,
}

/// A set of active threads, which lasts for one statement.
struct Set {
    number: usize,
    /// The loop or call, and the jump that ends this set's statement.
    target: Option<(usize, Jump)>,
    /// How many divergent statements are around its own.
    depth: usize,
    /// The meetings that were written before it, and before the first that its jump may make some threads skip.
    meetings_before: [usize; 2],
    skipped_from: Option<[usize; 2]>,
    has_skipped_warp_meeting: bool,
}

/// Tests of a loop's condition that ask no thread. Neither holds if the threads part, or if that is not known.
struct Span {
    all_go_on: String,
    all_stop: String,
}

struct Control<'a> {
    writer: Writer<'a>,
    sets: Vec<Set>,
    sets_made: usize,
    /// How many statements that only some threads may be running are around this place, and around each variable.
    depth: usize,
    depths: HashMap<usize, usize>,
    skipped: Skipped,
    /// How many meetings of warps and of the block have been written.
    meetings: [usize; 2],
    uniform_writes: usize,
    gains: bool,
}

/// The body of a kernel that runs a whole block.
pub(super) fn write(analysis: &Analysis<'_>, body: &[Statement<'_>], wants_pragmas: bool) -> Attempt<String> {
    let mut facts = Facts::default();
    for _ in 0..64 {
        let mut control = Control {
            writer: Writer::new(analysis, facts.clone(), wants_pragmas),
            sets: Vec::new(),
            sets_made: 0,
            depth: 0,
            depths: HashMap::new(),
            skipped: Skipped::default(),
            meetings: [0; 2],
            uniform_writes: 0,
            gains: false,
        };
        control.writer.text += "{ ::anyaccel::cpu::Position anyaccel_position; ::anyaccel::cpu::Block anyaccel_block; const int anyaccel_thread = 0;";
        control.with_set("anyaccel_block.alive", Some((0, Jump::Return)), |control| {
            // The parameters come first, and then the block that is the body.
            body.iter().try_for_each(|statement| match statement {
                Statement::Block(inner) => control.scope(inner),
                _ => control.statement(statement),
            })
        })?;
        if control.writer.facts == facts {
            require(control.gains, "nothing to gain")?;
            require(!control.writer.stores_lambda(), "a lambda that would have to be stored")?;
            return Ok(control.writer.text + "}");
        }
        let mut learnt = control.writer.facts;
        facts.layout = learnt.layout.clone();
        if learnt != facts {
            learnt.layout = Layout::default();
        }
        facts = learnt;
    }
    Err("too long a chain of variables")
}

impl Control<'_> {
    fn emit(&mut self, text: &str) {
        self.writer.flush();
        self.writer.text += text;
    }

    /// Writes a statement for the threads in `threads`, which becomes a set of its own.
    fn with_set(
        &mut self,
        threads: &str,
        target: Option<(usize, Jump)>,
        write: impl FnOnce(&mut Self) -> Attempt,
    ) -> Attempt {
        let number = self.sets_made;
        self.sets_made += 1;
        self.emit(&format!(
            "{{ auto{} anyaccel_set_{number} = {threads};",
            if number == 0 { "&" } else { "" }
        ));
        let outer = std::mem::replace(&mut self.writer.active, format!("anyaccel_set_{number}"));
        let (depth, meetings_before) = (self.depth, self.meetings);
        self.sets.push(Set {
            number,
            target,
            depth,
            meetings_before,
            skipped_from: None,
            has_skipped_warp_meeting: false,
        });
        // Threads that return from the kernel are gone, and those that jump elsewhere come back.
        self.depth += usize::from(
            number > 0 && target.is_some_and(|target| self.writer.facts.divergent.contains(&target)),
        );
        write(self)?;
        self.depth = depth;
        self.emit(&format!("}} anyaccel_end_{number}:;"));
        if let Some(set) = self.sets.pop() {
            self.skipped.warp_meeting |= set.has_skipped_warp_meeting;
            self.note_skipped(set.skipped_from.unwrap_or(self.meetings));
        }
        self.writer.active = outer;
        Ok(())
    }

    /// Writes a statement that may not run, or if `is_divergent`, that only some of the active threads may run.
    fn maybe(&mut self, is_divergent: bool, write: impl FnOnce(&mut Self) -> Attempt) -> Attempt {
        let (skipped, meetings) = (self.skipped, self.meetings);
        self.depth += usize::from(is_divergent);
        write(self)?;
        self.depth -= usize::from(is_divergent);
        self.skipped.warp_meeting |= skipped.warp_meeting;
        if is_divergent {
            self.note_skipped(meetings);
        }
        Ok(())
    }

    /// Notes that some threads may have skipped the meetings that were written after these.
    fn note_skipped(&mut self, [of_warps, of_block]: [usize; 2]) {
        self.skipped.warp_meeting |= self.meetings[0] > of_warps;
        self.skipped.barrier |= self.meetings[1] > of_block;
    }

    fn end_if_empty(&mut self) {
        let number = self.sets.last().map_or(0, |set| set.number);
        self.emit(&format!("if (anyaccel_set_{number}.count == 0) goto anyaccel_end_{number};"));
    }

    fn scope(&mut self, body: &[Statement<'_>]) -> Attempt {
        self.emit("{");
        let outer = self.writer.open.len();
        for statement in body {
            self.statement(statement)?;
        }
        self.writer.open.truncate(outer);
        self.emit("}");
        Ok(())
    }

    fn statement(&mut self, statement: &Statement<'_>) -> Attempt {
        let is_whole = |inner: &Statement<'_>| matches!(inner, Statement::Meeting(_) | Statement::Call(..));
        let must_split = statement.can_leave() || statement.any(&is_whole);
        let is_variable = |token: Token<'_>| token.variable().is_some() && !self.writer.is_constant(token);
        let is_strided = |inner: &Statement<'_>| matches!(inner, Statement::Loop(inner) if is_strided(inner, &is_variable));
        let should_split = must_split || statement.any(&is_strided);
        // Threads that skip a barrier must have done all that they do by the time that the others pass it.
        require(
            !self.skipped.barrier || matches!(statement, Statement::Jump(_)),
            "a barrier that some threads may skip",
        )?;
        match statement {
            Statement::Declaration(number) => {
                self.depths.insert(*number, self.depth);
                self.writer.declare(*number)?;
                if matches!(self.writer.kind(*number), Kind::Local | Kind::Stored)
                    && self.writer.variable(*number).role == Role::Value
                {
                    self.writer.prefetch_for(&self.writer.variable(*number).initializer);
                }
            }
            Statement::Common(tokens, place) => {
                let is_common = |number| {
                    self.writer.variable(number).role != Role::Value
                        || self.writer.kind(number) == Kind::Uniform
                };
                require(
                    tokens.iter().filter_map(|token| token.variable()).all(is_common),
                    "a type that depends on a thread's variable",
                )?;
                self.writer.text += &format!("{}{};", place.marker(), self.writer.print(tokens, false));
            }
            Statement::Expression(tokens, place) => {
                self.expression(tokens, *place);
            }
            Statement::Block(body) if should_split => self.scope(body)?,
            Statement::If(branch) if should_split || self.is_range_check(branch) => self.branch(branch)?,
            Statement::Loop(repeated) if should_split => self.repeat(repeated, statement, must_split)?,
            Statement::Call(number, body) => {
                let (target, threads) = ((*number, Jump::Return), self.writer.active.clone());
                self.with_set(&threads, Some(target), |control| control.scope(body))?;
            }
            Statement::Jump(jump) => self.jump(*jump)?,
            Statement::Meeting(meeting) => self.meet(meeting)?,
            _ => {
                let text = self.writer.thread_statement(statement);
                self.writer.add_to_region(&text);
            }
        }
        if statement.can_leave() {
            self.end_if_empty();
        }
        Ok(())
    }

    /// Gives the variable that it writes, if the block does that once for all threads.
    fn expression(&mut self, tokens: &[Token<'_>], place: Place<'_>) -> Option<usize> {
        match self.writer.uniform_write(tokens) {
            Some(number) if self.depths.get(&number) == Some(&self.depth) => {
                self.writer.write_uniform(number, tokens);
                self.uniform_writes += 1;
                Some(number)
            }
            _ => {
                let text = format!("{}{};", place.marker(), self.writer.for_thread(tokens));
                self.writer.add_to_region(&text);
                self.writer.prefetch_for(tokens);
                None
            }
        }
    }

    /// Whether the threads that take a branch are likely to be neighbours, whose loop then needs no masks.
    fn is_range_check(&self, branch: &Branch<'_>) -> bool {
        let condition = &branch.condition[..];
        let level = self.writer.level(condition);
        // After a meeting, one thread often stores the result.
        let picks_first = self.meetings != [0; 2] && condition.ends_with(&["==", "0"].map(Token::Text));
        !branch.is_constexpr
            && level == Level::Indexed
            && (picks_first || condition.has(&["<", "<=", ">", ">="]))
            && !condition.has(&["%", "&", "^"])
    }

    /// Has each active thread test `condition`, and gives the name of how many found it true.
    fn test(&mut self, condition: &[Token<'_>], place: Place<'_>) -> String {
        let count = format!("anyaccel_count_{}", self.sets_made);
        self.writer.text += &format!("int {count} = 0;");
        let condition = self.writer.for_thread(condition);
        let flag = "anyaccel_block.flags[anyaccel_thread]";
        self.writer.add_to_region(&format!(
            "{}{count} += {flag} = static_cast<bool>(({condition}));",
            place.marker()
        ));
        self.writer.flush();
        self.gains = true;
        count
    }

    fn branch(&mut self, branch: &Branch<'_>) -> Attempt {
        if self.writer.level(&branch.condition) <= Level::Loaded {
            let constexpr = if branch.is_constexpr { "constexpr" } else { "" };
            let condition = self.writer.uniform(&branch.condition);
            self.emit(&format!("{}if {constexpr} ({condition})", branch.place.marker()));
            self.maybe(false, |control| control.scope(&branch.then))?;
            self.emit("else");
            return self.maybe(false, |control| control.scope(&branch.otherwise));
        }
        require(!branch.is_constexpr, "a constant condition that is not known to be one")?;
        let (count, active) = (self.test(&branch.condition, branch.place), self.writer.active.clone());
        let (taken, others) = (format!("{count}_taken"), format!("{count}_others"));
        self.emit(&format!("auto {taken} = {active}; anyaccel_block.narrow({taken}, {count});"));
        let has_else = !branch.otherwise.is_empty();
        if has_else {
            self.emit(&format!("auto {others} = {active}; anyaccel_block.remove({others}, {taken});"));
        }
        for (threads, body) in
            [(taken, &branch.then), (others, &branch.otherwise)].into_iter().take(1 + usize::from(has_else))
        {
            self.maybe(true, |control| {
                control.with_set(&threads, None, |control| {
                    control.end_if_empty();
                    control.scope(body)
                })
            })?;
        }
        Ok(())
    }

    /// `whole` is the loop as a statement. Unless it must be split, each thread runs it alone if its end is not known.
    fn repeat(&mut self, repeated: &Loop<'_>, whole: &Statement<'_>, must_split: bool) -> Attempt {
        let (outer, before) = (self.writer.open.len(), self.writer.clone());
        self.emit("{");
        repeated.start.iter().try_for_each(|statement| self.statement(statement))?;
        let level = self.writer.level(&repeated.condition);
        if level == Level::Varying && !must_split {
            self.writer = before;
            let text = self.writer.thread_statement(whole);
            self.writer.add_to_region(&text);
            return Ok(());
        }
        let (target, threads) = ((repeated.number, Jump::Break), self.writer.active.clone());
        self.gains = true;
        self.maybe(level > Level::Loaded, |control| {
            control.with_set(&threads, Some(target), |control| {
                for &counter in &control.writer.open[outer..] {
                    control.depths.insert(counter, control.depth);
                }
                let skipped = control.skipped;
                control.round(repeated, level)?;
                if control.skipped != skipped {
                    // The next round starts with what this one has skipped.
                    let written = control.writer.text.len();
                    control.round(repeated, level)?;
                    control.writer.text.truncate(written);
                }
                Ok(())
            })
        })?;
        self.writer.open.truncate(outer);
        self.emit("}");
        Ok(())
    }

    fn round(&mut self, repeated: &Loop<'_>, level: Level) -> Attempt {
        let span = self.measure_counter(repeated);
        self.emit("for (;;) {");
        if let Some(span) = &span {
            self.emit(&format!("if (!{}) {{ if ({}) break;", span.all_go_on, span.all_stop));
            self.leave_loop_unless(repeated, level);
            self.emit("}");
        } else if repeated.tests_first {
            self.leave_loop_unless(repeated, level);
        }
        let (start, before) = (self.writer.text.len(), (self.sets_made, self.meetings, self.uniform_writes));
        if repeated.body.iter().any(|statement| statement.leaves_by(Jump::Continue)) {
            let (target, threads) = ((repeated.number, Jump::Continue), self.writer.active.clone());
            self.with_set(&threads, Some(target), |control| control.scope(&repeated.body))?;
            self.end_if_empty();
        } else {
            self.scope(&repeated.body)?;
        }
        // Whether the body does nothing for the block, so that some threads can be rounds ahead of the others.
        let mut is_separable = before == (self.sets_made, self.meetings, self.uniform_writes)
            && !repeated.body.iter().any(Statement::can_leave);
        let mut counters = Vec::new();
        for step in &repeated.steps {
            if let Some(counter) = self.expression(step, repeated.place) {
                is_separable &= self.writer.can_repeat_write(counter, step);
                counters.push(counter);
            }
        }
        if !repeated.tests_first {
            self.leave_loop_unless(repeated, level);
        }
        if let Some(span) = span.filter(|_| is_separable) {
            self.run_by_run(start, &counters, &span);
        }
        self.emit("}");
        Ok(())
    }

    /// Takes the threads for which a loop's condition is false out of its set, and ends it if none is left.
    fn leave_loop_unless(&mut self, repeated: &Loop<'_>, level: Level) {
        if level <= Level::Loaded {
            let condition = self.writer.uniform(&repeated.condition);
            self.emit(&format!("{}if (!({condition})) break;", repeated.place.marker()));
        } else {
            let (count, active) = (self.test(&repeated.condition, repeated.place), &self.writer.active);
            self.emit(&format!("if ({count} == 0) break; anyaccel_block.narrow({active}, {count});"));
        }
    }

    /// Has the block find the least and the greatest start of a strided counter that runs up to a common bound.
    fn measure_counter(&mut self, repeated: &Loop<'_>) -> Option<Span> {
        let (counter, is_inclusive, bound) = upper_bound(repeated)?;
        if self.writer.kind(counter) != Kind::Strided
            || self.writer.variable(counter).form != Form::Integer
            || self.writer.level(bound) != Level::Uniform
        {
            return None;
        }
        let (span, offset) = (format!("{}_span", self.writer.active), self.writer.uniform_part(counter));
        self.emit(&format!(
            "::anyaccel::cpu::Span<anyaccel_type_{counter}> {span}; {{ const int {offset} = 0;"
        ));
        let start = self.writer.for_thread(&[Token::Variable(counter)]);
        self.writer.add_to_region(&format!("{span}.add({start});"));
        self.emit("}");
        let arguments = format!("{offset}, ({}), {is_inclusive}", self.writer.uniform(bound));
        Some(Span {
            all_go_on: format!("{span}.is_within({arguments})"),
            all_stop: format!("{span}.is_past({arguments})"),
        })
    }

    /// Makes the round that was written from `start` on into several, which each run of threads takes by itself. So
    /// a row of the block reads its memory in order, and what depends only on the row is worked out once. Every run
    /// starts from the same `counters`, and so takes as many rounds.
    fn run_by_run(&mut self, start: usize, counters: &[usize], span: &Span) {
        self.writer.flush();
        let (round, active) = (self.writer.text.split_off(start), &self.writer.active);
        let (mut save, mut restore) = (String::new(), String::new());
        for (at, &counter) in counters.iter().enumerate() {
            let counter = self.writer.uniform_part(counter);
            save += &format!("const auto anyaccel_saved_{at} = {counter};");
            restore += &format!("{counter} = anyaccel_saved_{at};");
        }
        self.emit(&format!(
            "{save} for (::anyaccel::cpu::Run anyaccel_alone : anyaccel_block.runs({active})) {{ \
             const auto& {active} = anyaccel_alone; {restore} int anyaccel_rounds = 0; \
             do {{ {round} }} while (++anyaccel_rounds < {MOST_ROUNDS_AHEAD} && {}); }}",
            span.all_go_on
        ));
    }

    /// Takes the active threads out of every set up to the one that the jump ends.
    fn jump(&mut self, jump: Jump) -> Attempt {
        let first = self.sets.iter().rposition(|set| set.target.is_some_and(|target| target.1 == jump));
        let first = first.ok_or("a jump with no target")?;
        // In a loop, it also skips the next rounds of what comes before it.
        let around =
            self.sets[first..].iter().find(|set| set.target.is_some_and(|target| target.1 == Jump::Break));
        let skipped_from = around.map_or(self.meetings, |repeated| repeated.meetings_before);
        let set = &mut self.sets[first];
        set.has_skipped_warp_meeting |= self.skipped.warp_meeting;
        if self.depth > set.depth {
            self.writer.facts.divergent.extend(set.target);
            set.skipped_from =
                Some(set.skipped_from.map_or(skipped_from, |earlier| earlier.min(skipped_from)));
        }
        let (active, last) = (self.writer.active.clone(), self.sets.len() - 1);
        for at in first..last {
            self.emit(&format!("anyaccel_block.remove(anyaccel_set_{}, {active});", self.sets[at].number));
        }
        self.emit(&format!("goto anyaccel_end_{};", self.sets[last].number));
        Ok(())
    }

    fn meet(&mut self, meeting: &Meeting<'_>) -> Attempt {
        require(
            meeting.is_for_block || !self.skipped.warp_meeting,
            "lanes that may meet from different places",
        )?;
        require(self.writer.level(&meeting.mask) <= Level::Loaded, "a mask that may differ between lanes")?;
        (self.skipped.warp_meeting, self.gains) = (false, true);
        self.meetings[usize::from(meeting.is_for_block)] += 1;
        self.writer.flush();
        let call = self.writer.for_block(&meeting.call);
        let result = meeting
            .result
            .map(|result| format!("const auto {} =", self.writer.print(&[Token::Variable(result)], false)));
        self.emit(&format!("{} {call};", result.unwrap_or_default()));
        Ok(())
    }
}
