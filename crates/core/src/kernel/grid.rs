//! How many threads a launch has.

use crate::driver::LaunchLimits;
use crate::{Error, Result};

/// The blocks and threads of a launch.
///
/// ```
/// use anyaccel::Grid;
///
/// assert_eq!(Grid::linear(1000), Grid::new([4], [256]));
/// let tiles = Grid::new([64, 64], [16, 16]).with_shared_bytes(16 * 16 * size_of::<f32>());
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    pub(super) blocks: [u32; 3],
    pub(super) threads: [u32; 3],
    pub(super) shared_bytes: u32,
    pub(super) cooperative: bool,
}

impl Grid {
    /// `blocks` of `threads` each, along one, two or three axes: `Grid::new([64], [16, 16])`.
    #[inline]
    pub fn new<const B: usize, const T: usize>(blocks: [usize; B], threads: [usize; T]) -> Self {
        Self { blocks: axes(blocks), threads: axes(threads), shared_bytes: 0, cooperative: false }
    }

    /// Enough blocks of 256 threads for one thread per item, and at least one. The kernel must skip the excess.
    #[inline]
    pub fn linear(items: usize) -> Self {
        Self::new([items.div_ceil(256).max(1)], [256])
    }

    /// Gives each block `bytes` of dynamic shared memory.
    #[must_use]
    pub fn with_shared_bytes(self, bytes: usize) -> Self {
        Self { shared_bytes: saturate(bytes), ..self }
    }

    /// Has all blocks run at once, so that they can meet at `this_grid().sync()`.
    ///
    /// There can be [`Kernel::occupancy`](crate::Kernel::occupancy) blocks for each of the device's processors.
    #[must_use]
    pub fn cooperative(self) -> Self {
        Self { cooperative: true, ..self }
    }

    #[inline]
    pub(super) fn check(&self, limits: &LaunchLimits, kernel: &str) -> Result<()> {
        let within = |sizes: [u32; 3], most: [u32; 3]| {
            // Zero wraps around to a size that is too large.
            (0..3).fold(true, |all, axis| {
                all & (sizes[axis].wrapping_sub(1) < most[axis]) & (sizes[axis] < u32::MAX)
            })
        };
        let threads = self.threads.iter().fold(1, |product: u32, &size| product.saturating_mul(size));
        if within(self.blocks, limits.blocks)
            && within(self.threads, limits.threads)
            && threads <= limits.threads_per_block
            && self.longest_axis() <= limits.threads_per_axis
            && self.shared_bytes <= limits.shared_bytes
        {
            return Ok(());
        }
        Err(self.refuse(limits, kernel))
    }

    #[inline]
    fn longest_axis(&self) -> u64 {
        (0..3).fold(0, |most, axis| most.max(u64::from(self.blocks[axis]) * u64::from(self.threads[axis])))
    }

    #[cold]
    fn refuse(&self, limits: &LaunchLimits, kernel: &str) -> Error {
        let along_an_axis = match limits.threads_per_axis {
            u64::MAX => String::new(),
            most => format!(", and at most {most} threads along an axis of the grid"),
        };
        Error::invalid(format!(
            "kernel {kernel:?} cannot run {:?} blocks of {:?} threads with {} shared bytes; \
             it takes from 1 to {:?} blocks of 1 to {:?} threads, {} in all, with {} shared bytes{along_an_axis}",
            self.blocks,
            self.threads,
            self.shared_bytes,
            limits.blocks,
            limits.threads,
            limits.threads_per_block,
            limits.shared_bytes,
        ))
    }
}

/// A size that does not fit becomes one that every limit refuses.
#[inline]
fn saturate(size: usize) -> u32 {
    size.try_into().unwrap_or(u32::MAX)
}

#[inline]
fn axes<const N: usize>(sizes: [usize; N]) -> [u32; 3] {
    const { assert!(N >= 1 && N <= 3, "a grid has one, two or three axes") };
    std::array::from_fn(|axis| sizes.get(axis).map_or(1, |&size| saturate(size)))
}
