//! The backend's [`DeviceManager`].

use std::sync::LazyLock;

use anyaccel_core::{Backend, DeviceManager, Error, Result, Settings, Stream};
use parking_lot::Mutex;

use crate::driver::OpenClDriver;
use crate::queue::Queue;

/// Those whose streams are ours.
static BACKENDS: Mutex<Vec<Backend>> = Mutex::new(Vec::new());

/// The manager of OpenCL's devices.
#[derive(Debug, Clone, Copy)]
pub struct OpenClManager(Backend);

impl OpenClManager {
    /// The process's manager. Loads nothing.
    pub fn new() -> Self {
        static MANAGER: LazyLock<OpenClManager> =
            LazyLock::new(|| OpenClManager::of(Backend::new(OpenClDriver::default())));
        *MANAGER
    }

    /// A separate backend, with contexts, settings and faults of its own, for tests. Its state is never freed.
    pub fn isolated(settings: Settings) -> Result<Self> {
        Backend::with_settings(OpenClDriver::default(), settings).map(Self::of)
    }

    fn of(backend: Backend) -> Self {
        BACKENDS.lock().push(backend);
        Self(backend)
    }

    /// Keeps work that is queued later on `stream` from running until the result is dropped. This is the conformance
    /// suite's gate, as a kernel that spins would hold up the other streams too.
    pub fn hold(stream: &Stream) -> Result<impl Send + use<>> {
        let device = stream.device();
        if !BACKENDS.lock().contains(&device.manager()) {
            return Err(Error::invalid(format!("a stream of {device} is not OpenCL's")));
        }
        // SAFETY: this backend has only streams of its own making.
        let held = unsafe { Queue::from_raw(stream.raw()) }.hold();
        held.map_err(|cause| Error::host(format!("cannot hold a stream of {device}: {cause}")))
    }
}

impl Default for OpenClManager {
    fn default() -> Self {
        Self::new()
    }
}

impl DeviceManager for OpenClManager {
    #[inline]
    fn backend(&self) -> Backend {
        self.0
    }
}
