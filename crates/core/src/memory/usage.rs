//! A device's live bytes and their peak, with no counter that streams share.
//!
//! Each stream's cache has an allowance, and the allowances add up to no more than the peak. So an allocation
//! within its stream's allowance cannot set a new peak. One beyond it first takes back what the others do not use.

use parking_lot::Mutex;

use super::cache::{Cache, Caches};

#[derive(Default)]
pub(super) struct Usage {
    totals: Mutex<Totals>,
    /// The caches that may use less than their allowance.
    pub(super) underused: Caches,
}

#[derive(Default)]
struct Totals {
    allowed: u64,
    peak: u64,
}

impl Usage {
    /// Raises the allowance of `cache` to its live bytes.
    #[cold]
    pub(super) fn raise(&self, cache: &Cache) {
        let mut totals = self.totals.lock();
        totals.allowed += cache.raise_allowance();
        if totals.allowed > totals.peak {
            totals.peak = self.tighten(&mut totals).max(totals.peak);
        }
    }

    /// Lowers every allowance to what is used, and gives the live bytes.
    fn tighten(&self, totals: &mut Totals) -> u64 {
        let underused = std::mem::take(&mut *self.underused.lock());
        totals.allowed -= underused.into_iter().map(Cache::lower_allowance).sum::<u64>();
        totals.allowed
    }

    pub(super) fn live(&self) -> u64 {
        self.tighten(&mut self.totals.lock())
    }

    pub(super) fn peak(&self) -> u64 {
        self.totals.lock().peak
    }

    pub(super) fn reset_peak(&self) {
        let mut totals = self.totals.lock();
        totals.peak = self.tighten(&mut totals);
    }
}
