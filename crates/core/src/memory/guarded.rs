//! Buffers under `ANYACCEL_SANITIZE`, which lie so that going past their ends is noticed.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use super::cache::Cache;
use super::holders::Caller;
use crate::Result;
use crate::device::OpenDevice;
use crate::order::{Allocation, Extent, Owner, Use};
use crate::stream::Stream;

/// The bytes on each side of a buffer that belong to no other.
pub(crate) const GUARD_BYTES: usize = 1024;

/// An allocation, and the address of `bytes` for a buffer in it.
#[cold]
pub(super) fn allocate(bytes: usize, stream: &Stream, caller: Caller) -> Result<(Arc<Allocation>, u64)> {
    let open = stream.open();
    if !open.traits.is_under_memory_checker {
        let allocation = super::buffer::allocate(bytes + 2 * GUARD_BYTES, stream, caller)?;
        allocation.set_guards(GUARD_BYTES as u16);
        let address = allocation.contents().start;
        return Ok((allocation, address));
    }
    // Such a tool knows only the bounds of the driver's allocations.
    let address = open.try_allocate(|driver| driver.allocate(bytes))?;
    let address = address.ok_or_else(|| Cache::of(stream).arena.out_of_memory(bytes))?;
    Ok((
        Allocation::new(open, Extent::of::<u8>(address, bytes), None, Apart { open, address, bytes }),
        address,
    ))
}

/// A whole allocation of the driver's.
#[derive(Clone, Copy)]
struct Apart {
    open: &'static OpenDevice,
    address: u64,
    bytes: usize,
}

impl Owner for Apart {
    fn release(&mut self, uses: &[Use]) {
        UNFREED.fetch_add(1, Ordering::Relaxed);
        crate::wait::drop_after(uses, Idle(*self));
    }
}

/// Dropping it frees the memory.
struct Idle(Apart);

impl Drop for Idle {
    fn drop(&mut self) {
        let Apart { open, address, bytes } = self.0;
        // SAFETY: it is a whole allocation, whose buffers are gone and whose work has run.
        let _ = open.call(|driver| unsafe { driver.free(address, bytes) });
        UNFREED.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The dropped buffers whose allocations are still waiting for their work.
static UNFREED: AtomicUsize = AtomicUsize::new(0);

/// Gives those a moment to be freed.
pub(crate) fn await_frees() {
    let start = Instant::now();
    while UNFREED.load(Ordering::Relaxed) > 0 && start.elapsed() < Duration::from_secs(2) {
        std::thread::sleep(Duration::from_millis(1));
    }
}
