//! What a library needs to size its kernels' work.

/// The facts about a device that kernels depend on. A driver starts from `default()` and sets fields.
#[derive(Debug, Clone, Default, PartialEq)]
#[non_exhaustive]
pub struct DeviceProperties {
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
}
