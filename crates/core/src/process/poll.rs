//! Waiting for something that can only be asked about.

use std::time::{Duration, Instant};

/// For how long the thread only yields, so that a short wait ends promptly.
const EAGER: Duration = Duration::from_millis(1);
const PAUSE: Duration = Duration::from_micros(100);

/// Calls `is_done` until it gives `true` or fails.
pub fn poll_until<E>(mut is_done: impl FnMut() -> Result<bool, E>) -> Result<(), E> {
    let mut start = None;
    while !is_done()? {
        if start.get_or_insert_with(Instant::now).elapsed() < EAGER {
            std::thread::yield_now();
        } else {
            std::thread::sleep(PAUSE);
        }
    }
    Ok(())
}
