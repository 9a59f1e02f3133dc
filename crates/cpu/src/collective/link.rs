//! What carries chunks of data between two ranks.

use bytemuck::{Pod, Zeroable};

use super::label::Label;

/// A value, or why the communicator cannot go on.
pub(super) type Outcome<T = ()> = Result<T, String>;

/// One of the separate queues from a rank to another. Within a lane, chunks arrive in order.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Lane {
    Collective,
    Send,
    /// A receive tells the sender what it expects. These chunks are empty.
    Receive,
}

impl Lane {
    pub(super) const ALL: [Self; 3] = [Self::Collective, Self::Send, Self::Receive];

    /// The lane of the chunks that answer this one's.
    pub(super) fn counterpart(self) -> Self {
        match self {
            Self::Collective => Self::Collective,
            Self::Send => Self::Receive,
            Self::Receive => Self::Send,
        }
    }

    /// The most bytes in one of its chunks, on a link whose chunks have up to `limit`.
    pub(super) fn capacity(self, limit: usize) -> usize {
        if self == Self::Receive { 0 } else { limit }
    }
}

/// What travels before a chunk's data. Another process wrote it, so nothing in it is trusted.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    pub(super) label: Label,
    pub(super) len: u64,
}

/// A chunk that has arrived. `data` has its lane's capacity, and is valid until the chunk is released.
#[derive(Clone, Copy)]
pub(super) struct Chunk {
    pub(super) header: Header,
    pub(super) data: *const u8,
}

/// One rank's end of the connections to all ranks, itself included. Only `rest` blocks.
///
/// Dropping it leaves the communicator.
pub(super) trait Link: Send {
    /// The most bytes in a chunk: a power of two, and the same on all ranks.
    fn limit(&self) -> usize;

    /// Sends a copy of a chunk, if there is room.
    fn send(&mut self, to: u32, lane: Lane, label: Label, data: &[u8]) -> Outcome<bool>;

    /// The oldest chunk that has not been released.
    fn peek(&mut self, from: u32, lane: Lane) -> Outcome<Option<Chunk>>;

    /// Gives up the chunk that `peek` gave.
    fn release(&mut self, from: u32, lane: Lane);

    /// Whether all that was sent will arrive without further calls.
    fn flush(&mut self) -> Outcome<bool> {
        Ok(true)
    }

    /// Says that the rank is about to leave in the middle of its work.
    fn abandon(&mut self) {}

    /// Whether each rank has a core, so that spinning delays no other.
    fn may_spin(&self) -> bool;

    /// Sleeps until there may be news, for a few milliseconds at most.
    fn rest(&mut self);
}
