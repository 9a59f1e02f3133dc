//! What lives as long as the process: tables of state, background threads, and knowing of a fork.

mod float_mode;
pub(crate) mod fork;
mod parallel;
mod poll;
pub(crate) mod sync;
mod table;
mod worker;

pub use float_mode::DefaultFloatMode;
pub use parallel::{parallel, parallel_for};
pub use poll::poll_until;
pub(crate) use poll::{pause_after, poll_before};
pub(crate) use table::{Lazy, Table};
pub use worker::Worker;
