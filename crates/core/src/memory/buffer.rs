//! Typed device memory.

use std::fmt;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::panic::Location;
use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::Mutex;

use super::cache::Cache;
use super::holders::Caller;
use super::scratch::Scratch;
use super::{Returned, View, bytes_of};
use crate::device::Device;
use crate::order::{Allocation, Extent, Owner, Use};
use crate::stream::pool::Pools;
use crate::stream::{Place, Stream, Work, capture};
use crate::wait::Event;
use crate::{Error, Result};

/// An array of plain data on a device.
///
/// Work that takes `&` reads it and work that takes `&mut` writes it, in the order in which it was queued,
/// on whichever streams. Dropping it never blocks, and its memory is reused only when no work needs it.
///
/// Its methods take the stream last: `&stream`, or `None` for the current stream of the buffer's device.
///
/// ```
/// use anyaccel::{Buffer, DeviceManager, f16};
///
/// let device = anyaccel::manager()?.assigned_device()?;
/// let mut weights = Buffer::<f16>::zeroed(3, device)?;
/// weights.slice_mut(1..)?.fill(f16::ONE, None)?;
/// assert_eq!(weights.to_vec(None)?, [f16::ZERO, f16::ONE, f16::ONE]);
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub struct Buffer<T> {
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) allocation: Arc<Allocation>,
    /// Of a [joined](Self::join) buffer, the address of each part but the first.
    pub(super) seams: Box<[u64]>,
    elements: PhantomData<fn() -> T>,
}

impl<T: Pod> Buffer<T> {
    /// Allocates `len` elements from the stream's cache. They hold unspecified but initialized bytes.
    #[inline]
    #[track_caller]
    pub fn new<'a>(len: usize, place: impl Into<Place<'a>>) -> Result<Self> {
        Self::allocate(len, place.into(), Location::caller())
    }

    #[inline]
    pub(crate) fn allocate(len: usize, place: Place<'_>, caller: Caller) -> Result<Self> {
        let bytes = bytes_of::<T>(len)?;
        place.with(|stream| {
            if stream.open().settings.sanitize && bytes > 0 {
                let (allocation, address) = super::guarded::allocate(bytes, stream, caller)?;
                return Ok(Self { address, ..Self::whole(allocation, len) });
            }
            Ok(Self::whole(allocate(bytes, stream, caller)?, len))
        })
    }

    #[inline]
    fn whole(allocation: Arc<Allocation>, len: usize) -> Self {
        Self {
            address: allocation.extent.start,
            len,
            allocation,
            seams: Box::default(),
            elements: PhantomData,
        }
    }

    /// Borrows memory that other code allocated. Work queued on `stream` so far counts as its last write.
    ///
    /// `owner` is dropped, perhaps on another thread, once the buffer is gone and its work has run.
    ///
    /// ```
    /// use anyaccel::{Buffer, DeviceManager, Priority, Stream};
    ///
    /// let manager = anyaccel::manager()?;
    /// let device = manager.assigned_device()?;
    /// // These two stand for another library's stream and allocation.
    /// let their_stream = manager.create_stream(device, Priority::NORMAL)?;
    /// let their_memory = Buffer::from_slice(&[1u32, 2, 3], &their_stream)?;
    ///
    /// // SAFETY: `their_stream` is on `device`, and outlives `stream`.
    /// let stream = unsafe { Stream::adopt(device, their_stream.raw()) }?;
    /// // SAFETY: these are three elements, written on `stream`. The owner moves in, so nothing else uses them.
    /// let buffer = unsafe { Buffer::<u32>::adopt(their_memory.raw(), 3, their_memory, &stream) }?;
    /// assert_eq!(buffer.to_vec(None)?, [1, 2, 3]);
    /// # Ok::<(), anyaccel::Error>(())
    /// ```
    ///
    /// # Safety
    /// `address` must be `len` elements on the stream's device, valid until `owner` is dropped. They must be
    /// initialized, unless their first use is as the output of `copy_from` or of a collective. Other code may use them
    /// only in ways that are ordered with this buffer's work.
    pub unsafe fn adopt(
        address: u64,
        len: usize,
        owner: impl Send + 'static,
        stream: &Stream,
    ) -> Result<Self> {
        stream.open().check()?;
        let end = address.checked_add(bytes_of::<T>(len)? as u64);
        if end.is_none() || (address == 0 && len > 0) || !address.is_multiple_of(align_of::<T>() as u64) {
            return Err(Error::invalid(format!("{address:#x} is not the address of {len} aligned elements")));
        }
        let (extent, write) = (Extent::of::<T>(address, len), stream.sequence().advance());
        let owner = Adopted(Mutex::new(ManuallyDrop::new(Some(owner))));
        Ok(Self::whole(Allocation::new(stream.open(), extent, Some(write), owner), len))
    }

    /// Makes it a buffer of another type with the same bytes, as [`View::cast`](super::View::cast) does for a range.
    pub fn cast<U: Pod>(self) -> Result<Buffer<U>, Returned<Self>> {
        let len = match super::cast_len::<T, U>(self.address, self.len) {
            Ok(len) => len,
            Err(error) => return Err(Returned::new(error, self)),
        };
        let Self { address, allocation, seams, .. } = self;
        Ok(Buffer { address, len, allocation, seams, elements: PhantomData })
    }

    /// Splits it into parts of the given lengths, which must add up to its own. The memory lives until the last is dropped.
    pub fn split(self, lens: &[usize]) -> Result<Vec<Self>, Returned<Self>> {
        let total = lens.iter().fold(0, |sum: usize, &len| sum.saturating_add(len));
        if let Err(error) = Error::same_length(self.len, total) {
            return Err(Returned::new(error, self));
        }
        let (mut parts, mut address) = (Vec::with_capacity(lens.len()), self.address);
        for &len in lens {
            let end = Extent::of::<T>(address, len).end;
            let later = &self.seams[self.seams.partition_point(|&seam| seam <= address)..];
            let seams = later[..later.partition_point(|&seam| seam < end)].into();
            parts.push(Self {
                address,
                len,
                allocation: self.allocation.clone(),
                seams,
                elements: PhantomData,
            });
            address = end;
        }
        Ok(parts)
    }

    /// Joins neighbouring parts from [`split`](Self::split), in order, into one buffer. Nothing is copied.
    ///
    /// The parts stay known by their numbers, so one flat buffer can be written tensor by tensor and reduced as a whole.
    ///
    /// ```
    /// use anyaccel::{Buffer, DeviceManager};
    ///
    /// let device = anyaccel::manager()?.assigned_device()?;
    /// let mut flat = Buffer::join(Buffer::<f32>::zeroed(3, device)?.split(&[2, 1])?)?;
    /// let [mut weights, mut bias] = flat.parts_mut([0, 1])?;
    /// weights.fill(0.5, None)?;
    /// bias.fill(1.0, None)?;
    /// assert_eq!(flat.to_vec(None)?, [0.5, 0.5, 1.0]);
    /// # Ok::<(), anyaccel::Error>(())
    /// ```
    pub fn join(parts: Vec<Self>) -> Result<Self, Returned<Vec<Self>>> {
        let follows = |pair: &[Self]| {
            Arc::ptr_eq(&pair[0].allocation, &pair[1].allocation)
                && View::from(&pair[0]).extent().end == pair[1].address
        };
        let gap = parts.windows(2).position(|pair| !follows(pair));
        let (Some(first), None) = (parts.first(), gap) else {
            let reason = gap.map_or("there are no parts to join".into(), |index| {
                format!("part {} does not follow part {index} in one buffer that was split", index + 1)
            });
            return Err(Returned::new(Error::invalid(reason), parts));
        };
        let starts = parts.iter().flat_map(|part| std::iter::once(&part.address).chain(&part.seams));
        Ok(Self {
            address: first.address,
            len: parts.iter().map(Self::len).sum(),
            allocation: first.allocation.clone(),
            seams: starts.skip(1).copied().collect(),
            elements: PhantomData,
        })
    }
}

