//! Uploading the next batches while the current one is in use.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::batch::{Batch, Packed, Unpack};
use super::host::IN_BACKGROUND;
use crate::device::Device;
use crate::memory::{Buffer, Cache, ViewMut};
use crate::stream::pool::Pools;
use crate::stream::{Priority, Stream, capture};
use crate::{Error, Result};

const DEEPEST: usize = 1024;
/// Whoever takes a batch of up to this many bytes queues its upload. That costs no more than a launch, and less than
/// another thread's being in the driver does.
const SMALL: usize = 8 << 10;
/// Waking a thread costs more than a small step does, so each side looks again for this long before it sleeps.
const SPIN: Duration = Duration::from_micros(60);
/// How long dropping waits for the thread, which may be blocked in the user's iterator.
const GRACE: Duration = Duration::from_millis(100);

/// An iterator of device batches that a thread of its own draws and uploads ahead, on a stream of its own.
///
/// The buffers are safe to use at once, on any stream. An error takes its batch's place in the order. Dropping
/// the prefetcher stops the thread before its next batch, and waits up to 100 ms for that.
///
/// ```
/// use anyaccel::{DeviceManager, Prefetcher};
///
/// let device = anyaccel::manager()?.assigned_device()?;
/// let batches = (0..3u32).map(|label| (vec![0.5f32; 784], vec![label]));
/// for (label, batch) in (0..).zip(Prefetcher::new(batches, 2, device)?) {
///     let (image, labels) = batch?;
///     assert_eq!((image.len(), labels.to_vec(None)?), (784, vec![label]));
/// }
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub struct Prefetcher<D> {
    line: Arc<Line<D>>,
    /// For small batches.
    uploader: Uploader,
    grace: Duration,
}

enum Ready<D> {
    Uploaded(Result<D>),
    Small(Vec<u8>, Unpack<D>),
}

/// Keeps a host that runs far ahead of the device from filling its memory with batches.
struct Uploader {
    stream: Stream,
    /// How many dropped batches may await their readers when another is uploaded.
    backlog: usize,
    /// The most buffers that a batch has had.
    arrays: usize,
}

impl Uploader {
    fn upload<D>(&mut self, upload: impl FnOnce(&Stream) -> Result<D>) -> Result<D> {
        let cache = Cache::of(&self.stream);
        cache.settle(self.arrays.saturating_mul(self.backlog))?;
        let before = cache.counts().1;
        let uploaded = upload(&self.stream)?;
        self.arrays = self.arrays.max((cache.counts().1 - before) as usize);
        // Mark it ready, so that its readers do not wait for later batches.
        self.stream.sequence().tail().cover().map(|_| uploaded)
    }
}

struct Line<D> {
    state: Mutex<State<D>>,
    changed: Condvar,
}

struct State<D> {
    ready: VecDeque<Ready<D>>,
    waker: Option<Waker>,
    ended: bool,
    dropped: bool,
    /// Whether the batches go to async code, which must not block to upload one.
    is_async: bool,
}

impl<D> Line<D> {
    fn when(&self, condition: impl Fn(&State<D>) -> bool) -> MutexGuard<'_, State<D>> {
        let mut start = None;
        loop {
            let mut state = self.state.lock();
            if condition(&state) {
                return state;
            }
            if start.get_or_insert_with(Instant::now).elapsed() > SPIN {
                self.changed.wait_while(&mut state, |state| !condition(state));
                return state;
            }
            drop(state);
            std::thread::yield_now();
        }
    }

    fn publish(&self, change: impl FnOnce(&mut State<D>)) {
        let mut state = self.state.lock();
        change(&mut state);
        let waker = state.waker.take();
        drop(state);
        self.changed.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }

    fn feed<B: Batch<OnDevice = D>>(
        &self,
        mut batches: impl Iterator<Item = B>,
        stream: &Stream,
        depth: usize,
    ) {
        IN_BACKGROUND.set(true);
        let mut uploader = Uploader { stream: stream.clone(), backlog: depth + 1, arrays: 1 };
        // A larger upload may block. After one, small ones would queue behind those of later batches.
        let mut limit = Some(SMALL.min(stream.open().traits.direct_copy_limit));
        while !self.when(|state| state.dropped || state.ready.len() < depth).dropped {
            let Some(batch) = batches.next() else { return };
            let small = limit.filter(|_| !self.state.lock().is_async).and_then(|limit| {
                let mut packed = Packed { bytes: Vec::new(), limit };
                batch.pack_small(&mut packed).map(|unpack| Ready::Small(packed.bytes, unpack))
            });
            let ready = small.unwrap_or_else(|| {
                let uploaded = uploader.upload(|stream| batch.upload(stream));
                limit = limit.filter(|_| uploaded.is_err());
                Ready::Uploaded(uploaded)
            });
            self.publish(|state| state.ready.push_back(ready));
        }
    }
}

