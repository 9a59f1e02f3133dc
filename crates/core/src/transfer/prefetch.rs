//! Uploading the next batches while the current one is in use.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytemuck::Pod;

use super::Batch;
use super::line::Line;
use crate::device::{Device, OpenDevice};
use crate::memory::{Buffer, ViewMut};
use crate::stream::pool::Pools;
use crate::stream::{Priority, Stream, capture};
use crate::{Error, Result};

const DEEPEST: usize = 1024;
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
    open: &'static OpenDevice,
    grace: Duration,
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
        let line = Arc::new(Line::new(depth));
        let (prefetcher, batches) =
            (Self { line: line.clone(), open: stream.open(), grace: GRACE }, batches.into_iter());
        let feed = move || {
            let fed = catch_unwind(AssertUnwindSafe(|| stream.scope(|| line.feed(batches, &stream))));
            drop(stream);
            line.publish(|state| {
                let failure = fed.err().map(|panic| Error::panicked("the source of batches", &*panic));
                state.ready.extend(failure.map(Err));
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

impl<T: Pod> Prefetcher<Buffer<T>> {
    /// Copies the next batch into `input`, such as a [graph](crate::Graph)'s, or gives `false` when there is none.
    ///
    /// If it cannot be copied, as when its length is another, it stays the next.
    pub fn next_into<'v, 's>(
        &mut self,
        input: impl Into<ViewMut<'v, T>>,
        stream: impl Into<Option<&'s Stream>>,
    ) -> Result<bool> {
        capture::refuse("taking a batch")?;
        let Some(batch) = self.wait_for_next().transpose().inspect_err(|_| self.refill())? else {
            return Ok(false);
        };
        if let Err(error) = input.into().copy_from(&batch, stream) {
            self.line.state.lock().ready.push_front(Ok(batch));
            return Err(error);
        }
        self.refill();
        Ok(true)
    }
}

impl<D> Prefetcher<D> {
    fn wait_for_next(&self) -> Option<Result<D>> {
        let next = || self.line.wait_until(|state| state.ended || !state.ready.is_empty()).ready.pop_front();
        self.forked().map(Err).or_else(next)
    }

    /// Wakes the thread to replace a batch that was taken.
    fn refill(&self) {
        if !self.open.is_forked() {
            self.line.changed.notify_all();
        }
    }

    /// The thread does not exist in a forked child.
    fn forked(&self) -> Option<Error> {
        self.open.check().err().filter(|_| self.open.is_forked())
    }
}

impl<D> Iterator for Prefetcher<D> {
    type Item = Result<D>;

    fn next(&mut self) -> Option<Result<D>> {
        self.wait_for_next().inspect(|_| self.refill())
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
///
/// ```
/// # async fn example(device: anyaccel::Device) -> anyaccel::Result<()> {
/// let mut batches = anyaccel::Prefetcher::new([vec![1u32, 2]], 2, device)?.into_async();
/// while let Some(batch) = batches.next().await {
///     println!("{:?}", batch?);
/// }
/// # Ok(()) }
/// ```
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
        let Self(prefetcher) = &*self;
        if let Some(error) = prefetcher.forked() {
            return Poll::Ready(Some(Err(error)));
        }
        let mut state = prefetcher.line.state.lock();
        if state.ready.is_empty() && !state.ended {
            state.waker = Some(context.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(state.ready.pop_front().inspect(|_| prefetcher.refill()))
    }
}

impl<D> std::fmt::Debug for Prefetcher<D> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Prefetcher").field("device", &self.open.device).finish_non_exhaustive()
    }
}