#[inline]
pub(super) fn allocate(bytes: usize, stream: &Stream, caller: Caller) -> Result<Arc<Allocation>> {
    // First, as in a forked child a new cache could wait for ever for a lock.
    stream.open().check()?;
    if bytes == 0 {
        return Ok(Allocation::new(stream.open(), Extent::of::<u8>(0, 0), None, ()));
    }
    if capture::is_active()
        && let Some(allocation) = Scratch::allocate(stream, bytes, caller)?
    {
        return Ok(allocation);
    }
    Cache::of(stream).allocate(bytes, stream, caller)
}

/// What keeps another library's memory allocated. A forked child leaks it.
struct Adopted<O>(Mutex<ManuallyDrop<Option<O>>>);

impl<O: Send + 'static> Owner for Adopted<O> {
    fn release(&mut self, uses: &[Use]) {
        let owner = self.0.get_mut().take().filter(|_| std::mem::needs_drop::<O>());
        // Leaving it to another thread takes microseconds.
        if owner.is_some() && !uses.iter().all(|at| matches!(at.is_done(), Ok(true))) {
            crate::wait::drop_after(uses, owner);
        }
    }
}

impl<T> Buffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The device that holds it.
    #[inline]
    pub fn device(&self) -> Device {
        self.allocation.open.device
    }

    /// Its device address. Work through the address is not ordered; for that, see [`Stream::lend`].
    pub fn raw(&self) -> u64 {
        self.address
    }

    /// Marks it ready: the event completes with its last write.
    ///
    /// Call it right after a write, and readers on other streams wait for that write alone, not for work queued later.
    /// If its ranges were last written on different streams, the current stream waits for them all.
    pub fn ready_event(&self) -> Result<Event> {
        capture::refuse("a buffer's ready event")?;
        let default = Pools::of(self.device())?.default_stream();
        let read = View::from(self).read();
        let after = read.dependencies();
        after.sources.iter().try_for_each(Use::check)?;
        match after.waits[..] {
            // A collective that has run may have yet to be confirmed.
            [] => Event::covering(after.sources.last().copied().unwrap_or(default.sequence().at(0))),
            [write] => Event::covering(write),
            _ => Stream::or_current(None, self.device(), |stream| {
                stream.submit(Work::Device("ready event"), &[read], |_| Ok(())).and_then(|()| stream.record())
            }),
        }
    }
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer<{}>[{}] on {}", std::any::type_name::<T>(), self.len, self.device())
    }
}
