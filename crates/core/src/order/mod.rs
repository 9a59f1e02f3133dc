//! Who must wait for whom: positions on sequences, and what each buffer remembers of them.

mod progress;
mod promise;
mod sequence;
mod tracker;

pub(crate) use promise::{Ledger, thread_token};
pub(crate) use sequence::{Fence, Sequence, Use, Uses, keep_latest};
pub(crate) use tracker::{Access, Shared, Tracker};
