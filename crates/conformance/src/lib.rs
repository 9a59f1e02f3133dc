//! The suite that every anyaccel backend must pass.
//!
//! A backend runs it from its own tests in one line, and `anyaccel check` runs it with no cargo.
//!
//! ```no_run
//! # fn test(manager: &dyn anyaccel_core::DeviceManager) {
//! anyaccel_conformance::Suite::new(manager).run().assert_passed();
//! # }
//! ```
//!
//! # Design
//!
//! - **Nothing passes by luck.** A case about ordering holds a stream with a *gate*, queues 1 MiB or more
//!   behind it, and checks both that dependent work stays pending and what arrives.
//! - **Unsupported is not passed.** Only a missing ability makes a case unsupported, and the report says which.
//! - **A case cannot take the run down.** Each has a thread of its own and a deadline, and panics are caught.

#[macro_use]
mod verdict;

mod cases;
mod executor;
mod gate;
mod kernels;
mod product;
mod report;
mod rig;
mod suite;

pub use report::{Case, Outcome, Report};
pub use suite::Suite;
