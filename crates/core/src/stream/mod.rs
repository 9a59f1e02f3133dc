//! Streams: their pools, the thread's current ones, and the one path by which work is queued.

mod branches;
pub(crate) mod capture;
pub(crate) mod context;
mod deferred;
mod executable;
mod footprint;
mod handle;
mod launch_log;
mod lease;
pub(crate) mod pool;
mod priority;
mod queue;
mod range;
mod submit;
mod work;

pub(crate) use capture::Recording;
pub use context::{Context, Place};
pub(crate) use deferred::DeferredQueue;
pub(crate) use executable::Executable;
pub(crate) use footprint::Footprint;
pub use handle::Stream;
pub(crate) use launch_log::{KernelName, LaunchLog, Launched, LogEntry};
pub use priority::Priority;
pub use range::NamedRange;
pub(crate) use work::Work;
