//! A stream: an in-order command queue, and the work that it takes.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyaccel_core::driver::{CaptureSlot, DriverResult, RawStream};
use parking_lot::Mutex;

use crate::api::*;
use crate::context::Context;
use crate::event::{Hold, Marker, NONE};

/// An operation that a graph keeps.
pub(crate) type Work = Box<dyn Fn(&'static Queue) -> DriverResult + Send + Sync>;

pub(crate) struct Queue {
    pub(crate) context: &'static Context,
    raw: cl_command_queue,
    pub(crate) capture: CaptureSlot<Work>,
    /// An event for each command would slow launches, so one is made only when it is asked for.
    last_marker: Mutex<Option<Arc<Marker>>>,
    has_work_since: AtomicBool,
    /// The queue of its timed events.
    clock: Mutex<Option<cl_command_queue>>,
}

impl Queue {
    pub(crate) fn create(context: &'static Context, priority: i32) -> DriverResult<&'static Self> {
        let raw = context.create_queue(match priority {
            0 => &[],
            ..0 => &[CL_QUEUE_PRIORITY_KHR, CL_QUEUE_PRIORITY_HIGH_KHR],
            1.. => &[CL_QUEUE_PRIORITY_KHR, CL_QUEUE_PRIORITY_LOW_KHR],
        })?;
        let (capture, last_marker, has_work_since, clock) = Default::default();
        Ok(Box::leak(Box::new(Self { context, raw, capture, last_marker, has_work_since, clock })))
    }

    pub(crate) fn to_raw(&'static self) -> RawStream {
        RawStream::from_ptr(std::ptr::from_ref(self).cast_mut())
    }

    /// # Safety
    /// `raw` must have come from [`to_raw`](Self::to_raw).
    pub(crate) unsafe fn from_raw(raw: RawStream) -> &'static Self {
        // SAFETY: queues are never freed.
        unsafe { &*raw.as_ptr() }
    }

    /// Queues work, or adds it to the capture that this stream is in.
    pub(crate) fn submit(
        &'static self,
        work: impl Fn(&'static Self) -> DriverResult + Send + Sync + 'static,
    ) -> DriverResult {
        let Some(recording) = self.capture.recording() else { return work(self) };
        recording.push(Box::new(work));
        Ok(())
    }

    /// Has `command` queue one command, without blocking, and starts it.
    #[inline]
    pub(crate) fn enqueue(&self, command: impl FnOnce(cl_command_queue) -> DriverResult) -> DriverResult {
        let admitted = self.context.admit()?;
        command(self.raw)?;
        self.has_work_since.store(true, Ordering::Release);
        // SAFETY: the queue is ours.
        let flushed = unsafe { call!(self.context.api, clFlush(self.raw)) };
        drop(admitted);
        // A mere error would tell the caller that nothing was queued.
        flushed.map_err(|cause| self.context.fail(cause))
    }

    /// An event that completes with all that has been queued.
    pub(crate) fn marker(&self) -> DriverResult<Arc<Marker>> {
        let (context, _admitted) = (self.context, self.context.admit()?);
        let mut last = self.last_marker.lock();
        if self.has_work_since.swap(false, Ordering::AcqRel) {
            *last = None;
        }
        if let Some(marker) = &*last {
            return Ok(marker.clone());
        }
        let mut raw = Handle::default();
        // SAFETY: the queue is ours.
        unsafe {
            call!(context.api, clEnqueueMarkerWithWaitList(self.raw, 0, NONE, &mut raw))?;
            let marker = Arc::new(Marker { context, raw });
            call!(context.api, clFlush(self.raw))?;
            Ok(last.insert(marker).clone())
        }
    }

    pub(crate) fn clock(&self) -> DriverResult<cl_command_queue> {
        let mut clock = self.clock.lock();
        match *clock {
            Some(queue) => Ok(queue),
            None => {
                Ok(*clock
                    .insert(self.context.create_queue(&[CL_QUEUE_PROPERTIES, CL_QUEUE_PROFILING_ENABLE])?))
            }
        }
    }

    pub(crate) fn hold(&self) -> DriverResult<Hold> {
        Hold::new(self)
    }

    /// A fault of the marker's device spreads to this one, since its inputs are then missing.
    pub(crate) fn wait_for(&self, marker: &Marker) -> DriverResult {
        let (context, source) = (self.context, marker.context);
        if std::ptr::eq(context, source) {
            // SAFETY: the handles are ours, and of one context.
            return self.enqueue(|queue| unsafe {
                call!(context.api, clEnqueueBarrierWithWaitList(queue, 1, &marker.raw, null_mut()))
            });
        }
        let hold = self.hold()?;
        let release = move |succeeded: bool| {
            if !succeeded || source.health.has_failed() {
                context.health.raise("it waited for another device, which had a fault");
            }
            drop(hold);
        };
        marker.on_completion(release).map_err(|cause| context.fail(cause))
    }

    /// # Safety
    /// Both ranges must stay valid until the copy has run.
    pub(crate) unsafe fn copy(&self, dst: u64, src: u64, bytes: usize) -> DriverResult {
        // SAFETY: passed on to the caller.
        self.enqueue(|queue| unsafe {
            call!(
                self.context.usm,
                clEnqueueMemcpyINTEL(queue, 0, pointer(dst), pointer(src), bytes, 0, NONE, null_mut())
            )
        })
    }

    /// Queues an upload of a copy of `data`.
    ///
    /// # Safety
    /// The destination must stay valid until it has run.
    pub(crate) unsafe fn upload(&self, dst: u64, data: &[u8]) -> DriverResult {
        let copy = data.to_vec();
        // SAFETY: the caller vouches for the destination. The copy is freed when it has been read, or after a fault.
        unsafe { self.copy(dst, copy.as_ptr().expose_provenance() as u64, copy.len()) }?;
        match self.marker() {
            Ok(marker) => marker.on_completion(move |_| drop(copy)).map_err(|cause| self.context.fail(cause)),
            Err(cause) => Err(self.context.fail(cause)),
        }
    }

    /// # Safety
    /// The range must stay valid until it has been filled.
    pub(crate) unsafe fn fill(&self, dst: u64, pattern: &[u8], count: usize) -> DriverResult {
        let (at, size) = (pattern.as_ptr().cast(), pattern.len());
        // SAFETY: the caller vouches for the range, and the runtime copies the pattern.
        self.enqueue(|queue| unsafe {
            call!(
                self.context.usm,
                clEnqueueMemFillINTEL(queue, pointer(dst), at, size, size * count, 0, NONE, null_mut())
            )
        })
    }
}
