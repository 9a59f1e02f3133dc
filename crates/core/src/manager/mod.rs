//! The [`DeviceManager`] trait, and choosing among the backends that implement it.

mod choice;
mod forward;
mod interface;
mod preflight;
mod registry;

pub use choice::DeviceChoice;
pub use interface::DeviceManager;
pub use preflight::load_collectives;
pub use registry::{Registration, Requirements, choose, find, grant_of};
