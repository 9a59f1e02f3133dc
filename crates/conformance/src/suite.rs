//! Choosing the cases and running each under a deadline.

use std::any::Any;
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyaccel_core::{Backend, Device, DeviceManager, Stream};

use crate::cases::{self, Check};
use crate::gate::Gates;
use crate::rig::Rig;
use crate::verdict::Stop;
use crate::{Case, Outcome, Report};

/// The suite, set up for one backend.
///
/// It runs on the calling thread's current device, and on one more if the backend allows. Nothing else in the
/// process should use the backend meanwhile. It needs about 256 MiB of device and of pinned memory.
#[derive(Clone)]
#[must_use = "a suite does nothing until it is run"]
pub struct Suite {
    manager: Backend,
    filter: String,
    deadline: Duration,
    gates: Gates,
}

impl Suite {
    /// Every case, for `manager`.
    pub fn new(manager: &dyn DeviceManager) -> Self {
        let deadline = Duration::from_secs(60);
        Self { manager: manager.backend(), filter: String::new(), deadline, gates: Gates::Kernel }
    }

    /// Keeps the cases whose [name](Case::name) contains `text`, in any letter case.
    pub fn filter(self, text: &str) -> Self {
        Self { filter: text.trim().to_lowercase(), ..self }
    }

    /// Sets how long one case may take; the default is a minute. Past that, it and all later cases fail.
    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Supplies the gate, which is otherwise a kernel. Without either, the cases that need one are unsupported.
    ///
    /// `hold` must return at once, and keep work queued later on the stream from running until its result is dropped.
    pub fn gate<G: Send + 'static>(self, hold: impl Fn(&Stream) -> G + Send + Sync + 'static) -> Self {
        Self { gates: Gates::Supplied(Arc::new(move |stream| Box::new(hold(stream)))), ..self }
    }

    /// Reports the cases that need a gate as unsupported. Use it under tools that run one kernel at a time,
    /// such as `compute-sanitizer`.
    pub fn without_gates(self) -> Self {
        Self { gates: Gates::None, ..self }
    }

    /// Runs the cases, one at a time. A backend whose device cannot be opened gives one failed case.
    pub fn run(&self) -> Report {
        self.run_with(|_| ())
    }

    /// As [`run`](Self::run), and calls `progress` after each case.
    pub fn run_with(&self, mut progress: impl FnMut(&Case)) -> Report {
        let mut cases = Vec::new();
        let mut note = |name, outcome, start: Instant| {
            let case = Case { name, outcome, duration: start.elapsed() };
            progress(&case);
            cases.push(case);
        };
        let start = Instant::now();
        let device = match self.open() {
            Ok(device) => device,
            Err(error) => {
                note("device_opens".into(), Outcome::Failed(error.to_string()), start);
                return Report { subject: self.manager.to_string(), cases };
            }
        };
        let (rig, mut hung) = (Arc::new(Rig::new(device, self.gates.clone())), false);
        for (name, check) in cases::all().filter(|(name, _)| name.contains(&self.filter)) {
            let start = Instant::now();
            let outcome = if hung {
                Outcome::Failed("not run, since an earlier case still hangs".into())
            } else {
                self.attempt(&rig, check).unwrap_or_else(|| {
                    hung = true;
                    Outcome::Failed(format!("did not end within {:?}", self.deadline))
                })
            };
            note(name, outcome, start);
        }
        Report { subject: device.to_string(), cases }
    }

    fn open(&self) -> anyaccel_core::Result<Device> {
        let device = self.manager.current_device()?;
        device.raw().map(|_| device)
    }

    /// `None` if the case hangs. Its thread is then left behind.
    fn attempt(&self, rig: &Arc<Rig>, check: Check) -> Option<Outcome> {
        let (rig, (ended, end)) = (rig.clone(), channel::<()>());
        let started = thread::Builder::new().name("anyaccel-conformance".into()).spawn(move || {
            let _ended = ended;
            check(&rig).and(rig.settle())
        });
        let thread = match started {
            Ok(thread) => thread,
            Err(cause) => return Some(Outcome::Failed(format!("cannot start a thread: {cause}"))),
        };
        (end.recv_timeout(self.deadline) != Err(RecvTimeoutError::Timeout)).then(|| match thread.join() {
            Ok(Ok(())) => Outcome::Passed,
            Ok(Err(Stop::Failed(cause))) => Outcome::Failed(cause),
            Ok(Err(Stop::Unsupported(reason))) => Outcome::Unsupported(reason),
            Err(panic) => Outcome::Failed(format!("panicked: {}", message(&*panic))),
        })
    }
}

fn message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Suite")
            .field("manager", &self.manager)
            .field("filter", &self.filter)
            .finish_non_exhaustive()
    }
}
