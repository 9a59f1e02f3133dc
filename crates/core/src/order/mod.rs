//! Who must wait for whom: positions in sequences of work, and what each buffer remembers of them.
//!
//! A `sequence` counts a stream's operations. A buffer's `tracker` holds its `history` of uses, with the `crossing`
//! hint and the sources of `poison`, until a graph captures it and the history becomes `shared`. An operation
//! describes itself by an `access` to each buffer, and `exclusion` keeps operations on a shared history apart.
//! A `replay_log` spares a graph's replay the histories that nothing else has touched.

mod access;
mod boxed;
mod crossing;
mod deferred;
mod exclusion;
mod history;
mod poison;
mod progress;
mod replay_log;
mod sequence;
mod shared;
mod spare;
mod tracker;

pub(crate) use access::{Access, Dependencies, by_parts};
pub(crate) use boxed::BoxedTracker;
pub(crate) use deferred::Deferred;
pub(crate) use exclusion::{Loan, exclusively, when_queued};
pub(crate) use poison::Extent;
pub(crate) use replay_log::{Attachment, ReplayLog};
pub(crate) use sequence::{Fence, Sequence, Use, Uses, keep_latest};
pub(crate) use shared::Shared;
pub(crate) use spare::{destroy_event, destroy_refused_events};
pub(crate) use tracker::{Part, Tracker};
