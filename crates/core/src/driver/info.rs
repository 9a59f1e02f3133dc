//! What a driver says about itself and its devices. Start from `default()` and set fields.

use std::ops::RangeInclusive;

use crate::config::Kind;
use crate::config::PhysicalId;

/// What a backend can do with all of its libraries, which is known without loading any, or what
/// [one device](crate::Device::capabilities) can do with those at hand.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Capabilities {
    /// The sort of its devices.
    pub kind: Kind,
    /// Whether a device has more than one queue.
    pub streams: bool,
    /// Whether it launches kernels.
    pub kernels: bool,
    /// Whether it captures and replays graphs.
    pub graphs: bool,
    /// Whether it multiplies matrices. The CPU needs the feature `blas` for it.
    pub matmul: bool,
    /// Whether kernels and products can compute in `f64`, which many of Intel's GPUs cannot.
    pub f64: bool,
    /// How many devices one process may use, if that is limited.
    pub devices_per_process: Option<u32>,
    /// The operations, reductions and types of its communicators.
    pub collectives: super::CollectiveSupport,
}

/// Whether a backend can be used here, and if not, why.
///
/// ```
/// use anyaccel::DeviceManager;
///
/// for manager in anyaccel::managers() {
///     println!("{manager}: {}", manager.availability().reason().unwrap_or("available"));
/// }
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Availability {
    /// It has at least one device.
    Available,
    /// The machine has no such card, or all were hidden on purpose.
    Absent(String),
    /// A card is present but cannot be used.
    Unusable(String),
}

impl Availability {
    /// Why the backend cannot be used, or `None` if it can.
    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Available => None,
            Self::Absent(reason) | Self::Unusable(reason) => Some(reason),
        }
    }
}

/// What listing tells about a device, without opening it.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product's name.
    pub name: String,
    /// Its memory in bytes.
    pub total_memory: u64,
    /// Such as `sm_90`, `gfx942` or `x86_64`.
    pub architecture: Option<String>,
    /// As the vendor's tools print it.
    pub uuid: Option<String>,
    /// As `0000:3b:00.0`.
    pub pci_address: Option<String>,
    /// The entry of the visibility list that shows it. `None` when no list is set: the id is then the index.
    pub physical_id: Option<PhysicalId>,
    /// Whether it is the host's processor under a backend for accelerators, as an OpenCL runtime for the CPU is. Only
    /// the backend's own name selects such a device. It is listed after the others, and ranks get it only if there are none.
    pub is_host: bool,
}

/// What is known once a device is open. The fields up to `cooperative_launch` are for backends with kernels.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceTraits {
    /// Its multiprocessors, compute units or cores.
    pub processors: usize,
    /// The threads in a warp: 32 or 64.
    pub warp_size: usize,
    /// The most shared memory that a block can have.
    pub shared_bytes: usize,
    /// Its last cache before memory, or 0 if that is not known.
    pub cache_bytes: usize,
    /// Whether its hardware computes in bf16. Kernels can store and convert bf16 on every device.
    pub bf16: bool,
    /// Whether its hardware multiplies matrices in tf32.
    pub tf32: bool,
    /// Whether its hardware multiplies matrices in an 8-bit float.
    pub fp8: bool,
    /// Whether it takes a [cooperative](crate::Grid::cooperative) grid.
    pub cooperative_launch: bool,
    /// From the most urgent priority to the least. It contains 0.
    pub priorities: RangeInclusive<i32>,
    /// Streams in the shared pool, for each priority.
    pub pool_size: usize,
    /// The largest copy for which the driver is given ordinary host memory. Larger ones are staged
    /// through pinned memory, as are downloads and a prefetcher's uploads above a quarter of it; 0 stages all.
    /// Unless it is `usize::MAX`, small downloads also go to pinned memory where they can.
    pub direct_copy_limit: usize,
    /// Another handle that means the default stream. Adopting it gives that stream.
    pub default_stream_alias: Option<super::RawStream>,
    /// Whether the driver can copy ordinary host memory, 2 MiB at a time, when none can be pinned.
    pub copies_unpinned: bool,
    /// Whether its kernels can reach pinned memory that another device of the backend has allocated.
    pub shares_pinned: bool,
    /// The vendor's variable that makes each launch wait if it is `1`. Core then waits too, so a fault names one kernel.
    pub blocking_variable: Option<&'static str>,
    /// Whether a tool such as compute-sanitizer checks this process's accesses against the driver's allocations.
    pub is_under_memory_checker: bool,
}

impl Default for DeviceTraits {
    fn default() -> Self {
        Self {
            processors: 0,
            warp_size: 0,
            shared_bytes: 0,
            cache_bytes: 0,
            bf16: false,
            tf32: false,
            fp8: false,
            cooperative_launch: false,
            priorities: 0..=0,
            pool_size: 4,
            direct_copy_limit: 0,
            default_stream_alias: None,
            copies_unpinned: false,
            shares_pinned: true,
            blocking_variable: None,
            is_under_memory_checker: false,
        }
    }
}

/// A device's memory as its driver sees it, in bytes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryInfo {
    /// Not allocated by any process.
    pub free: u64,
    /// All of it.
    pub total: u64,
}

/// The search for one vendor library.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LibraryReport {
    /// The `NAME` in `ANYACCEL_<NAME>_LIBRARY`.
    pub name: String,
    /// Each file that was tried and refused, with the cause.
    pub refused: Vec<(String, String)>,
    /// The file that was loaded.
    pub loaded: Option<String>,
    /// Its version.
    pub version: Option<String>,
}

/// One visibility variable that is set.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MaskReport {
    /// Its name.
    pub variable: String,
    /// Its value.
    pub value: String,
    /// What it shows and hides, in a sentence.
    pub effect: String,
    /// Ways in which the value does not mean what it seems to.
    pub warnings: Vec<String>,
}

/// What `anyaccel doctor` shows for a backend.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Diagnosis {
    /// The libraries that were looked for.
    pub libraries: Vec<LibraryReport>,
    /// The vendor's cards that the operating system sees, by PCI address.
    pub cards: Vec<String>,
    /// The visibility variables in force.
    pub masks: Vec<MaskReport>,
    /// How many streams can run at once, and the variable that changes it.
    pub stream_overlap: Option<(u32, String)>,
    /// Further findings and advice, a sentence each.
    pub notes: Vec<String>,
    /// Those of the notes that would keep a job from running well. They fail `anyaccel doctor --strict`.
    pub warnings: Vec<String>,
}
