//! Streams: their pools, the thread's current ones, and the one path by which work is queued.

pub(crate) mod capture;
pub(crate) mod context;
mod handle;
mod lease;
pub(crate) mod pool;
mod priority;
mod promise;
mod range;
mod submit;

pub use context::{Context, Place};
pub use handle::Stream;
pub use priority::Priority;
pub(crate) use promise::Promises;
pub use range::NamedRange;
pub(crate) use submit::Work;
