//! Host memory that devices copy at full speed, without blocking.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use super::bytes_of;
use super::pinned_pool::{PinnedBlock, PinnedPool};
use crate::Result;
use crate::device::Device;
use crate::order::{Access, Allocation, Dependencies, Extent, Owner, Use, Uses};
use crate::wait::{Completion, Event, Group, Wait};

/// An array of plain data in pinned host memory, for any device of one backend.
///
/// Copies to and from it never block the host. Its contents are reached only through [`read`](Self::read) and
/// [`write`](Self::write), which first wait for the copies in the way, so memory in flight cannot be touched.
/// Dropping it never blocks; the memory goes back to a capped pool once its copies have run.
///
/// ```
/// use anyaccel::{Buffer, DeviceManager, PinnedBuffer};
///
/// let device = anyaccel::manager()?.assigned_device()?;
/// let loss = Buffer::from_slice(&[0.5f32], device)?;
/// let mut pinned = PinnedBuffer::new(1, device)?;
/// loss.download_pinned(&mut pinned, None)?; // returns at once
/// assert_eq!(pinned.read()?, [0.5]); // waits for the copy
/// # Ok::<(), anyaccel::Error>(())
/// ```
///
/// The borrow checker keeps its contents from being held across a copy:
///
/// ```
/// # use anyaccel_core::*;
/// # fn example(buffer: &mut Buffer<u8>, pinned: &mut PinnedBuffer<u8>) -> Result<()> {
/// let contents = pinned.write()?;
/// contents[0] = 1;
/// buffer.upload_pinned(pinned, None)?;
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0502
/// # use anyaccel_core::*;
/// # fn example(buffer: &mut Buffer<u8>, pinned: &mut PinnedBuffer<u8>) -> Result<()> {
/// let contents = pinned.write()?;
/// buffer.upload_pinned(pinned, None)?;
/// contents[0] = 1; // The copy may be reading it.
/// # Ok(()) }
/// ```
///
/// ```
/// # use anyaccel_core::*;
/// # fn example(buffer: &Buffer<u8>, pinned: &mut PinnedBuffer<u8>) -> Result<()> {
/// buffer.download_pinned(pinned, None)?;
/// let first = pinned.read()?[0];
/// # Ok(()) }
/// ```
///
/// ```compile_fail,E0502
/// # use anyaccel_core::*;
/// # fn example(buffer: &Buffer<u8>, pinned: &mut PinnedBuffer<u8>) -> Result<()> {
/// let contents = pinned.read()?;
/// buffer.download_pinned(pinned, None)?;
/// let first = contents[0]; // The copy may be writing it.
/// # Ok(()) }
/// ```
pub struct PinnedBuffer<T> {
    /// 0 if it is empty.
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) allocation: Arc<Allocation>,
    elements: std::marker::PhantomData<fn() -> T>,
}

impl<T: Pod> PinnedBuffer<T> {
    /// Takes `len` elements from the pool of `device`. They hold unspecified but initialized bytes.
    pub fn new(len: usize, device: Device) -> Result<Self> {
        let (bytes, open) = (bytes_of::<T>(len)?, device.open()?);
        let pool = PinnedPool::of(open);
        let block = (bytes > 0).then(|| pool.allocate(bytes)).transpose()?;
        let address = block.as_ref().map_or(0, |block| block.address.expose_provenance() as u64);
        let allocation = Allocation::new(open, Extent::of::<T>(address, len), None, InPool(block, pool));
        Ok(Self { address, len, allocation, elements: std::marker::PhantomData })
    }

    /// A pinned copy of `data`.
    pub fn from_slice(data: &[T], device: Device) -> Result<Self> {
        let mut pinned = Self::new(data.len(), device)?;
        pinned.write()?.copy_from_slice(data);
        Ok(pinned)
    }

    /// Waits for any download into it, and gives its contents.
    pub fn read(&self) -> Result<&[T]> {
        self.allocation.open.check()?;
        let Dependencies { waits, sources } =
            Access::Read(&self.allocation, self.allocation.extent).dependencies();
        waits.into_iter().try_for_each(Use::wait)?;
        sources.iter().try_for_each(Use::confirm)?;
        // SAFETY: the memory is initialized plain data. No device is writing it, and none can start to without `&mut`.
        Ok(unsafe { std::slice::from_raw_parts(self.raw(), self.len) })
    }

    /// Waits for every copy that uses it, and gives its contents to change.
    ///
    /// If those came from an aborted collective, it fails as [`read`](Self::read) does. But once the program has
    /// asked for that abort or been given its error, and has dropped the communicator, it starts afresh with zeros.
    pub fn write(&mut self) -> Result<&mut [T]> {
        self.allocation.open.check()?;
        self.allocation.unfinished().into_iter().try_for_each(Use::wait)?;
        let sources = self.allocation.sources(self.allocation.extent);
        let (acknowledged, others): (Vec<Use>, _) =
            sources.into_iter().partition(Use::is_acknowledged_failure);
        others.iter().try_for_each(Use::confirm)?;
        // SAFETY: the memory is initialized plain data. No device is using it, and none can start to during the borrow.
        let contents = unsafe { std::slice::from_raw_parts_mut(self.raw(), self.len) };
        if !acknowledged.is_empty() {
            contents.fill(T::zeroed());
        }
        // The contents are the host's from here on, whatever becomes of their sources.
        self.allocation.set_sources(self.allocation.extent, &Uses::new());
        Ok(contents)
    }
}

impl<T> PinnedBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its address. Use through the pointer is not ordered.
    pub fn raw(&self) -> *mut T {
        NonNull::new(std::ptr::with_exposed_provenance_mut(self.address as usize))
            .unwrap_or(NonNull::dangling())
            .as_ptr()
    }
}

/// Completes when the copies queued so far have run, so that neither `read` nor `write` would block.
impl<T> Wait for PinnedBuffer<T> {
    fn completion(&self) -> Completion {
        let copies = Group::new();
        self.allocation.unfinished().into_iter().for_each(|at| copies.push(&Event::new(at, None)));
        copies.completion()
    }
}

struct InPool(Option<PinnedBlock>, &'static PinnedPool);

impl Owner for InPool {
    fn release(&mut self, uses: &[Use]) {
        if let Some(block) = self.0.take() {
            self.1.free(block, uses.into());
        }
    }
}

impl<T> fmt::Debug for PinnedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "PinnedBuffer<{}>[{}] for {}",
            std::any::type_name::<T>(),
            self.len,
            self.allocation.open.device.manager()
        )
    }
}
