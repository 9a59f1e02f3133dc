//! Waiting for something that can only be asked about.

use std::time::{Duration, Instant};

/// For how long the thread only yields, so that a short wait ends promptly.
const EAGER: Duration = Duration::from_millis(1);
/// Asking this often takes 4 to 6% of a core, and notices sooner than a driver's interrupt does.
const PAUSE: Duration = Duration::from_micros(130);

/// How long to sleep before asking again. It adds an eighth to a very short wait, and a 256th to a long one.
pub(crate) fn pause_after(waited: Duration) -> Duration {
    (waited / 8).clamp(Duration::from_micros(20), PAUSE).max(waited / 256).min(Duration::from_millis(1))
}

/// Calls `is_done` until it gives `true` or fails.
pub fn poll_until<E>(mut is_done: impl FnMut() -> Result<bool, E>) -> Result<(), E> {
    let mut first_refusal = None;
    while !is_done()? {
        let waited = first_refusal.get_or_insert_with(Instant::now).elapsed();
        if waited < EAGER {
            std::thread::yield_now();
        } else {
            std::thread::sleep(pause_after(waited));
        }
    }
    Ok(())
}

/// Like [`poll_until`], but it sleeps from the start, and gives `false` at the deadline.
pub(crate) fn poll_before<E>(
    deadline: Instant,
    mut is_done: impl FnMut() -> Result<bool, E>,
) -> Result<bool, E> {
    let start = Instant::now();
    while !is_done()? {
        let Some(left) = deadline.checked_duration_since(Instant::now()) else { return Ok(false) };
        std::thread::sleep(pause_after(start.elapsed()).min(left));
    }
    Ok(true)
}
