//! Copies of ordinary memory, cut into pieces that pass through a ring of pinned slots.
//!
//! Several threads copy pieces on the host. The caller alone calls the driver, once for each run of pieces. Runs are
//! short while the link waits for them, and grow to a whole slot once it is the slower side.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::RwLock;

use super::helpers;
use super::slots::{SLOT, Slots};
use super::stores::{self, Stores};
use crate::Result;
use crate::driver::CopyKind;
use crate::order::{Fence, Sequence};
use crate::process::poll_until;

const PIECE: usize = 128 << 10;
/// What the contract lets a driver expect when nothing can be pinned.
const UNPINNED_CHUNK: usize = 2 << 20;
/// The most slots in a ring. A longer one does not stay in the shared cache, which matters more to an upload.
const UPLOAD_RING: usize = 6;
const DOWNLOAD_RING: usize = 8;
/// The most runs that are queued and unfinished.
const MOST_RUNS: usize = 8;
/// A download of this size would only push other data out of the processor's caches.
const LARGE_DOWNLOAD: usize = 16 << 20;
/// The own caches of more cores would hold the whole ring, unless what they write pushes it out.
const FEW_THREADS: usize = 8;
/// So many fill the link even while they demote, and it reads the shared cache faster than memory.
const MANY_THREADS: usize = 12;

/// One copy between the host and a device.
#[derive(Clone, Copy)]
pub(super) struct HostCopy {
    pub(super) kind: CopyKind,
    pub(super) host: *mut u8,
    pub(super) device: u64,
    pub(super) bytes: usize,
}

impl HostCopy {
    /// Queues copying `range` of it, with `host` in place of that part of the host's range.
    ///
    /// # Safety
    /// Both ends must be valid for the copy until it has run.
    pub(super) unsafe fn queue(&self, range: Range<usize>, host: *mut u8, sequence: &Sequence) -> Result<()> {
        let (dst, src) = self.ends(range.start, host);
        // SAFETY: passed on to the caller.
        sequence.open.call(|driver| unsafe { driver.copy(sequence.raw(), self.kind, dst, src, range.len()) })
    }

    /// Hands the driver the caller's own memory, `chunk` bytes at a time, and returns when no work uses it any more.
    ///
    /// # Safety
    /// Both ranges must be valid for the copy until this returns.
    pub(super) unsafe fn run_directly(&self, chunk: usize, sequence: &'static Sequence) -> Result<()> {
        let (dst, src) = self.ends(0, self.host);
        // SAFETY: passed on to the caller.
        if sequence.open.call(|driver| unsafe { driver.copy_now(sequence.raw(), dst, src, self.bytes) })? {
            return Ok(());
        }
        let guard = DrainOnUnwind(sequence);
        let queued = (0..self.bytes).step_by(chunk).try_for_each(|start| {
            // SAFETY: the caller vouches for the ranges, and the stream is drained before they are given back.
            unsafe { self.queue(start..self.bytes.min(start + chunk), self.host.add(start), sequence) }
        });
        let drained = sequence.drain_borrowed();
        std::mem::forget(guard);
        queued.and(drained)
    }

    /// The destination and the source, of `host` and of the device's range from `offset`.
    fn ends(&self, offset: usize, host: *mut u8) -> (u64, u64) {
        let (host, device) = (host.expose_provenance() as u64, self.device + offset as u64);
        if self.is_upload() { (device, host) } else { (host, device) }
    }

    fn is_upload(&self) -> bool {
        self.kind == CopyKind::Upload
    }
}

