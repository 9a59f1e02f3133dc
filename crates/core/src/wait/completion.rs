//! The [`Wait`] trait, and the snapshot of outstanding work that it is built on.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::pending::{FutureState, Notify, Pending};
use super::watcher::run_callback;
use crate::{Error, Result};

/// The work that something had outstanding at one moment. Work added later is not part of it.
#[derive(Clone)]
pub struct Completion(pub(super) Arc<dyn Pending>);

/// Anything that can be waited for, such as an [`Event`](crate::Event), a [`Request`](crate::Request), a
/// [`Group`](crate::Group) or a [`Completion`].
///
/// Waiting is repeatable and returns at once when nothing is pending. All four can also be awaited, by
/// value or by reference, on any executor.
///
/// ```
/// use std::time::Duration;
/// use anyaccel::{DeviceManager, Wait};
///
/// let manager = anyaccel::manager()?;
/// let event = manager.current_stream(manager.assigned_device()?)?.record()?;
/// event.on_complete(|outcome| println!("the work ended: {outcome:?}"));
/// event.wait_timeout(Duration::from_secs(60))?;
/// assert!(event.is_complete()?);
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub trait Wait {
    /// What is outstanding now.
    fn completion(&self) -> Completion;

    /// Whether the work has finished. Never blocks. Work that failed gives its error.
    fn is_complete(&self) -> Result<bool> {
        self.completion().0.poll()
    }

    /// Blocks until the work has finished.
    fn wait(&self) -> Result<()> {
        self.completion().0.block(None).map(drop)
    }

    /// Blocks for at most `timeout`, then gives [`Error::Timeout`]. The work goes on.
    fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        if self.completion().0.block(Instant::now().checked_add(timeout))? {
            return Ok(());
        }
        Err(Error::Timeout { what: "the awaited work".into(), after: timeout })
    }

    /// Calls `callback` once the work has finished or failed.
    ///
    /// Callbacks run one at a time on a thread of anyaccel's, never inside the driver, so they may queue
    /// more work. One that blocks delays later callbacks, but no future.
    fn on_complete(&self, callback: impl FnOnce(Result<()>) + Send + 'static)
    where
        Self: Sized,
    {
        let call = Box::new(|outcome| run_callback(|| callback(outcome)));
        self.completion().0.notify(Notify { call, slot: None });
    }
}

impl Wait for Completion {
    fn completion(&self) -> Completion {
        self.clone()
    }
}

impl std::fmt::Debug for Completion {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Completion").finish_non_exhaustive()
    }
}

/// The future of a [`Wait`]. It is woken once, and dropping it cancels nothing.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct CompletionFuture {
    completion: Completion,
    slot: Option<Arc<Mutex<FutureState>>>,
}

impl CompletionFuture {
    pub(super) fn new(completion: Completion) -> Self {
        Self { completion, slot: None }
    }
}

impl Future for CompletionFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<()>> {
        if let Some(slot) = &self.slot {
            match &mut *slot.lock() {
                FutureState::Waiting(waker) => waker.clone_from(context.waker()),
                FutureState::Finished(outcome) => return Poll::Ready(outcome.clone()),
            }
        } else if self.completion.0.poll()? {
            return Poll::Ready(Ok(()));
        } else {
            let slot = self.slot.insert(Arc::new(Mutex::new(FutureState::Waiting(context.waker().clone()))));
            let slot = Arc::downgrade(slot);
            let waiter = Some(slot.clone());
            let call = Box::new(move |outcome| {
                let before = slot
                    .upgrade()
                    .map(|slot| std::mem::replace(&mut *slot.lock(), FutureState::Finished(outcome)));
                if let Some(FutureState::Waiting(waker)) = before {
                    // A waker that panics must not strand the other waiters.
                    let _ = catch_unwind(AssertUnwindSafe(|| waker.wake()));
                }
            });
            self.completion.0.notify(Notify { call, slot: waiter });
        }
        Poll::Pending
    }
}

/// Lets a [`Wait`] be awaited, by value and by reference.
macro_rules! awaitable {
    (@ $waitable:ty) => {
        impl IntoFuture for $waitable {
            type Output = Result<()>;
            type IntoFuture = super::completion::CompletionFuture;

            fn into_future(self) -> Self::IntoFuture {
                Self::IntoFuture::new(self.completion())
            }
        }
    };
    ($waitable:ty) => {
        awaitable!(@ $waitable);
        awaitable!(@ &$waitable);
    };
}

pub(super) use awaitable;

awaitable!(Completion);
