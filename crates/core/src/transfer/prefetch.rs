//! Uploading the next batches while the current one is in use.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Batch;
use crate::device::{Device, OpenDevice};
use crate::memory::Cache;
use crate::stream::pool::Pools;
use crate::stream::{Priority, Stream};
use crate::{Error, Result};

const DEEPEST: usize = 1024;
/// Waking a thread costs more than a small step does, so each side looks again for this long before it sleeps.
const SPIN: Duration = Duration::from_micros(60);
/// How long dropping waits for the thread, which may be blocked in the user's iterator.
const GRACE: Duration = Duration::from_millis(100);

/// An iterator of device batches that a thread of its own uploads ahead, on a stream of its own.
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
    open: &'static OpenDevice,
    grace: Duration,
}

struct Line<D> {
    state: Mutex<State<D>>,
    changed: Condvar,
}

struct State<D> {
    ready: VecDeque<Result<D>>,
    waker: Option<Waker>,
    ended: bool,
    dropped: bool,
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
        let (cache, mut arrays) = (Cache::of(stream), 1);
        while !self.when(|state| state.dropped || state.ready.len() < depth).dropped {
            let Some(batch) = batches.next() else { return };
            // A host that runs far ahead of the device would otherwise fill its memory with batches.
            let uploaded = cache.settle(arrays * (depth + 1)).and_then(|()| {
                let before = cache.counts().1;
                let uploaded = batch.upload(stream)?;
                arrays = arrays.max((cache.counts().1 - before) as usize);
                // Mark it ready, so that its readers do not wait for later batches.
                stream.sequence().tail().cover().map(|_| uploaded)
            });
            self.publish(|state| state.ready.push_back(uploaded));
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
        let state = State { ready: VecDeque::new(), waker: None, ended: false, dropped: false };
        let line = Arc::new(Line { state: Mutex::new(state), changed: Condvar::new() });
        let (prefetcher, batches) =
            (Self { line: line.clone(), open: stream.open(), grace: GRACE }, batches.into_iter());
        let feed = move || {
            let fed = catch_unwind(AssertUnwindSafe(|| stream.scope(|| line.feed(batches, &stream, depth))));
            drop(stream);
            line.publish(|state| {
                state
                    .ready
                    .extend(fed.err().map(|panic| Err(Error::panicked("the source of batches", &*panic))));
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
        self.grace = Duration::ZERO;
        AsyncPrefetcher(self)
    }
}

impl<D> Prefetcher<D> {
    fn hand_over(&self, mut state: MutexGuard<'_, State<D>>) -> Option<Result<D>> {
        let batch = state.ready.pop_front();
        drop(state);
        self.line.changed.notify_all();
        batch
    }

    /// The thread does not exist in a forked child.
    fn forked(&self) -> Option<Error> {
        self.open.check().err().filter(|_| self.open.is_forked())
    }
}

impl<D> Iterator for Prefetcher<D> {
    type Item = Result<D>;

    fn next(&mut self) -> Option<Result<D>> {
        self.forked()
            .map(Err)
            .or_else(|| self.hand_over(self.line.when(|state| state.ended || !state.ready.is_empty())))
    }
}

impl<D> Drop for Prefetcher<D> {
    fn drop(&mut self) {
        if !self.open.is_forked() {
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

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<D>>> {
        if let Some(error) = self.0.forked() {
            return Poll::Ready(Some(Err(error)));
        }
        let mut state = self.0.line.state.lock();
        if state.ended || !state.ready.is_empty() {
            return Poll::Ready(self.0.hand_over(state));
        }
        state.waker = Some(context.waker().clone());
        Poll::Pending
    }
}

impl<D> std::fmt::Debug for Prefetcher<D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Prefetcher").field("device", &self.open.device).finish_non_exhaustive()
    }
}
