//! What a vendor's library would give: queues that run jobs in order. Here each is a thread.

use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use anyaccel_core::driver::{DriverError, DriverResult, Failure, RawStream};

/// Set, to the time, once a job has run.
pub(crate) type Fence = Arc<OnceLock<Instant>>;
type Job = (Box<dyn FnOnce() + Send>, Fence);

/// By handle, each queue with the fence of its last job.
static QUEUES: Mutex<Vec<(Sender<Job>, Fence)>> = Mutex::new(Vec::new());

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn create_queue() -> DriverResult<RawStream> {
    let (sender, jobs) = channel::<Job>();
    let serve = move || {
        for (job, fence) in jobs {
            job();
            fence.get_or_init(Instant::now);
        }
    };
    std::thread::Builder::new()
        .spawn(serve)
        .map_err(|cause| DriverError::new(Failure::Call, cause.to_string()))?;
    let mut queues = lock(&QUEUES);
    queues.push((sender, Arc::new(Instant::now().into())));
    Ok(RawStream(queues.len() - 1))
}

pub(crate) fn submit(queue: RawStream, job: impl FnOnce() + Send + 'static) -> DriverResult<Fence> {
    let (sender, last) = &mut lock(&QUEUES)[queue.0];
    *last = Fence::default();
    sender
        .send((Box::new(job), last.clone()))
        .map_err(|_| DriverError::new(Failure::Fatal, "a queue has stopped"))?;
    Ok(last.clone())
}

pub(crate) fn last_fence(queue: RawStream) -> Fence {
    lock(&QUEUES)[queue.0].1.clone()
}

/// Holds a toy stream until the result is dropped: the gate that the conformance suite needs.
pub fn hold(stream: &anyaccel_core::Stream) -> DriverResult<Sender<()>> {
    let (gate, opened) = channel();
    submit(stream.raw(), move || _ = opened.recv()).map(|_| gate)
}
