//! Waiting for the work on dropped memory.
//!
//! A collective is held until this process's other ranks have issued it, and the waiting thread may be the one that
//! must. So no wait here for a held collective is without a deadline.

use std::time::{Duration, Instant};

use crate::Result;
use crate::order::{Use, Uses};

/// How long to wait for what may never come, when the caller can do without it.
pub(super) const SHORT_WAIT: Duration = Duration::from_millis(250);
/// The same, when the caller must otherwise fail.
pub(super) const LAST_WAIT: Duration = Duration::from_secs(1);

/// Work that is lost keeps its own memory for good, and must not fail those who want other memory.
fn unless_lost(at: Use, done: Result<bool>) -> Result<bool> {
    done.or_else(|error| if at.is_lost() { Ok(false) } else { Err(error) })
}

/// Learns which of `uses` have run, asking each sequence only up to its first that has not.
pub(super) fn poll(uses: impl IntoIterator<Item = Use>) -> Result<()> {
    let mut behind = Uses::new();
    for at in uses {
        if !behind.iter().any(|known| known.is_on(at.sequence) && known.position <= at.position)
            && !unless_lost(at, at.is_done())?
        {
            behind.push(at);
        }
    }
    Ok(())
}

/// Asks, less and less often, until `ready` or the deadline. Returns whether it became ready.
pub(super) fn retry_until(deadline: Instant, mut ready: impl FnMut() -> Result<bool>) -> Result<bool> {
    let start = Instant::now();
    while !ready()? {
        let now = Instant::now();
        if now >= deadline {
            return Ok(false);
        }
        std::thread::sleep(((now - start) / 8).min(Duration::from_millis(1)));
    }
    Ok(true)
}

/// Blocks until `uses` have run, apart from those that are lost, or still held after `patience`.
/// Returns whether all have run.
pub(super) fn outlast(uses: impl IntoIterator<Item = Use>, patience: Duration) -> Result<bool> {
    let deadline = Instant::now() + patience;
    uses.into_iter().try_fold(true, |all, at| {
        retry_until(deadline, || Ok(at.is_queued() || at.is_lost()))?;
        Ok(at.is_queued() && unless_lost(at, at.wait().map(|()| true))? && all)
    })
}
