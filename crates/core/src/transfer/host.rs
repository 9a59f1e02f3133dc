//! Copies between a device and the host.

use std::cell::Cell;
use std::mem::MaybeUninit;

use bytemuck::Pod;

use super::landing;
use super::staging::{self, HostCopy};
use crate::driver::CopyKind;
use crate::memory::{PinnedView, PinnedViewMut, View, ViewMut};
use crate::order::Access;
use crate::stream::{Stream, Work};
use crate::{Error, Result};

/// The largest upload that a driver is asked to take without waiting.
const INLINE: usize = 64 << 10;
const UPLOAD: &str = "upload";
const DOWNLOAD: &str = "download";

thread_local! {
    /// Whether this thread copies beside one that launches. A driver keeps that one out while it copies ordinary memory.
    pub(super) static IN_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn upload<T: Pod>(mut dst: ViewMut<'_, T>, src: &[T], stream: &Stream) -> Result<()> {
    Error::same_length(dst.len, src.len())?;
    let (address, bytes, open) = (dst.address, dst.bytes(), stream.open());
    if bytes == 0 {
        return open.check();
    }
    let src: &[u8] = bytemuck::cast_slice(src);
    if bytes <= INLINE.min(open.traits.direct_copy_limit) {
        // Counted as keeping the old contents, since it may queue nothing. So those that a collective could
        // poison take the other path.
        let inline = dst.allocation.sources(dst.extent()).is_empty()
            && stream.submit(Work::Uncaptured(UPLOAD), &[ViewMut::from(&mut dst).into_write()], |raw| {
                // SAFETY: the range is within the buffer, whose history keeps it allocated.
                open.call(|driver| unsafe { driver.upload_inline(raw, address, src) })
            })?;
        if inline {
            return Ok(());
        }
    }
    let transfer = HostCopy { kind: CopyKind::Upload, host: src.as_ptr().cast_mut(), device: address, bytes };
    // SAFETY: both ranges are borrowed until this returns, and an upload only reads the host's.
    stream.submit(Work::Blocking(UPLOAD), &[dst.into_overwrite()], |_| unsafe {
        copy_borrowed(transfer, stream)
    })
}

pub(super) fn download<T: Pod>(src: View<'_, T>, dst: &mut [T], stream: &Stream) -> Result<()> {
    // SAFETY: only initialized bytes are written.
    download_into(src, unsafe { &mut *(std::ptr::from_mut(dst) as *mut [MaybeUninit<T>]) }, stream)
}

/// Makes `dst` a copy of `src`. Zeroing it first, on one core, would take longer than the copy.
pub(super) fn download_vec<T: Pod>(src: View<'_, T>, dst: &mut Vec<T>, stream: &Stream) -> Result<()> {
    let len = src.len;
    dst.clear();
    dst.try_reserve_exact(len)
        .map_err(|_| Error::host(format!("the host has no memory for {len} elements")))?;
    download_into(src, &mut dst.spare_capacity_mut()[..len], stream)?;
    // SAFETY: the download has written them all.
    unsafe { dst.set_len(len) };
    Ok(())
}

fn download_into<T: Pod>(src: View<'_, T>, dst: &mut [MaybeUninit<T>], stream: &Stream) -> Result<()> {
    Error::same_length(src.len, dst.len())?;
    if src.bytes() == 0 {
        return stream.open().check();
    }
    let transfer = HostCopy {
        kind: CopyKind::Download,
        host: dst.as_mut_ptr().cast(),
        device: src.address,
        bytes: src.bytes(),
    };
    // SAFETY: both ranges are borrowed until this returns, and any bytes are valid plain data.
    stream.submit(Work::Blocking(DOWNLOAD), &[src.read()], |_| unsafe { copy_borrowed(transfer, stream) })
}

/// Copies to or from ordinary memory, and returns only when no work uses it any more.
///
/// # Safety
/// Both ranges must be valid for the copy until this returns.
unsafe fn copy_borrowed(transfer: HostCopy, stream: &Stream) -> Result<()> {
    let (sequence, open) = (stream.sequence(), stream.open());
    let (is_upload, limit) = (transfer.kind == CopyKind::Upload, open.traits.direct_copy_limit);
    // A driver overlaps the two halves of an upload better than those of a download, so staging pays later.
    let is_staged = transfer.bytes > limit / if is_upload && !IN_BACKGROUND.get() { 1 } else { 4 };
    // To a driver with no limit, pinned memory is like any other.
    let may_land = !is_upload && !is_staged && limit < usize::MAX;
    // SAFETY: passed on to the caller. What follows drains the stream or fails, and a failure counts as a use.
    if may_land && unsafe { landing::download(transfer, sequence) }? {
        return Ok(());
    }
    // Wait here, holding nothing. Waiting in the driver or with a staging slot would hold up other streams' copies.
    if !sequence.tail().is_known_done() {
        sequence.synchronize()?;
    }
    // SAFETY: passed on to the caller.
    unsafe {
        if is_staged {
            staging::copy(transfer, sequence)
        } else {
            transfer.run_directly(transfer.bytes, sequence)
        }
    }
}

pub(super) fn upload_pinned<T>(dst: ViewMut<'_, T>, src: PinnedView<'_, T>, stream: &Stream) -> Result<()> {
    let transfer = pinned(CopyKind::Upload, View::from(&dst), src.0)?;
    copy_pinned(transfer, UPLOAD, [dst.into_overwrite(), src.0.read()], stream)
}

pub(super) fn download_pinned<T>(src: View<'_, T>, dst: PinnedViewMut<'_, T>, stream: &Stream) -> Result<()> {
    let transfer = pinned(CopyKind::Download, src, View::from(&dst.0))?;
    copy_pinned(transfer, DOWNLOAD, [dst.0.into_overwrite(), src.read()], stream)
}

fn pinned<T>(kind: CopyKind, device: View<'_, T>, host: View<'_, T>) -> Result<HostCopy> {
    device.device().manager().own("the pinned buffer", host.device())?;
    Error::same_length(device.len, host.len)?;
    let host = std::ptr::with_exposed_provenance_mut(host.address as usize);
    Ok(HostCopy { kind, host, device: device.address, bytes: device.bytes() })
}

fn copy_pinned(
    transfer: HostCopy,
    what: &'static str,
    accesses: [Access<'_>; 2],
    stream: &Stream,
) -> Result<()> {
    if transfer.bytes == 0 {
        return stream.open().check();
    }
    // SAFETY: both ranges are in buffers whose histories keep them allocated and untouched until the copy has run.
    stream.submit(Work::Transfer(what), &accesses, |_| unsafe {
        transfer.queue(0..transfer.bytes, transfer.host, stream.sequence())
    })
}
