//! A communicator and all that were split from it. They share one connection to the store, and fail together.
//!
//! A stall in one axis of a mesh soon stalls the others, so every rank must hear of it, and can then be asked why.

use std::collections::VecDeque;
use std::sync::{Arc, Once, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::diagnosis::{RankReport, diagnose};
use super::world::World;
use crate::Error;
use crate::job::rendezvous::{Monitor, Notice};

/// How long the ranks have to report after a missed deadline.
const INQUIRY: Duration = Duration::from_secs(1);
/// How many children that have ended are remembered.
const MOST_ENDED: usize = 32;

pub(super) struct Family {
    /// This process's first rank in the first communicator, and that one's size. Messages use these numbers.
    pub(super) rank: u32,
    pub(super) size: u32,
    pub(super) monitor: Option<Mutex<Monitor>>,
    worlds: Mutex<Vec<Weak<World>>>,
    /// How far each rank came on the children that have ended.
    ended: Mutex<VecDeque<(u32, RankReport)>>,
    failure: OnceLock<Error>,
    /// Done when this process has reported on a missed deadline, its own or another's.
    alarmed: Once,
}

/// A communicator's place in its family.
pub(super) struct Lineage {
    pub(super) family: Arc<Family>,
    /// The same on all of its ranks, and 0 for the first communicator.
    pub(super) id: u64,
    /// Each rank's number in the first communicator.
    pub(super) names: Vec<u32>,
}

impl Lineage {
    pub(super) fn first(rank: u32, size: u32, monitor: Option<Monitor>) -> Self {
        let family = Family {
            rank,
            size,
            monitor: monitor.map(Mutex::new),
            worlds: Mutex::default(),
            ended: Mutex::default(),
            failure: OnceLock::new(),
            alarmed: Once::new(),
        };
        Self { family: Arc::new(family), id: 0, names: (0..size).collect() }
    }
}

impl Family {
    pub(super) fn add(&self, world: &Arc<World>) {
        let mut worlds = self.worlds.lock();
        worlds.retain(|world| world.strong_count() > 0);
        worlds.push(Arc::downgrade(world));
        drop(worlds);
        self.failure.get().inspect(|error| world.fail_alone(error));
    }

    pub(super) fn worlds(&self) -> Vec<Arc<World>> {
        self.worlds.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Fails all unfinished and later operations, and gives the first cause. The watchdogs do the rest.
    pub(super) fn fail(&self, error: Error) -> Error {
        let first = self.failure.get_or_init(|| error);
        self.worlds().iter().for_each(|world| world.fail_alone(first));
        first.clone()
    }

    /// Tells the other ranks, if the family has failed.
    pub(super) fn announce_failure(&self) {
        if let (Some(monitor), Some(error)) = (&self.monitor, self.failure.get()) {
            monitor.lock().announce(&Notice::Failed { rank: self.rank, cause: cause_of(error) });
        }
    }

    /// Notes that a world has finished its work and been dropped. The first goes last, and tells the other ranks.
    pub(super) fn retire(&self, world: &World) {
        let progress = world.progress();
        if world.id != 0 {
            self.worlds.lock().retain(|known| !std::ptr::eq(known.as_ptr(), world));
            let mut ended = self.ended.lock();
            ended.extend(progress);
            let excess = ended.len().saturating_sub(MOST_ENDED);
            ended.drain(..excess);
        } else if let Some(monitor) = &self.monitor {
            let children =
                self.ended.lock().iter().map(|(_, child)| (child.communicator, child.collectives)).collect();
            let (report, collectives) = (self.report(), progress[0].1.collectives);
            let mut monitor = monitor.lock();
            monitor.report(self.rank, &report);
            monitor.announce(&Notice::Left { rank: self.rank, collectives, children });
            monitor.hang_up();
        }
    }

    fn progress(&self) -> Vec<(u32, RankReport)> {
        let live: Vec<_> = self.worlds().iter().flat_map(|world| world.progress()).collect();
        live.into_iter().chain(self.ended.lock().iter().cloned()).collect()
    }

    fn report(&self) -> String {
        self.progress().iter().map(|(_, progress)| progress.encode()).collect()
    }

    /// Puts this rank's progress into the store, once.
    pub(super) fn answer_alarm(&self) {
        let Some(monitor) = &self.monitor else { return };
        self.alarmed.call_once(|| {
            let report = self.report();
            monitor.lock().report(self.rank, &report);
        });
    }

    /// After a missed deadline, finds out who holds up the job. It is empty if there is nobody to ask.
    pub(super) fn inquire(&self, world: &World) -> String {
        let Some(monitor) = &self.monitor else {
            // Without children, the schedule has named the ranks.
            if !world.is_whole() || self.worlds().len() == 1 {
                return String::new();
            }
            let mut reports = vec![Some(Vec::new()); self.size as usize];
            for (rank, progress) in self.progress() {
                reports[rank as usize].get_or_insert_default().push(progress);
            }
            return diagnose(&reports, |_| Vec::new());
        };
        self.answer_alarm();
        let (own, start) = (Notice::Late { rank: self.rank }, Instant::now());
        monitor.lock().announce(&own);
        // All ranks tend to be late at once. The first reads the reports, and the others wait for what it finds.
        let leads = monitor.lock().alarm() == Some(&own);
        loop {
            let mut monitor = monitor.lock();
            monitor.poll();
            if let Some(notice) = monitor.failure().or(monitor.loss()) {
                return notice.to_string();
            }
            let is_over = start.elapsed() >= if leads { INQUIRY } else { INQUIRY * 2 };
            if is_over || (leads && monitor.has_all_reports(self.size) != Some(false)) {
                let Some(reports) = monitor.reports(self.size) else {
                    return monitor.loss().map(Notice::to_string).unwrap_or_default();
                };
                let parse = |report: String| report.lines().filter_map(RankReport::parse).collect();
                let reports: Vec<_> = reports.into_iter().map(|report| report.map(parse)).collect();
                let monitor = std::cell::RefCell::new(monitor);
                return diagnose(&reports, |ranks| monitor.borrow_mut().hosts(ranks));
            }
            drop(monitor);
            std::thread::sleep(INQUIRY / 40);
        }
    }
}

pub(super) fn cause_of(error: &Error) -> String {
    match error {
        Error::Aborted { cause } => cause.clone(),
        other => other.to_string(),
    }
}
