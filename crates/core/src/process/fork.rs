//! Noticing that this process is a forked child.

use std::sync::atomic::{AtomicU32, Ordering};

static GENERATION: AtomicU32 = AtomicU32::new(0);

/// How many forks lie between the first call of [`watch`] and this process.
#[inline]
pub(crate) fn generation() -> u32 {
    GENERATION.load(Ordering::Relaxed)
}

/// Starts counting forks, and returns the current [`generation`].
pub(crate) fn watch() -> u32 {
    #[cfg(unix)]
    {
        extern "C" fn in_child() {
            GENERATION.fetch_add(1, Ordering::Relaxed);
        }
        static WATCHING: std::sync::Once = std::sync::Once::new();
        WATCHING.call_once(|| {
            // SAFETY: the handler only changes an atomic, which is allowed right after a fork.
            unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        });
    }
    generation()
}
