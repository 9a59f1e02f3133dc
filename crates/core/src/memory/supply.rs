//! Getting a heap's memory from the driver and giving it back: as pages in reserved ranges, or as plain segments.
//!
//! Only idle pages are unmapped, and none is mapped twice, which the CPU could not do privately. Freeing a plain segment may
//! wait for the device, so while a collective is unfinished that is done only at the limit.

use parking_lot::Mutex;

use super::block::{Block, Fit, SMALL, Segment};
use super::cache::BLOCK_UNIT;
use super::heap::Heap;
use crate::Result;
use crate::device::OpenDevice;
use crate::driver::VirtualMemoryDriver;
use crate::order::Sequence;

/// Segments and pages are multiples of this.
pub(super) const UNIT: usize = 2 << 20;
/// Under a lower limit, rounding to pages would take too much of it.
const LEAST_PAGED: u64 = 8 << 20;
/// Under a lower limit, pages are the smallest, and blocks are placed to touch few. From here on large blocks are packed.
const LEAST_PACKED: u64 = 8 << 30;
/// Mapping costs the same for a page of any size, so pages are as large as leaves the limit this many.
const FEWEST_PAGES: u64 = 1024;
/// A block is cut from a plain segment of at most this many times its size, since it keeps all of that from being freed.
const SEGMENT_RATIO: usize = 4;
const LARGEST_RANGE: u64 = 256 << 30;

/// How one device's memory is supplied. One thread at a time may grow or shrink it.
pub(super) struct Supply {
    open: &'static OpenDevice,
    paging: Option<Paging>,
    /// The most bytes to hold.
    pub(super) limit: u64,
    pub(super) reserved: Mutex<Reserved>,
}

#[derive(Clone, Copy)]
struct Paging {
    driver: &'static dyn VirtualMemoryDriver,
    small_page: usize,
    large_page: usize,
}

#[derive(Default, Clone, Copy)]
pub(super) struct Reserved {
    pub(super) bytes: u64,
    pub(super) peak: u64,
    pub(super) driver_allocations: u64,
}

impl Supply {
    pub(super) fn new(open: &'static OpenDevice) -> Self {
        let total = Some(open.total_memory).filter(|&total| total > 0);
        let limit = total.into_iter().chain(open.settings.memory_limit).min().unwrap_or(u64::MAX);
        let (wish, driver) = (open.settings.virtual_memory, open.driver.virtual_memory());
        if wish == Some(true) && driver.is_none() {
            let device = open.device;
            tracing::warn!("ANYACCEL_VIRTUAL_MEMORY is on, but {device} has none, so it uses plain segments");
        }
        let driver =
            driver.filter(|&driver| wish != Some(false) && limit >= LEAST_PAGED && maps_a_page(open, driver));
        let paging = driver.map(|driver| {
            let (smallest, largest) = driver.page_sizes().into_inner();
            let share = if limit < LEAST_PACKED { 0 } else { 1u64 << (limit / FEWEST_PAGES).ilog2() };
            let small_page = smallest.max(UNIT);
            Paging { driver, small_page, large_page: (share.min(largest as u64) as usize).max(small_page) }
        });
        Self { open, paging, limit, reserved: Mutex::default() }
    }

    /// The size of the pages that hold such a block, if pages are mapped.
    pub(super) fn page(&self, small: bool) -> Option<usize> {
        self.paging.map(|paging| if small { paging.small_page } else { paging.large_page })
    }

    pub(super) fn fit(&self, size: usize) -> Fit {
        let small = size <= SMALL;
        match self.page(small) {
            Some(page) => {
                let page = (small || self.limit < LEAST_PACKED).then_some(page);
                Fit { size, small, largest_segment: usize::MAX, page }
            }
            None => Fit {
                size,
                small,
                largest_segment: size.next_multiple_of(UNIT).saturating_mul(SEGMENT_RATIO),
                page: None,
            },
        }
    }

    /// The bytes that growing for `fit` would add, and the place that it would take among the free blocks.
    pub(super) fn estimate(&self, heap: &Heap, fit: &Fit, sequence: u32) -> (usize, Option<Block>) {
        let place = heap.place(fit, sequence);
        let missing = place.as_ref().map(|block| total(&heap.missing(block)) as usize);
        (missing.unwrap_or(fit.size.next_multiple_of(self.page(fit.small).unwrap_or(UNIT))), place)
    }

    /// A block, in new memory if need be, with the position of its last use on `home`; `None` if there is no room.
    pub(super) fn grow(
        &self,
        heap: &Mutex<Heap>,
        fit: &Fit,
        home: &'static Sequence,
    ) -> Result<Option<(Block, u64)>> {
        let sequence = home.id;
        let room = self.limit.saturating_sub(self.reserved.lock().bytes);
        let (Some(Paging { driver, .. }), Some(page)) = (self.paging, self.page(fit.small)) else {
            let found = heap.lock().take(fit, sequence);
            return found
                .map_or_else(|| self.allocate_segment(heap, fit, sequence, room), |found| Ok(Some(found)));
        };
        // The place must stay free, so the heap stays locked. Mapping does not wait for the device.
        let mut heap = heap.lock();
        let mut place = heap.place(fit, sequence);
        if place.is_none() && fit.size.next_multiple_of(page) as u64 <= room {
            self.reserve(driver, page, fit, &mut heap)?;
            place = heap.place(fit, sequence);
        }
        let Some(block) = place.filter(|block| total(&heap.missing(block)) <= room) else { return Ok(None) };
        let missing = heap.missing(&block);
        // Claimed first, so that pages that were mapped before a failure are in a free block.
        let (block, position) = heap.claim(block, sequence);
        for run in missing {
            let bytes = (run.end - run.start) as usize;
            // SAFETY: the run is whole pages of a reserved range, and none is mapped.
            let mapped = self.open.try_allocate(|_| unsafe { driver.map(run.start, bytes, page) });
            if !matches!(mapped, Ok(Some(()))) {
                heap.give(block, Some(home.at(position)));
                return mapped.map(|_| None);
            }
            heap.unmapped.remove(run);
            self.count_growth(bytes);
        }
        Ok(Some((block, position)))
    }

