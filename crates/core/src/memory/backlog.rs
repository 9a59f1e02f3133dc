//! Slowing a host that drops memory faster than the device finishes with it.

use std::time::Instant;

use parking_lot::Mutex;

use super::waiting::{SHORT_WAIT, poll};
use crate::Result;
use crate::order::{Use, Uses};
use crate::process::poll_before;
use crate::stream::capture;

/// This much dropped memory may always await its work.
const LEAST: u64 = 256 << 20;

/// The bytes of a dropped block, and the work that may still use it.
pub(super) type Dropped = (u64, Uses);

#[derive(Default)]
pub(super) struct Backlog {
    /// Work that a wait gave up on, and how much more may pile up until it has run. The work may be waiting for
    /// this thread, so the amount doubles with each wait that fails, and few do.
    stall: Mutex<Option<(Use, u64)>>,
}

impl Backlog {
    /// Before memory grows by `request`, waits a short while for what `dropped` has beyond the `live` bytes and 256 MiB.
    /// Returns whether there was such an excess.
    pub(super) fn wait_for_excess(&self, mut dropped: Vec<Dropped>, live: u64, request: u64) -> Result<bool> {
        let stall = self.stall.lock().filter(|(at, _)| !at.is_known_done() && !at.is_lost());
        let extra = stall.map_or(0, |(_, extra)| extra);
        let allowed = LEAST.max(live).saturating_add(extra);
        let is_within = |dropped: &[Dropped]| dropped.iter().map(|(bytes, _)| bytes).sum::<u64>() <= allowed;
        if is_within(&dropped) || capture::is_active() {
            return Ok(false);
        }
        let drained = poll_before(Instant::now() + SHORT_WAIT, || -> Result<bool> {
            poll(dropped.iter().flat_map(|(_, uses)| uses.iter().copied()))?;
            dropped
                .retain(|(_, uses)| !uses.iter().all(Use::is_known_done) && !uses.iter().any(Use::is_lost));
            Ok(is_within(&dropped))
        })?;
        if !drained {
            let oldest = dropped.iter().flat_map(|(_, uses)| uses).find(|at| !at.is_known_done()).copied();
            let excess = dropped.iter().map(|(bytes, _)| bytes).sum::<u64>() - allowed;
            let extra = (extra + excess).saturating_add(extra.max(request));
            *self.stall.lock() = stall.map(|(at, _)| at).or(oldest).map(|at| (at, extra));
        }
        Ok(true)
    }
}
