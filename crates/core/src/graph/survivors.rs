//! Keeping the contents of buffers that outlive a capture and have the memory of its temporaries.
//!
//! Most are outputs, and cost nothing. Once outside work has written to one, each replay first copies it to a backup, and
//! the graph copies it back behind the temporaries.

use super::executable::Executable;
use crate::driver::{CopyKind, InsertedCopy, RawStream};
use crate::memory::Buffer;
use crate::order::Use;
use crate::stream::{Stream, Survivor};
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Survivors {
    /// Those that nothing but replays has written.
    unwritten: Vec<Survivor>,
    /// Those that lack a backup so far.
    written: Vec<Survivor>,
    /// Each with its buffer's address. They must be kept until the replays have run.
    backups: Vec<(u64, Buffer<u8>)>,
}

impl Survivors {
    pub(super) fn new(unwritten: Vec<Survivor>) -> Self {
        Self { unwritten, ..Self::default() }
    }

    /// Has the next replay lock those that [`save`](Self::save) looks at.
    pub(super) fn detach(&self) {
        self.unwritten.iter().for_each(|survivor| survivor.shared.detach());
    }

    /// Queues the copies to the backups. Call it within a replay, just before the launch.
    pub(super) fn save(
        &mut self,
        last_replay: Option<Use>,
        executable: &Executable,
        stream: &Stream,
        raw: RawStream,
    ) -> Result<()> {
        let is_written = |survivor: &mut Survivor| survivor.shared.is_written_after(last_replay);
        self.written.extend(self.unwritten.extract_if(.., is_written));
        if !self.written.is_empty() {
            self.add_backups(executable, stream)?;
        }
        self.backups.iter().try_for_each(|(address, backup)| {
            // SAFETY: the replay writes the buffer, so it has its turn on it. Only replays use the backup, one at a time,
            // and the first was on the stream that allocated it.
            stream.open().call(|driver| unsafe {
                driver.copy(raw, CopyKind::OnDevice, backup.address, *address, backup.len)
            })
        })
    }

    fn add_backups(&mut self, executable: &Executable, stream: &Stream) -> Result<()> {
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
