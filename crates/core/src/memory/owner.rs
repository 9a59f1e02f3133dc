//! What keeps a buffer's memory, and where that goes when the buffer does.

use std::sync::Arc;

use parking_lot::Mutex;

use super::block::Block;
use super::cache::Cache;
use super::temporaries::Temporary;
use crate::order::{Uses, keep_latest};

#[derive(Default)]
pub(super) enum Memory {
    #[default]
    None,
    Block(Block, &'static Cache),
    Part(Arc<Whole>),
    /// Allocated within a capture.
    Temporary(Box<Temporary>),
    Foreign(Box<Mutex<dyn Send>>),
}

/// Memory that several buffers have parts of, with the uses of those that are gone.
pub(super) struct Whole {
    memory: Memory,
    uses: Mutex<Uses>,
}

impl Memory {
    /// Lets go of it. It is reused once `uses` have run.
    pub(super) fn release(self, uses: Uses) {
        match self {
            Self::None => {}
            Self::Block(block, cache) => cache.free(block, uses),
            Self::Part(whole) => whole.note(&uses),
            Self::Temporary(temporary) => temporary.wholes().for_each(|whole| whole.note(&uses)),
            Self::Foreign(owner) => crate::wait::drop_after(&uses, owner),
        }
    }
}

impl Whole {
    pub(super) fn new(memory: Memory) -> Arc<Self> {
        Arc::new(Self { memory, uses: Mutex::default() })
    }

    fn note(&self, uses: &Uses) {
        let mut known = self.uses.lock();
        uses.iter().for_each(|&at| keep_latest(&mut known, at));
    }
}

impl Drop for Whole {
    fn drop(&mut self) {
        std::mem::take(&mut self.memory).release(std::mem::take(self.uses.get_mut()));
    }
}
