//! Just enough of an executor to await things, and to panic without printing.

use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::ScopedJoinHandle;

struct Signal(Sender<()>);

impl Wake for Signal {
    fn wake(self: Arc<Self>) {
        // The future may have finished meanwhile.
        let _ = self.0.send(());
    }
}

/// Polls again only when woken, so a lost wake-up is a hang.
pub(crate) fn block_on<F: IntoFuture>(future: F) -> F::Output {
    let (signal, woken) = channel();
    let (mut future, waker) = (pin!(future.into_future()), Waker::from(Arc::new(Signal(signal))));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => woken.recv().expect("the waker holds a sender"),
        }
    }
}

pub(crate) fn poll_once<F: Future + Unpin>(future: &mut F) -> Poll<F::Output> {
    Pin::new(future).poll(&mut Context::from_waker(Waker::noop()))
}

/// Runs `work` on a new thread.
pub(crate) fn elsewhere<R: Send>(work: impl FnOnce() -> R + Send) -> R {
    std::thread::scope(|threads| joined(threads.spawn(work)))
}

pub(crate) fn joined<R>(thread: ScopedJoinHandle<'_, R>) -> R {
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Unwinds as a panic does, without the panic hook's message.
pub(crate) fn panic_quietly() -> ! {
    std::panic::resume_unwind(Box::new("on purpose"))
}
