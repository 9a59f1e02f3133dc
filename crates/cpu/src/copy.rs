//! Copies and fills of one range, shared among the cores.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut as pointer;

use anyaccel_core::driver::parallel_for;

/// A thread is worth calling for this many bytes.
const LEAST_SHARE: usize = 64 << 10;
/// A thread's share is one piece while it fits in the core's own cache, as a thread that took over a part of it would
/// have to fetch that. Of a larger share, the threads that finish first can take pieces.
const CACHED: usize = 1 << 20;
const MOST_PIECES_PER_THREAD: usize = 8;
/// A fill repeats a run of about this size, which stays in a core's first cache.
const RUN: usize = 16 << 10;

/// Whether so many bytes are for a single thread.
pub(crate) fn is_brief(bytes: usize) -> bool {
    bytes < 2 * LEAST_SHARE
}

/// Cuts `0..count` into ranges for up to `threads`. All of it takes as long as copying `cost` bytes.
pub(crate) fn share(count: usize, cost: usize, threads: usize, work: impl Fn(Range<usize>) + Sync) {
    if threads == 1 || is_brief(cost) {
        return work(0..count);
    }
    let threads = threads.min(cost / LEAST_SHARE);
    let pieces = count.min(threads * (cost / threads / CACHED).clamp(1, MOST_PIECES_PER_THREAD));
    let start = |piece: usize| count / pieces * piece + piece.min(count % pieces);
    parallel_for(threads, pieces, |piece| work(start(piece)..start(piece + 1)));
}

/// # Safety
/// Both ranges are allocated and apart. Nothing else writes either, or reads the destination.
pub(crate) unsafe fn copy(dst: u64, src: u64, bytes: usize, threads: usize) {
    const PAGE: usize = 4096;
    share(bytes.div_ceil(PAGE), bytes, threads, |pages| {
        let (start, end) = (pages.start * PAGE, bytes.min(pages.end * PAGE));
        let (to, from) = (pointer::<u8>(dst as usize + start), pointer(src as usize + start));
        // SAFETY: the piece is within both ranges, and is this thread's alone.
        unsafe { to.copy_from_nonoverlapping(from, end - start) }
    });
}

/// # Safety
/// `count` elements at `dst` are allocated, and nothing else uses them.
pub(crate) unsafe fn fill(dst: u64, element: &[u8], count: usize, threads: usize) {
    /// So many elements are whole cache lines, whatever their size.
    const GROUP: usize = 64;
    let size = element.len();
    share(count.div_ceil(GROUP), count * size, threads, |groups| {
        let (start, end) = (groups.start * GROUP, count.min(groups.end * GROUP));
        // SAFETY: the piece is within the range, which is initialized, and is this thread's alone.
        let piece = unsafe {
            std::slice::from_raw_parts_mut(pointer::<u8>(dst as usize + start * size), (end - start) * size)
        };
        repeat(piece, element);
    });
}

/// `bytes` is a whole number of elements, and at least one.
fn repeat(bytes: &mut [u8], element: &[u8]) {
    if element.iter().all(|&byte| byte == element[0]) {
        return bytes.fill(element[0]);
    }
    bytes[..element.len()].copy_from_slice(element);
    let (mut filled, mut run) = (element.len(), element.len());
    while filled < bytes.len() {
        bytes.copy_within(..run.min(bytes.len() - filled), filled);
        filled += run;
        if filled <= RUN {
            run = filled;
        }
    }
}
