//! A process's place in a job.

use std::fmt;

/// A process's place in a job or on its node, from 0. It is not a device's index.
///
/// ```
/// let rank = anyaccel_core::Rank::new(1);
/// assert!(rank == 1 && rank != 0);
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank(u32);

impl Rank {
    /// Wraps a number.
    pub const fn new(rank: u32) -> Self {
        Self(rank)
    }

    /// The number.
    pub const fn get(self) -> u32 {
        self.0
    }
}

impl From<u32> for Rank {
    fn from(rank: u32) -> Self {
        Self(rank)
    }
}

impl PartialEq<u32> for Rank {
    fn eq(&self, other: &u32) -> bool {
        self.0 == *other
    }
}

impl fmt::Display for Rank {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