/// Keeps a driver's panic from giving back memory that a copy still uses. A second panic ends the process.
struct DrainOnUnwind(&'static Sequence);

impl Drop for DrainOnUnwind {
    fn drop(&mut self) {
        let _ = self.0.drain_borrowed();
    }
}

/// Runs the copy on an idle stream, and returns when no work uses either range any more.
///
/// # Safety
/// Both ranges must be valid for the copy until this returns.
pub(super) unsafe fn copy(transfer: HostCopy, sequence: &'static Sequence) -> Result<()> {
    let open = sequence.open;
    let threads = helpers::thread_limit(open).min((transfer.bytes / PIECE).isqrt()).max(1);
    let most_slots = if transfer.is_upload() { UPLOAD_RING } else { DOWNLOAD_RING };
    let slots = Slots::take(open, transfer.bytes.div_ceil(SLOT).min(threads).min(most_slots))?;
    if slots.size() == 0 {
        drop(slots);
        // SAFETY: passed on to the caller.
        return unsafe { transfer.run_directly(UNPINNED_CHUNK, sequence) };
    }
    let mut copying =
        Copying { ring: Arc::new(Ring::new(transfer, &slots, threads)), slots, has_stopped: false };
    let ring = copying.ring.clone();
    helpers::start(open, threads, move || ring.help());
    let driven = copying.ring.drive(sequence);
    // Every copy of a whole download has been seen to end.
    let stopped = if driven.is_ok() && !transfer.is_upload() { Ok(()) } else { sequence.drain() };
    copying.has_stopped = stopped.is_ok();
    driven.and(stopped)
}

/// Dropping it sends the helpers home, even if a driver panics, and then gives the slots back.
struct Copying {
    ring: Arc<Ring>,
    slots: Slots,
    /// Whether the device is known to be done with the slots. If not, they are leaked.
    has_stopped: bool,
}

impl Drop for Copying {
    fn drop(&mut self) {
        self.ring.claimed.store(self.ring.pieces, Ordering::Relaxed);
        *self.ring.is_open.write() = false;
        if !self.has_stopped {
            self.slots.leak();
        }
    }
}

struct Ring {
    transfer: HostCopy,
    slots: Vec<*mut u8>,
    /// The bytes of each piece but the last.
    piece: usize,
    pieces: usize,
    pieces_per_slot: usize,
    stores: Stores,
    /// How many pieces threads have taken, and how many they may: those whose place is free, or has been downloaded to.
    claimed: AtomicUsize,
    allowed: AtomicUsize,
    /// For each place in the ring, one more than the last piece that the host has copied there.
    copied: Box<[AtomicUsize]>,
    /// Helpers work under the read lock. The caller closes it, and so waits only for those that have begun.
    is_open: RwLock<bool>,
}

// SAFETY: the host range and the slots are touched only while the ring is open, in disjoint pieces, and the caller has both until then.
unsafe impl Send for Ring {}
// SAFETY: as above.
unsafe impl Sync for Ring {}

impl Ring {
    fn new(transfer: HostCopy, slots: &Slots, threads: usize) -> Self {
        let (piece, addresses) = (PIECE.min(slots.size() / 2), slots.addresses().collect::<Vec<_>>());
        let (pieces, pieces_per_slot) = (transfer.bytes.div_ceil(piece), slots.size() / piece);
        let places = pieces.min(addresses.len() * pieces_per_slot);
        // A device is several times slower to reach a line of a slot while a core has it in its own cache.
        let stores = match (transfer.is_upload(), transfer.bytes, threads) {
            (true, _, MANY_THREADS..) if stores::can_demote() => Stores::Demoted,
            (true, ..) | (false, LARGE_DOWNLOAD.., ..=FEW_THREADS) => Stores::Streaming,
            (false, ..) => Stores::Cached,
        };
        Self {
            transfer,
            slots: addresses,
            piece,
            pieces,
            pieces_per_slot,
            stores,
            claimed: AtomicUsize::new(0),
            allowed: AtomicUsize::new(if transfer.is_upload() { places } else { 0 }),
            copied: (0..places).map(|_| AtomicUsize::new(0)).collect(),
            is_open: RwLock::new(true),
        }
    }

    /// The bytes of the copy that some pieces of one slot stand for, and where they are in the ring.
    fn locate(&self, pieces: Range<usize>) -> (Range<usize>, *mut u8) {
        let place = pieces.start % self.copied.len();
        let staged =
            self.slots[place / self.pieces_per_slot].wrapping_add(place % self.pieces_per_slot * self.piece);
        (pieces.start * self.piece..self.transfer.bytes.min(pieces.end * self.piece), staged)
    }

    /// Copies one piece on the host, if one is allowed.
    fn copy_piece(&self) -> bool {
        let claim = |index| (index < self.allowed.load(Ordering::Acquire)).then_some(index + 1);
        let Ok(index) = self.claimed.fetch_update(Ordering::Relaxed, Ordering::Relaxed, claim) else {
            return false;
        };
        let (range, staged) = self.locate(index..index + 1);
        let host = self.transfer.host.wrapping_add(range.start);
        let (dst, src) = if self.transfer.is_upload() { (staged, host) } else { (host, staged) };
        // SAFETY: this thread alone has the piece, at both ends, and the device is not using its place.
        unsafe { self.stores.copy(dst, src, range.len()) };
        self.copied[index % self.copied.len()].store(index + 1, Ordering::Release);
        true
    }

    fn help(&self) {
        let is_open = self.is_open.read();
        let has_pieces = || self.claimed.load(Ordering::Relaxed) < self.pieces;
        while *is_open && has_pieces() {
            let Ok(()) = poll_until(|| Ok::<_, Infallible>(self.copy_piece() || !has_pieces()));
        }
    }

    /// Returns when the last piece of an upload is queued, or that of a download has reached the caller's memory.
    fn drive(&self, sequence: &'static Sequence) -> Result<()> {
        let (is_upload, places) = (self.transfer.is_upload(), self.copied.len());
        // Whichever side fills the ring may be one lap ahead of the other.
        let (host_lead, device_lead) = if is_upload { (places, 0) } else { (0, places) };
        // Each run's end, and the event behind it.
        let mut runs = VecDeque::<(usize, Arc<Fence>)>::new();
        let (mut queued, mut copied) = (0, 0);
        loop {
            while self.copied[copied % places].load(Ordering::Acquire) == copied + 1 {
                copied += 1;
            }
            if !is_upload && copied == self.pieces {
                return Ok(());
            }
            while let Some(end) = self.next_run(queued, copied + device_lead, runs.len()) {
                let (range, staged) = self.locate(queued..end);
                // SAFETY: no thread has these places, and the stream is drained before they or the device's range are given back.
                unsafe { self.transfer.queue(range, staged, sequence) }?;
                queued = end;
                if is_upload && queued == self.pieces {
                    return Ok(());
                }
                runs.push_back((end, sequence.record(false)?));
            }
            let has_worked = self.copy_piece();
            let hosts_rest = !has_worked && self.claimed.load(Ordering::Relaxed) == copied;
            if let Some((_, fence)) = runs.front().filter(|_| hosts_rest) {
                fence.synchronize()?;
            } else if !has_worked {
                std::thread::yield_now();
            }
            // An upload that fits the ring needs to know only whether the link is about to rest.
            let is_curious = !is_upload || places < self.pieces || runs.len() > 1;
            while let Some((end, fence)) = runs.front().filter(|_| is_curious) {
                if !fence.query()? {
                    break;
                }
                self.allowed.store(self.pieces.min(end + host_lead), Ordering::Release);
                runs.pop_front();
            }
        }
    }

    /// The end of the run to queue from `start`, if pieces are ready up to `ready` and `under_way` runs are unfinished.
    fn next_run(&self, start: usize, ready: usize, under_way: usize) -> Option<usize> {
        let left = self.pieces - start;
        let mut full = left.min(self.pieces_per_slot - start % self.pieces_per_slot);
        if !self.transfer.is_upload() {
            // The host can start only after the first run, and has the last one still to copy when the device is done.
            full = full.min(start.min(left / 3).min(self.copied.len() / 4).max(2));
        }
        let count = full.min(ready - start);
        // A short run pays only if the link would otherwise rest.
        let most_under_way = if count == full { MOST_RUNS } else { 2 };
        (count > 0 && under_way < most_under_way).then_some(start + count)
    }
}
