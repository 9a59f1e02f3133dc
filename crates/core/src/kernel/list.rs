//! Arguments whose number is known only at run time.

use std::ffi::c_void;

use super::args::sealed::BufferArg;
use super::args::{Arg, Bound, Mode, Shape};
use crate::driver::Param;
use crate::order::Access;

/// The arguments of one [`Kernel::launch_list`](crate::Kernel::launch_list), in any number.
///
/// ```
/// # use anyaccel::*;
/// # fn example(kernel: &Kernel, tensors: &mut [Buffer<f32>]) -> Result<()> {
/// // For `struct Tensors { float* at[48]; }` and `__global__ void scale(Tensors tensors, float by)`.
/// let mut args = ArgList::new();
/// args.push_array(tensors.iter_mut()).push(0.5f32);
/// // SAFETY: there are 48 tensors, each with an element for each thread.
/// unsafe { kernel.launch_list(Grid::new([48], [256]), args, None) }
/// # }
/// ```
#[derive(Default)]
pub struct ArgList<'a>(Vec<ListEntry<'a>>);

enum ListEntry<'a> {
    One(Box<dyn ErasedArg + 'a>),
    /// The addresses are filled in for the launch.
    Array(Vec<Box<dyn ErasedArg + 'a>>, Vec<u64>),
}

trait ErasedArg {
    fn shape(&self) -> Shape;
    fn bound(&mut self) -> Bound<'_>;
}

impl<A: Arg> ErasedArg for A {
    fn shape(&self) -> Shape {
        <A as super::args::sealed::Arg>::shape()
    }

    fn bound(&mut self) -> Bound<'_> {
        self.bind()
    }
}

/// The list, laid out as the driver and the tracking need it. `values` point into the borrowed list.
#[derive(Default)]
pub(super) struct BoundList<'a> {
    pub shapes: Vec<Shape>,
    pub values: Vec<*mut c_void>,
    pub params: Vec<Param>,
    /// One for each argument, or for each element of an array.
    pub accesses: Vec<Access<'a>>,
    pub are_pinned: Vec<bool>,
    /// The argument that each access belongs to.
    pub indices: Vec<usize>,
}

impl<'a> ArgList<'a> {
    /// An empty list.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds one argument.
    pub fn push(&mut self, arg: impl Arg + 'a) -> &mut Self {
        self.0.push(ListEntry::One(Box::new(arg)));
        self
    }

    /// Adds one argument that holds the addresses of several buffers or ranges, as a struct of pointers does.
    /// Each is ordered as an argument is.
    pub fn push_array(&mut self, buffers: impl IntoIterator<Item = impl Arg + BufferArg + 'a>) -> &mut Self {
        let buffers = buffers.into_iter().map(|buffer| Box::new(buffer) as Box<dyn ErasedArg>);
        self.0.push(ListEntry::Array(buffers.collect(), Vec::new()));
        self
    }

    pub(super) fn bind(&mut self) -> BoundList<'_> {
        let mut list = BoundList::default();
        for (index, entry) in self.0.iter_mut().enumerate() {
            match entry {
                ListEntry::One(arg) => {
                    list.shapes.push(ErasedArg::shape(&**arg));
                    let Bound { value, param, access, is_pinned } = (**arg).bound();
                    list.values.push(value);
                    list.params.push(param);
                    list.accesses.push(access);
                    list.are_pinned.push(is_pinned);
                }
                ListEntry::Array(buffers, addresses) => {
                    for buffer in buffers {
                        let Bound { value, access, is_pinned, .. } = (**buffer).bound();
                        // SAFETY: a buffer's value is its address.
                        addresses.push(unsafe { value.cast::<u64>().read() });
                        list.accesses.push(access);
                        list.are_pinned.push(is_pinned);
                    }
                    let size = size_of_val(&addresses[..]);
                    list.shapes.push(Shape::of::<Addresses>(Mode::Value).with_size(size));
                    list.values.push(addresses.as_mut_ptr().cast());
                    list.params.push(Param { size, len: 0, is_buffer: false });
                }
            }
            list.indices.resize(list.accesses.len(), index);
        }
        list
    }
}

/// Stands for an array's type in messages. No Rust body takes it.
struct Addresses;

impl std::fmt::Debug for ArgList<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "ArgList of {} arguments", self.0.len())
    }
}
