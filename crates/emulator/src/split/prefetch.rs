//! Finds the arrays that a strided loop walks through, so that their memory is asked for ahead of time.

use std::collections::HashSet;

use super::analysis::Level;
use super::region::{Kind, Writer};
use super::tokens::{Search, Token};
use super::tree::Form;

/// After one of these, a subscript may never be evaluated, and evaluating it for a prefetch could fault.
const CONDITIONAL: &[&str] =
    &["?", "&&", "||", "and", "or", "{", ";", ":", "sizeof", "alignof", "decltype", "noexcept"];

impl Writer<'_> {
    /// Looks at code that all active threads have just been given to run.
    pub fn prefetch_for(&mut self, tokens: &[Token<'_>]) {
        for (at, token) in tokens.iter().enumerate().take_while(|(_, token)| !token.is_any(CONDITIONAL)) {
            let is_pointer =
                token.variable().is_some_and(|number| self.variable(number).form == Form::Pointer);
            if !is_pointer || tokens.at(at + 1) != "[" {
                continue;
            }
            let (open, close) = ([*token, Token::Text("+"), Token::Text("(")], [Token::Text(")")]);
            let address = [&open, tokens.inside(at + 1), &close].concat();
            if self.level(&address) != Level::Indexed || !self.takes_strides(&address) {
                continue;
            }
            let bindings = self.bindings(&address, &mut HashSet::new(), false);
            let prefetch = format!(
                "{{ auto anyaccel_address = [&](int anyaccel_x) {{ ::threadIdx.x = anyaccel_x; {bindings} return {}; }}; \
                 ::anyaccel::cpu::prefetch_after(anyaccel_run, anyaccel_address(anyaccel_run.begin), anyaccel_address(anyaccel_run.end - 1)); }}",
                self.print(&address, true)
            );
            if !self.prefetches.contains(&prefetch) {
                self.prefetches.push(prefetch);
            }
        }
    }

    fn takes_strides(&self, tokens: &[Token<'_>]) -> bool {
        tokens.iter().filter_map(|token| token.variable()).any(|number| match self.kind(number) {
            Kind::Strided => true,
            Kind::Formula => self.takes_strides(&self.variable(number).initializer),
            _ => false,
        })
    }
}
