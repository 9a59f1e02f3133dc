//! A kernel's Rust body with a launch's arguments. It goes from one thread to another, so it is kept small.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use smallvec::SmallVec;

use super::handle::Param;
use super::{DriverError, DriverResult, Failure};
use crate::Error;

/// A kernel's Rust body.
pub(crate) type ErasedBody = Box<dyn Fn(PackedArgs<'_>) + Send + Sync>;

/// Apart from its counts, which each launch changes on two threads.
#[repr(align(64))]
pub(crate) struct NamedBody {
    pub(crate) name: Box<str>,
    /// Sound to call only with arguments of its types, whose buffers nothing else is using.
    pub(crate) call: ErasedBody,
}

/// Arguments, one after another with no padding. Before each is a buffer's length in elements, or a value's in bytes.
pub struct PackedArgs<'a>(&'a [u8]);

impl<'a> PackedArgs<'a> {
    /// Takes the next argument, which is a value.
    #[inline]
    pub(crate) fn value(&mut self) -> Option<&'a [u8]> {
        let size = self.word().map(usize::from_ne_bytes)?;
        self.0.split_off(..size)
    }

    /// Takes the next argument, which is a buffer: its length and its address.
    #[inline]
    pub(crate) fn buffer(&mut self) -> Option<(usize, u64)> {
        self.word().map(usize::from_ne_bytes).zip(self.word().map(u64::from_ne_bytes))
    }

    #[inline]
    fn word<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }
}

/// A kernel's Rust body, bound to the arguments of one launch.
#[derive(Clone)]
pub struct HostBody {
    body: Arc<NamedBody>,
    arguments: SmallVec<[u8; 96]>,
}

impl std::fmt::Debug for HostBody {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("HostBody").field("name", &self.body.name).finish_non_exhaustive()
    }
}

impl HostBody {
    #[inline]
    pub(super) fn new<'a>(
        body: Arc<NamedBody>,
        given: impl Iterator<Item = (&'a [u8], &'a Param)> + Clone,
    ) -> Self {
        let mut arguments = SmallVec::from_buf([0; 96]);
        let bytes = given.clone().map(|(value, _)| size_of::<usize>() + value.len()).sum();
        arguments.resize(bytes, 0);
        let mut rest = &mut arguments[..];
        for (value, param) in given {
            let (len, place);
            (len, rest) = rest.split_at_mut(size_of::<usize>());
            (place, rest) = rest.split_at_mut(value.len());
            len.copy_from_slice(&if param.is_buffer { param.len } else { param.size }.to_ne_bytes());
            place.copy_from_slice(value);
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
