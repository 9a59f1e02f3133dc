//! Sharing a kernel's Rust body among the CPU's cores.

use parking_lot::Mutex;

/// Elements that a thread takes at a time. Starting one costs about as much as converting this many.
const PIECE: usize = 1 << 17;

/// Calls `work` on pieces of `output`, each with the index at which it starts, from up to `threads` threads.
pub(crate) fn in_pieces<T: Send>(output: &mut [T], threads: usize, work: impl Fn(usize, &mut [T]) + Sync) {
    let threads = threads.min(output.len() / (2 * PIECE));
    if threads < 2 {
        return work(0, output);
    }
    let pieces = Mutex::new(output.chunks_mut(PIECE).enumerate());
    let take_pieces = || {
        loop {
            let Some((index, piece)) = pieces.lock().next() else { return };
            work(index * PIECE, piece);
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..threads {
            // If one does not start, the others do its share.
            let _ = std::thread::Builder::new().spawn_scoped(scope, take_pieces);
        }
        take_pieces();
    });
}