    /// Reserves a range with room to spare, or a shorter one where addresses are scarce.
    fn reserve(
        &self,
        driver: &dyn VirtualMemoryDriver,
        page: usize,
        fit: &Fit,
        heap: &mut Heap,
    ) -> Result<()> {
        let ample = self.limit.saturating_mul(2).min(if fit.small { 1 << 30 } else { LARGEST_RANGE });
        let (least, mut ample) = (fit.size.next_multiple_of(page), ample.min(isize::MAX as u64) as usize);
        loop {
            let size = ample.next_multiple_of(page).max(least);
            // One page more, so that the range can start on a multiple of the page's size.
            if let Some(start) = self.open.try_allocate(|_| driver.reserve(size + page))? {
                heap.add_segment(start.next_multiple_of(page as u64), size, fit.small, Some(page));
                return Ok(());
            } else if size == least {
                return Ok(());
            }
            ample /= 8;
        }
    }

    fn allocate_segment(
        &self,
        heap: &Mutex<Heap>,
        fit: &Fit,
        sequence: u32,
        room: u64,
    ) -> Result<Option<(Block, u64)>> {
        let rounded = (fit.size.next_multiple_of(UNIT) as u64).min(room) as usize / BLOCK_UNIT * BLOCK_UNIT;
        let sizes = [Some(rounded), (fit.size < rounded).then_some(fit.size)];
        for size in sizes.into_iter().flatten().filter(|&size| size >= fit.size) {
            let Some(address) = self.open.try_allocate(|driver| driver.allocate(size))? else { continue };
            self.count_growth(size);
            let mut heap = heap.lock();
            heap.add_segment(address, size, fit.small, None);
            return Ok(Some(heap.claim(Block { address, size: fit.size, segment: address }, sequence)));
        }
        Ok(None)
    }

    fn count_growth(&self, bytes: usize) {
        let mut reserved = self.reserved.lock();
        reserved.bytes += bytes as u64;
        reserved.driver_allocations += 1;
        reserved.peak = reserved.peak.max(reserved.bytes);
    }

    /// Gives back `bytes` of idle memory, or all that there is apart from `spared`, and says how much that was.
    pub(super) fn shrink(&self, heap: &Mutex<Heap>, bytes: usize, spared: Option<&Block>) -> Result<usize> {
        let mut locked = heap.lock();
        let idle = locked.idle(bytes, spared);
        let returned = idle.iter().map(|unit| unit.size).sum();
        if let Some(Paging { driver, .. }) = self.paging {
            for page in idle {
                // SAFETY: it is a mapped page that no buffer has and whose work has run, and the heap is locked.
                self.open.call(|_| unsafe { driver.unmap(page.address, page.size) })?;
                locked.unmapped.insert(page.range());
                self.reserved.lock().bytes -= page.size as u64;
            }
            locked.lower_tops();
            return Ok(returned);
        }
        let remove = |whole: Block| Some((whole.address, locked.remove_segment(whole.address)?));
        let mut segments: Vec<_> = idle.into_iter().filter_map(remove).collect();
        // Freeing may wait for the device.
        drop(locked);
        while let Some(&(address, Segment { size, .. })) = segments.last() {
            // SAFETY: it is a whole allocation of this device that the heap no longer has, and its work has run.
            if let Err(error) = self.open.call(|driver| unsafe { driver.free(address, size) }) {
                let mut heap = heap.lock();
                segments
                    .into_iter()
                    .for_each(|(address, kept)| heap.add_segment(address, kept.size, kept.small, None));
                return Err(error);
            }
            segments.pop();
            self.reserved.lock().bytes -= size as u64;
        }
        Ok(returned)
    }
}

/// Tries each call once. On WSL and on virtual GPUs a driver can say that it has virtual memory, and then refuse it.
fn maps_a_page(open: &OpenDevice, driver: &dyn VirtualMemoryDriver) -> bool {
    let page = UNIT.max(*driver.page_sizes().start());
    let tried = open.call(|_| {
        let address = driver.reserve(2 * page)?.next_multiple_of(page as u64);
        // SAFETY: the page lies in a range that nothing else has.
        unsafe { driver.map(address, page, page).and_then(|()| driver.unmap(address, page)) }
    });
    tried.inspect_err(|error| tracing::warn!("the heap uses plain segments: {error}")).is_ok()
}

fn total(runs: &[std::ops::Range<u64>]) -> u64 {
    runs.iter().map(|run| run.end - run.start).sum()
}
