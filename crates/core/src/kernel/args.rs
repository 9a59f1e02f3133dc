//! What a launch takes: buffers, ranges and plain values.

use std::any::{TypeId, type_name};
use std::ffi::c_void;

use bytemuck::Pod;

use crate::driver::Param;
use crate::memory::{Buffer, PinnedBuffer, PinnedView, PinnedViewMut, View, ViewMut};
use crate::order::{Access, Extent};
use crate::stream::capture;
use crate::{Device, Result};

/// One argument of a kernel: `&Buffer` or a [`View`] to read, `&mut Buffer` or a [`ViewMut`] to write, the same of a
/// [`PinnedBuffer`], an [`Optional`] one of these, or a plain value. The GPU source sees a buffer as a pointer.
pub trait Arg: sealed::Arg {}

/// A buffer or range that may be absent. The GPU source then sees a null pointer, and a Rust body an empty slice.
///
/// With `bias: Option<&Buffer<f32>>`, the argument is `Optional(bias)`.
#[derive(Debug, Clone, Copy)]
pub struct Optional<A>(pub Option<A>);

/// A tuple of up to 16 [`Arg`]s.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a tuple of up to 16 arguments",
    note = "write one argument as `(argument,)`, and give more to `launch_list` in an `ArgList`"
)]
pub trait Args<const N: usize>: sealed::Args<N> {}

impl<A: sealed::Arg> Arg for A {}
impl<A: sealed::Args<N>, const N: usize> Args<N> for A {}

pub(super) mod sealed {
    #[diagnostic::on_unimplemented(
        message = "`{Self}` cannot be a kernel's argument",
        note = "pass `&buffer`, `&mut buffer`, a range of one, `Optional(option)`, or plain data: a number, or a struct that derives `bytemuck::Pod`"
    )]
    pub trait Arg {
        fn shape() -> super::Shape;
        fn bind(&mut self) -> super::Bound<'_>;
    }

    /// An argument whose value is an address.
    #[diagnostic::on_unimplemented(message = "`{Self}` is not a borrowed buffer or a range of one")]
    pub trait BufferArg: Arg {}

    #[diagnostic::on_unimplemented(
        message = "`{Self}` is not a tuple of up to 16 arguments",
        note = "write one argument as `(argument,)`, and give more to `launch_list` in an `ArgList`"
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
    pub(super) element_size: usize,
    element: TypeId,
    name: fn() -> &'static str,
}

/// Gives the types of a tuple of arguments.
pub type Shapes = fn() -> Vec<Shape>;

impl Shape {
    #[inline]
    pub(super) fn of<T: 'static>(mode: Mode) -> Self {
        let size = if mode == Mode::Value { size_of::<T>() } else { size_of::<u64>() };
        Self { mode, size, element_size: size_of::<T>(), element: TypeId::of::<T>(), name: type_name::<T> }
    }

    pub(super) fn element_name(&self) -> &'static str {
        (self.name)()
    }

    pub(super) fn with_size(self, size: usize) -> Self {
        Self { size, ..self }
    }

    #[inline]
    pub(super) fn accepts(&self, given: &Self) -> bool {
        self.element == given.element
            && (self.mode == given.mode || (self.mode, given.mode) == (Mode::Read, Mode::Write))
    }
}

impl std::fmt::Debug for Shape {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.mode, self.element_name()) {
            (Mode::Value, name) => f.write_str(name),
            (Mode::Read, name) => write!(f, "&[{name}]"),
            (Mode::Write, name) => write!(f, "&mut [{name}]"),
        }
    }
}

pub struct Bound<'a> {
    pub(super) value: *mut c_void,
    pub(super) param: Param,
    pub(super) access: Access<'a>,
    pub(super) is_pinned: bool,
}

/// The arguments, laid out as the driver and the tracking need them. `values` point into the borrowed tuple.
pub struct List<'a, const N: usize> {
    pub(super) values: [*mut c_void; N],
    pub(super) params: [Param; N],
    pub(super) accesses: [Access<'a>; N],
    pub(super) are_pinned: [bool; N],
}

/// Refuses buffers that `device` cannot reach.
#[inline]
pub(super) fn check_device(accesses: &[Access<'_>], are_pinned: &[bool], device: Device) -> Result<()> {
    accesses.iter().zip(are_pinned).try_for_each(|(access, &is_pinned)| match access.target() {
        None => Ok(()),
        // A replay would use it while the host is reading or writing it.
        Some((allocation, _)) if is_pinned => {
            capture::refuse("work on a pinned buffer")?;
            match allocation.open.traits.shares_pinned {
                true => device.manager().own("a pinned buffer", allocation.open.device),
                false => device.own("a pinned buffer", allocation.open.device),
            }
        }
        Some((allocation, _)) => device.own("a buffer", allocation.open.device),
    })
}

#[diagnostic::do_not_recommend]
impl<T: Pod> sealed::Arg for T {
    fn shape() -> Shape {
        Shape::of::<T>(Mode::Value)
    }

    #[inline]
    fn bind(&mut self) -> Bound<'_> {
        let param = Param { size: size_of::<T>(), len: 0, is_buffer: false };
        Bound { value: std::ptr::from_mut(self).cast(), param, access: Access::None, is_pinned: false }
    }
}

macro_rules! buffer_args {
    ($($buffer:ty $([$inner:tt])? => $mode:ident, pinned: $is_pinned:literal;)*) => {$(
        impl<T: Pod> sealed::BufferArg for $buffer {}

        impl<T: Pod> sealed::Arg for $buffer {
            fn shape() -> Shape {
                Shape::of::<T>(Mode::$mode)
            }

            #[inline]
            fn bind(&mut self) -> Bound<'_> {
                let extent = Extent::of::<T>(self$(.$inner)?.address, self$(.$inner)?.len);
                Bound {
                    value: (&raw const self$(.$inner)?.address).cast_mut().cast(),
                    param: Param { size: size_of::<u64>(), len: self$(.$inner)?.len, is_buffer: true },
                    access: Access::$mode(&self$(.$inner)?.allocation, extent),
                    is_pinned: $is_pinned,
                }
            }
        }
    )*};
}

buffer_args! {
    &Buffer<T> => Read, pinned: false;
    View<'_, T> => Read, pinned: false;
    &mut Buffer<T> => Write, pinned: false;
    ViewMut<'_, T> => Write, pinned: false;
    &mut ViewMut<'_, T> => Write, pinned: false;
    &PinnedBuffer<T> => Read, pinned: true;
    PinnedView<'_, T> [0] => Read, pinned: true;
    &mut PinnedBuffer<T> => Write, pinned: true;
    PinnedViewMut<'_, T> [0] => Write, pinned: true;
}

impl<A: sealed::BufferArg> sealed::BufferArg for Optional<A> {}

impl<A: sealed::BufferArg> sealed::Arg for Optional<A> {
    fn shape() -> Shape {
        A::shape()
    }

    #[inline]
    fn bind(&mut self) -> Bound<'_> {
        static NULL: u64 = 0;
        self.0.as_mut().map_or_else(
            || Bound {
                value: (&raw const NULL).cast_mut().cast(),
                param: Param { size: size_of::<u64>(), len: 0, is_buffer: true },
                access: Access::None,
                is_pinned: false,
            },
            A::bind,
        )
    }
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
                    are_pinned: [$($name.is_pinned),*],
                    accesses: [$($name.access),*],
                }
            }
        }
    };
}

for_each_arity!(tuple_args);
