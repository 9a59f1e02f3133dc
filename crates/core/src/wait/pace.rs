//! How often to poll. A training loop's waits repeat, so one is polled closely only near the lengths of recent ones.

use std::time::Duration;

use crate::process::pause_after;

/// No end is seen later than this, or than an eighth of its wait: a half, if no recent wait was short.
const LONGEST_PAUSE: Duration = Duration::from_millis(1);
const RECENT: usize = 8;

#[derive(Default)]
pub(super) struct Pace {
    /// The lengths of the last long waits, the latest first.
    lengths: [Duration; RECENT],
    long_in_a_row: usize,
}

impl Pace {
    pub(super) fn note(&mut self, length: Duration) {
        // Shorter ones are polled closely anyway, and would push the others out.
        if length > LONGEST_PAUSE {
            self.lengths.rotate_right(1);
            self.lengths[0] = length;
            self.long_in_a_row = RECENT.min(self.long_in_a_row + 1);
        } else {
            self.long_in_a_row = 0;
        }
    }

    pub(super) fn pause(&self, waited: Duration) -> Duration {
        let expected =
            self.lengths.into_iter().filter(|&length| waited < length * 9 / 8).min().unwrap_or_default();
        let unlikely_for = (expected * 15 / 16).saturating_sub(waited);
        let share = if self.long_in_a_row == RECENT { waited / 2 } else { waited / 8 };
        (unlikely_for / 2).min(share).min(LONGEST_PAUSE).max(pause_after(waited))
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

    #[test]
    fn long_waits_start_slowly_until_a_short_one_comes() {
        let mut pace = Pace::default();
        let polls: Vec<_> = (0..=RECENT).map(|_| wait(&mut pace, 20).0).collect();
        assert!(polls[RECENT] < polls[1] * 2 / 3, "{polls:?}");
        assert!(wait(&mut pace, 20).1 <= Duration::from_micros(130));
        assert!(wait(&mut pace, 5).1 <= LONGEST_PAUSE);

        let short = Duration::from_micros(400);
        assert_eq!(pace.pause(short), short / 2);
        pace.note(short);
        assert_eq!(pace.pause(short), short / 8);
    }
}
