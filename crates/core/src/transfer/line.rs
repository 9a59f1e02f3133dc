//! The line of batches between a prefetcher's thread and their taker, and when each sleeps.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Batch;
use super::small::SmallBatch;
use super::uploader::{Ready, Uploader};
use crate::Result;
use crate::process::Worker;
use crate::stream::Stream;

/// Waking a thread costs more than a small step does, so each side looks again for this long before it sleeps.
const SPIN: Duration = Duration::from_micros(60);
/// For so long after the line fills, taking a few small batches does not wake the thread.
const DOZE: Duration = Duration::from_millis(20);
/// If a doze has left room unfilled, there is none for this many batches: the taker may be waiting for the source to be read.
const ALERT: u32 = 1024;

pub(super) struct Line<D> {
    pub(super) state: Mutex<LineState<D>>,
    pub(super) changed: Condvar,
    depth: usize,
}

pub(super) struct LineState<D> {
    pub(super) ready: VecDeque<Result<Ready<D>>>,
    pub(super) waker: Option<Waker>,
    pub(super) ended: bool,
    pub(super) dropped: bool,
    /// Whether the batches go to async code, which should call no driver to get one.
    pub(super) is_async: bool,
    /// Whether the next batch is out of `ready`, with [`upload_aside`](Line::upload_aside).
    pub(super) is_uploading: bool,
    /// Whether the thread's sleep will end by itself.
    is_dozing: bool,
}

impl<D> Line<D> {
    pub(super) fn new(depth: usize) -> Self {
        let state = LineState {
            ready: VecDeque::new(),
            waker: None,
            ended: false,
            dropped: false,
            is_async: false,
            is_uploading: false,
            is_dozing: false,
        };
        Self { state: Mutex::new(state), changed: Condvar::new(), depth }
    }

    /// The state, once the condition holds or it is time to sleep.
    fn spin_until(&self, condition: impl Fn(&LineState<D>) -> bool) -> MutexGuard<'_, LineState<D>> {
        let mut start = None;
        loop {
            let state = self.state.lock();
            if condition(&state) || start.get_or_insert_with(Instant::now).elapsed() > SPIN {
                return state;
            }
            drop(state);
            std::thread::yield_now();
        }
    }

    pub(super) fn take(&self) -> Option<Result<Ready<D>>> {
        let has_news = |state: &LineState<D>| state.ended || !state.ready.is_empty();
        let mut state = self.spin_until(has_news);
        self.changed.wait_while(&mut state, |state| !has_news(state));
        state.ready.pop_front()
    }

    /// Gives `false` if the prefetcher was dropped. `alert` counts down the batches until the thread may doze.
    fn wait_for_room(&self, alert: &mut u32) -> bool {
        let has_room = |state: &LineState<D>| state.dropped || state.ready.len() < self.depth;
        let mut state = self.spin_until(has_room);
        *alert = alert.saturating_sub(1);
        if *alert == 0 && !has_room(&state) {
            state.is_dozing = true;
            if self.changed.wait_for(&mut state, DOZE).timed_out() && has_room(&state) {
                *alert = ALERT;
            }
            state.is_dozing = false;
        }
        self.changed.wait_while(&mut state, |state| !has_room(state));
        !state.dropped
    }

    pub(super) fn publish(&self, change: impl FnOnce(&mut LineState<D>)) {
        let mut state = self.state.lock();
        change(&mut state);
        let waker = state.waker.take();
        drop(state);
        self.changed.notify_all();
        waker.into_iter().for_each(Waker::wake);
    }

    /// Wakes the thread to replace a batch that was taken. For small ones it may doze until a quarter of the line is
    /// gone: waking takes longer than their step, and a device that has been idle then has other steps to run.
    pub(super) fn refill_after(&self, taken: &Result<Ready<D>>) {
        let may_doze =
            |state: &LineState<D>| state.is_dozing && state.ready.len() > self.depth - self.depth / 4;
        if !(matches!(taken, Ok(Ready::Small(_))) && may_doze(&self.state.lock())) {
            self.changed.notify_all();
        }
    }

    pub(super) fn feed<B: Batch<OnDevice = D>>(&self, mut batches: impl Iterator<Item = B>, stream: &Stream) {
        let (mut uploader, mut alert) = (Uploader::new(stream, self.depth), 0);
        while self.wait_for_room(&mut alert) {
            let Some(batch) = batches.next() else { return };
            let is_async = self.state.lock().is_async;
            let ready = uploader.prepare(batch, !is_async);
            self.publish(|state| state.ready.push_back(ready));
        }
    }
}

impl<D: Send + 'static> Line<D> {
    /// Has another thread upload a batch that was left for its taker before that turned out to be async code. The
    /// prefetcher's own may have ended, or be blocked in the user's iterator.
    pub(super) fn upload_aside(self: Arc<Self>, batch: SmallBatch<D>) {
        let put_back = |line: &Self, batch: Result<D>| {
            line.publish(|state| {
                state.ready.push_front(batch.map(Ready::Uploaded));
                state.is_uploading = false;
            })
        };
        let line = self.clone();
        if let Err(error) = Worker::new("anyaccel-prefetch").run(move || put_back(&line, batch.upload())) {
            put_back(&self, Err(error));
        }
    }
}
