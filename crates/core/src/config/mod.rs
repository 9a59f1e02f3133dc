//! What a user chooses: the settings, and the names by which devices are chosen.

mod physical_id;
mod selector;
mod settings;
mod spelling;

pub use physical_id::PhysicalId;
pub use selector::{Kind, Selector};
pub(crate) use settings::NOWHERE;
pub use settings::Settings;
