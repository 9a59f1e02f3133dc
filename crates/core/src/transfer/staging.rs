//! Large copies of ordinary memory, cut into chunks that several threads pass through pinned slots.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Mutex, RwLock};

use super::lanes::{Lane, Lanes, MOST_LANES, SLOT, SMALLEST_SLOT};
use crate::device::{NumaNode, OpenDevice};
use crate::driver::{CopyKind, RawEvent};
use crate::memory::PinnedBlock;
use crate::order::Sequence;
use crate::process::Table;
use crate::process::Worker;
use crate::process::fork;
use crate::{Error, Launcher, Result};

const SMALLEST_CHUNK: usize = 512 << 10;
/// Enough to fill a PCIe 5 link.
const USUAL_THREADS: usize = 8;
/// Waking a thread pays only for about this much.
const BYTES_PER_THREAD: usize = 1 << 20;
/// A download of this size would only push other data out of the processor's caches.
const BYPASS_CACHES: usize = 16 << 20;

/// One copy between the host and a device.
#[derive(Clone, Copy)]
pub(super) struct HostCopy {
    pub(super) kind: CopyKind,
    pub(super) host: *mut u8,
    pub(super) device: u64,
    pub(super) bytes: usize,
}

impl HostCopy {
    /// Destination and source, for a copy between `host` and the device's range at `offset`.
    pub(super) fn ends(&self, host: *mut u8, offset: usize) -> (u64, u64) {
        let (host, device) = (host.expose_provenance() as u64, self.device + offset as u64);
        if self.kind == CopyKind::Upload { (device, host) } else { (host, device) }
    }
}

struct Job {
    transfer: HostCopy,
    sequence: &'static Sequence,
    chunk: usize,
    next: AtomicUsize,
    failure: Mutex<Option<Error>>,
    /// Helpers work under the read lock. The caller closes it, and so waits only for those that have begun.
    open: RwLock<bool>,
}

// SAFETY: the host range is touched only while the job is open, in disjoint chunks, while the caller borrows it.
unsafe impl Send for Job {}
// SAFETY: as above.
unsafe impl Sync for Job {}

/// Runs the copy on an idle stream, and returns when no work uses either range any more.
///
/// # Safety
/// Both ranges must be valid for the copy until this returns.
pub(super) unsafe fn copy(transfer: HostCopy, sequence: &'static Sequence) -> Result<()> {
    static HELPERS: Table<[Worker; MOST_LANES - 1]> = Table::new();
    let open = sequence.open;
    let threads = thread_limit(open).min(transfer.bytes / BYTES_PER_THREAD).max(1);
    let chunk = (transfer.bytes / (threads * 4)).next_multiple_of(4096).clamp(SMALLEST_CHUNK, SLOT);
    let (next, failure) = (AtomicUsize::new(0), Mutex::default());
    let job = Arc::new(Job { transfer, sequence, chunk, next, failure, open: RwLock::new(true) });

    let (lanes, node) = (Lanes::of(open), NumaNode::of(open));
    let lane = lanes.take();
    let helpers =
        HELPERS.get_or_init(fork::generation(), || std::array::from_fn(|_| Worker::new("anyaccel-copy")));
    for helper in &helpers[..threads - 1] {
        let job = job.clone();
        // Without the helper the copy is only slower.
        let _ = helper.run(move || {
            node.move_thread_here();
            let open = job.open.read();
            if let Some(lane) = (*open && job.has_chunks()).then(|| lanes.try_take()).flatten() {
                lanes.give(job.work(lane, false));
            }
        });
    }
    lanes.give(job.work(lane, true));
    *job.open.write() = false;
    job.failure.lock().take().map_or(Ok(()), Err)
}

fn thread_limit(open: &OpenDevice) -> usize {
    static SHARE: std::sync::OnceLock<usize> = std::sync::OnceLock::new();
    let share = || {
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        let Ok(Some(launcher)) = Launcher::detect() else { return allowed };
        let ranks = launcher.local_world_size.unwrap_or(1).max(1) as usize;
        allowed.min(machine_cores().filter(|_| launcher.binds_cores()).unwrap_or(allowed) / ranks)
    };
    open.settings
        .copy_threads
        .unwrap_or_else(|| USUAL_THREADS.min(*SHARE.get_or_init(share)))
        .clamp(1, MOST_LANES)
}

fn machine_cores() -> Option<usize> {
    cfg_if::cfg_if! {
        if #[cfg(unix)] {
            // SAFETY: `sysconf` has no preconditions.
            unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.try_into().ok()
        } else {
            None
        }
    }
}

impl Job {
    fn has_chunks(&self) -> bool {
        self.next.load(Ordering::Relaxed) < self.transfer.bytes
    }

