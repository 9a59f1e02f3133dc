//! Compiles GPU source with the machine's C++ compiler, and runs it on all cores. It is an implementation detail
//! of anyaccel's CPU backend, and may change in any release.
//!
//! - `compiler` preprocesses the source with the headers in `include`, has `translate` rewrite the little that
//!   macros cannot, and builds a shared object. A large program becomes several, by `parts`.
//! - `split` first turns each kernel that it can into loops over a block's threads, which need no pause.
//! - `module` reads that object's kernels without loading it, and loads it for the first launch.
//! - `grid` shares a launch's blocks among the cores. A block stays on one core, so its shared memory is
//!   thread-local storage.
//! - `block` runs any other kernel's threads in a plain loop. One that pauses, as at a barrier, keeps its `fiber`, and a
//!   new one takes over the loop. So a kernel without barriers costs one fiber for many blocks.

mod abi;
mod block;
mod compiler;
mod dynamic_shared;
mod faults;
#[cfg_attr(not(all(unix, any(target_arch = "x86_64", target_arch = "aarch64"))), path = "no_fiber.rs")]
mod fiber;
mod grid;
mod module;
mod parts;
mod sanitize;
mod split;
mod static_shared;
mod translate;

pub use compiler::{HEADERS, HostCompiler, headers_on_disk, scratch, write_headers};
pub use grid::Shape;
pub use module::{Call, Kernel, Parameter};

/// The most dynamic shared memory that a block can have, as on an H100.
pub const SHARED_BYTES: u32 = 227 << 10;
