//! Reserving addresses, and mapping memory to them page by page.

use std::ops::RangeInclusive;

use super::DriverResult;

/// Backs parts of a reserved range with device memory. With it, free pages anywhere can serve a request of any size.
///
/// # Safety
/// As for [`DeviceDriver`](super::DeviceDriver). Mapped pages are device memory like that from
/// [`allocate`](super::DeviceDriver::allocate), also to peers and collectives, and an operation may span
/// neighbouring ones. A call that fails changes nothing.
pub unsafe trait VirtualMemoryDriver: Send + Sync {
    /// The smallest page, and the largest that is worth its waste by being quicker to map. Both are powers of two.
    fn page_sizes(&self) -> RangeInclusive<usize>;

    /// Reserves addresses for the life of the process, and gives the first. `bytes` is a multiple of the smallest page.
    fn reserve(&self, bytes: usize) -> DriverResult<u64>;

    /// Maps new memory to `bytes` at `address`, as pages of `page` bytes. It should not wait for the device.
    ///
    /// # Safety
    /// The range is reserved and not mapped, and both its ends are multiples of `page`.
    unsafe fn map(&self, address: u64, bytes: usize, page: usize) -> DriverResult;

    /// Unmaps one page and frees its memory. The addresses stay reserved.
    ///
    /// # Safety
    /// It is a whole mapped page that no queued work uses.
    unsafe fn unmap(&self, address: u64, page: usize) -> DriverResult;
}
