//! Runs tests on simulated vendor libraries, each scenario in a process of its own.
//!
//! ```no_run
//! use anyaccel_harness::Sim;
//!
//! Sim::cuda().devices(4).env("LOCAL_RANK", "3").run(|sim| {
//!     // ... use the library under test ...
//!     assert_eq!(sim.contexts(), [3]);
//! });
//! ```

mod child;
mod control;
mod files;
mod hccl;
mod sim;
mod wait;

pub use control::{Control, Gate, Live};
pub use files::has_compiler;
pub use hccl::HcclRank;
pub use sim::{Driver, Peer, Sim, Vendor};
pub use wait::eventually;
