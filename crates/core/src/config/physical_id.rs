//! Devices as their machine knows them.

use std::fmt;

/// A device's id on its machine, as schedulers and visibility variables write it: a number or a UUID.
///
/// It is not the device's index in this process.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct PhysicalId(String);

impl PhysicalId {
    /// Wraps an id. Space around it is dropped.
    pub fn new(id: impl ToString) -> Self {
        Self(id.to_string().trim().to_owned())
    }

    /// The id as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for PhysicalId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}
