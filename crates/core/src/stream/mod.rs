//! Streams: their pools, the thread's current ones, and the one path by which work is queued.

pub(crate) mod capture;
pub(crate) mod context;
mod deferred;
mod footprint;
mod handle;
mod lease;
pub(crate) mod pool;
mod priority;
mod range;
mod submit;
mod work;

pub use context::{Context, Place};
pub(crate) use deferred::DeferredQueue;
pub(crate) use footprint::{Captured, Node, Survivor};
pub use handle::Stream;
pub use priority::Priority;
pub use range::NamedRange;
pub(crate) use work::Work;
