//! The pinned slots through which threads stage their copies.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::{Condvar, Mutex};

use crate::device::OpenDevice;
use crate::driver::RawEvent;
use crate::memory::{PinnedBlock, STAGING_BYTES};
use crate::process::Table;
use crate::{Error, Result};

/// Larger chunks leave the link idle for longer at both ends of a copy; smaller ones crowd the driver with calls.
pub(super) const SLOT: usize = 2 << 20;
/// For a driver that copies nothing but pinned memory, and may pin little.
pub(super) const SMALLEST_SLOT: usize = 4 << 10;
/// With two slots each, this caps a device's staging at 64 MiB.
pub(super) const MOST_LANES: usize = 16;

/// One thread's two slots and their events, each made on first need and then kept.
#[derive(Default)]
pub(super) struct Lane {
    /// Each half is a slot.
    slots: Option<PinnedBlock>,
    events: [Option<RawEvent>; 2],
}

impl Lane {
    /// The size of its slots, or `None` if the driver will not pin them. With `insist`, smaller ones will do.
    pub(super) fn pin(&mut self, open: &OpenDevice, insist: bool) -> Result<Option<usize>> {
        static WARNED: Table<AtomicBool> = Table::new();
        let (mut size, smallest) =
            (SLOT, if insist && !open.traits.copies_unpinned { SMALLEST_SLOT } else { SLOT });
        while self.slots.is_none() && size >= smallest {
            match PinnedBlock::allocate(open, 2 * size) {
                Ok(Some(block)) => {
                    STAGING_BYTES.at(open.device.id()).fetch_add(block.size as u64, Ordering::Relaxed);
                    self.slots = Some(block);
                }
                // Drivers differ in the status with which they refuse.
                Ok(None) | Err(Error::Driver { .. }) => {
                    if !WARNED.at(open.device.id()).swap(true, Ordering::Relaxed) {
                        let device = open.device;
                        tracing::warn!(
                            "{device} cannot pin host memory, so copies of ordinary memory are slower; raise `ulimit -l`"
                        );
                    }
                }
                Err(error) => return Err(error),
            }
            size /= 2;
        }
        Ok(self.slots.as_ref().map(|block| block.size / 2))
    }

    /// One slot of a lane that is pinned, and its event.
    pub(super) fn slot(&mut self, turn: usize, open: &OpenDevice) -> Result<(*mut u8, RawEvent)> {
        let block = self.slots.as_ref().ok_or_else(|| PinnedBlock::exhausted(open, 2 * SLOT))?;
        let event = match self.events[turn] {
            Some(event) => event,
            None => *self.events[turn].insert(open.call(|driver| driver.create_event(false))?),
        };
        Ok((block.address.wrapping_add(turn * block.size / 2), event))
    }
}

pub(super) struct Lanes {
    /// The last given back is the first taken, so that few lanes ever get slots.
    idle: Mutex<Vec<Lane>>,
    returned: Condvar,
}

impl Lanes {
    pub(super) fn of(open: &OpenDevice) -> &'static Self {
        static LANES: Table<Lanes> = Table::new();
        let idle = || Mutex::new((0..MOST_LANES).map(|_| Lane::default()).collect());
        LANES.get_or_init(open.device.id(), || Self { idle: idle(), returned: Condvar::new() })
    }

    pub(super) fn try_take(&self) -> Option<Lane> {
        self.idle.lock().pop()
    }

    pub(super) fn take(&self) -> Lane {
        let mut idle = self.idle.lock();
        loop {
            match idle.pop() {
                Some(lane) => return lane,
                None => self.returned.wait(&mut idle),
            }
        }
    }

    pub(super) fn give(&self, lane: Lane) {
        let mut idle = self.idle.lock();
        let place = if lane.slots.is_some() { idle.len() } else { 0 };
        idle.insert(place, lane);
        drop(idle);
        self.returned.notify_one();
    }
}
