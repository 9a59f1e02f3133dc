//! What a driver reports when a call fails.

/// The result of a driver call.
pub type DriverResult<T = ()> = Result<T, DriverError>;

/// How core must treat a failed call.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Failure {
    /// This call failed; the device stays usable.
    Call,
    /// Memory ran out. Core releases its caches and tries again.
    OutOfMemory,
    /// The device is lost for this process and runs no more work.
    Fatal,
    /// The backend lacks the ability. The message completes "… does not support".
    Unsupported,
    /// The backend cannot be used on this machine. The message is the reason.
    Unavailable,
    /// The device is held by another process, or this one may hold no more.
    Busy,
    /// Source did not compile. The message is the compiler's log.
    Compile,
    /// The vendor's library was started before this process was forked.
    Forked,
    /// A module has no kernel with this symbol. Core then tries the name as a C++ one.
    NoKernel,
}

/// A failed driver call. Core adds the device and turns it into an [`Error`](crate::Error).
#[derive(Debug, Clone, thiserror::Error)]
#[error("{}", .0.1)]
pub struct DriverError(Box<(Failure, String)>);

impl DriverError {
    /// `message` names the vendor's call and its status.
    #[cold]
    pub fn new(failure: Failure, message: impl Into<String>) -> Self {
        Self(Box::new((failure, message.into())))
    }

    /// How core must treat it.
    pub fn failure(&self) -> Failure {
        self.0.0
    }

    /// The user's error for a failure on `place`, a backend's or a device's name.
    pub(crate) fn at(self, place: impl ToString) -> crate::Error {
        use crate::Error;
        let (place, (failure, message)) = (place.to_string(), *self.0);
        match failure {
            Failure::Call | Failure::OutOfMemory | Failure::NoKernel => {
                Error::Driver { device: place, message }
            }
            Failure::Fatal => Error::Fault { device: place, cause: message },
            Failure::Unsupported => Error::Unsupported { backend: place, what: message },
            Failure::Unavailable => Error::Unavailable { backend: place, reason: message },
            Failure::Busy => Error::DeviceBusy { device: place, reason: message },
            Failure::Compile => Error::Compile { device: place, log: message },
            Failure::Forked => Error::Forked { backend: place },
        }
    }
}
