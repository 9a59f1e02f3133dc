//! The sorts of operation that are queued.

/// What sort of operation is queued, with its name.
#[derive(Clone, Copy)]
pub(crate) enum Work<'a> {
    /// It runs later, on device memory alone. It can be captured.
    Device(&'a str),
    /// It runs later, and an event follows it, as its result is likely to be needed elsewhere.
    Transfer(&'static str),
    /// It has run by the time the driver call returns, whether or not that succeeds.
    Blocking(&'static str),
    /// It runs later, and cannot be captured.
    Uncaptured(&'static str),
    /// Like `Device`, queued by users' code, which may call anyaccel meanwhile.
    Foreign,
}

impl<'a> Work<'a> {
    #[inline]
    pub(super) fn name(self) -> &'a str {
        match self {
            Self::Device(name) | Self::Transfer(name) | Self::Blocking(name) | Self::Uncaptured(name) => name,
            Self::Foreign => "foreign work",
        }
    }
}
