//! Devices and their names.

mod selector;

pub use selector::Selector;
