//! Typed device memory.

use std::fmt;
use std::marker::PhantomData;
use std::panic::Location;
use std::sync::Arc;

use bytemuck::Pod;
use parking_lot::Mutex;

use super::block::Block;
use super::cache::Cache;
use super::holders::Caller;
use super::owner::{Memory, Whole};
use super::temporaries::Temporary;
use super::{Returned, bytes_of};
use crate::device::Device;
use crate::order::{Access, BoxedTracker, Extent, Part, Tracker, Use, keep_latest};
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
    pub(crate) tracker: BoxedTracker,
    memory: Memory,
    elements: PhantomData<fn() -> T>,
}

impl<T: Pod> Buffer<T> {
    /// Allocates `len` elements from the stream's cache. They hold unspecified but initialized bytes.
    #[inline(always)]
    #[track_caller]
    pub fn new<'a>(len: usize, place: impl Into<Place<'a>>) -> Result<Self> {
        Self::allocate(len, place.into(), Location::caller())
    }

    #[inline(always)]
    pub(crate) fn allocate(len: usize, place: Place<'_>, caller: Caller) -> Result<Self> {
        match Self::take_cached(len, place) {
            Some((found, cache)) => Ok(Self::in_block(len, found, cache)),
            // From a box it is not written straight into the result, so the usual case keeps its own in registers.
            None => Self::allocate_uncached(len, place, caller).map(|buffer| *buffer),
        }
    }

    /// The usual case.
    #[inline(always)]
    fn take_cached(len: usize, place: Place<'_>) -> Option<((Block, u64), &'static Cache)> {
        let bytes = bytes_of::<T>(len).ok().filter(|&bytes| bytes > 0 && !capture::is_active())?;
        // The check comes first, as in a forked child a new cache could wait for ever for a lock.
        let cache = match place.given() {
            Some(stream) => stream.open().check().ok().map(|()| Cache::of(stream))?,
            None => Cache::current(place.device())?,
        };
        Some((cache.take(bytes)?, cache))
    }

    #[cold]
    #[inline(never)]
    fn allocate_uncached(len: usize, place: Place<'_>, caller: Caller) -> Result<Box<Self>> {
        let bytes = bytes_of::<T>(len)?;
        place.with(|stream| {
            stream.open().check()?;
            Ok(Box::new(if bytes == 0 {
                Self::assemble(0, len, BoxedTracker::new(stream.sequence(), 0), Memory::None)
            } else if capture::is_active() {
                let (address, tracker, memory) = Temporary::allocate(stream, bytes, caller)?;
                Self::assemble(address, len, tracker, memory)
            } else {
                let cache = Cache::of(stream);
                Self::in_block(len, cache.allocate(bytes, caller)?, cache)
            }))
        })
    }

    #[inline(always)]
    fn in_block(len: usize, (block, position): (Block, u64), cache: &'static Cache) -> Self {
        Self::assemble(
            block.address,
            len,
            BoxedTracker::new(cache.home, position),
            Memory::Block(block, cache),
        )
    }

    /// Borrows memory that other code allocated. Work queued on `stream` so far counts as its last write.
    ///
    /// `owner` is dropped, perhaps on another thread, once the buffer is gone and its work has run.
    ///
    /// # Safety
    /// `address` must be `len` initialized elements on the stream's device, valid until `owner` is dropped.
    /// Until then, other code may use them only in ways that are ordered with this buffer's work.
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
        let tracker = Tracker::written(stream.sequence().advance());
        Ok(Self::assemble(address, len, tracker, Memory::Foreign(Box::new(Mutex::new(owner)))))
    }

    #[inline(always)]
    fn assemble(address: u64, len: usize, tracker: impl Into<BoxedTracker>, memory: Memory) -> Self {
        Self { address, len, tracker: tracker.into(), memory, elements: PhantomData }
    }

    /// Makes it a buffer of another type with the same bytes, as [`View::cast`](super::View::cast) does for a range.
    pub fn cast<U: Pod>(mut self) -> Result<Buffer<U>, Returned<Self>> {
        let len = match super::cast_len::<T, U>(self.address, self.len) {
            Ok(len) => len,
            Err(error) => return Err(Returned::new(error, self)),
        };
        let blank = Tracker::new(self.tracker.home(), 0);
        let (tracker, memory) =
            (std::mem::replace(&mut *self.tracker, blank), std::mem::take(&mut self.memory));
        Ok(Buffer::assemble(self.address, len, tracker, memory))
    }

    /// Splits it into parts of the given lengths, which must add up to its own.
    ///
    /// The parts are ordered separately, and the allocation lives until the last is dropped. The parts of a buffer
    /// that a [`Graph`](crate::Graph) has captured are ordered as one, so split first.
    pub fn split(mut self, lens: &[usize]) -> Result<Vec<Self>, Returned<Self>> {
        let total = lens.iter().fold(0u128, |sum, &len| sum + len as u128);
        if total != self.len as u128 {
            let found = total.try_into().unwrap_or(usize::MAX);
            return Err(Returned::new(Error::LengthMismatch { expected: self.len, found }, self));
        }
        let whole = match std::mem::take(&mut self.memory) {
            Memory::Part(whole) => whole,
            memory => Whole::new(memory),
        };
        self.memory = Memory::Part(whole.clone());
        let mut next = self.address;
        let part = |&len: &usize| {
            let address = next;
            next += (len * size_of::<T>()) as u64;
            let tracker = self.tracker.of_part(Extent::of::<T>(address, len));
            Self::assemble(address, len, tracker, Memory::Part(whole.clone()))
        };
        Ok(lens.iter().map(part).collect())
    }

    /// Joins neighbouring parts from [`split`](Self::split), in order, into one buffer. Nothing is copied.
    ///
    /// It is still ordered part by part: work on a range waits only for work on the parts that the range touches.
    /// So one flat buffer can be written tensor by tensor while earlier tensors are already being reduced.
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
    pub fn join(mut parts: Vec<Self>) -> Result<Self, Returned<Vec<Self>>> {
        let follows = |pair: &[Self]| match (&pair[0].memory, &pair[1].memory) {
            (Memory::Part(first), Memory::Part(second)) => {
                Arc::ptr_eq(first, second)
                    && pair[0].address + (pair[0].len * size_of::<T>()) as u64 == pair[1].address
            }
            _ => false,
        };
        let gap = parts.windows(2).position(|pair| !follows(pair));
        let (Some(first), None) = (parts.first_mut(), gap) else {
            let reason = gap.map_or("there are no parts to join".into(), |index| {
                format!("part {} does not follow part {index} in one buffer that was split", index + 1)
            });
            return Err(Returned::new(Error::invalid(reason), parts));
        };
        let (address, home, memory) =
            (first.address, first.tracker.home(), std::mem::take(&mut first.memory));
        let (mut len, mut joined) = (0, Vec::with_capacity(parts.len()));
        for mut part in parts {
            let tracker = std::mem::replace(&mut *part.tracker, Tracker::new(home, 0));
            if tracker.parts.is_empty() {
                joined.push(Part { extent: Extent::of::<T>(part.address, part.len), tracker });
            } else {
                joined.extend(tracker.parts);
            }
            len += part.len;
        }
        Ok(Self::assemble(address, len, Tracker::joined(home, joined), memory))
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
        self.tracker.device()
    }

    /// Its device address. Work through the address is not ordered; for that, see [`Stream::lend`].
    pub fn raw(&self) -> u64 {
        self.address
    }

    /// Marks it ready: the event completes with its last write.
    ///
    /// Call it right after a write, and readers on other streams wait for that write alone, not for work queued later.
    /// The parts of a [joined](Self::join) buffer have a last write each, so there the current stream waits for them all.
    pub fn ready_event(&self) -> Result<Event> {
        capture::refuse("a buffer's ready event")?;
        self.tracker.home().open.check()?;
        let extent = Extent::of::<T>(self.address, self.len);
        if !self.tracker.parts.is_empty() {
            return Stream::or_current(None, self.device(), |stream| {
                let all = &mut [Access::Read(&self.tracker, extent)];
                stream.submit(Work::Device("ready event"), all, |_| Ok(())).and_then(|()| stream.record())
            });
        }
        let (write, sources) = self.tracker.origin(extent);
        sources.iter().try_for_each(Use::check)?;
        Event::covering(write.unwrap_or(self.tracker.home().at(0)))
    }
}

