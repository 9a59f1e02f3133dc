//! The thread's current device and streams, and the guards that change them for a while.

use std::cell::RefCell;
use std::marker::PhantomData;

use super::handle::{Stream, StreamSlot};
use super::pool::Pools;
use crate::Result;
use crate::device::{Backend, Device};

struct Current {
    /// By backend id.
    devices: Vec<Option<Device>>,
    /// By device id. An empty slot is the default stream.
    streams: Vec<StreamSlot>,
    stack: Vec<Frame>,
    contexts: u64,
}

/// What one context found, for one device.
struct Frame {
    context: u64,
    entered: Device,
    device: Option<Device>,
    /// `None` if the context left the stream alone.
    stream: Option<Option<Stream>>,
}

thread_local! {
    static CURRENT: RefCell<Current> =
        const { RefCell::new(Current { devices: Vec::new(), streams: Vec::new(), stack: Vec::new(), contexts: 0 }) };
}

/// `None` while the thread is ending and its state is gone: it then has the defaults.
#[inline]
fn with<R>(visit: impl FnOnce(&mut Current) -> R) -> Option<R> {
    CURRENT.try_with(|current| visit(&mut current.borrow_mut())).ok()
}

#[inline]
fn entry<T: Default>(slots: &mut Vec<T>, id: u32) -> &mut T {
    #[cold]
    fn lengthen<T: Default>(slots: &mut Vec<T>, len: usize) {
        slots.resize_with(len, T::default);
    }
    if id as usize >= slots.len() {
        lengthen(slots, id as usize + 1);
    }
    &mut slots[id as usize]
}

/// The device that this thread has set, if any.
#[inline]
pub(crate) fn device_set(backend: Backend) -> Option<Device> {
    with(|current| *current.devices.get(backend.id() as usize)?).flatten()
}

pub(crate) fn set_device(backend: Backend, device: Option<Device>) {
    with(|current| *entry(&mut current.devices, backend.id()) = device);
}

#[inline]
pub(crate) fn current_stream(device: Device) -> Result<Stream> {
    match with(|current| current.streams.get_mut(device.id() as usize)?.get()).flatten() {
        Some(stream) => stream.open().check().map(|()| stream),
        None => Ok(Pools::of(device)?.default_stream()),
    }
}

pub(crate) fn set_stream(stream: &Stream) {
    with(|current| entry(&mut current.streams, stream.device().id()).replace(Some(stream.clone())));
}

/// Restores the thread's earlier device and streams when it is dropped.
///
/// Contexts form a stack: dropping one also ends those entered after it, which then do nothing.
/// A context cannot leave its thread; for futures, use [`Stream::scope_future`].
///
/// ```
/// use anyaccel::{Buffer, DeviceManager, Priority};
///
/// let manager = anyaccel::manager()?;
/// let device = manager.assigned_device()?;
/// let side = manager.create_stream(device, Priority::NORMAL)?;
/// {
///     let _context = manager.stream_context(&side)?;
///     Buffer::<f32>::new(1024, device)?.fill(1.0, None)?; // on `side`
/// }
/// assert_eq!(manager.current_stream(device)?, manager.default_stream(device)?);
/// # Ok::<(), anyaccel::Error>(())
/// ```
///
/// ```
/// # use anyaccel_core::*;
/// # fn example(manager: &dyn DeviceManager, stream: Stream) -> Result<()> {
/// let context = manager.stream_context(&stream)?;
/// std::thread::spawn(move || drop(stream)); // A stream may.
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0277
/// # use anyaccel_core::*;
/// # fn example(manager: &dyn DeviceManager, stream: Stream) -> Result<()> {
/// let context = manager.stream_context(&stream)?;
/// std::thread::spawn(move || drop(context)); // The guard may not.
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "the context ends when this guard is dropped"]
pub struct Context {
    id: u64,
    depth: usize,
    this_thread: PhantomData<*const ()>,
}

