//! Running loops on the host at the speed of its memory.

use anyaccel_core::driver::parallel;
use parking_lot::Mutex;

/// Elements that a thread takes at a time.
const PIECE: usize = 1 << 16;

/// Calls `work` on pieces of `output`, each with the index at which it starts, from up to `threads` threads.
pub(crate) fn in_pieces<T: Send>(output: &mut [T], threads: usize, work: impl Fn(usize, &mut [T]) + Sync) {
    let threads = threads.min(output.len() / PIECE);
    if threads < 2 {
        return work(0, output);
    }
    let pieces = Mutex::new(output.chunks_mut(PIECE).enumerate());
    parallel(threads, |_| {
        loop {
            let Some((index, piece)) = pieces.lock().next() else { return };
            work(index * PIECE, piece);
        }
    });
}

/// Sets each element of `target` to `function` of that of `source`, with AVX2 where there is that.
pub(crate) fn map<S: Copy, T>(source: &[S], target: &mut [T], function: impl Fn(S) -> T) {
    #[inline(always)]
    fn plain<S: Copy, T>(source: &[S], target: &mut [T], function: impl Fn(S) -> T) {
        for (source, target) in source.iter().zip(target) {
            *target = function(*source);
        }
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide<S: Copy, T>(source: &[S], target: &mut [T], function: impl Fn(S) -> T) {
            plain(source, target, function);
        }
        // SAFETY: the processor has the feature.
        return unsafe { wide(source, target, function) };
    }
    plain(source, target, function);
}