impl<T> Drop for Buffer<T> {
    #[inline(always)]
    fn drop(&mut self) {
        // Moving the block out of its variant would cost as much as all the rest.
        if let Memory::Block(Block { address, size, segment }, cache) = self.memory
            && !cache.observed
            && !self.tracker.home().open.is_forked()
            && let Some(position) = self.tracker.only_at_home()
        {
            return cache.free_at_home(Block { address, size, segment }, position);
        }
        release(&mut self.tracker, &mut self.memory);
    }
}

#[inline(never)]
fn release(tracker: &mut Tracker, memory: &mut Memory) {
    let memory = std::mem::take(memory);
    if tracker.home().open.is_forked() {
        return tracker.abandon(memory);
    }
    if let Memory::Temporary(temporary) = &memory {
        temporary.offer(tracker);
    }
    if let Memory::Part(whole) = &memory {
        tracker
            .parts
            .iter_mut()
            .for_each(|part| release(&mut part.tracker, &mut Memory::Part(whole.clone())));
    }
    let mut uses = tracker.unfinished();
    let Some(shared) = tracker.shared() else { return memory.release(uses) };
    shared.defer_free(move |replays| {
        replays.into_iter().for_each(|at| keep_latest(&mut uses, at));
        memory.release(uses);
    });
}

impl<T> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer<{}>[{}] on {}", std::any::type_name::<T>(), self.len, self.device())
    }
}
