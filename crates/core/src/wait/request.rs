//! Host work that is waited for like device work.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::{Condvar, Mutex};

use super::completion::{Completion, Wait, awaitable};
use super::group::Group;
use super::pending::{Notify, Pending};
use crate::process::{Worker, fork};
use crate::{Error, Result};

/// Host work that someone marks pending and later completes, such as a push to a parameter server.
///
/// Clones are the same request. If the last one is dropped while it is pending, its waiters get an error.
///
/// ```
/// # use anyaccel_core::{Request, Wait};
/// let push = Request::new();
/// push.mark_pending();
/// let server = push.clone();
/// std::thread::spawn(move || server.complete(Ok(())));
/// push.wait()?;
/// # Ok::<(), anyaccel_core::Error>(())
/// ```
#[derive(Clone, Default)]
pub struct Request(Arc<RequestState>);

#[derive(Default)]
struct RequestState {
    latest: Mutex<Option<Arc<Outcome>>>,
    foreign: Option<Arc<Foreign>>,
    /// If a thread of anyaccel's completes it, the fork generation in which that thread exists.
    generation: Option<u32>,
}

/// A foreign blocking wait, and the rounds for which it has not been called yet.
struct Foreign {
    wait: Mutex<Box<dyn FnMut() -> Result<()> + Send>>,
    due: Mutex<Vec<Arc<Outcome>>>,
    worker: Worker,
    /// The fork generation in which the worker was first given a wait.
    generation: OnceLock<u32>,
}

impl Request {
    /// A request with nothing pending.
    pub fn new() -> Self {
        Self::default()
    }

    /// A request that is complete when the blocking `wait` returns.
    ///
    /// `wait` is called once for each [`mark_pending`](Self::mark_pending), on a thread of its own, when the
    /// request is next waited for or polled.
    pub fn from_blocking(wait: impl FnMut() -> Result<()> + Send + 'static) -> Self {
        let foreign = Foreign {
            wait: Mutex::new(Box::new(wait)),
            due: Mutex::default(),
            worker: Worker::new("anyaccel-request"),
            generation: OnceLock::new(),
        };
        Self(Arc::new(RequestState {
            latest: Mutex::default(),
            foreign: Some(Arc::new(foreign)),
            generation: None,
        }))
    }

    /// A pending request that a thread of anyaccel's is to complete.
    pub(crate) fn for_worker() -> Self {
        let request = Self(Arc::new(RequestState {
            latest: Mutex::default(),
            foreign: None,
            generation: Some(fork::watch()),
        }));
        request.mark_pending();
        request
    }

    /// Makes waiters wait until the request is completed, and forgets an earlier failure.
    pub fn mark_pending(&self) {
        let mut latest = self.0.latest.lock();
        match &self.0.foreign {
            Some(foreign) => foreign.due.lock().push(latest.insert(Arc::default()).clone()),
            None if latest.as_ref().is_some_and(|outcome| outcome.get().is_none()) => {}
            None => *latest = Some(Arc::default()),
        }
    }

    /// Ends the pending work with `outcome`; see [`Error::host`]. Does nothing if none is pending.
    pub fn complete(&self, outcome: Result<()>) {
        let latest = self.0.latest.lock().clone();
        if let Some(latest) = latest {
            latest.set(outcome);
        }
    }
}

impl Drop for RequestState {
    fn drop(&mut self) {
        if let (Some(latest), None) = (self.latest.get_mut(), &self.foreign) {
            latest.set(Err(Error::host("the request was dropped before it was completed")));
        }
    }
}

impl Wait for Request {
    fn completion(&self) -> Completion {
        let RequestState { latest, foreign, generation } = &*self.0;
        match latest.lock().clone() {
            Some(outcome) => {
                Completion(Arc::new(Round { outcome, foreign: foreign.clone(), generation: *generation }))
            }
            None => Group::new().completion(),
        }
    }
}

