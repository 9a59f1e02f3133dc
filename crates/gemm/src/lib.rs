//! Matrix products on the host's processor. It is an implementation detail of anyaccel's CPU backend, and may change
//! in any release. It is a crate of its own so that a debug build can optimize it alone.
//!
//! - `vector` has the few instructions that are needed of each processor. All else is written once above them.
//! - `split` cuts a product into parts, which threads compute without waiting for each other.
//! - `blocked` computes a part from blocks that `pack` lays out for a `kernel`, where that pays. 16-bit elements are
//!   converted there, a block at a time, unless `bfloat` can multiply them as they are.
//! - `thin` computes a part with few rows, and reads the large factor once, where it lies.
//! - `output` scales the sums, adds the bias and rounds, where a kernel cannot do that in its registers.
//!
//! # Safety
//! Every unsafe function here has the contract of [`Plan::run`] for the part that it is given, and needs a processor
//! that has the instructions of its vector type. Only `Plan::new` chooses that type.

#[cfg(target_arch = "x86_64")]
mod bfloat;
mod blocked;
mod element;
mod kernel;
mod output;
mod pack;
mod plan;
mod product;
mod scratch;
mod split;
#[cfg(test)]
mod tests;
mod thin;
mod vector;

pub use plan::{ParallelFor, Plan};
pub use product::{Float, Matrix, Product};
