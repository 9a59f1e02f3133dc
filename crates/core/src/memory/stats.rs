//! What a device's memory is used for, and giving it back.

use std::sync::atomic::Ordering;

use super::MemoryHolder;
use super::arena::Arena;
use super::pinned_pool::PinnedPool;
use crate::device::Device;
use crate::driver::MemoryInfo;
use crate::stream::capture;
use crate::stream::pool::Pools;
use crate::{Error, Result};

/// The memory that anyaccel holds for one device in this process.
///
/// ```
/// use anyaccel::{Buffer, DeviceManager};
///
/// let device = anyaccel::manager()?.assigned_device()?;
/// drop(Buffer::<u8>::zeroed(1 << 20, device)?);
/// let stats = device.memory_stats()?;
/// println!("at most {} bytes were live, and {} are held", stats.peak_live_bytes, stats.reserved_bytes);
/// # Ok::<(), anyaccel::Error>(())
/// ```
///
/// # Why more is held than is live
///
/// - Memory is mapped in pages of 2 MiB. On a GPU with 8 GiB or more, buffers above 1 MiB get larger pages: about a
///   thousandth of the limit, and at most 64 MiB. Such a buffer may touch one more page than its size needs.
/// - Plain segments replace pages where the driver has no virtual memory, for the CPU on Windows or under `ulimit -v`, and
///   under a limit below 8 MiB. Buffers of up to 1 MiB then share segments of 2 MiB.
/// - A heap with thousands of holes may grow by 2 KiB for each before it looks for memory to give back, as that search
///   visits every hole.
/// - Dropped buffers are held until their work has run. Each time that an allocation waits 250 ms for them in vain, twice as
///   many bytes are let through. A capture never waits. At the limit, an allocation waits only one second for a collective
///   that another rank of this process has yet to call, since the waiting thread may be the one that must call it.
/// - A graph's temporaries count as live until it is dropped, or in a [`GraphPool`](crate::GraphPool) until the pool and
///   all its graphs are.
/// - Pinned buffers are rounded up to 4 KiB, and those that have been unused longest are freed first.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// In buffers that are alive, each rounded up to 512 bytes.
    pub live_bytes: u64,
    /// The most that was live at once, since the start or [`Device::reset_peak_memory`].
    pub peak_live_bytes: u64,
    /// Held and not in any live buffer.
    pub cached_bytes: u64,
    /// Held in all: live and cached.
    pub reserved_bytes: u64,
    /// The most that was held at once, since the same moment.
    pub peak_reserved_bytes: u64,
    /// Buffers allocated so far.
    pub allocations: u64,
    /// How many of those needed the driver.
    pub driver_allocations: u64,
    /// Host memory pinned for [`PinnedBuffer`](crate::PinnedBuffer)s, live and cached.
    pub pinned_bytes: u64,
    /// Host memory pinned to stage copies of ordinary memory. At most 64 MiB.
    pub staging_bytes: u64,
}

impl Device {
    /// What anyaccel holds for this device. Calls no driver.
    pub fn memory_stats(self) -> Result<MemoryStats> {
        if self.opened().is_none() {
            return Ok(MemoryStats::default());
        }
        let open = self.open()?;
        let arena = Arena::of(open);
        let caches = Pools::of(self)?.queues().into_iter().filter_map(|queue| queue.cache.get());
        let (live_bytes, allocations) = (arena.usage.live(), caches.map(|cache| cache.allocations()).sum());
        let reserved = *arena.supply.reserved.lock();
        Ok(MemoryStats {
            live_bytes,
            peak_live_bytes: arena.usage.peak().max(live_bytes),
            cached_bytes: reserved.bytes.saturating_sub(live_bytes),
            reserved_bytes: reserved.bytes,
            peak_reserved_bytes: reserved.peak,
            allocations,
            driver_allocations: reserved.driver_allocations,
            pinned_bytes: PinnedPool::of(open).held(),
            staging_bytes: open.staging.bytes.load(Ordering::Relaxed),
        })
    }

    /// Starts both peaks of [`memory_stats`](Self::memory_stats) again from what is live and held now.
    pub fn reset_peak_memory(self) -> Result<()> {
        if self.opened().is_some() {
            let arena = Arena::of(self.open()?);
            arena.usage.reset_peak();
            let mut reserved = arena.supply.reserved.lock();
            reserved.peak = reserved.bytes;
        }
        Ok(())
    }

    /// The live buffers, summed by the line and the named range that allocated them, the largest first.
    ///
    /// Fails unless `ANYACCEL_MEMORY_HOLDERS` is on, since keeping track slows every allocation.
    pub fn memory_holders(self) -> Result<Vec<MemoryHolder>> {
        if !self.manager().settings()?.memory_holders {
            return Err(Error::setting("ANYACCEL_MEMORY_HOLDERS", "0", "keeps no holders; set it to 1"));
        }
        if self.opened().is_none() {
            return Ok(Vec::new());
        }
        Ok(Arena::of(self.open()?).holders.list())
    }

    /// Free and total memory as the driver sees them, over all processes. Opens the device.
    ///
    /// On the CPU, only Linux counts other processes.
    pub fn memory_info(self) -> Result<MemoryInfo> {
        self.open()?.call(|driver| driver.memory_info())
    }

    /// Waits for the work on dropped buffers, then gives cached memory and idle events back to the driver.
    pub fn empty_cache(self) -> Result<()> {
        capture::refuse("emptying the cache")?;
        if self.opened().is_none() {
            return Ok(());
        }
        let open = self.open()?;
        Arena::of(open).empty()?;
        PinnedPool::of(open).empty()?;
        Pools::of(self).map(Pools::release_events)
    }
}
