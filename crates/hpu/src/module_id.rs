//! A card's place in its server.

use std::fmt;

/// The slot of a Gaudi in its server, as `hl-smi -Q module_id` and `HABANA_VISIBLE_MODULES` give it.
///
/// It is neither the device's index in this process nor the number in `/dev/accel/accel<n>`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModuleId(u32);

impl ModuleId {
    /// Wraps a number.
    pub const fn new(id: u32) -> Self {
        Self(id)
    }

    /// The number.
    pub const fn get(self) -> u32 {
        self.0
    }
}

impl fmt::Display for ModuleId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// `0,1,5`.
pub(crate) fn list(modules: impl IntoIterator<Item = ModuleId>) -> String {
    modules.into_iter().map(|module| module.to_string()).collect::<Vec<_>>().join(",")
}