impl Context {
    /// Makes each device current in turn, with its stream if one is given.
    #[inline]
    pub(crate) fn enter<'a>(steps: impl Iterator<Item = (Device, Option<&'a Stream>)>) -> Self {
        Self::with_frames(|current, context| {
            steps.for_each(|(device, stream)| current.push(context, device, stream))
        })
    }

    #[inline(always)]
    fn with_frames(push: impl FnOnce(&mut Current, u64)) -> Self {
        let (mut id, mut depth) = (0, 0);
        with(
            #[inline(always)]
            |current| {
                current.contexts += 1;
                (id, depth) = (current.contexts, current.stack.len());
                push(current, id);
            },
        );
        Self { id, depth, this_thread: PhantomData }
    }

    /// As [`of_streams`](Self::of_streams), for one.
    #[inline(always)]
    pub(crate) fn of_stream(stream: &Stream) -> Self {
        let device = stream.device();
        Self::with_frames(|current, context| {
            if device.manager().abilities().streams {
                current.push(context, device, Some(stream));
            }
        })
    }

    /// Streams of a backend without streams change nothing.
    #[inline]
    pub(crate) fn of_streams<'a>(streams: impl Iterator<Item = &'a Stream>) -> Self {
        let real = streams.filter(|stream| stream.device().manager().abilities().streams);
        Self::enter(real.map(|stream| (stream.device(), Some(stream))))
    }
}

impl Drop for Context {
    #[inline]
    fn drop(&mut self) {
        with(|current| {
            if current.stack.get(self.depth).is_some_and(|frame| frame.context == self.id) {
                current.leave_top();
                if current.stack.len() > self.depth {
                    current.leave_down_to(self.depth);
                }
            }
        });
    }
}

impl Current {
    #[inline(always)]
    fn push(&mut self, context: u64, entered: Device, stream: Option<&Stream>) {
        let device = entry(&mut self.devices, entered.manager().id()).replace(entered);
        // With the stream in it, the frame would be built on the stack and then copied, which stalls the processor.
        self.stack.push(Frame { context, entered, device, stream: None });
        if let (Some(stream), Some(frame)) = (stream, self.stack.last_mut()) {
            let found = entry(&mut self.streams, entered.id()).replace(Some(stream.clone()));
            frame.stream = Some(found);
        }
    }

    /// Restores what the top frame found. Entering it made the slots.
    #[inline(always)]
    fn leave_top(&mut self) {
        let Some(Frame { entered, device, stream, .. }) = self.stack.pop() else { return };
        if let Some(slot) = self.devices.get_mut(entered.manager().id() as usize) {
            *slot = device;
        }
        if let (Some(stream), Some(slot)) = (stream, self.streams.get_mut(entered.id() as usize)) {
            slot.replace(stream);
        }
    }

    #[cold]
    fn leave_down_to(&mut self, depth: usize) {
        while self.stack.len() > depth {
            self.leave_top();
        }
    }
}

impl Stream {
    /// Runs `work` with this stream and its device current.
    pub fn scope<R>(&self, work: impl FnOnce() -> R) -> R {
        let _context = Context::of_stream(self);
        work()
    }

    /// Makes this stream and its device current whenever `future` is polled, on whichever thread, and at no other time.
    pub fn scope_future<F: IntoFuture>(&self, future: F) -> impl Future<Output = F::Output> + use<F> {
        let (stream, future) = (self.clone(), future.into_future());
        async move {
            let mut future = std::pin::pin!(future);
            std::future::poll_fn(move |task| stream.scope(|| future.as_mut().poll(task))).await
        }
    }

    /// Calls `work` with the given stream, which must be of `device`, or else with that device's current one.
    #[inline]
    pub(crate) fn or_current<R>(
        given: Option<&Self>,
        device: Device,
        work: impl FnOnce(&Self) -> Result<R>,
    ) -> Result<R> {
        match given {
            Some(stream) => device.own("the stream", stream.device()).and_then(|()| work(stream)),
            None => work(&current_stream(device)?),
        }
    }
}

impl Device {
    /// Runs `work` with this device current. No stream changes.
    pub fn scope<R>(self, work: impl FnOnce() -> R) -> R {
        let _context = Context::enter([(self, None)].into_iter());
        work()
    }
}

/// Where a new buffer goes: on a `&Stream`, or on a [`Device`] and its current stream.
#[derive(Debug, Clone, Copy)]
pub struct Place<'a>(Device, Option<&'a Stream>);

impl<'a> Place<'a> {
    /// The stream, if one was given.
    pub fn stream(self) -> Option<&'a Stream> {
        self.1
    }

    #[inline]
    pub(crate) fn with<R>(self, work: impl FnOnce(&Stream) -> Result<R>) -> Result<R> {
        Stream::or_current(self.1, self.0, work)
    }

    #[inline]
    pub(crate) fn device(self) -> Device {
        self.0
    }
}

impl From<Device> for Place<'_> {
    #[inline]
    fn from(device: Device) -> Self {
        Self(device, None)
    }
}

impl<'a> From<&'a Stream> for Place<'a> {
    #[inline]
    fn from(stream: &'a Stream) -> Self {
        Self(stream.device(), Some(stream))
    }
}
