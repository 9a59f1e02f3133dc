//! The primitives of the lock-free parts. The model checks build those files over loom's instead.

pub(crate) use std::sync::atomic::{AtomicU64, Ordering};
