//! Who must wait for whom: positions on timelines, and what each buffer remembers of them.

mod progress;
mod promise;
mod timeline;
mod tracker;

pub(crate) use promise::{Ledger, thread_token};
pub(crate) use timeline::{Mark, Timeline, Use, Uses, keep_latest};
pub(crate) use tracker::{Access, Shared, Tracker};
