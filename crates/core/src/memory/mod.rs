//! Device buffers and pinned host buffers, and the caches that they come from.

mod arena;
mod backlog;
mod block;
mod borrowed;
mod budget;
mod buffer;
mod cache;
mod disjoint;
mod guarded;
mod heap;
mod holders;
mod pinned;
mod pinned_pool;
mod pinned_view;
mod returned;
mod scratch;
mod stats;
mod supply;
mod usage;
mod view;
mod waiting;

pub(crate) use arena::Arena;
pub use buffer::Buffer;
pub(crate) use cache::{BLOCK_UNIT, Cache};
pub(crate) use guarded::{GUARD_BYTES, await_frees};
pub use holders::MemoryHolder;
pub use pinned::PinnedBuffer;
pub(crate) use pinned_pool::{PinnedBlock, PinnedPool};
pub use pinned_view::{PinnedView, PinnedViewMut};
pub use returned::Returned;
pub(crate) use scratch::{Allocated, Scratch};
pub use stats::MemoryStats;
pub(crate) use view::cast_len;
pub(crate) use view::resolve;
pub use view::{View, ViewMut};

use crate::{Error, Result};

/// Device and pinned memory is aligned to this.
const ALIGNMENT: usize = 128;

/// The size of `len` elements.
#[inline]
fn bytes_of<T>(len: usize) -> Result<usize> {
    const { assert!(align_of::<T>() <= ALIGNMENT, "elements may be aligned to at most 128 bytes") };
    match len.checked_mul(size_of::<T>()) {
        Some(bytes) if bytes <= isize::MAX as usize => Ok(bytes),
        _ => Err(Error::invalid(format!("the size of {len} elements of {} bytes overflows", size_of::<T>()))),
    }
}
