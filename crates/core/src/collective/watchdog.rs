//! The thread that enforces a communicator's deadlines, and that ends it.

use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::agreement::is_pairwise;
use super::world::{Ended, GRACE, Unfinished, World};
use crate::job::rendezvous::{Notice, name_ranks};
use crate::{Error, Result};

const TICK: Duration = Duration::from_millis(20);
/// Between telling the other ranks and aborting: an aborted engine can send them garbage as it stops.
const WARNING: Duration = Duration::from_millis(250);
/// How long a thread may wait for a rank that it was itself the last to use. Another may be about to take over.
const SELF_WAIT: Duration = Duration::from_secs(3);
/// How long dropping waits for an engine to release its resources, which may involve the other ranks.
const RELEASE: Duration = Duration::from_secs(10);

/// Dropping it waits until the world's work has finished or failed.
pub(super) struct Watchdog {
    pub(super) world: Arc<World>,
    thread: Thread,
    /// Gets a message when no work is left, and is closed when the engine is released.
    progress: Mutex<mpsc::Receiver<()>>,
}

impl Watchdog {
    pub(super) fn start(world: World) -> Result<Self> {
        let (world, (report, progress)) = (Arc::new(world), mpsc::channel());
        let watch = Watch { world: world.clone(), oldest: vec![None; world.locals.len()], heard: None };
        match thread::Builder::new().name("anyaccel-watchdog".into()).spawn(move || watch.run(report)) {
            Ok(thread) => Ok(Self { world, thread: thread.thread().clone(), progress: Mutex::new(progress) }),
            Err(cause) => {
                world.connection.abort();
                Err(Error::host(format!("cannot start a communicator's thread: {cause}")))
            }
        }
    }

    pub(super) fn wake(&self) {
        self.thread.unpark();
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        if !self.world.locals[0].stream().open().is_forked() {
            self.wake();
            let progress = self.progress.get_mut();
            let _ = progress.recv().map(|()| progress.recv_timeout(RELEASE));
        }
    }
}

struct Watch {
    world: Arc<World>,
    /// For each rank, the position of its oldest unfinished work, and since when that has been so.
    oldest: Vec<Option<(u64, Instant)>>,
    heard: Option<(Notice, Instant)>,
}

impl Watch {
    fn run(mut self, report: mpsc::Sender<()>) {
        let world = self.world.clone();
        let outcome = loop {
            // Read first: once every handle is gone, no work can be added.
            let dropped = world.locals.iter().all(|local| local.dropped.load(Ordering::Acquire));
            match world.check().and_then(|()| self.inspect()) {
                Ok(false) if dropped => break Ok(()),
                Ok(_) => thread::park_timeout(if dropped { TICK / 20 } else { TICK }),
                Err(error) => break Err(world.fail(error)),
            }
        };
        let (rank, collectives) = (world.locals[0].rank, world.locals[0].collectives.load(Ordering::Relaxed));
        let notice = match &outcome {
            Ok(()) => Notice::Left { rank, collectives },
            Err(Error::Aborted { cause }) => Notice::Failed { rank, cause: cause.clone() },
            Err(error) => Notice::Failed { rank, cause: error.to_string() },
        };
        if let Some(monitor) = &world.monitor {
            monitor.lock().announce(&notice);
        }
        let _ = report.send(());
        match outcome {
            Ok(()) => world.connection.close(),
            Err(error) => abort(&world, &error),
        }
    }

    /// Gives whether any work is unfinished, or why the world must end.
    fn inspect(&mut self) -> Result<bool> {
        let world = self.world.clone();
        self.listen()?;
        world.connection.health().map_err(|error| world.blame(&error))?;
        for (member, local) in world.locals.iter().enumerate() {
            let Some(work) = local.oldest()? else {
                self.oldest[member] = None;
                continue;
            };
            let same = self.oldest[member].filter(|(position, _)| *position == work.at.position);
            let (_, since) = *self.oldest[member].insert(same.unwrap_or((work.at.position, Instant::now())));
            self.judge(member, &work, since.elapsed())?;
        }
        Ok(self.oldest.iter().any(Option::is_some))
    }

    fn listen(&mut self) -> Result<()> {
        if let (None, Some(monitor)) = (&self.heard, &self.world.monitor) {
            self.heard = monitor.lock().poll().map(|notice| (notice.clone(), Instant::now()));
        }
        match &self.heard {
            Some((Notice::Left { rank, collectives }, _)) => {
                self.world.departure.get_or_init(|| (*rank, *collectives));
                Ok(())
            }
            // It may have exited just after its last operation, which is still finishing here.
            Some((Notice::Died { .. }, when)) if when.elapsed() < GRACE => Ok(()),
            Some((notice, _)) => Err(Error::Aborted { cause: notice.to_string() }),
            None => Ok(()),
        }
    }

    /// Fails if a rank's oldest work is late, or can never finish.
    fn judge(&self, member: usize, work: &Unfinished, waited: Duration) -> Result<()> {
        let (world, local) = (&self.world, &self.world.locals[member]);
        world.outlasts_a_rank(work.collectives).map_or(Ok(()), Err)?;
        let what = || {
            let what = work.what.map_or("an empty group".into(), |what| what.to_string());
            format!("{what} on rank {}", local.rank)
        };
        let aborted = |cause| Err(Error::Aborted { cause });
        if let Some((notice @ Notice::Left { rank, .. }, when)) = &self.heard
            && work.what.is_some_and(|what| is_pairwise(what.operation) && what.other == *rank)
            && waited.min(when.elapsed()) >= GRACE
        {
            return aborted(format!("{} cannot finish: {notice}", what()));
        }

        // Only a launch holds the lock for long, and it has all that it needs. No rank can issue meanwhile.
        let is_held = world.is_whole() && !local.promises.is_kept(work.at.position);
        let schedule = is_held.then(|| world.schedule.try_lock()).flatten();
        let awaited = schedule.as_ref().and_then(|schedule| Some(schedule.as_ref().ok()?.awaited_by(member)));
        let awaited: Vec<_> = awaited.into_iter().flatten().map(|member| &world.locals[member]).collect();
        for other in &awaited {
            if other.dropped.load(Ordering::Acquire) {
                return aborted(format!(
                    "{} cannot finish: rank {} has dropped its communicator",
                    what(),
                    other.rank
                ));
            }
            if local.promises.has_blocked(other.thread.load(Ordering::Relaxed), SELF_WAIT) {
                return aborted(format!(
                    "a thread waits for {}, but has not issued it on rank {}; issue it on every rank before \
                     using its buffers",
                    what(),
                    other.rank
                ));
            }
        }
        if waited < world.timeout {
            return Ok(());
        }
        let ranks: Vec<_> = awaited.iter().map(|other| other.rank).collect();
        let missing = if ranks.is_empty() {
            String::new()
        } else {
            format!(", which {} never issued,", name_ranks(&ranks))
        };
        Err(Error::Timeout { what: what() + &missing, after: world.timeout })
    }
}

/// Stops the engine, and then releases whoever waits for work that was never launched.
fn abort(world: &World, error: &Error) {
    tracing::warn!(rank = world.locals[0].rank, %error, "aborting a communicator");
    if world.monitor.is_some() {
        thread::sleep(WARNING);
    }
    let stopped = world.connection.abort();
    let mut schedule = world.schedule.lock();
    *schedule = Err(Ended { stopped });
    world.locals.iter().for_each(|local| local.promises.wind_up(stopped));
}
