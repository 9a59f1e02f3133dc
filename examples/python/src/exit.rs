//! Keeping producers' deleters away from an interpreter that is shutting down.
//!
//! They run on a thread of anyaccel's and may take the GIL. Once Python has begun to finalize, that ends the thread
//! or crashes the process.

use anyaccel::DlpackTensor;
use parking_lot::RwLock;
use pyo3::prelude::*;
use pyo3::types::PyCFunction;

/// Whether deleters may still run. Each does so under the read lock.
static RUNNING: RwLock<bool> = RwLock::new(true);

pub fn watch(py: Python<'_>) -> PyResult<()> {
    let process = std::process::id();
    let stop = PyCFunction::new_closure(py, None, None, move |arguments, _| {
        // In a forked child, the lock may be held by a thread that does not exist there.
        if std::process::id() == process || !RUNNING.is_locked() {
            arguments.py().detach(|| *RUNNING.write() = false);
        }
    })?;
    py.import("atexit")?.call_method1("register", (stop,)).map(drop)
}

/// The same tensor, which is leaked if it is dropped once Python has begun to exit.
pub fn guard(tensor: DlpackTensor) -> DlpackTensor {
    tensor.delete_with(|tensor| match RUNNING.try_read() {
        Some(running) if *running => drop(tensor),
        _ => std::mem::forget(tensor),
    })
}
