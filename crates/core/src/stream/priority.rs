//! How urgent a stream is.

/// How urgent a stream's kernels are: lower is more urgent, and 0 is normal.
///
/// A level that the device lacks is clamped to the nearest one that it has.
///
/// ```
/// use anyaccel::{DeviceManager, Priority};
///
/// let manager = anyaccel::manager()?;
/// let device = manager.assigned_device()?;
/// let urgent = manager.create_stream(device, Priority::HIGH)?;
/// assert_eq!(urgent.priority(), *manager.priority_range(device)?.start());
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Priority(i32);

impl Priority {
    /// The device's most urgent level.
    pub const HIGH: Self = Self(i32::MIN);
    /// Level 0, which the default stream has.
    pub const NORMAL: Self = Self(0);
    /// The device's least urgent level. On CUDA that is [`NORMAL`](Self::NORMAL).
    pub const LOW: Self = Self(i32::MAX);

    /// A level by number.
    pub const fn new(level: i32) -> Self {
        Self(level)
    }

    /// Its number.
    pub const fn level(self) -> i32 {
        self.0
    }
}

impl From<i32> for Priority {
    fn from(level: i32) -> Self {
        Self(level)
    }
}

impl std::fmt::Display for Priority {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {
            Self::HIGH => f.pad("high"),
            Self::LOW => f.pad("low"),
            Self(level) => level.fmt(f),
        }
    }
}
