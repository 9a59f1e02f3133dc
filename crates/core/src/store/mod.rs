//! How the ranks of a job find each other, through PyTorch's TCP store.
//!
//! `wire` is the store's protocol, `client` and `host` are its two ends, and `meeting` is what ranks say
//! through it. Afterwards each rank keeps its connection as a `lifeline`, to hear of a rank that has gone.

mod address;
mod client;
mod host;
mod lifeline;
mod meeting;
mod table;
#[cfg(test)]
mod tests;
mod wire;

pub(crate) use address::Venue;
pub(crate) use lifeline::{Lifeline, Notice};
pub(crate) use meeting::{Seat, meet, name_ranks};
