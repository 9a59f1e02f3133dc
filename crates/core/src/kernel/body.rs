//! A kernel's Rust body: a plain function over slices and values.

use std::ptr::NonNull;

use bytemuck::Pod;

use super::args::{Mode, Shape, for_each_arity};
use crate::driver::{ErasedBody, PackedArgs};

/// A function of up to 16 parameters, each `&[T]`, `&mut [T]` or a plain value, in the order of the GPU kernel's.
///
/// It is called once for a whole launch, whatever the grid. If it panics, the device has a fatal fault.
/// `Signature` is inferred.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be a kernel's Rust body",
    note = "a body returns nothing, and takes up to 16 of `&[T]`, `&mut [T]` and `T`, where `T` is `bytemuck::Pod`",
    note = "a closure must name its parameters' types, and be `Fn + Send + Sync + 'static`"
)]
pub trait Body<Signature>: sealed::Body<Signature> {}

#[diagnostic::do_not_recommend]
impl<F: sealed::Body<Signature>, Signature> Body<Signature> for F {}

pub struct Erased {
    pub(super) shapes: Vec<Shape>,
    /// Sound to call only with arguments that `shapes` accept, whose buffers nothing else is using.
    pub(super) call: ErasedBody,
}

pub(super) mod sealed {
    pub trait Body<Signature> {
        fn erase(self) -> super::Erased;
    }
}

/// `Marker` only keeps the implementation for values apart from those for slices.
pub trait Parameter<Marker> {
    type Item<'a>;

    fn shape() -> Shape;

    /// # Safety
    /// The next argument must be one of this shape that is valid for `'a`.
    unsafe fn take<'a>(arguments: &mut PackedArgs<'_>) -> Option<Self::Item<'a>>;
}

impl<T: Pod> Parameter<()> for T {
    type Item<'a> = T;

    fn shape() -> Shape {
        Shape::of::<T>(Mode::Value)
    }

    unsafe fn take<'a>(arguments: &mut PackedArgs<'_>) -> Option<Self::Item<'a>> {
        arguments.value().map(bytemuck::pod_read_unaligned)
    }
}

fn elements<T>((len, address): (usize, u64)) -> *mut [T] {
    let start =
        NonNull::new(std::ptr::with_exposed_provenance_mut(address as usize)).unwrap_or(NonNull::dangling());
    std::ptr::slice_from_raw_parts_mut(start.as_ptr(), len)
}

impl<T: Pod> Parameter<((),)> for &[T] {
    type Item<'a> = &'a [T];

    fn shape() -> Shape {
        Shape::of::<T>(Mode::Read)
    }

    unsafe fn take<'a>(arguments: &mut PackedArgs<'_>) -> Option<&'a [T]> {
        // SAFETY: the buffer is aligned and initialized, and ordering keeps writers away while the body runs.
        Some(unsafe { &*elements(arguments.buffer()?) })
    }
}

impl<T: Pod> Parameter<((),)> for &mut [T] {
    type Item<'a> = &'a mut [T];

    fn shape() -> Shape {
        Shape::of::<T>(Mode::Write)
    }

    unsafe fn take<'a>(arguments: &mut PackedArgs<'_>) -> Option<&'a mut [T]> {
        // SAFETY: the buffer is aligned and initialized, and ordering keeps all others away while the body runs.
        Some(unsafe { &mut *elements(arguments.buffer()?) })
    }
}

macro_rules! bodies {
    ($count:expr; $($name:ident $marker:ident)*) => {
        impl<F, $($name: Parameter<$marker>, $marker),*> sealed::Body<($(($name, $marker),)*)> for F
        where
            F: Fn($($name),*) + for<'a> Fn($($name::Item<'a>),*) + Send + Sync + 'static,
        {
            #[allow(non_snake_case, unused, clippy::too_many_arguments)]
            fn erase(self) -> Erased {
                /// Picks the bound whose lifetimes are free.
                fn call<$($name),*>(body: impl Fn($($name),*), $($name: $name),*) {
                    body($($name),*);
                }
                let call = move |mut arguments: PackedArgs<'_>| {
                    $(
                        // SAFETY: the launch checked its arguments against `shapes`.
                        let Some($name) = (unsafe { $name::take(&mut arguments) }) else { return };
                    )*
                    call(&self, $($name),*);
                };
                Erased { shapes: vec![$($name::shape()),*], call: Box::new(call) }
            }
        }
    };
}

for_each_arity!(bodies);
