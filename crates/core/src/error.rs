//! The one error type.

use std::time::Duration;

use bytesize::ByteSize;

/// The result of a fallible anyaccel call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What failed, on which device, and what to do about it.
///
/// ```
/// use anyaccel::{Buffer, DeviceManager, Error};
///
/// let device = anyaccel::manager()?.assigned_device()?;
/// match Buffer::<u8>::new(1 << 50, device) {
///     Ok(_) => println!("it fits"),
///     Err(Error::OutOfMemory { free, .. }) => println!("only {free} bytes are free"),
///     Err(other) => return Err(other),
/// }
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// A variable, or its counterpart in code, has a value that cannot be used.
    #[error("{variable}={value:?} {problem}")]
    #[non_exhaustive]
    Setting { variable: String, value: String, problem: String },

    /// The text is not a device name.
    #[error(
        "{text:?} is not a device name; write a backend with an optional index, such as cpu, cuda:0 or auto"
    )]
    #[non_exhaustive]
    DeviceName { text: String },

    /// No backend of this name is in the program.
    #[error("unknown backend {name:?}: {advice}")]
    #[non_exhaustive]
    UnknownBackend { name: String, advice: String },

    /// The backend is in the program but cannot be used on this machine.
    #[error("{backend} is not available: {reason}")]
    #[non_exhaustive]
    Unavailable { backend: String, reason: String },

    /// No device matches the index, the id or the rank.
    #[error("{reason}")]
    #[non_exhaustive]
    NoDevice { reason: String },

    /// Another process holds the device, or this one holds as many as it may.
    #[error("{device} cannot be acquired: {reason}")]
    #[non_exhaustive]
    DeviceBusy { device: String, reason: String },

    /// An object of one device or backend was given to another.
    #[error("{what} belongs to {found}, but {expected} is needed here")]
    #[non_exhaustive]
    WrongDevice { what: &'static str, expected: String, found: String },

    /// The backend or its engine lacks an ability.
    #[error("{backend} does not support {what}")]
    #[non_exhaustive]
    Unsupported { backend: String, what: String },

    /// An argument was refused before any work was queued.
    #[error("{reason}")]
    #[non_exhaustive]
    InvalidArgument { reason: String },

    /// Two lengths, in elements, must be equal and are not.
    #[error("length mismatch: expected {expected} elements, found {found}")]
    #[non_exhaustive]
    LengthMismatch { expected: usize, found: usize },

    /// A range, in elements, does not lie within its buffer.
    #[error("range {start}..{end} is out of bounds for length {len}")]
    #[non_exhaustive]
    OutOfBounds { start: usize, end: usize, len: usize },

    /// The request does not fit, even with every cache released. Sizes are in bytes.
    #[error(
        "{device} is out of memory: requested {} with {} free and {} cached{}; drop buffers or use smaller ones{hint}",
        ByteSize(*requested),
        ByteSize(*free),
        ByteSize(*cached),
        limit.map(|limit| format!(" under ANYACCEL_MEMORY_LIMIT={}", ByteSize(limit))).unwrap_or_default()
    )]
    #[non_exhaustive]
    OutOfMemory { device: String, requested: u64, free: u64, cached: u64, limit: Option<u64>, hint: Box<str> },

    /// A kernel's source did not compile.
    #[error("kernel source did not compile for {device}:\n{log}")]
    #[non_exhaustive]
    Compile { device: String, log: String },

    /// The call cannot be part of a graph.
    #[error("cannot capture {what} in a graph; do it before or after the capture")]
    #[non_exhaustive]
    NotCapturable { what: &'static str },

    /// A call into the vendor's library failed. The device stays usable.
    #[error("{device}: {message}")]
    #[non_exhaustive]
    Driver { device: String, message: String },

    /// The device had a fatal fault. `cause` is the first one.
    #[error("{device} had a fatal fault ({cause}); the process must restart to use it again")]
    #[non_exhaustive]
    Fault { device: String, cause: String },

    /// This process was forked after its parent had started the backend. Its destructors leave the driver alone.
    #[error(
        "{backend} was started before this process was forked and cannot be used in the child; \
         fork before the first use of a device, or spawn a new program"
    )]
    #[non_exhaustive]
    Forked { backend: String },

    /// A deadline passed.
    #[error("{what} did not finish within {after:?}")]
    #[non_exhaustive]
    Timeout { what: String, after: Duration },

    /// The ranks of a job could not form a communicator.
    #[error("cannot join the job: {reason}")]
    #[non_exhaustive]
    Join { reason: String },

    /// The communicator has ended, and its unfinished operations have no output. `cause` is the first one.
    #[error("the communicator was aborted: {cause}")]
    #[non_exhaustive]
    Aborted { cause: String },

    /// Work on the host failed: a request, a batch source, or starting a thread.
    #[error("{0}")]
    Host(std::sync::Arc<dyn std::error::Error + Send + Sync>),
}

/// The message, since this is what `unwrap` prints, and `main` when it returns an error.
impl std::fmt::Debug for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl Error {
    /// Wraps an error of the caller's own, for a request or a batch source.
    pub fn host(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        match error.into().downcast::<Self>() {
            Ok(ours) => *ours,
            Err(other) => Self::Host(other.into()),
        }
    }

    /// An [`InvalidArgument`](Self::InvalidArgument), for libraries that are built on anyaccel.
    pub fn invalid(reason: impl Into<String>) -> Self {
        Self::InvalidArgument { reason: reason.into() }
    }

    pub(crate) fn setting(variable: &str, value: &str, problem: impl Into<String>) -> Self {
        Self::Setting { variable: variable.into(), value: value.into(), problem: problem.into() }
    }

    pub(crate) fn same_length(expected: usize, found: usize) -> Result<()> {
        if expected == found { Ok(()) } else { Err(Self::LengthMismatch { expected, found }) }
    }

    /// Turns what `catch_unwind` caught in `what` into an error.
    pub(crate) fn panicked(what: &str, payload: &(dyn std::any::Any + Send)) -> Self {
        let text = payload.downcast_ref::<&str>().copied();
        let text = text.or_else(|| payload.downcast_ref::<String>().map(String::as_str));
        Self::host(format!("{what} panicked: {}", text.unwrap_or("no message")))
    }
}
