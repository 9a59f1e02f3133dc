//! Taking turns in a driver whose calls on the null stream exclude all others.
//!
//! Whichever call comes second there sleeps, and waking it takes as long as ten launches. So the calls that tend to
//! meet, those on the null stream and those of a thread that is copying, wait for each other out here, spinning.
//! Nothing but speed depends on it.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

/// About what sleeping in the driver costs. A call that takes longer, as on a full queue, loses its turn.
const PATIENCE: Duration = Duration::from_micros(30);
/// After this many calls with none on the null stream, they no longer take turns.
const MEMORY: u32 = 64;

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Turns {
    given: AtomicU64,
    served: AtomicU64,
    /// How many more calls on other streams take a turn.
    wary: AtomicU32,
}

/// Dropping it lets the next call in.
pub(crate) struct Turn<'a>(&'a Turns, u64);

impl Turns {
    /// For any call on the null stream.
    #[inline]
    pub(crate) fn on_null_stream(&self) -> Turn<'_> {
        self.wary.store(MEMORY, Relaxed);
        self.take()
    }

    /// For a call that copying makes on another stream.
    #[inline]
    pub(crate) fn beside_null_stream(&self) -> Option<Turn<'_>> {
        self.wary.store(self.wary.load(Relaxed).checked_sub(1)?, Relaxed);
        Some(self.take())
    }

    #[inline]
    fn take(&self) -> Turn<'_> {
        let (ticket, mut start) = (self.given.fetch_add(1, Relaxed), None);
        while self.served.load(Relaxed) < ticket
            && start.get_or_insert_with(Instant::now).elapsed() < PATIENCE
        {
            std::hint::spin_loop();
        }
        Turn(self, ticket)
    }
}

impl Drop for Turn<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.served.fetch_max(self.1 + 1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_free(turns: &Turns) -> bool {
        turns.served.load(Relaxed) == turns.given.load(Relaxed)
    }

    #[test]
    fn a_call_that_blocks_holds_up_only_the_next() {
        let turns = Turns::default();
        let (blocked, start) = (turns.on_null_stream(), Instant::now());
        drop(turns.beside_null_stream());
        assert!(start.elapsed() >= PATIENCE && is_free(&turns));
        drop(blocked);
        assert!(is_free(&turns));
    }

    #[test]
    fn other_streams_take_turns_only_while_the_null_stream_is_in_use() {
        let turns = Turns::default();
        assert!(turns.beside_null_stream().is_none());
        drop(turns.on_null_stream());
        assert_eq!((0..2 * MEMORY).filter_map(|_| turns.beside_null_stream()).count(), MEMORY as usize);
    }
}
