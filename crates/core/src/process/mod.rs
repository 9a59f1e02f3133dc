//! What lives as long as the process: tables of state, background threads, and knowing of a fork.

pub(crate) mod fork;
pub(crate) mod sync;
mod table;
mod worker;

pub(crate) use table::{Lazy, Table};
pub use worker::Worker;