    /// A helper that can pin nothing leaves the copy to the caller, who `must` see it through.
    fn work(&self, mut lane: Lane, must: bool) -> Lane {
        let open = self.sequence.open;
        let worked = lane.pin(open, must).and_then(|slot| match slot {
            Some(slot) => self.pump(&mut lane, slot.min(self.chunk)),
            None if !must => Ok(()),
            None if open.traits.copies_unpinned => self.copy_unpinned(),
            None => Err(PinnedBlock::exhausted(open, 2 * SMALLEST_SLOT)),
        });
        if let Err(error) = worked {
            self.next.fetch_max(self.transfer.bytes, Ordering::Relaxed);
            self.failure.lock().get_or_insert(error);
            // The slots may be reused only once their copies have stopped. If that cannot be known, they are leaked.
            if self.sequence.drain().is_err() {
                return Lane::default();
            }
        }
        lane
    }

    /// Hands the driver the caller's own memory.
    fn copy_unpinned(&self) -> Result<()> {
        let (sequence, transfer) = (self.sequence, self.transfer);
        let offsets = std::iter::repeat_with(|| self.next.fetch_add(SLOT, Ordering::Relaxed));
        let queued = offsets.take_while(|&offset| offset < transfer.bytes).try_for_each(|offset| {
            let ((dst, src), bytes) = (
                transfer.ends(transfer.host.wrapping_add(offset), offset),
                SLOT.min(transfer.bytes - offset),
            );
            // SAFETY: this thread alone has the chunk, and the stream is drained before the ranges are given back.
            sequence
                .open
                .call(|driver| unsafe { driver.copy(sequence.raw(), transfer.kind, dst, src, bytes) })
        });
        queued.and(sequence.drain_borrowed())
    }

    /// Takes chunks until none is left. While the device copies one slot, this thread copies the other.
    fn pump(&self, lane: &mut Lane, chunk: usize) -> Result<()> {
        let (open, transfer) = (self.sequence.open, self.transfer);
        let mut in_flight = [None; 2];
        for turn in [0, 1].into_iter().cycle() {
            if let Some(chunk) = in_flight[turn].take() {
                self.finish(lane.slot(turn, open)?, chunk)?;
            }
            let offset = self.next.fetch_add(chunk, Ordering::Relaxed);
            if offset >= transfer.bytes {
                return in_flight[1 - turn]
                    .map_or(Ok(()), |chunk| self.finish(lane.slot(1 - turn, open)?, chunk));
            }
            let (bytes, (slot, event)) = (chunk.min(transfer.bytes - offset), lane.slot(turn, open)?);
            let (dst, src) = transfer.ends(slot, offset);
            // SAFETY: this thread alone has the chunk, which is within both ranges, and the slot, which is idle.
            open.call(|driver| unsafe {
                if transfer.kind == CopyKind::Upload {
                    slot.copy_from_nonoverlapping(transfer.host.add(offset), bytes);
                }
                driver.copy(self.sequence.raw(), transfer.kind, dst, src, bytes)?;
                driver.record_event(event, self.sequence.raw())
            })?;
            in_flight[turn] = Some((offset, bytes));
        }
        Ok(())
    }

    fn finish(&self, (slot, event): (*mut u8, RawEvent), (offset, bytes): (usize, usize)) -> Result<()> {
        // SAFETY: the event is the lane's own, and was recorded behind the chunk's copy.
        self.sequence.open.call(|driver| unsafe { driver.synchronize_event(event) })?;
        if self.transfer.kind == CopyKind::Download {
            // SAFETY: the device has filled the slot, and this thread alone has the chunk of the host range.
            let (dst, src) = unsafe {
                (
                    std::slice::from_raw_parts_mut(self.transfer.host.add(offset), bytes),
                    std::slice::from_raw_parts(slot, bytes),
                )
            };
            if self.transfer.bytes >= BYPASS_CACHES {
                copy_past_caches(dst, src)
            } else {
                dst.copy_from_slice(src)
            }
        }
        Ok(())
    }
}

/// Copies with non-temporal stores, which spare reading the destination first.
fn copy_past_caches(dst: &mut [u8], src: &[u8]) {
    cfg_if::cfg_if! {
        if #[cfg(target_arch = "x86_64")] {
            use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
            let (head, body, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(dst);
            let (src_head, src) = src.split_at(head.len());
            let (src_body, src_tail) = src.split_at(size_of_val(body));
            head.copy_from_slice(src_head);
            tail.copy_from_slice(src_tail);
            // SAFETY: SSE2 is part of x86-64, each store is aligned, each load has 16 bytes, and the fence ends the stores.
            unsafe {
                for (to, from) in body.iter_mut().zip(src_body.chunks_exact(16)) {
                    _mm_stream_si128(to, _mm_loadu_si128(from.as_ptr().cast()));
                }
                _mm_sfence();
            }
        } else {
            dst.copy_from_slice(src);
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn copying_past_the_caches_works_at_every_alignment() {
        let src: Vec<u8> = (0..200).collect();
        for (start, len) in (0..17).flat_map(|start| [0, 1, 15, 16, 100].map(|len| (start, len))) {
            let mut dst = [255; 200];
            super::copy_past_caches(&mut dst[start..start + len], &src[3..3 + len]);
            assert_eq!(dst[start..start + len], src[3..3 + len]);
            assert!(dst[..start].iter().chain(&dst[start + len..]).all(|&byte| byte == 255));
        }
    }
}
