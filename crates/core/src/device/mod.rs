//! Devices and their names.

mod assign;
mod selector;

#[allow(unused_imports)]
pub(crate) use assign::assigned_indices;
pub use selector::Selector;
