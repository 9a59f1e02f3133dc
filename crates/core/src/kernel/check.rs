//! Comparing a launch's arguments with what its kernel takes.

use std::sync::atomic::{AtomicUsize, Ordering};

use super::args::{Mode, Shape, Shapes};
use super::signature::{Parameter, parameter_text};
use crate::driver::Source;
use crate::{Error, Result};

/// What is known of a kernel's parameters.
pub(super) struct Expected {
    /// Those of its Rust body.
    body: Option<Vec<Shape>>,
    /// Those of its GPU code.
    code: Option<Vec<Parameter>>,
    /// The address of the last `Shapes` that was accepted. Functions at one address give the same shapes.
    accepted: AtomicUsize,
    /// The same, if a launch with them needs nothing more.
    plain: AtomicUsize,
    /// Whether every launch needs more.
    is_watched: bool,
}

impl Expected {
    pub fn new(body: Option<Vec<Shape>>, code: Option<Vec<Parameter>>, is_watched: bool) -> Self {
        Self { body, code, accepted: AtomicUsize::new(0), plain: AtomicUsize::new(0), is_watched }
    }

    /// Whether such arguments are known to be right, with no `&` buffer that may be written, for a kernel that is not watched.
    #[inline]
    pub fn is_plain(&self, shapes: Shapes) -> bool {
        self.plain.load(Ordering::Relaxed) == shapes as usize
    }

    /// As [`check`](Self::check), which it spares the next launch.
    pub fn learn(&self, shapes: Shapes, kernel: &str, source: Option<&Source>) -> Result<()> {
        if self.accepted.load(Ordering::Relaxed) != shapes as usize {
            let given = shapes();
            self.check(&given, kernel, source)?;
            let is_written = |(at, shape): (usize, &Shape)| shape.mode == Mode::Read && self.may_write(at);
            if !self.is_watched && !given.iter().enumerate().any(is_written) {
                self.plain.store(shapes as usize, Ordering::Relaxed);
            }
            self.accepted.store(shapes as usize, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Whether the parameter at `index` is a pointer that is not `const`.
    pub fn may_write(&self, index: usize) -> bool {
        self.code.as_ref().and_then(|code| code.get(index)).is_some_and(|it| it.may_write())
    }

    pub fn check(&self, given: &[Shape], kernel: &str, source: Option<&Source>) -> Result<()> {
        let refuse = |wanted: String| Err(Error::invalid(format!("kernel {kernel:?} takes {wanted}")));
        if let Some(body) = &self.body
            && (body.len() != given.len() || !body.iter().zip(given).all(|(body, given)| body.accepts(given)))
        {
            return refuse(format!("{body:?}, not {given:?}"));
        }
        let Some(code) = &self.code else { return Ok(()) };
        if code.len() != given.len() {
            return refuse(format!("{} arguments, not the {} of {given:?}", code.len(), given.len()));
        }
        let Some(at) = code.iter().zip(given).position(|(wanted, given)| !wanted.accepts(given)) else {
            return Ok(());
        };
        let text = source.and_then(|source| parameter_text(source, kernel, code.len(), at));
        let text = text.map(|text| format!(", `{text}`")).unwrap_or_default();
        let (wanted, number, given) = (code[at], at + 1, given[at]);
        refuse(format!("{wanted} as argument {number}{text}, not {given:?}; convert it, or cast a buffer"))
    }
}
