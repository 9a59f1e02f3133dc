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
const MARGIN: Duration = Duration::from_millis(250);

pub(super) fn abort(world: &World, error: &Error) {
    tracing::warn!(rank = world.locals[0].rank, %error, "aborting a communicator");
    let told_others = World::fail_dependents();
    if let Some(monitor) = &world.monitor {
        await_peers(monitor, world.size);
    }
    if told_others || world.monitor.is_some() {
        sleep(MARGIN);
    }
    let stopped = world.connection.abort();
    let mut schedule = world.schedule.lock();
    *schedule = Err(Ended { stopped });
    // Whoever waits for work that was never launched goes on, and finds it failed.
    world.locals.iter().for_each(|local| local.queue.close(stopped));
}

/// Counts this rank as stopped, and waits until all are.
fn await_peers(monitor: &Mutex<Monitor>, size: u32) {
    let (start, mut added) = (Instant::now(), 1);
    loop {
        let stopped = monitor.lock().count_stopped(std::mem::take(&mut added));
        if stopped.is_none_or(|stopped| stopped >= size) || start.elapsed() > PATIENCE {
            return monitor.lock().hang_up();
        }
        sleep((start.elapsed() / 4).max(Duration::from_millis(5)));
    }
}
