//! How the collectives in a graph, which a later layer captures, take part in its replays.

use std::any::Any;
use std::cell::RefCell;
use std::sync::Arc;

use super::executable::Executable;
use crate::order::Access;
use crate::{Result, Stream};

/// Queues the graph itself.
pub(crate) type QueueGraph<'a> = &'a dyn Fn(&mut [Access<'_>]) -> Result<()>;

pub(crate) trait Collectives: Any + Send + Sync {
    /// Called once the capture has succeeded.
    fn bind(&mut self, executable: &Arc<Executable>) -> Result<()>;

    /// Calls `launch`, unless the graph may not run.
    fn replay(&self, stream: &Stream, accesses: &mut [Access<'_>], launch: QueueGraph<'_>) -> Result<()>;
}

thread_local! {
    static CAPTURED: RefCell<Option<Box<dyn Collectives>>> = const { RefCell::new(None) };
}

/// Changes the collectives of this thread's capture.
pub(crate) fn attach<C: Collectives + Default>(change: impl FnOnce(&mut C)) {
    CAPTURED.with_borrow_mut(|captured| {
        let captured: &mut dyn Any = &mut **captured.get_or_insert_with(|| Box::new(C::default()));
        captured.downcast_mut().map(change);
    });
}

/// Takes the collectives that this thread has captured.
pub(super) fn take() -> Option<Box<dyn Collectives>> {
    CAPTURED.try_with(RefCell::take).ok().flatten()
}
