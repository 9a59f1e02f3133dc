//! Collectives, over whichever engine a backend supplies.
//!
//! A `group` turns buffers into calls. The `world` orders them at once on their `local` rank, and launches them when the
//! `schedule` finds all their counterparts in this process. Its `watchdog` enforces deadlines, and `abort` ends it
//! together with the communicators that depend on it.

mod abort;
mod checked;
mod communicator;
mod element;
mod group;
mod joining;
mod local;
mod schedule;
mod signature;
mod solo;
mod watchdog;
mod world;

pub use communicator::Communicator;
pub use element::Number;
pub use group::CollectiveGroup;
pub use joining::{CommunicatorId, CommunicatorOptions};
