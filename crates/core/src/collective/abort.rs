//! Ending a communicator that has failed, so that no rank takes what its engine leaves behind for a result.
//!
//! Stopping an engine ends its queued work with garbage, here and perhaps on its peers, and lets the work behind that
//! run, other communicators' too. So every rank first fails all that depends on it, and only then does any stop.

use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::world::{Ended, World};
use crate::Error;
use crate::job::rendezvous::Monitor;

/// How long to wait for the other ranks to fail their work. One that is stopped or dead never says that it has.
const PATIENCE: Duration = Duration::from_secs(2);
/// The time that the notices which they have sent meanwhile are given to arrive, and to be passed on.
/// Ranks without a store use it to see the end of the checked mode's comparison, which names the cause.
const MARGIN: Duration = Duration::from_millis(250);

pub(super) fn abort(world: &World, error: &Error) {
    let (family, local) = (&world.family, &world.locals[0]);
    let recent = || local.recorder.lock().lines();
    tracing::warn!(rank = world.name(local), %error, "aborting a communicator");
    tracing::info!(rank = world.name(local), "its last collectives were:\n{}", recent());
    family.settled.call_once(|| {
        let told_others = World::fail_dependents();
        if let Some(monitor) = &family.monitor {
            // After a missed deadline, the ranks have had some of their time to answer already.
            await_peers(monitor, family.size, family.alarmed.get().map_or(Duration::ZERO, Instant::elapsed));
        }
        if told_others || !world.is_whole() || family.monitor.is_some() {
            sleep(MARGIN);
        }
    });
    let stopped = world.graphs.end(error, || world.connection.abort());
    let mut schedule = world.schedule.lock();
    *schedule = Err(Ended { stopped });
    // Whoever waits for work that was never launched goes on, and finds it failed.
    world.locals.iter().for_each(|local| local.queue.close(stopped));
}

/// Counts this rank as stopped, and waits until all are.
fn await_peers(monitor: &Mutex<Monitor>, size: u32, waited: Duration) {
    let (start, mut added) = (Instant::now(), 1);
    loop {
        let stopped = monitor.lock().count_stopped(std::mem::take(&mut added));
        if stopped.is_none_or(|stopped| stopped >= size)
            || start.elapsed() + waited.min(PATIENCE / 2) > PATIENCE
        {
            return monitor.lock().hang_up();
        }
        sleep((start.elapsed() / 4).max(Duration::from_millis(5)));
    }
}
