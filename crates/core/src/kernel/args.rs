//! What a launch takes: buffers, ranges and plain values.

use std::any::{TypeId, type_name};
use std::ffi::c_void;

use bytemuck::Pod;

use crate::driver::Param;
use crate::memory::{Buffer, View, ViewMut};
use crate::order::{Access, Extent};

/// One argument of a kernel: `&Buffer` or a [`View`] to read, `&mut Buffer` or a [`ViewMut`] to write, or a
/// plain value. The GPU source sees a buffer as a pointer.
pub trait Arg: sealed::Arg {}

/// A tuple of up to 16 [`Arg`]s.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tuple of up to 16 arguments",
    note = "write one argument as `(argument,)`, and gather further plain values in a struct"
)]
pub trait Args<const N: usize>: sealed::Args<N> {}

impl<A: sealed::Arg> Arg for A {}
impl<A: sealed::Args<N>, const N: usize> Args<N> for A {}

pub(super) mod sealed {
    #[diagnostic::on_unimplemented(
        message = "`{Self}` cannot be a kernel's argument",
        note = "pass `&buffer`, `&mut buffer`, a range of one, or plain data: a number, or a struct that derives `bytemuck::Pod`"
    )]
    pub trait Arg {
        fn shape() -> super::Shape;
        fn bind(&mut self) -> super::Bound<'_>;
    }

    #[diagnostic::on_unimplemented(
        message = "`{Self}` is not a tuple of up to 16 arguments",
        note = "write one argument as `(argument,)`, and gather further plain values in a struct"
    )]
    pub trait Args<const N: usize> {
        fn shapes(&self) -> super::Shapes;
        fn bind(&mut self) -> super::List<'_, N>;
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mode {
    Value,
    Read,
    Write,
}

/// An argument's or parameter's type.
#[derive(Clone, Copy)]
pub struct Shape {
    pub(super) mode: Mode,
    /// The bytes that a kernel is given.
    pub(super) size: usize,
    element: TypeId,
    name: fn() -> &'static str,
}

/// Gives the types of a tuple of arguments.
pub type Shapes = fn() -> Vec<Shape>;

impl Shape {
    #[inline]
    pub(super) fn of<T: 'static>(mode: Mode) -> Self {
        let size = if mode == Mode::Value { size_of::<T>() } else { size_of::<u64>() };
        Self { mode, size, element: TypeId::of::<T>(), name: type_name::<T> }
    }

    #[inline]
    pub(super) fn accepts(&self, given: &Self) -> bool {
        self.element == given.element
            && (self.mode == given.mode || (self.mode, given.mode) == (Mode::Read, Mode::Write))
    }
}

impl std::fmt::Debug for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.mode, (self.name)()) {
            (Mode::Value, name) => f.write_str(name),
            (Mode::Read, name) => write!(f, "&[{name}]"),
            (Mode::Write, name) => write!(f, "&mut [{name}]"),
        }
    }
}

pub struct Bound<'a> {
    value: *mut c_void,
    param: Param,
    access: Access<'a>,
}

/// The arguments, laid out as the driver and the tracking need them. `values` point into the borrowed tuple.
pub struct List<'a, const N: usize> {
    pub(super) values: [*mut c_void; N],
    pub(super) params: [Param; N],
    pub(super) accesses: [Access<'a>; N],
}

impl<const N: usize> List<'_, N> {
    #[inline]
    pub(super) fn check_device(&self, device: crate::Device) -> crate::Result<()> {
        self.accesses
            .iter()
            .filter_map(Access::tracker)
            .try_for_each(|tracker| device.own("a buffer", tracker.device()))
    }
}

#[diagnostic::do_not_recommend]
impl<T: Pod> sealed::Arg for T {
    fn shape() -> Shape {
        Shape::of::<T>(Mode::Value)
    }

    #[inline]
    fn bind(&mut self) -> Bound<'_> {
        let param = Param { size: size_of::<T>(), len: 0, is_buffer: false };
        Bound { value: std::ptr::from_mut(self).cast(), param, access: Access::None }
    }
}

macro_rules! buffer_args {
    ($($buffer:ty => $mode:ident($($borrow:tt)+),)*) => {$(
        impl<T: Pod> sealed::Arg for $buffer {
            fn shape() -> Shape {
                Shape::of::<T>(Mode::$mode)
            }

            #[inline]
            fn bind(&mut self) -> Bound<'_> {
                let extent = Extent::of::<T>(self.address, self.len);
                Bound {
                    value: (&raw const self.address).cast_mut().cast(),
                    param: Param { size: size_of::<u64>(), len: self.len, is_buffer: true },
                    access: Access::$mode($($borrow)+ self.tracker, extent),
                }
            }
        }
    )*};
}

buffer_args! {
    &Buffer<T> => Read(&),
    View<'_, T> => Read(&*),
    &mut Buffer<T> => Write(&mut),
    ViewMut<'_, T> => Write(&mut *),
    &mut ViewMut<'_, T> => Write(&mut *),
}

/// Calls `$each!` with the count and the names of every tuple length.
macro_rules! for_each_arity {
    ($each:ident) => {
        for_each_arity!(@ $each; 0; ; A0 M0 A1 M1 A2 M2 A3 M3 A4 M4 A5 M5 A6 M6 A7 M7 A8 M8 A9 M9 A10 M10 A11 M11 A12 M12 A13 M13 A14 M14 A15 M15);
    };
    (@ $each:ident; $count:expr; $($name:ident $marker:ident)*; $($next:ident $next_marker:ident $($rest:ident)*)?) => {
        $each!($count; $($name $marker)*);
        for_each_arity!(@more $each; $count; [$($name $marker)*] $($next $next_marker $($rest)*)?);
    };
    (@more $each:ident; $count:expr; [$($done:ident)*]) => {};
    (@more $each:ident; $count:expr; [$($done:ident)*] $next:ident $next_marker:ident $($rest:ident)*) => {
        for_each_arity!(@ $each; $count + 1; $($done)* $next $next_marker; $($rest)*);
    };
}

pub(super) use for_each_arity;

macro_rules! tuple_args {
    ($count:expr; $($name:ident $marker:ident)*) => {
        impl<$($name: Arg),*> sealed::Args<{ $count }> for ($($name,)*) {
            #[inline]
            fn shapes(&self) -> Shapes {
                || vec![$($name::shape()),*]
            }

            #[inline]
            #[allow(non_snake_case)]
            fn bind(&mut self) -> List<'_, { $count }> {
                let ($($name,)*) = self;
                $(let $name = $name.bind();)*
                List {
                    values: [$($name.value),*],
                    params: [$($name.param),*],
                    accesses: [$($name.access),*],
                }
            }
        }
    };
}

for_each_arity!(tuple_args);
