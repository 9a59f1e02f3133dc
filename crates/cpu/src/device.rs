//! One open device.

use std::collections::HashMap;
use std::time::Duration;

use anyaccel_core::Settings;
use anyaccel_core::driver::{
    CopyKind, DeviceDriver, DeviceTraits, DriverError, DriverResult, Failure, GraphDriver, MemoryInfo,
    PeerDriver, RawEvent, RawStream, StridedCopy, StridedDriver,
};
use memmap2::MmapMut;
use parking_lot::Mutex;

use crate::event::Event;
use crate::host_memory::HostMemory;
use crate::queue::{Health, Queue};
use crate::strided::Tiles;
use crate::work::Work;

pub(crate) struct CpuDevice {
    health: &'static Health,
    /// Gives each stream a seed of its own.
    seeds: Option<Mutex<fastrand::Rng>>,
    threads: usize,
    default_stream: RawStream,
    #[cfg(feature = "kernels")]
    kernels: crate::kernel::Kernels,
    memory: HostMemory,
    #[cfg(unix)]
    pages: Option<crate::virtual_memory::Pages>,
    allocations: Mutex<HashMap<u64, MmapMut>>,
    #[cfg(feature = "blas")]
    blas: crate::blas::Blas,
}

impl CpuDevice {
    pub(crate) fn new(index: u32, settings: &Settings, memory: HostMemory) -> Self {
        let (health, seed) =
            (&*Box::leak(Box::default()), settings.cpu_delay_seed.map(|seed| seed ^ u64::from(index) << 32));
        let threads = threads(settings);
        Self {
            health,
            threads,
            seeds: seed.map(|seed| Mutex::new(fastrand::Rng::with_seed(seed))),
            default_stream: Queue::create(health, threads, seed),
            #[cfg(feature = "kernels")]
            kernels: crate::kernel::Kernels::new(settings),
            #[cfg(unix)]
            pages: crate::virtual_memory::Pages::new(memory.clone()),
            memory,
            allocations: Mutex::default(),
            #[cfg(feature = "blas")]
            blas: crate::blas::Blas::new(settings),
        }
    }
}

/// How many threads share one copy, kernel or product.
pub(crate) fn threads(settings: &Settings) -> usize {
    settings.cpu_threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
}

/// # Safety
/// `stream` must be this backend's, and the work's memory must stay allocated until it has run.
unsafe fn submit(stream: RawStream, work: Work) -> DriverResult {
    // SAFETY: passed on to the caller.
    unsafe { Queue::from_raw(stream).submit(work) }
}

// SAFETY: a queue runs its jobs in order, an event is a count of them, and mappings are zeroed whole pages.
unsafe impl DeviceDriver for CpuDevice {
    fn traits(&self) -> DeviceTraits {
        let mut traits = DeviceTraits::default();
        #[cfg(feature = "kernels")]
        self.kernels.describe(&mut traits);
        traits.priorities = -1..=1;
        traits.pool_size = 32;
        // With delays, large copies take the path that they take on a GPU.
        traits.direct_copy_limit = if self.seeds.is_some() { 1 << 20 } else { usize::MAX };
        traits.copies_unpinned = true;
        traits
    }

    fn default_stream(&self) -> RawStream {
        self.default_stream
    }

    fn create_stream(&self, _priority: i32) -> DriverResult<RawStream> {
        Ok(Queue::create(self.health, self.threads, self.seeds.as_ref().map(|seeds| seeds.lock().u64(..))))
    }

    unsafe fn inspect_stream(&self, _: RawStream) -> DriverResult<i32> {
        Err(DriverError::new(Failure::Unsupported, "foreign streams"))
    }

