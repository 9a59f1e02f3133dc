//! How often to poll. A training loop's waits repeat, so one is polled closely only near the lengths of recent ones.

use std::time::Duration;

use crate::process::pause_after;

/// No end is seen later than this, or than an eighth of its wait.
const LONGEST_PAUSE: Duration = Duration::from_millis(1);

/// The lengths of the last waits, the latest first.
#[derive(Default)]
pub(super) struct Pace([Duration; 8]);

impl Pace {
    pub(super) fn note(&mut self, length: Duration) {
        // Shorter ones are polled closely anyway, and would push the others out.
        if length > LONGEST_PAUSE {
            self.0.rotate_right(1);
            self.0[0] = length;
        }
    }

    pub(super) fn pause(&self, waited: Duration) -> Duration {
        let expected = self.0.into_iter().filter(|&length| waited < length * 9 / 8).min().unwrap_or_default();
        let unlikely_for = (expected * 15 / 16).saturating_sub(waited);
        (unlikely_for / 2).min(waited / 8).min(LONGEST_PAUSE).max(pause_after(waited))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often a wait of `millis` is polled, and how late its end is seen.
    fn wait(pace: &mut Pace, millis: u64) -> (usize, Duration) {
        let (length, mut waited, mut polls) = (Duration::from_millis(millis), Duration::ZERO, 0);
        while waited < length {
            (waited, polls) = (waited + pace.pause(waited), polls + 1);
        }
        pace.note(waited);
        (polls, waited - length)
    }

    #[test]
    fn waits_that_repeat_are_polled_half_as_often_and_seen_as_soon() {
        let (mut pace, soon) = (Pace::default(), Duration::from_micros(130));
        let first = wait(&mut pace, 20).0;
        assert!(wait(&mut pace, 20).0 < first / 2);
        assert!(wait(&mut pace, 5).1 <= Duration::from_millis(5) / 8);
        for millis in [20, 5, 20, 5, 30] {
            assert!(wait(&mut pace, millis).1 <= soon, "{millis} ms");
        }
    }
}
