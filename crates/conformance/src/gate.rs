//! Holding a stream, so that work behind it cannot pass by luck.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyaccel_core::{Device, PinnedBuffer, Stream};

use crate::kernels::Kernels;
use crate::rig::supported;
use crate::verdict::{Stop, Verdict};

/// Holds a stream until its result is dropped.
pub(crate) type Hold = Arc<dyn Fn(&Stream) -> Verdict<Box<dyn Send>> + Send + Sync>;
type Supplied = Arc<dyn Fn(&Stream) -> Box<dyn Send> + Send + Sync>;

/// Where gates come from.
#[derive(Clone)]
pub(crate) enum Gates {
    Kernel,
    Supplied(Supplied),
    None,
}

impl Gates {
    pub(crate) fn prepare(
        &self,
        device: Device,
        kernels: impl FnOnce() -> Verdict<Kernels>,
    ) -> Verdict<Hold> {
        match self.clone() {
            Self::None => Err(Stop::Unsupported("it needs a gate, and gates were left out".into())),
            Self::Supplied(hold) => Ok(Arc::new(move |stream| Ok(hold(stream)))),
            Self::Kernel => match kernels() {
                Err(Stop::Unsupported(reason)) => {
                    Err(Stop::Unsupported(format!("it needs a gate, none was supplied, and {reason}")))
                }
                kernels => by_kernel(kernels?, device),
            },
        }
    }
}

fn by_kernel(kernels: Kernels, device: Device) -> Verdict<Hold> {
    /// A flag is used again only after far more gates than a case closes.
    const FLAGS: usize = 1024;
    let pinned = std::mem::ManuallyDrop::new(PinnedBuffer::<u32>::new(FLAGS, device)?);
    // SAFETY: the memory is initialized and aligned, is never freed, and is reached only through these atomics.
    let flags: &'static [AtomicU32] = unsafe { std::slice::from_raw_parts(pinned.raw().cast(), FLAGS) };
    let (hold, turns) = (supported(kernels.holder())?, AtomicUsize::new(0));
    Ok(Arc::new(move |stream| {
        let flag = &flags[turns.fetch_add(1, Ordering::Relaxed) % FLAGS];
        flag.store(0, Ordering::SeqCst);
        let release = Box::new(SetOnDrop(flag));
        hold(flag, stream)?;
        Ok(release)
    }))
}

struct SetOnDrop(&'static AtomicU32);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.store(1, Ordering::SeqCst);
    }
}

/// A held stream. It goes on when the gate is opened or dropped, or its time is up.
#[must_use = "dropping a gate opens it"]
pub(crate) struct Gate {
    opener: Sender<()>,
    /// Says whether the time was up.
    keeper: JoinHandle<bool>,
}

impl Gate {
    pub(crate) fn close(hold: &Hold, stream: &Stream, at_most: Duration) -> Verdict<Self> {
        let (held, (opener, opened)) = (hold(stream)?, channel());
        let keeper = thread::spawn(move || {
            let _held = held;
            opened.recv_timeout(at_most) == Err(RecvTimeoutError::Timeout)
        });
        Ok(Self { opener, keeper })
    }

    /// Opens it, and fails if it had to open itself.
    #[track_caller]
    pub(crate) fn open(self) -> Verdict {
        ensure!(!self.expired(), "the host, or work that should be independent, waited for a held stream");
        Ok(())
    }

    /// Opens it, and says whether it had to open itself.
    pub(crate) fn expired(self) -> bool {
        drop(self.opener);
        self.keeper.join().unwrap_or(true)
    }
}
