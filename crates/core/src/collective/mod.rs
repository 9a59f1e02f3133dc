//! Collectives, over whichever engine a backend supplies.
//!
//! A `group` turns buffers into calls. The `world` orders them at once, and launches them when the `schedule`
//! finds all their counterparts in this process. Its `watchdog` enforces deadlines and ends it.

mod agreement;
mod communicator;
mod element;
mod group;
mod joining;
mod schedule;
mod solo;
mod watchdog;
mod world;

pub use communicator::Communicator;
pub use element::Number;
pub use group::CollectiveGroup;
pub use joining::{CommunicatorId, CommunicatorOptions};