    unsafe fn query_stream(&self, stream: RawStream) -> DriverResult<bool> {
        // SAFETY: the stream is ours.
        let queue = unsafe { Queue::from_raw(stream) };
        queue.has_run(queue.queued())
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> DriverResult {
        // SAFETY: the stream is ours.
        let queue = unsafe { Queue::from_raw(stream) };
        queue.wait_for(queue.queued())
    }

    fn create_event(&self, timed: bool) -> DriverResult<RawEvent> {
        Ok(Event::create(timed))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult {
        // SAFETY: the event is a box of ours, and no job refers to it.
        drop(unsafe { Box::<Event>::from_raw(event.as_ptr()) });
        Ok(())
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> DriverResult {
        // SAFETY: both handles are ours and alive.
        unsafe { Event::from_raw(event).record(Queue::from_raw(stream)) }
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> DriverResult {
        // SAFETY: both handles are ours and alive.
        unsafe { Event::from_raw(event).hold(Queue::from_raw(stream)) }
    }

    unsafe fn query_event(&self, event: RawEvent) -> DriverResult<bool> {
        // SAFETY: the event is ours and alive.
        unsafe { Event::from_raw(event) }.query()
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> DriverResult {
        // SAFETY: the event is ours and alive.
        unsafe { Event::from_raw(event) }.synchronize()
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> DriverResult<Duration> {
        // SAFETY: both events are ours and alive.
        let times = unsafe { Event::from_raw(start).time().zip(Event::from_raw(end).time()) };
        times
            .map(|(start, end)| end - start)
            .ok_or_else(|| DriverError::new(Failure::Call, "an event has no time yet"))
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        let all_but_ours = || {
            let used: u64 = self.allocations.lock().values().map(|map| map.len() as u64).sum();
            #[cfg(unix)]
            let used = used + self.pages.as_ref().map_or(0, |pages| pages.mapped());
            self.memory.total.saturating_sub(used)
        };
        let mut info = MemoryInfo::default();
        (info.free, info.total) = (self.memory.free().unwrap_or_else(all_but_ours), self.memory.total);
        Ok(info)
    }

    fn allocate(&self, bytes: usize) -> DriverResult<u64> {
        let refuse = |cause: &dyn std::fmt::Display| {
            DriverError::new(Failure::OutOfMemory, format!("mapping memory: {cause}"))
        };
        if (1..bytes as u64).contains(&self.memory.total) {
            return Err(refuse(&"more than the machine has"));
        }
        let mut map = MmapMut::map_anon(bytes).map_err(|cause| refuse(&cause))?;
        self.memory.commit(&mut map)?;
        let address = map.as_mut_ptr().expose_provenance() as u64;
        self.allocations.lock().insert(address, map);
        Ok(address)
    }

    unsafe fn free(&self, address: u64, _bytes: usize) -> DriverResult {
        self.allocations.lock().remove(&address);
        Ok(())
    }

    fn allocate_pinned(&self, bytes: usize) -> DriverResult<*mut u8> {
        self.allocate(bytes).map(|address| std::ptr::with_exposed_provenance_mut(address as usize))
    }

    unsafe fn free_pinned(&self, address: *mut u8, bytes: usize) -> DriverResult {
        // SAFETY: pinned memory is allocated as device memory is.
        unsafe { self.free(address.addr() as u64, bytes) }
    }

    unsafe fn copy(&self, stream: RawStream, _: CopyKind, dst: u64, src: u64, bytes: usize) -> DriverResult {
        // SAFETY: the caller vouches for the stream and the ranges.
        unsafe { submit(stream, Work::Copy { dst, src, bytes }) }
    }

    unsafe fn upload_inline(&self, stream: RawStream, dst: u64, src: &[u8]) -> DriverResult<bool> {
        // SAFETY: the caller vouches for the stream and the range.
        unsafe {
            if !self.copy_now(stream, dst, src.as_ptr().expose_provenance() as u64, src.len())? {
                submit(stream, Work::Write { dst, data: src.to_vec() })?;
            }
        }
        Ok(true)
    }

    unsafe fn copy_now(&self, stream: RawStream, dst: u64, src: u64, bytes: usize) -> DriverResult<bool> {
        // SAFETY: the caller vouches for the stream and the ranges, and on an idle stream, now is the copy's place.
        unsafe {
            let queue = Queue::from_raw(stream);
            if queue.is_idle() { Work::Copy { dst, src, bytes }.run(queue).map(|()| true) } else { Ok(false) }
        }
    }

    unsafe fn fill(&self, stream: RawStream, dst: u64, pattern: &[u8], count: usize) -> DriverResult {
        // SAFETY: passed on to the caller.
        unsafe { self.fill_elements(stream, dst, pattern, count) }
    }

    fn strided(&self) -> Option<&dyn StridedDriver> {
        Some(self)
    }

    #[cfg(unix)]
    fn virtual_memory(&self) -> Option<&dyn anyaccel_core::driver::VirtualMemoryDriver> {
        self.pages.as_ref().map(|pages| pages as _)
    }

    #[cfg(feature = "kernels")]
    fn kernels(&self) -> Option<&dyn anyaccel_core::driver::KernelDriver> {
        Some(&self.kernels)
    }

    fn graphs(&self) -> Option<&dyn GraphDriver> {
        Some(self)
    }

    #[cfg(feature = "blas")]
    fn blas(&self) -> Option<&dyn anyaccel_core::driver::BlasDriver> {
        Some(&self.blas)
    }

    #[cfg(feature = "collectives")]
    fn collectives(&self) -> Option<&dyn anyaccel_core::driver::CollectiveDriver> {
        Some(self)
    }

    fn peers(&self) -> Option<&dyn PeerDriver> {
        Some(self)
    }
}

// SAFETY: each operation is a job of its stream.
unsafe impl StridedDriver for CpuDevice {
    unsafe fn copy_strided(&self, stream: RawStream, copy: &StridedCopy) -> DriverResult {
        // SAFETY: the caller vouches for the stream and the ranges.
        unsafe { submit(stream, Work::Strided(Box::new(Tiles::new(copy)))) }
    }

    unsafe fn fill_elements(
        &self,
        stream: RawStream,
        dst: u64,
        element: &[u8],
        count: usize,
    ) -> DriverResult {
        // SAFETY: the caller vouches for the stream and the range.
        unsafe { submit(stream, Work::Fill { dst, element: element.into(), count }) }
    }
}

// SAFETY: all devices share the host's memory.
unsafe impl PeerDriver for CpuDevice {
    fn enable_peer(&self, _: &dyn DeviceDriver) -> DriverResult<bool> {
        Ok(true)
    }

    unsafe fn copy_from_peer(
        &self,
        stream: RawStream,
        dst: u64,
        _: &dyn DeviceDriver,
        src: u64,
        bytes: usize,
    ) -> DriverResult {
        // SAFETY: the caller vouches for the stream and the ranges.
        unsafe { submit(stream, Work::Copy { dst, src, bytes }) }
    }
}
