//! This process's place in a job: what its launcher says, which devices are its own, and finding the other ranks.

pub(crate) mod assign;
pub(crate) mod grant;
mod launcher;
#[cfg(feature = "collectives")]
pub(crate) mod rendezvous;

pub(crate) use launcher::Variables;
pub use launcher::{Launcher, Rank};
