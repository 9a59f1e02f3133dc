//! Copying many tensors into a bucket with one launch. A copy for each costs the host several microseconds.

use std::ops::Range;

use anyaccel::{Buffer, Device, Grid, Kernel, Program, Result, Stream};

/// The bytes that one block copies.
const PIECE: usize = 64 << 10;
const THREADS: usize = 256;

/// A tensor's memory, and its place in a bucket.
pub(super) struct Part {
    pub(super) address: u64,
    pub(super) rows: Rows,
    pub(super) range: Range<usize>,
}

/// So many runs of so many bytes, each `pitch` bytes after the last. cubecl pads the rows of most matrices.
#[derive(Clone, Copy)]
pub(super) struct Rows {
    pub(super) count: usize,
    pub(super) bytes: usize,
    pub(super) pitch: usize,
}

/// The kernel, unless the vendor's compiler is missing, which cubecl can do without.
pub(super) struct Gather(Option<Kernel>);

impl Gather {
    pub(super) fn new(device: Device) -> Self {
        let kernel = Kernel::from_source(&Program::source(include_str!("gather.cu")), "gather", device);
        Self(
            kernel.inspect_err(|error| tracing::warn!("gradients are packed by one copy each: {error}")).ok(),
        )
    }

    /// Whether a part may have padded rows.
    pub(super) fn takes_rows(&self) -> bool {
        self.0.is_some()
    }

    /// Queues filling each part's range of `bucket`.
    ///
    /// # Safety
    /// The ranges are apart and within the bucket. Each part's rows fill its range, are on the stream's device, and stay
    /// allocated and unchanged until the work has run. A part has several only if this [takes rows](Self::takes_rows).
    pub(super) unsafe fn queue(
        &self,
        parts: &[Part],
        bucket: &mut Buffer<u8>,
        stream: &Stream,
    ) -> Result<()> {
        let Some(kernel) = self.0.as_ref().filter(|_| !parts.is_empty()) else {
            return parts.iter().try_for_each(|Part { address, range, .. }| {
                // SAFETY: the caller vouches for the memory, which is one row.
                let source = unsafe { Buffer::<u8>::adopt(*address, range.len(), (), stream) }?;
                bucket.slice_mut(range.clone())?.copy_from(&source, stream)
            });
        };
        let mut pieces = Vec::new();
        parts.iter().for_each(|part| part.cut(&mut pieces));
        let grid = Grid::new([pieces.len()], [THREADS]);
        let pieces = Buffer::from_slice(pieces.as_flattened(), stream)?;
        // SAFETY: the kernel takes these arguments, and has a block for each piece, which the caller vouches for.
        unsafe { kernel.launch(grid, (&pieces, bucket), stream) }
    }
}

impl Part {
    /// Adds the kernel's pieces: each some short rows, or a run of a long one.
    fn cut(&self, pieces: &mut Vec<[u64; 5]>) {
        let Rows { count, bytes, pitch } = self.rows;
        let together = (PIECE / bytes).max(1);
        for row in (0..count).step_by(together) {
            for start in (0..bytes).step_by(PIECE) {
                let (from, to) = (self.address as usize + row * pitch, self.range.start + row * bytes);
                let piece =
                    [from + start, to + start, together.min(count - row), PIECE.min(bytes - start), pitch];
                pieces.push(piece.map(|number| number as u64));
            }
        }
    }
}
