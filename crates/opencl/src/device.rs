//! One open device.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyaccel_core::Settings;
use anyaccel_core::driver::{
    BlasDriver, CaptureSlot, CollectiveDriver, CopyKind, DeviceDriver, DeviceTraits, DriverError,
    DriverResult, Failure, GraphDriver, HostReplay, KernelDriver, MemoryInfo, RawEvent, RawStream,
};

use crate::api::*;
use crate::blas::Products;
use crate::collective::Engine;
use crate::context::Context;
use crate::event::Event;
use crate::kernel::Kernels;
use crate::queue::{Queue, Work};

pub(crate) struct OpenClDevice {
    pub(crate) context: &'static Context,
    default_queue: &'static Queue,
    kernels: &'static Kernels,
    products: Products,
    pub(crate) engine: Engine,
    /// OpenCL does not tell how much memory is free, so other processes are not counted.
    allocated: AtomicU64,
}

impl OpenClDevice {
    pub(crate) fn new(context: &'static Context, settings: &Settings) -> DriverResult<Self> {
        let default_queue = Queue::create(context, 0)?;
        context.prepare_report(default_queue)?;
        let kernels = Box::leak(Box::new(Kernels::new(default_queue, settings)?));
        let (products, engine) = (Products::new(kernels), Engine::new(context, settings));
        Ok(Self { context, default_queue, kernels, products, engine, allocated: AtomicU64::new(0) })
    }
}

// SAFETY: queues are in order, an event is a marker in one, and `health` drains them before it reports a fault. Each
// block below relies on the caller for its handles, which are ours, and for its ranges.
unsafe impl DeviceDriver for OpenClDevice {
    fn traits(&self) -> DeviceTraits {
        let (mut traits, device) = (DeviceTraits::default(), &self.context.device);
        self.kernels.describe(&mut traits);
        if device.has("cl_khr_priority_hints") {
            traits.priorities = -1..=1;
        }
        traits.direct_copy_limit = if device.info.is_host { usize::MAX } else { 1 << 20 };
        (traits.copies_unpinned, traits.shares_pinned) = (true, false);
        traits
    }

    fn raw_device(&self) -> usize {
        self.context.raw.0
    }

    fn default_stream(&self) -> RawStream {
        self.default_queue.to_raw()
    }

    fn create_stream(&self, priority: i32) -> DriverResult<RawStream> {
        Queue::create(self.context, priority).map(Queue::to_raw)
    }

    unsafe fn inspect_stream(&self, _: RawStream) -> DriverResult<i32> {
        Err(DriverError::new(Failure::Unsupported, "foreign streams"))
    }

    unsafe fn query_stream(&self, stream: RawStream) -> DriverResult<bool> {
        // SAFETY: the stream is ours.
        unsafe { Queue::from_raw(stream) }.marker()?.is_complete()
    }

    unsafe fn synchronize_stream(&self, stream: RawStream) -> DriverResult {
        // SAFETY: the stream is ours.
        unsafe { Queue::from_raw(stream) }.marker()?.wait()
    }

