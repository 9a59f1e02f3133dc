//! A kernel's Rust body with a launch's arguments.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Argument, DriverError, DriverResult, Failure};
use crate::Error;

/// A kernel's Rust body.
pub(crate) type ErasedBody = Box<dyn Fn(PackedArgs<'_>) + Send + Sync>;

pub(crate) struct NamedBody {
    pub(crate) name: Box<str>,
    /// Sound to call only with arguments of its types, whose buffers nothing else is using.
    pub(crate) call: ErasedBody,
}

/// The arguments that a body has yet to take. Each is a length, and then its bytes in whole words: a value's length
/// is its size, and a buffer's the number of its elements.
pub struct PackedArgs<'a>(&'a [u64]);

impl<'a> PackedArgs<'a> {
    /// Takes the next argument, which is a value.
    pub(crate) fn value(&mut self) -> Option<&'a [u8]> {
        let size = *self.0.split_off_first()? as usize;
        Some(&bytemuck::cast_slice(self.0.split_off(..size.div_ceil(8))?)[..size])
    }

    /// Takes the next argument, which is a buffer: its length and its address.
    pub(crate) fn buffer(&mut self) -> Option<(usize, u64)> {
        Some((*self.0.split_off_first()? as usize, *self.0.split_off_first()?))
    }
}

/// A kernel's Rust body, bound to the arguments of one launch.
#[derive(Clone)]
pub struct HostBody {
    body: Arc<NamedBody>,
    /// In place, as memory that another thread frees costs more than the rest of a launch.
    arguments: SmallVec<[u64; 12]>,
}

impl std::fmt::Debug for HostBody {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HostBody").field("name", &self.body.name).finish_non_exhaustive()
    }
}

impl HostBody {
    /// `given` has each argument, with its number of elements if it is a buffer.
    pub(super) fn new<'a>(body: Arc<NamedBody>, given: impl Iterator<Item = (Argument<'a>, usize)>) -> Self {
        let mut arguments = SmallVec::new();
        for (Argument { bytes, is_buffer, .. }, elements) in given {
            arguments.push(if is_buffer { elements } else { bytes.len() } as u64);
            let start = arguments.len();
            arguments.resize(start + bytes.len().div_ceil(8), 0);
            bytemuck::cast_slice_mut(&mut arguments[start..])[..bytes.len()].copy_from_slice(bytes);
        }
        Self { body, arguments }
    }

    /// Runs the body. A panic comes back as a fatal error that names the kernel.
    ///
    /// # Safety
    /// Call it at the launch's place in its stream, on a backend whose device addresses are host addresses.
    pub unsafe fn run(&self) -> DriverResult {
        catch_unwind(AssertUnwindSafe(|| (self.body.call)(PackedArgs(&self.arguments)))).map_err(|payload| {
            let error = Error::panicked(&format!("kernel {:?}", self.body.name), &*payload);
            DriverError::new(Failure::Fatal, error.to_string())
        })
    }
}
