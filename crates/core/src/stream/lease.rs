//! Counting the handles of a stream that is recycled.

use crate::process::sync::{AtomicU64, Ordering};

/// The number of the current lease, above the count of its handles. One word holds both, so that
/// joining by number can never revive a lease that has ended or land in a later one.
#[derive(Default)]
pub(crate) struct Lease(AtomicU64);

const HANDLES: u64 = u32::MAX as u64;
/// Only handles that were forgotten can be this many. The lease then never ends.
const TOO_MANY: u64 = 1 << 31;
/// Where the count is then held, as far from either end as it can be.
const SATURATED: u64 = 3 << 30;

impl Lease {
    /// Starts the next lease with one handle. The caller has the only access to an unleased stream.
    #[inline]
    pub(crate) fn begin(&self) {
        let number = u64::from(self.number().wrapping_add(1));
        self.0.store(number << 32 | 1, Ordering::Release);
    }

    #[inline]
    pub(crate) fn number(&self) -> u32 {
        (self.0.load(Ordering::Relaxed) >> 32) as u32
    }

    /// Adds handles to one that the caller holds.
    #[inline]
    pub(crate) fn add(&self, handles: u32) {
        self.saturate(self.0.fetch_add(handles.into(), Ordering::Relaxed));
    }

    /// Takes back handles that were added and never used. The caller still holds another.
    #[cold]
    pub(crate) fn withdraw(&self, handles: u32) {
        self.saturate(self.0.fetch_sub(handles.into(), Ordering::Relaxed));
    }

    /// Adds a handle if lease `number` is still running.
    pub(crate) fn join(&self, number: u32) -> bool {
        let running = |word: u64| (word >> 32 == u64::from(number) && word & HANDLES > 0).then(|| word + 1);
        self.0
            .fetch_update(Ordering::Acquire, Ordering::Relaxed, running)
            .map(|word| self.saturate(word))
            .is_ok()
    }

    /// Drops a handle, and says whether that ended the lease.
    #[inline]
    pub(crate) fn remove(&self) -> bool {
        let word = self.0.fetch_sub(1, Ordering::AcqRel);
        self.saturate(word);
        word & HANDLES == 1
    }

    /// Given what the word just was, keeps the count from running into the number, or back down to zero.
    #[inline]
    fn saturate(&self, word: u64) {
        if word & TOO_MANY != 0 {
            self.hold_count(word);
        }
    }

    #[cold]
    fn hold_count(&self, word: u64) {
        self.0.store(word & !HANDLES | SATURATED, Ordering::Relaxed);
    }
}
