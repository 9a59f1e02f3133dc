//! Waiting for the work on dropped memory.
//!
//! A collective is held until this process's other ranks have issued it, and the waiting thread may be the one that
//! must. So no wait here for a held collective is without a deadline.

use std::time::{Duration, Instant};

use crate::order::{Use, Uses, keep_latest};
use crate::process::poll_before;
use crate::{Error, Result};

/// How long to wait for what may never come, when the caller can do without it.
pub(super) const SHORT_WAIT: Duration = Duration::from_millis(250);
/// The same, when the caller must otherwise fail.
pub(super) const LAST_WAIT: Duration = Duration::from_secs(1);

/// Work that is lost keeps its own memory for good, and must not fail those who want other memory.
fn unless_lost(at: Use, done: Result<bool>) -> Result<bool> {
    done.or_else(|error| if at.is_lost() { Ok(false) } else { Err(error) })
}

/// Learns which of `uses` have run. It asks each sequence about its last, which answers for all if it has run, and
/// then only up to its first that has not.
pub(super) fn poll(uses: impl IntoIterator<Item = Use, IntoIter: Clone>) -> Result<()> {
    let (uses, mut last) = (uses.into_iter(), Uses::new());
    uses.clone().filter(|at| !at.is_known_done()).for_each(|at| keep_latest(&mut last, at));
    let mut behind = Uses::new();
    for at in last.into_iter().chain(uses) {
        if !behind.iter().any(|known| known.is_on(at.sequence) && known.position <= at.position)
            && !unless_lost(at, at.is_done())?
        {
            behind.push(at);
        }
    }
    Ok(())
}

/// Blocks until `uses` have run, apart from those that are lost, or still held after `patience`.
/// Returns whether all have run.
pub(super) fn outlast(uses: impl IntoIterator<Item = Use>, patience: Duration) -> Result<bool> {
    let deadline = Instant::now() + patience;
    uses.into_iter().try_fold(true, |all, at| {
        poll_before(deadline, || Ok::<_, Error>(at.is_queued() || at.is_lost()))?;
        Ok(at.is_queued() && unless_lost(at, at.wait().map(|()| true))? && all)
    })
}