awaitable!(Request);

impl std::fmt::Debug for Request {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}

#[derive(Default)]
struct Outcome {
    state: Mutex<(Option<Result<()>>, Vec<Notify>)>,
    known: Condvar,
}

impl Outcome {
    fn get(&self) -> Option<Result<()>> {
        self.state.lock().0.clone()
    }

    /// The first outcome stays.
    fn set(&self, outcome: Result<()>) {
        let mut state = self.state.lock();
        let outcome = state.0.get_or_insert(outcome).clone();
        let waiters = std::mem::take(&mut state.1);
        drop(state);
        self.known.notify_all();
        waiters.into_iter().for_each(|notify| notify.call(outcome.clone()));
    }
}

/// One stretch from being marked pending to being completed.
struct Round {
    outcome: Arc<Outcome>,
    foreign: Option<Arc<Foreign>>,
    generation: Option<u32>,
}

impl Round {
    /// In a forked child, where the thread that was to complete it does not exist: what it came to before the fork.
    fn inherited(&self) -> Option<Result<()>> {
        let started = self.foreign.as_ref().and_then(|foreign| foreign.generation.get().copied());
        self.generation.or(started).filter(|&generation| generation != fork::generation())?;
        let known = self.outcome.state.try_lock().and_then(|state| state.0.clone());
        Some(known.unwrap_or_else(|| Err(Error::Forked { backend: "this background work".into() })))
    }

    /// Starts the foreign waits that are due. The last round fails if any of them does.
    fn started(&self) -> &Outcome {
        let Some(foreign) = &self.foreign else { return &self.outcome };
        let due = std::mem::take(&mut *foreign.due.lock());
        if let Some(last) = due.last().cloned() {
            foreign.generation.get_or_init(fork::generation);
            let owner = foreign.clone();
            let queued = foreign.worker.run(move || {
                let mut so_far = Ok(());
                for round in due {
                    let waited = catch_unwind(AssertUnwindSafe(|| (owner.wait.lock())()));
                    so_far = so_far.and(
                        waited.unwrap_or_else(|panic| Err(Error::panicked("a request's wait", &*panic))),
                    );
                    round.set(so_far.clone());
                }
            });
            if let Err(error) = queued {
                last.set(Err(error.clone()));
                self.outcome.set(Err(error));
            }
        }
        &self.outcome
    }
}

impl Pending for Round {
    fn poll(&self) -> Result<bool> {
        self.inherited().or_else(|| self.started().get()).transpose().map(|outcome| outcome.is_some())
    }

    fn block(&self, deadline: Option<Instant>) -> Result<bool> {
        if let Some(outcome) = self.inherited() {
            return outcome.map(|()| true);
        }
        let outcome = self.started();
        let mut state = outcome.state.lock();
        match deadline {
            Some(deadline) => {
                _ = outcome.known.wait_while_until(&mut state, |state| state.0.is_none(), deadline)
            }
            None => outcome.known.wait_while(&mut state, |state| state.0.is_none()),
        }
        state.0.clone().transpose().map(|outcome| outcome.is_some())
    }

    fn notify(&self, notify: Notify) {
        if let Some(outcome) = self.inherited() {
            return notify.call(outcome);
        }
        let mut state = self.started().state.lock();
        match state.0.clone() {
            None => {
                let (waiters, mut cancelled) = (&mut state.1, Vec::new());
                if waiters.len() == waiters.capacity() {
                    cancelled.extend(waiters.extract_if(.., |waiter| waiter.is_cancelled()));
                    waiters.reserve(waiters.len());
                }
                waiters.push(notify);
                drop((state, cancelled));
            }
            Some(outcome) => {
                drop(state);
                notify.call(outcome);
            }
        }
    }

    fn has_succeeded(&self) -> bool {
        matches!(self.inherited().or_else(|| self.outcome.get()), Some(Ok(())))
    }
}
