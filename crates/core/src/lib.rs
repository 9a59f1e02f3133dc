//! The layer that every anyaccel backend shares.
#![allow(dead_code)]

mod device;
pub mod driver;
mod error;
mod launcher;
mod settings;
#[allow(unused_imports)]
mod store;

pub use device::Selector;
pub use error::{Error, Result};
pub use launcher::{Launcher, Rank};
pub use settings::Settings;
