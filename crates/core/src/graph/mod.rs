//! Capturing a step once and replaying it with one call.

mod replay;

pub use replay::Graph;
