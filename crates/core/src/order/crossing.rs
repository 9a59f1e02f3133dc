//! When an event should follow an operation, before anybody has asked for one.
//!
//! An event that is recorded only when another stream needs it also covers all that was queued since, which
//! ends overlap. A buffer that has lately crossed streams is likely to do so again, so its uses get events at once.

use std::sync::atomic::{AtomicU64, Ordering};

use super::sequence::Sequence;

/// How many uses after a crossing are each followed by an event.
const EAGER_EVENTS: u32 = 32;

/// A buffer's [`Hint`]. It is only a hint, so threads that race may lose an update.
#[derive(Default)]
pub(super) struct Crossing(AtomicU64);

#[derive(Clone, Copy, PartialEq)]
struct Hint {
    /// The id of the last sequence to use the buffer, plus one. 0 before the first use.
    user: u32,
    eager_events: u32,
}

impl Hint {
    #[inline]
    fn settled_on(sequence: &Sequence) -> Self {
        Self { user: sequence.id + 1, eager_events: 0 }
    }

    #[inline]
    fn pack(self) -> u64 {
        u64::from(self.eager_events) << 32 | u64::from(self.user)
    }

    #[inline]
    fn unpack(bits: u64) -> Self {
        Self { user: bits as u32, eager_events: (bits >> 32) as u32 }
    }
}

impl Crossing {
    /// Whether `sequence` was the last user, and no more events are due.
    #[inline]
    pub(super) fn is_settled_on(&self, sequence: &Sequence) -> bool {
        self.0.load(Ordering::Relaxed) == Hint::settled_on(sequence).pack()
    }

    /// Notes a use on `sequence`, and says whether an event should follow it.
    #[inline]
    pub(super) fn note_use(&self, sequence: &Sequence) -> bool {
        let (old, settled) = (Hint::unpack(self.0.load(Ordering::Relaxed)), Hint::settled_on(sequence));
        if old == settled {
            return false;
        }
        let eager_events = match old.user {
            0 => 0,
            user if user == settled.user => old.eager_events - 1,
            _ => EAGER_EVENTS,
        };
        self.0.store(Hint { eager_events, ..settled }.pack(), Ordering::Relaxed);
        eager_events > 0
    }
}