    fn create_event(&self, timed: bool) -> DriverResult<RawEvent> {
        Ok(Event::create(timed))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> DriverResult {
        // SAFETY: the event is a box of ours.
        drop(unsafe { Box::<Event>::from_raw(event.as_ptr()) });
        Ok(())
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> DriverResult {
        // SAFETY: both handles are ours and alive.
        unsafe { Event::from_raw(event).record(Queue::from_raw(stream)) }
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> DriverResult {
        // SAFETY: both handles are ours and alive.
        unsafe { Event::from_raw(event).make_wait(Queue::from_raw(stream)) }
    }

    unsafe fn query_event(&self, event: RawEvent) -> DriverResult<bool> {
        // SAFETY: the event is ours and alive.
        unsafe { Event::from_raw(event) }.marker().map_or(Ok(true), |marker| marker.is_complete())
    }

    unsafe fn synchronize_event(&self, event: RawEvent) -> DriverResult {
        // SAFETY: the event is ours and alive.
        unsafe { Event::from_raw(event) }.marker().map_or(Ok(()), |marker| marker.wait())
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> DriverResult<Duration> {
        // SAFETY: both events are ours and alive.
        unsafe { Event::from_raw(end).since(Event::from_raw(start)) }
    }

    fn memory_info(&self) -> DriverResult<MemoryInfo> {
        let (mut info, total) = (MemoryInfo::default(), self.context.device.info.total_memory);
        (info.free, info.total) = (total.saturating_sub(self.allocated.load(Ordering::Relaxed)), total);
        Ok(info)
    }

    fn allocate(&self, bytes: usize) -> DriverResult<u64> {
        // Runtimes promise more than they have, and fail only when it is used.
        let largest: u64 = self.context.device.ask(&self.context.api, CL_DEVICE_MAX_MEM_ALLOC_SIZE);
        if bytes as u64 > largest.min(self.memory_info()?.free) {
            let message =
                format!("the device has less memory left, or allows at most {largest} bytes in one piece");
            return Err(DriverError::new(Failure::OutOfMemory, message));
        }
        self.context
            .allocate(bytes)
            .inspect(|_| _ = self.allocated.fetch_add(bytes as u64, Ordering::Relaxed))
    }

    unsafe fn free(&self, address: u64, bytes: usize) -> DriverResult {
        // SAFETY: passed on to the caller.
        unsafe { self.context.free(address) }
            .map(|()| _ = self.allocated.fetch_sub(bytes as u64, Ordering::Relaxed))
    }

    fn allocate_pinned(&self, bytes: usize) -> DriverResult<*mut u8> {
        self.context.allocate_pinned(bytes).map(|address| pointer(address).cast())
    }

    unsafe fn free_pinned(&self, address: *mut u8, _bytes: usize) -> DriverResult {
        // SAFETY: passed on to the caller.
        unsafe { self.context.free(address.addr() as u64) }
    }

    unsafe fn copy(&self, stream: RawStream, _: CopyKind, dst: u64, src: u64, bytes: usize) -> DriverResult {
        // SAFETY: the caller vouches for the stream and the ranges.
        unsafe { Queue::from_raw(stream).submit(move |queue| queue.copy(dst, src, bytes)) }
    }

    unsafe fn upload_inline(&self, stream: RawStream, dst: u64, src: &[u8]) -> DriverResult<bool> {
        // SAFETY: the caller vouches for the stream and the range. Core captures no such upload.
        unsafe { Queue::from_raw(stream).upload(dst, src) }.map(|()| true)
    }

    unsafe fn fill(&self, stream: RawStream, dst: u64, pattern: &[u8], count: usize) -> DriverResult {
        let pattern = pattern.to_vec();
        // SAFETY: the caller vouches for the stream and the range.
        unsafe { Queue::from_raw(stream).submit(move |queue| queue.fill(dst, &pattern, count)) }
    }

    fn kernels(&self) -> Option<&dyn KernelDriver> {
        Some(self.kernels)
    }

    fn graphs(&self) -> Option<&dyn GraphDriver> {
        Some(self)
    }

    fn blas(&self) -> Option<&dyn BlasDriver> {
        Some(&self.products)
    }

    fn collectives(&self) -> Option<&dyn CollectiveDriver> {
        Some(&self.engine)
    }
}

// SAFETY: `Queue::submit`, launches and `Event` honour a stream's recording.
unsafe impl HostReplay for OpenClDevice {
    type Work = Work;

    unsafe fn slot(&self, stream: RawStream) -> &CaptureSlot<Work> {
        // SAFETY: the stream is ours.
        &unsafe { Queue::from_raw(stream) }.capture
    }

    fn copy_work(&self, dst: u64, src: u64, bytes: usize) -> Work {
        // SAFETY: the graph keeps both ranges.
        Box::new(move |queue| unsafe { queue.copy(dst, src, bytes) })
    }

    unsafe fn replay(&self, graph: &Arc<[Work]>, stream: RawStream) -> DriverResult {
        // SAFETY: the stream is ours.
        let queue = unsafe { Queue::from_raw(stream) };
        // Half a replay cannot be taken back.
        graph.iter().try_for_each(|work| work(queue)).map_err(|cause| self.context.fail(cause))
    }
}
