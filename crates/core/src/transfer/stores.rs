//! Copying between ordinary memory and a slot, faster than `memcpy` does when neither is in the core's cache.
//!
//! A device is slow to read or write a line that is still in a core's own cache, and that decides how the threads store:
//!
//! | Copy | Stores | Why |
//! |---|---|---|
//! | An upload by 12 threads or more, with `CLDEMOTE` | Cached, then demoted to the shared cache | The link reads that faster than memory. Demoting halves a core's speed, so it takes many |
//! | Other uploads | Past the caches | |
//! | A download of 16 MiB or more by up to 8 threads | Past the caches | It spares reading the destination |
//! | Other downloads | Cached | What is written pushes the slots out of the cores' caches, which together could hold the whole ring |

/// Where a copy leaves what it writes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Stores {
    Cached,
    /// In the shared cache, if the processor [`can_demote`]. It halves the speed of a core.
    Demoted,
    /// In memory: non-temporal stores, which spare reading the destination first.
    Streaming,
}

impl Stores {
    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`].
    pub(super) unsafe fn copy(self, dst: *mut u8, src: *const u8, len: usize) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has AVX2, and the caller vouches for the ranges.
            return unsafe { x86::copy(dst, src, len, self) };
        }
        // SAFETY: passed on to the caller.
        unsafe { dst.copy_from_nonoverlapping(src, len) }
    }
}

/// Whether the processor has `CLDEMOTE`, as Xeons do since Sapphire Rapids.
pub(super) fn can_demote() -> bool {
    cfg_if::cfg_if! {
        if #[cfg(all(target_arch = "x86_64", not(miri)))] {
            // In a virtual machine, asking takes microseconds.
            static CAN: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
                #[allow(unused_unsafe, reason = "the oldest supported Rust needs it")]
                // SAFETY: every x86-64 processor has the instruction. One with AVX2 has this leaf.
                let features = || unsafe { std::arch::x86_64::__cpuid_count(7, 0) };
                is_x86_feature_detected!("avx2") && features().ecx & (1 << 25) != 0
            });
            *CAN
        } else {
            false
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::asm;
    use std::arch::x86_64::*;

    use super::Stores;

    const LINE: usize = 64;
    const PAGE: usize = 4096;
    /// The processor prefetches only within a page, so this many are copied side by side.
    const PAGES: usize = 4;
    const BLOCK: usize = PAGES * PAGE;
    const AHEAD: usize = 4 * LINE;

    /// # Safety
    /// The processor must have AVX2, and the rest is as for [`Stores::copy`].
    #[target_feature(enable = "avx2")]
    pub(super) unsafe fn copy(dst: *mut u8, src: *const u8, len: usize, stores: Stores) {
        let head = (dst.addr().wrapping_neg() % LINE).min(len);
        let end = len - (len - head) % BLOCK;
        // SAFETY: both parts are within the ranges.
        unsafe {
            dst.copy_from_nonoverlapping(src, head);
            dst.add(end).copy_from_nonoverlapping(src.add(end), len - end);
        }
        for start in (head..end).step_by(BLOCK) {
            for line in 0..BLOCK / LINE {
                let offset = start + line % PAGES * PAGE + line / PAGES * LINE;
                // SAFETY: the line is before `end`, so within both ranges, and aligned in `dst`. A prefetch
                // accesses nothing, wherever it points.
                unsafe {
                    let (to, from) = (dst.add(offset), src.add(offset));
                    _mm_prefetch::<_MM_HINT_T0>(from.wrapping_add(AHEAD).cast());
                    let halves = [_mm256_loadu_si256(from.cast()), _mm256_loadu_si256(from.add(32).cast())];
                    if stores == Stores::Streaming {
                        _mm256_stream_si256(to.cast(), halves[0]);
                        _mm256_stream_si256(to.add(32).cast(), halves[1]);
                    } else {
                        let next = to.wrapping_add(AHEAD);
                        asm!("prefetchw [{}]", in(reg) next, options(nostack, readonly, preserves_flags));
                        to.cast::<[__m256i; 2]>().write(halves);
                    }
                }
                // A block behind, where the stores have finished. So it overlaps with waiting for memory.
                if stores == Stores::Demoted && start > head {
                    demote(dst.wrapping_add(offset - BLOCK));
                }
            }
        }
        if stores == Stores::Demoted {
            (end.saturating_sub(BLOCK)..len)
                .step_by(LINE)
                .for_each(|offset| demote(dst.wrapping_add(offset)));
        }
        // Streaming stores are not ordered with later ones until this.
        #[allow(unused_unsafe, reason = "the oldest supported Rust needs it")]
        // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
        unsafe {
            _mm_sfence();
        }
    }

    #[inline(always)]
    fn demote(byte: *const u8) {
        // SAFETY: it is a hint that changes no memory, and other processors take it for a no-op.
        unsafe { asm!("cldemote [{}]", in(reg) byte, options(nostack, readonly, preserves_flags)) };
    }
}

#[cfg(test)]
mod tests {
    use super::Stores;

    #[test]
    fn each_kind_copies_just_its_range_at_every_alignment() {
        let src: Vec<u8> = (0..40_000u32).map(|index| (index % 251) as u8).collect();
        for stores in [Stores::Cached, Stores::Demoted, Stores::Streaming] {
            for (start, len) in (0..65).flat_map(|start| [0, 1, 63, 16_384, 33_000].map(|len| (start, len))) {
                let mut dst = vec![255; 34_000];
                // SAFETY: both vectors are long enough.
                unsafe { stores.copy(dst[start..].as_mut_ptr(), src[3..].as_ptr(), len) };
                assert!(dst[start..start + len] == src[3..3 + len]);
                assert!(dst[..start].iter().chain(&dst[start + len..]).all(|&byte| byte == 255));
            }
        }
    }
}
