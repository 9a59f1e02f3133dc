//! The other side of each row.

pub mod c10;
pub mod plain;
pub mod python;
pub mod raw;
pub mod safe;
pub mod trainer;
