//! The layer that every anyaccel backend shares.
#![allow(dead_code)]

mod device;
pub mod driver;
mod error;
mod settings;

pub use device::Selector;
pub use error::{Error, Result};
pub use settings::Settings;
