//! What a cluster asks of the library: a card's state, its NUMA node, and what a scheduler has granted.
#![cfg(all(target_os = "linux", feature = "cuda", feature = "hip", feature = "hpu"))]

mod grants;

mod numa;
mod state;
mod sysfs;
