//! Events. OpenCL's serve once, so one of ours keeps the marker of its latest record.

use std::ffi::c_void;
use std::ptr::{null, null_mut};
use std::sync::{Arc, Once};
use std::time::Duration;

use anyaccel_core::driver::{DriverError, DriverResult, Failure, RawEvent, Recording};
use parking_lot::Mutex;

use crate::api::*;
use crate::context::Context;
use crate::queue::{Queue, Work};

/// One of OpenCL's events.
pub(crate) struct Marker {
    pub(crate) context: &'static Context,
    pub(crate) raw: cl_event,
}

impl Marker {
    pub(crate) fn is_complete(&self) -> DriverResult<bool> {
        let Self { context, raw } = *self;
        // SAFETY: the event is ours, and `info` gives a buffer with its size.
        let status: i32 = info(|size, value, len| unsafe {
            call!(context.api, clGetEventInfo(raw, CL_EVENT_COMMAND_EXECUTION_STATUS, size, value, len))
        })?;
        if status < 0 {
            return Err(context.fail(format!("queued work ended with OpenCL's status {status}")));
        }
        context.check().map(|()| status == CL_COMPLETE)
    }

    pub(crate) fn wait(&self) -> DriverResult {
        // SAFETY: the event is ours.
        unsafe { call!(self.context.api, clWaitForEvents(1, &self.raw)) }
            .map_err(|lost| self.context.fail(lost))?;
        self.context.check()
    }

    /// Has the runtime call `then` when the event is over, with whether its work succeeded. It must not block.
    /// After an error it is neither called nor dropped.
    pub(crate) fn on_completion<F: FnOnce(bool) + Send + 'static>(&self, then: F) -> DriverResult {
        unsafe extern "C" fn called<F: FnOnce(bool)>(_: cl_event, status: i32, then: *mut c_void) {
            // SAFETY: it is the box from below, and the runtime calls once.
            (unsafe { Box::from_raw(then.cast::<F>()) })(status == CL_COMPLETE);
        }
        let then = Box::into_raw(Box::new(then)).cast();
        // SAFETY: the event is ours, and the runtime keeps it until it has called back.
        unsafe { call!(self.context.api, clSetEventCallback(self.raw, CL_COMPLETE, called::<F>, then)) }
    }

    fn nanoseconds(&self) -> DriverResult<u64> {
        // SAFETY: the event is ours, and `info` gives a buffer with its size.
        info(|size, value, len| unsafe {
            call!(
                self.context.api,
                clGetEventProfilingInfo(self.raw, CL_PROFILING_COMMAND_END, size, value, len)
            )
        })
    }
}

impl Drop for Marker {
    fn drop(&mut self) {
        // SAFETY: the event is ours. Commands that wait for it have references of their own.
        _ = unsafe { call!(self.context.api, clReleaseEvent(self.raw)) };
    }
}

/// An event that the host completes.
pub(crate) struct UserEvent {
    marker: Marker,
    completed: Once,
}

impl UserEvent {
    pub(crate) fn complete(&self) {
        let Marker { context, raw } = self.marker;
        self.completed.call_once(|| {
            // SAFETY: it is a user event of ours, and its status is set once.
            _ = unsafe { call!(context.api, clSetUserEventStatus(raw, CL_COMPLETE)) };
        });
    }
}

/// Holds a queue until it is dropped, or the device has a fault.
pub(crate) struct Hold(Arc<UserEvent>);

impl Hold {
    pub(crate) fn new(queue: &Queue) -> DriverResult<Self> {
        let context = queue.context;
        // SAFETY: the context is ours.
        let raw = unsafe { create!(context.api, clCreateUserEvent(context.raw)) }?;
        let marker = Marker { context, raw };
        let hold = Self(Arc::new(UserEvent { marker, completed: Once::new() }));
        queue.enqueue(|raw| {
            context.health.add_user_event(&hold.0);
            // SAFETY: the handles are ours.
            unsafe {
                call!(context.api, clEnqueueBarrierWithWaitList(raw, 1, &hold.0.marker.raw, null_mut()))
            }
        })?;
        Ok(hold)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.complete();
    }
}

pub(crate) struct Event {
    timed: bool,
    latest: Mutex<Record>,
}

#[derive(Clone, Default)]
enum Record {
    #[default]
    Never,
    Queued(Arc<Marker>),
    Captured(Recording<Work>),
}

impl Event {
    pub(crate) fn create(timed: bool) -> RawEvent {
        RawEvent::from_ptr(Box::into_raw(Box::new(Self { timed, latest: Mutex::default() })))
    }

    /// # Safety
    /// `raw` must have come from [`create`](Self::create), and not be destroyed during `'a`.
    pub(crate) unsafe fn from_raw<'a>(raw: RawEvent) -> &'a Self {
        // SAFETY: passed on to the caller.
        unsafe { &*raw.as_ptr() }
    }

    pub(crate) fn record(&self, queue: &Queue) -> DriverResult {
        let record = match queue.capture.recording() {
            Some(recording) => Record::Captured(recording),
            None if self.timed => Record::Queued(Arc::new(timestamp(queue)?)),
            None => Record::Queued(queue.marker()?),
        };
        *self.latest.lock() = record;
        Ok(())
    }

    pub(crate) fn marker(&self) -> Option<Arc<Marker>> {
        match &*self.latest.lock() {
            Record::Queued(marker) => Some(marker.clone()),
            _ => None,
        }
    }

    pub(crate) fn make_wait(&self, waiter: &Queue) -> DriverResult {
        let latest = self.latest.lock().clone();
        match latest {
            Record::Never => Ok(()),
            Record::Queued(marker) => waiter.wait_for(&marker),
            Record::Captured(recording) => {
                waiter.capture.join(recording);
                Ok(())
            }
        }
    }

    pub(crate) fn since(&self, start: &Self) -> DriverResult<Duration> {
        let unrecorded = || DriverError::new(Failure::Call, "an event has no time yet");
        let (start, end) = start.marker().zip(self.marker()).ok_or_else(unrecorded)?;
        Ok(Duration::from_nanos(end.nanoseconds()?.saturating_sub(start.nanoseconds()?)))
    }
}

/// A queue that notes times slows each of its launches. So the time is taken on a second queue, between the work
/// before it and the work after it.
fn timestamp(queue: &Queue) -> DriverResult<Marker> {
    let (context, clock, before) = (queue.context, queue.clock()?, queue.marker()?);
    // SAFETY: the handles are ours.
    let stamp = unsafe {
        let _admitted = context.admit()?;
        let mut raw = Handle::default();
        call!(context.api, clEnqueueMarkerWithWaitList(clock, 1, &before.raw, &mut raw))?;
        let stamp = Marker { context, raw };
        call!(context.api, clFlush(clock))?;
        stamp
    };
    queue.wait_for(&stamp).map(|()| stamp)
}

/// No events to wait for.
pub(crate) const NONE: *const cl_event = null();
