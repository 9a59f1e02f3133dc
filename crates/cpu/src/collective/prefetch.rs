//! Asking for cache lines early. Those of a chunk come from another core, each with a long delay of its own.

/// How much of a chunk's start is asked for. The processor's own prefetching takes over from there.
const START: usize = 4096;
const LINE: usize = 64;

/// For `len` bytes at `start` that are about to be read, or with `WRITE` written.
#[inline]
pub(super) fn prefetch<const WRITE: bool>(start: *const u8, len: usize) {
    for line in (0..len.min(START)).step_by(LINE).map(|offset| start.wrapping_add(offset)) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch changes no memory and never faults.
        unsafe {
            if WRITE {
                std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
            } else {
                std::arch::asm!("prefetcht0 [{}]", in(reg) line, options(nostack, preserves_flags, readonly));
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = line;
    }
}
