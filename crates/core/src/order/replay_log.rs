//! How a graph's replay leaves alone the buffers that nothing else has used since the last one.
//!
//! Such a buffer is *attached* to the graph: its history lacks the graph's last replay, which the log has. Whoever locks
//! the history first detaches it, which brings it up to date and has the next replay visit it again.

use std::sync::Arc;

use parking_lot::Mutex;

use super::history::History;
use super::sequence::Use;

/// A replay holds its lock throughout, and takes it after those of the detached buffers.
pub(crate) struct ReplayLog {
    pub(crate) last: Option<Use>,
    /// The numbers of the graph's buffers that are not attached, each once.
    pub(crate) detached: Vec<usize>,
}

pub(crate) struct Attachment {
    pub(crate) log: Arc<Mutex<ReplayLog>>,
    /// The buffer's number in the graph.
    pub(crate) buffer: usize,
    pub(crate) is_written: bool,
}

impl Attachment {
    /// Each replay follows the one before it, so the last stands for all.
    pub(super) fn detach(self, history: &mut History) {
        let mut log = self.log.lock();
        log.detached.push(self.buffer);
        let Some(last) = log.last else { return };
        if self.is_written {
            history.note_write(Some(last));
        } else {
            history.note_read(last);
        }
        history.crossing.note_use(last.sequence);
    }
}