impl<D: Send + 'static> Prefetcher<D> {
    /// Starts uploading `batches` to `device`, keeping `depth` of them ahead: from 1 to 1,024, and usually 2.
    ///
    /// The device holds at most `2 * depth + 2` batches beyond those that the caller keeps.
    pub fn new<I>(batches: I, depth: usize, device: Device) -> Result<Self>
    where
        I: IntoIterator<IntoIter: Send + 'static, Item: Batch<OnDevice = D>>,
    {
        if !(1..=DEEPEST).contains(&depth) {
            return Err(Error::invalid(format!(
                "a prefetcher's depth must be from 1 to {DEEPEST}, not {depth}"
            )));
        }
        let stream = Pools::of(device)?.exclusive(Priority::NORMAL)?;
        let state =
            State { ready: VecDeque::new(), waker: None, ended: false, dropped: false, is_async: false };
        let line = Arc::new(Line { state: Mutex::new(state), changed: Condvar::new() });
        let uploader = Uploader { stream: stream.clone(), backlog: 2 * depth + 1, arrays: 1 };
        let (prefetcher, batches) =
            (Self { line: line.clone(), uploader, grace: GRACE }, batches.into_iter());
        let feed = move || {
            let fed = catch_unwind(AssertUnwindSafe(|| stream.scope(|| line.feed(batches, &stream, depth))));
            drop(stream);
            line.publish(|state| {
                let failure = fed.err().map(|panic| Error::panicked("the source of batches", &*panic));
                state.ready.extend(failure.map(|error| Ready::Uploaded(Err(error))));
                state.ended = true;
            });
        };
        let started = std::thread::Builder::new().name("anyaccel-prefetch".into()).spawn(feed);
        started
            .map(|_| prefetcher)
            .map_err(|cause| Error::host(format!("cannot start the prefetcher's thread: {cause}")))
    }

    /// The same prefetcher for async code. Dropping it does not wait for the thread.
    pub fn into_async(mut self) -> AsyncPrefetcher<D> {
        (self.grace, self.uploader.backlog) = (Duration::ZERO, usize::MAX);
        if self.forked().is_none() {
            self.line.state.lock().is_async = true;
        }
        AsyncPrefetcher(self)
    }
}

impl<T: Pod> Prefetcher<Buffer<T>> {
    /// Copies the next batch into `input`, such as a [graph](crate::Graph)'s, or gives `false` when there is none.
    ///
    /// A small batch goes there straight from the host, which is quicker than `next` and
    /// [`copy_from`](Buffer::copy_from). If it cannot be copied, as when its length is another, it stays the next.
    pub fn next_into<'v, 's>(
        &mut self,
        input: impl Into<ViewMut<'v, T>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<bool> {
        capture::refuse("taking a batch")?;
        let Some(ready) = self.wait_for_next() else { return Ok(false) };
        let copied = match &ready {
            Ready::Small(bytes, _) => {
                let mut input = input.into();
                Error::same_length(input.len, bytes.len() / size_of::<T>())
                    .and_then(|()| input.upload_bytes(bytes, stream))
            }
            Ready::Uploaded(Ok(batch)) => input.into().copy_from(batch, stream),
            Ready::Uploaded(Err(_)) => return self.hand_over(ready).map(|_| true),
        };
        // Only now, as waking the thread takes longer than the copy, and the device may be idle.
        self.line.changed.notify_all();
        copied.map(|()| true).inspect_err(|_| self.line.state.lock().ready.push_front(ready))
    }
}

impl<D> Prefetcher<D> {
    fn wait_for_next(&self) -> Option<Ready<D>> {
        self.forked()
            .map(|error| Ready::Uploaded(Err(error)))
            .or_else(|| self.line.when(|state| state.ended || !state.ready.is_empty()).ready.pop_front())
    }

    fn hand_over(&mut self, ready: Ready<D>) -> Result<D> {
        if self.forked().is_none() {
            self.line.changed.notify_all();
        }
        match ready {
            Ready::Uploaded(batch) => batch,
            Ready::Small(bytes, unpack) => {
                capture::aside(|| self.uploader.upload(|stream| unpack(&bytes, stream)))
            }
        }
    }

    /// The thread does not exist in a forked child.
    fn forked(&self) -> Option<Error> {
        let open = self.uploader.stream.open();
        open.check().err().filter(|_| open.is_forked())
    }
}

impl<D> Iterator for Prefetcher<D> {
    type Item = Result<D>;

    fn next(&mut self) -> Option<Result<D>> {
        self.wait_for_next().map(|ready| self.hand_over(ready))
    }
}

impl<D> Drop for Prefetcher<D> {
    fn drop(&mut self) {
        if self.forked().is_none() {
            self.line.publish(|state| state.dropped = true);
            let mut state = self.line.state.lock();
            self.line.changed.wait_while_for(&mut state, |state| !state.ended, self.grace);
            let unused = std::mem::take(&mut state.ready);
            drop((state, unused));
        }
    }
}

/// A [`Prefetcher`] whose batches are awaited. It is also a `futures` stream.
#[derive(Debug)]
pub struct AsyncPrefetcher<D>(Prefetcher<D>);

impl<D> AsyncPrefetcher<D> {
    /// The next batch. Cancelling this future loses none.
    pub async fn next(&mut self) -> Option<Result<D>> {
        std::future::poll_fn(|context| futures_core::Stream::poll_next(Pin::new(&mut *self), context)).await
    }
}

impl<D> futures_core::Stream for AsyncPrefetcher<D> {
    type Item = Result<D>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<D>>> {
        let prefetcher = &mut self.0;
        if let Some(error) = prefetcher.forked() {
            return Poll::Ready(Some(Err(error)));
        }
        let mut state = prefetcher.line.state.lock();
        if state.ended || !state.ready.is_empty() {
            let ready = state.ready.pop_front();
            drop(state);
            return Poll::Ready(ready.map(|ready| prefetcher.hand_over(ready)));
        }
        state.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

impl<D> std::fmt::Debug for Prefetcher<D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Prefetcher").field("device", &self.uploader.stream.device()).finish_non_exhaustive()
    }
}
