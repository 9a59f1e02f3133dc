//! Which loops are better run by all threads in step, and which are better unrolled.

use super::outline::{Function, Outline, statement_end};
use super::tokens::{Search, Token};
use super::tree::{Loop, Statement};

/// The operators that end the right side of a comparison.
const COMPARISON_OR_LOOSER: &[&str] = &[
    "<", ">", "<=", ">=", "==", "!=", "&", "^", "|", "&&", "||", "?", ",", "not_eq", "bitand", "xor",
    "bitor", "and", "or",
];

/// GCC unrolls a short loop only after it has tried to vectorize the loop over threads around it. This pragma
/// makes it do so before. `None` unless the loop counts by ones to a constant.
pub(super) fn unrolling(
    condition: &[Token<'_>],
    step: &[Token<'_>],
    is_constant: impl Fn(Token<'_>) -> bool,
) -> Option<String> {
    let [counter, Token::Text("<"), bound @ ..] = condition else { return None };
    let counts = step.len() == 2 && step.has(&["++"]) && step.contains(counter);
    let times = match bound {
        [only] if !only.is_name() => only.text().parse().ok().filter(|times| *times <= 32)?,
        _ if bound.iter().all(|&token| !token.is_name() || is_constant(token)) => 16,
        _ => return None,
    };
    counts.then(|| format!("\n#pragma GCC unroll {times}"))
}

/// That pragma for each innermost loop of a function that is not split, with the token before which it goes.
pub(super) fn unrollings(outline: &Outline<'_>, function: &Function<'_>) -> Vec<(usize, String)> {
    let (body, mut pragmas) = (outline.body(function), Vec::new());
    for at in (0..body.len()).filter(|&at| body[at] == "for") {
        let head: Vec<_> = body.inside(at + 1).split(|token| *token == ";").collect();
        let [_, condition, step] = head[..] else { continue };
        if !body[at + 1..statement_end(body, at)].has(&["for", "while"]) {
            let pragma = unrolling(condition, step, |token| outline.is_constant(token.text()));
            pragmas.extend(pragma.map(|pragma| (function.body.start + at, pragma)));
        }
    }
    pragmas
}

/// Whether neighbouring threads seem to touch neighbouring memory in each round of a loop, and one thread does not
/// in its next round: it takes a stride, or it multiplies its counter by a variable.
pub(super) fn is_strided(repeated: &Loop<'_>, is_variable: &dyn Fn(Token<'_>) -> bool) -> bool {
    repeated.steps.iter().any(|step| {
        let counter = step.iter().find(|token| token.variable().is_some());
        let scales = |tokens: &[Token<'_>]| {
            tokens.windows(3).any(|three| {
                three[1] == "*" && [(0, 2), (2, 0)].iter().any(|&(one, other)| Some(&three[one]) == counter && is_variable(three[other]))
            })
        };
        let has_product = |statement: &Statement<'_>| matches!(statement, Statement::Expression(tokens, _) if scales(tokens));
        step.at(1).is_any(&["+=", "-="]) || repeated.body.iter().any(|statement| statement.any(&has_product))
    })
}

/// The parts of a first test that is `counter < bound`, or with `true`, `counter <= bound`.
pub(super) fn upper_bound<'a>(repeated: &'a Loop<'a>) -> Option<(usize, bool, &'a [Token<'a>])> {
    let [Token::Variable(counter), Token::Text(comparison @ ("<" | "<=")), bound @ ..] =
        &repeated.condition[..]
    else {
        return None;
    };
    let is_whole = bound.find_outer(0, COMPARISON_OR_LOOSER).is_none();
    (repeated.tests_first && is_whole).then_some((*counter, *comparison == "<=", bound))
}
