//! The other side of each row.

pub mod c10;
pub mod raw;
pub mod safe;
pub mod trainer;
