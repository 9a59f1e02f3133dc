//! Waiting for what another thread or process does.

use std::thread;
use std::time::{Duration, Instant};

const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `holds` is true, and fails the test after a minute.
#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "the condition did not come to hold within {PATIENCE:?}");
        thread::sleep(Duration::from_millis(1));
    }
}
