//! How long a program stays on a device.

use std::collections::HashMap;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Once, OnceLock, Weak};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};

use super::guard::Guards;
use super::module::{Loader, Module};
use crate::driver::Source;
use crate::order::Sequence;
use crate::process::{Lazy, Table, Worker};
use crate::stream::{Stream, capture};
use crate::{Error, Result};

/// One device's programs.
pub(crate) struct Programs {
    /// By the digest of what they were made from.
    loaded: Mutex<HashMap<u128, Weak<Code>>>,
    /// CUDA waits for the whole device before it unloads a module, which no thread of the user's should have to.
    unloader: Worker,
    pub(super) guards: Lazy<Guards>,
}

impl Programs {
    /// What the guard that has stopped the device found, if one has.
    pub(crate) fn failed_guard(&self) -> Option<String> {
        self.guards.get()?.failure()
    }
}

impl Default for Programs {
    fn default() -> Self {
        Self { loaded: Mutex::default(), unloader: Worker::new("anyaccel-unload"), guards: Lazy::default() }
    }
}

/// Held for reading while an unloader calls its driver, and for writing once the process is ending.
static RUNNING: RwLock<()> = RwLock::new(());

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
}

/// One program on one device. The program, its kernels and the graphs that launch them share it.
pub(super) struct Code {
    pub loader: Loader,
    /// A ready binary has none.
    pub source: OnceLock<Source>,
    /// The program as it stands, and one more for each kernel that had to be compiled apart.
    pub modules: Mutex<Vec<Arc<Module>>>,
    /// The streams that it has been launched on, and their ids in a form that a launch can ask with no lock.
    streams: Mutex<Vec<&'static Sequence>>,
    stream_ids: Table<()>,
}

impl Code {
    /// That of the live programs with this digest, unless a header has changed, or else one with no module yet.
    pub fn shared(loader: Loader, key: u128) -> Arc<Self> {
        let mut loaded = loader.open.programs.loaded.lock();
        let is_current = |code: &Arc<Self>| code.modules.lock().iter().all(|module| module.is_current());
        if let Some(code) = loaded.get(&key).and_then(Weak::upgrade).filter(is_current) {
            return code;
        }
        let (source, modules, streams) = Default::default();
        let code = Arc::new(Self { loader, source, modules, streams, stream_ids: Table::new() });
        loaded.retain(|_, code| code.strong_count() > 0);
        loaded.insert(key, Arc::downgrade(&code));
        code
    }

    /// Keeps it loaded for a launch that is about to be queued on `stream`, or captured.
    #[inline]
    pub fn keep_for(self: &Arc<Self>, stream: &Stream) -> Result<()> {
        if capture::is_active() {
            return capture::keep(self.clone());
        }
        self.stream_ids.get_or_init(stream.sequence().id, || self.streams.lock().push(stream.sequence()));
        Ok(())
    }
}

impl Drop for Code {
    fn drop(&mut self) {
        let (Loader { open, kernels }, modules) = (self.loader, std::mem::take(self.modules.get_mut()));
        // The driver may read a module's image for as long as that is loaded.
        let modules = ManuallyDrop::new(modules);
        if open.is_forked() || modules.is_empty() {
            return;
        }
        static AT_EXIT: Once = Once::new();
        AT_EXIT.call_once(|| _ = atexit(stop_unloading));
        let launches: Vec<_> = self.streams.get_mut().iter().map(|sequence| sequence.tail()).collect();
        let unload = move || {
            for launch in launches {
                // Polled, so that a process can end while its kernels run.
                while !unless_ending(|| launch.is_done())? {
                    std::thread::sleep(Duration::from_millis(5));
                }
            }
            for module in modules.iter() {
                // SAFETY: no kernel or graph has the module any more, and its launches have run.
                unless_ending(|| open.call(|_| unsafe { kernels.unload_module(module.raw) }))?;
            }
            drop(ManuallyDrop::into_inner(modules));
            Ok(())
        };
        // If no thread starts, or the driver cannot tell that the launches have run, the code has to stay.
        let _ = open.programs.unloader.run(|| {
            if let Err::<(), Error>(error) = unload() {
                tracing::debug!("a dropped program stays loaded: {error}");
            }
        });
    }
}

fn unless_ending<T>(call: impl FnOnce() -> T) -> T {
    let _running = RUNNING.read();
    call()
}

/// Most programs drop their kernels just before they end, and a driver must not be unloading while it shuts down.
extern "C" fn stop_unloading() {
    std::mem::forget(RUNNING.try_write_for(Duration::from_secs(1)));
}
