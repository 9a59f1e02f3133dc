//! Keeping the contents of buffers that outlive a capture and have the memory of its temporaries.
//!
//! Most are outputs, and cost nothing. Once outside work has written to one, each replay first copies it to a backup, and
//! the graph copies it back behind the temporaries.

use super::buffers::REPLAY;
use super::executable::Executable;
use crate::driver::{CopyKind, InsertedCopy};
use crate::memory::{Buffer, ViewMut};
use crate::order::{Access, Extent, Use, Uses};
use crate::stream::{Stream, Survivor, Work};
use crate::{Error, Result};

pub(super) struct Survivors {
    /// Those that nothing but replays has written.
    unwritten: Vec<Survivor>,
    /// Those that lack a backup so far.
    written: Vec<Survivor>,
    /// Each with its buffer's address.
    backups: Vec<(u64, Buffer<u8>)>,
}

impl Survivors {
    pub(super) fn new(unwritten: Vec<Survivor>) -> Self {
        Self { unwritten, written: Vec::new(), backups: Vec::new() }
    }

    /// Gives a backup to each that has been written since the last replay. Call it before a replay takes any lock,
    /// as allocating may wait. It detaches the others, so that the replay locks them.
    pub(super) fn prepare(
        &mut self,
        last_replay: Option<Use>,
        executable: &Executable,
        stream: &Stream,
    ) -> Result<()> {
        let is_written = |survivor: &mut Survivor| survivor.shared.is_written_after(last_replay);
        self.written.extend(self.unwritten.extract_if(.., is_written));
        if self.written.is_empty() {
            return Ok(());
        }
        let (mut backups, mut copies) = (Vec::new(), Vec::new());
        for Survivor { extent, first_use, .. } in &self.written {
            let (at, (address, bytes)) = (first_use.as_ref().map_err(not_kept)?, extent.span());
            let backup = Buffer::<u8>::new(bytes, stream)?;
            copies.push(InsertedCopy { at, dst: address, src: backup.address, bytes });
            backups.push((address, backup));
        }
        // SAFETY: the marks are of its capture. The graph keeps the buffers, and `self` the backups.
        unsafe { executable.insert_copies(&copies) }.map_err(|cause| not_kept(&cause))?;
        self.backups.append(&mut backups);
        self.written.clear();
        Ok(())
    }

    /// Queues the copies to the backups. Call it within a replay, which has waited for the buffers and for the last
    /// replay, just before the launch.
    pub(super) fn save(&mut self, stream: &Stream) -> Result<()> {
        self.backups.iter_mut().try_for_each(|(address, backup)| {
            let (dst, bytes) = (backup.address, backup.len);
            stream.submit(Work::Uncaptured(REPLAY), &mut [ViewMut::from(backup).into_overwrite()], |raw| {
                // SAFETY: the backup is tracked, and the replay orders and keeps the buffer.
                stream
                    .open()
                    .call(|driver| unsafe { driver.copy(raw, CopyKind::OnDevice, dst, *address, bytes) })
            })
        })
    }

    /// Frees the backups behind the last replay, which reads them.
    pub(super) fn release(self, last_replay: Option<Use>) {
        let Some(at) = last_replay else { return };
        for (_, backup) in self.backups {
            Access::Read(&backup.tracker, Extent::ALL).note(at.sequence, Some(at), &Uses::new());
        }
    }
}

fn not_kept(cause: &Error) -> Error {
    match cause {
        Error::Driver { device, message } => Error::Driver {
            device: device.clone(),
            message: format!(
                "the graph cannot keep what was written to a buffer that was allocated within its capture ({message}); \
                 allocate that buffer before the capture"
            ),
        },
        other => other.clone(),
    }
}
