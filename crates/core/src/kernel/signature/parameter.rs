//! One parameter of a kernel, and the arguments that it takes.

use std::any::type_name;
use std::fmt;

use half::{bf16, f16};

use crate::kernel::args::{Mode, Shape};

/// Integers of one size are alike, as real code mixes their signs freely.
#[derive(Clone, Copy, PartialEq)]
enum Number {
    Integer(usize),
    Float(&'static str, usize),
}

impl Number {
    const BYTE: Self = Self::Integer(1);
    const ADDRESS: Self = Self::Integer(8);

    /// In the order of `codes.h`, each with the Rust types that are such.
    fn all() -> [(Self, Vec<&'static str>); 8] {
        [
            (Self::Integer(1), vec!["i8", "u8"]),
            (Self::Integer(2), vec!["i16", "u16"]),
            (Self::Integer(4), vec!["i32", "u32"]),
            (Self::Integer(8), vec!["i64", "u64", "isize", "usize"]),
            (Self::Float("f16", 2), vec![type_name::<f16>()]),
            (Self::Float("bf16", 2), vec![type_name::<bf16>()]),
            (Self::Float("f32", 4), vec!["f32"]),
            (Self::Float("f64", 8), vec!["f64"]),
        ]
    }

    /// The number that an argument's element is, or is an array of.
    fn of(shape: &Shape) -> Option<Self> {
        let name = shape.element_name().trim_start_matches('[').split(';').next()?;
        Self::all().into_iter().find(|(_, names)| names.contains(&name)).map(|(number, _)| number)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    /// Only its size is known.
    Opaque,
    Value,
    Pointer,
    ConstPointer,
}

#[derive(Clone, Copy)]
pub(in crate::kernel) struct Parameter {
    kind: Kind,
    /// Of the value, or of what is pointed to. It is zero for `void`.
    size: usize,
    /// What that is, or is a vector of. A struct has none.
    number: Option<Number>,
}

impl Parameter {
    pub fn of_size(size: usize) -> Self {
        Self { kind: Kind::Opaque, size, number: None }
    }

    /// Reads a `code` of `codes.h`.
    pub(super) fn decode(code: u64) -> Self {
        let kind = match code & 3 {
            0 => Kind::Value,
            1 => Kind::Pointer,
            _ => Kind::ConstPointer,
        };
        let number = ((code >> 2 & 63) as usize).checked_sub(1);
        let number = number.and_then(|index| Some(Number::all().get(index)?.0));
        Self { kind, size: (code >> 8) as usize, number }
    }

    /// Whether the kernel can write through it.
    pub fn may_write(self) -> bool {
        self.kind == Kind::Pointer
    }

    pub fn accepts(self, given: &Shape) -> bool {
        let number = Number::of(given);
        let is_same_number = match (self.number, number) {
            (Some(wanted), Some(given)) => wanted == given || [wanted, given].contains(&Number::BYTE),
            _ => true,
        };
        match (self.kind, given.mode) {
            (Kind::Opaque, _) => self.size == given.size,
            (Kind::Value, Mode::Value) => self.size == given.size && is_same_number,
            // A struct that wraps a pointer.
            (Kind::Value, _) => self.size == given.size && self.number.is_none(),
            (_, Mode::Value) => given.size == 8 && number.is_none_or(|number| number == Number::ADDRESS),
            _ if number.is_some() => is_same_number,
            // Structs, of which the larger is a pack of the smaller.
            _ => self.size.is_multiple_of(given.element_size) || given.element_size.is_multiple_of(self.size),
        }
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = self.size;
        match self.kind {
            Kind::Opaque => return write!(f, "{size} bytes"),
            Kind::Value => {}
            _ if size == 0 => return f.write_str("a buffer"),
            _ => f.write_str("a buffer of ")?,
        }
        let (name, each) = match self.number {
            Some(Number::Integer(bytes)) => (format!("u{0} or i{0}", 8 * bytes), bytes),
            Some(Number::Float(name, bytes)) => (name.into(), bytes),
            None => return write!(f, "a struct of {size} bytes"),
        };
        if size == each { f.write_str(&name) } else { write!(f, "{} × {name}", size / each) }
    }
}
