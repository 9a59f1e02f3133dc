//! Choosing the route of a copy between buffers: on the device, from a peer, or through the host.

use bytemuck::Pod;

use super::{device, host};
use crate::device::Device;
use crate::memory::{Buffer, View, ViewMut};
use crate::order::{Access, Claim};
use crate::stream::pool::Pools;
use crate::stream::{Priority, Stream, Work, capture, context};
use crate::{Error, Result};

/// How much ordinary memory a copy through the host takes at a time.
const RELAY: usize = 64 << 20;

/// `stream` is of the destination's device.
pub(super) fn copy<T: Pod>(dst: ViewMut<'_, T>, src: View<'_, T>, stream: &Stream) -> Result<()> {
    Error::same_length(dst.len, src.len)?;
    if src.bytes() == 0 {
        return stream.open().check();
    }
    if src.device() == dst.device() {
        return device::copy(dst, src, stream);
    }
    capture::refuse("a copy between devices")?;
    src.allocation.open.check()?;
    if has_direct_path(src.device(), dst.device())? {
        direct(dst, src, stream)
    } else {
        through_host(dst, src, stream)
    }
}

fn has_direct_path(from: Device, to: Device) -> Result<bool> {
    let (source, target) = (from.open()?, to.open()?);
    let Some(peers) = target.driver.peers().filter(|_| from.manager() == to.manager()) else {
        return Ok(false);
    };
    let check = || Ok(target.call(|_| peers.enable_peer(&*source.driver))? && delivers(from, to)?);
    target.peer_paths.at(from.id()).get_or_try(check).copied()
}

/// With an IOMMU on, a peer path can deliver zeros and no error.
fn delivers(from: Device, to: Device) -> Result<bool> {
    let pattern: Vec<u32> = (1..=1024u32).map(|n| n.wrapping_mul(0x9e37_79b9)).collect();
    // Streams of its own, so that the check waits behind nobody's work.
    let (there, here) =
        (Pools::of(from)?.exclusive(Priority::HIGH)?, Pools::of(to)?.exclusive(Priority::HIGH)?);
    let (sent, mut arrived) = (Buffer::from_slice(&pattern, &there)?, Buffer::zeroed(pattern.len(), &here)?);
    direct((&mut arrived).into(), (&sent).into(), &here)?;
    let delivered = arrived.to_vec(&here)? == pattern;
    if !delivered {
        tracing::warn!(
            "peer copies from {from} to {to} deliver wrong data, so they go through the host; check the IOMMU and ACS settings"
        );
    }
    Ok(delivered)
}

fn direct<T>(dst: ViewMut<'_, T>, src: View<'_, T>, stream: &Stream) -> Result<()> {
    let (address, target, source) = (dst.address, stream.open(), src.allocation.open);
    let peers = target.driver.peers().ok_or_else(|| stream.device().unsupported("peer copies"))?;
    stream.submit(Work::Transfer("peer copy"), &[dst.into_overwrite(), src.read()], |raw| {
        // SAFETY: the path is enabled, and the histories keep both ranges allocated.
        target.call(|_| unsafe {
            peers.copy_from_peer(raw, address, &*source.driver, src.address, src.bytes())
        })
    })
}

fn through_host<T: Pod>(mut dst: ViewMut<'_, T>, src: View<'_, T>, stream: &Stream) -> Result<()> {
    let reader = context::current_stream(src.device())?;
    let step = (RELAY / size_of::<T>()).clamp(1, src.len);
    let mut relay = Vec::new();
    // The pieces are one operation: no replay on another thread may come between them, at either end.
    let accesses = [Access::Replace(dst.allocation, dst.extent()), src.read()];
    let _whole = Claim::new(&accesses, stream.sequence())?;
    for start in (0..src.len).step_by(step) {
        let range = start..src.len.min(start + step);
        host::download_vec(src.slice(range.clone())?, &mut relay, &reader)?;
        host::upload(dst.slice_mut(range)?, &relay, stream)?;
    }
    Ok(())
}
