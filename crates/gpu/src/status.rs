//! Statuses and text that come back from a vendor's library.

use std::ffi::{CStr, c_char, c_int};

/// A vendor's status. It is no enum, because newer libraries add codes.
pub type Status = c_int;

/// The result of a vendor's call, before it is put into words.
pub type Outcome<T = ()> = Result<T, Failed>;

/// A call that gave a status other than success.
#[derive(Debug, Clone, Copy)]
pub struct Failed {
    /// The function's symbol.
    pub call: &'static str,
    /// What it returned.
    pub status: Status,
}

/// The codes that both vendors number alike.
#[allow(missing_docs)]
impl Failed {
    pub const INVALID_VALUE: Status = 1;
    pub const OUT_OF_MEMORY: Status = 2;
    pub const NOT_INITIALIZED: Status = 3;
    pub const NO_DEVICE: Status = 100;
    pub const INVALID_DEVICE: Status = 101;
    pub const NOT_FOUND: Status = 500;
    pub const NOT_READY: Status = 600;
    pub const PEER_ALREADY_ENABLED: Status = 704;
}

impl Failed {
    /// Succeeds if `status` is zero.
    #[inline]
    pub fn check(call: &'static str, status: Status) -> Outcome {
        if status == 0 { Ok(()) } else { Err(Self { call, status }) }
    }

    /// Why a library that failed this call will not do.
    pub fn refusal(self) -> String {
        format!("does not work: {} gave error {}", self.call, self.status)
    }
}

/// Calls a function of a table, and gives an [`Outcome`] that names it.
#[macro_export]
macro_rules! call {
    ($table:expr, $symbol:ident($($argument:expr),* $(,)?)) => {
        $crate::Failed::check(stringify!($symbol), ($table.$symbol)($($argument),*))
    };
}

/// The text in a buffer, up to its first zero byte.
pub fn text(buffer: &[u8]) -> String {
    let end = buffer.iter().position(|&byte| byte == 0).unwrap_or(buffer.len());
    String::from_utf8_lossy(&buffer[..end]).into_owned()
}

/// Copies a string that a library owns.
///
/// # Safety
/// `pointer` is null, or points to a C string.
pub unsafe fn static_text(pointer: *const c_char) -> Option<String> {
    // SAFETY: it is not null, so the caller vouches for it.
    (!pointer.is_null()).then(|| unsafe { CStr::from_ptr(pointer) }.to_string_lossy().into_owned())
}
