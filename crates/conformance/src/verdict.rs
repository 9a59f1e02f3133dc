//! How a case ends early, and the checks that end it.

use std::fmt::{Debug, Display};
use std::panic::Location;

use anyaccel_core::{Error, Returned};

/// Why a case did not pass.
#[derive(Clone)]
pub(crate) enum Stop {
    Failed(String),
    Unsupported(String),
}

pub(crate) type Verdict<T = ()> = Result<T, Stop>;

impl Stop {
    #[track_caller]
    pub(crate) fn failed(cause: impl Display) -> Self {
        let place = Location::caller();
        let file = place.file().rsplit(['/', '\\']).next().unwrap_or_default();
        Self::Failed(format!("{cause} ({file}:{})", place.line()))
    }
}

impl From<Error> for Stop {
    #[track_caller]
    fn from(error: Error) -> Self {
        Self::failed(error)
    }
}

impl<T> From<Returned<T>> for Stop {
    #[track_caller]
    fn from(error: Returned<T>) -> Self {
        Self::failed(error)
    }
}

/// Makes the case unsupported, for `reason`, unless the backend is `able`.
pub(crate) fn require(able: bool, reason: &str) -> Verdict {
    if able { Ok(()) } else { Err(Stop::Unsupported(reason.into())) }
}

/// Compares two arrays, and names the first difference.
#[track_caller]
pub(crate) fn same<T: PartialEq + Debug>(found: &[T], expected: &[T]) -> Verdict {
    if found == expected {
        return Ok(());
    }
    Err(Stop::failed(match found.iter().zip(expected).position(|(found, expected)| found != expected) {
        Some(at) => format!("element {at} of {} is {:?}, not {:?}", found.len(), found[at], expected[at]),
        None => format!("there are {} elements, not {}", found.len(), expected.len()),
    }))
}

macro_rules! ensure {
    ($holds:expr) => {
        ensure!($holds, "expected `{}`", stringify!($holds))
    };
    ($holds:expr, $($cause:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::verdict::Stop::failed(format_args!($($cause)+)));
        }
    };
}

macro_rules! ensure_eq {
    ($found:expr, $expected:expr) => {{
        let (found, expected) = (&$found, &$expected);
        ensure!(found == expected, "`{}` is {found:?}, not {expected:?}", stringify!($found));
    }};
}

/// Checks that a call fails with this variant of [`Error`].
macro_rules! refused {
    ($call:expr, $variant:ident) => {{
        let found = $call.map(drop).map_err(anyaccel_core::Error::from);
        ensure!(
            matches!(found, Err(anyaccel_core::Error::$variant { .. })),
            "`{}` gave {found:?}, not the error {}",
            stringify!($call),
            stringify!($variant)
        );
    }};
}

/// Lists a module's cases. Each function's name is the promise that it checks.
macro_rules! cases {
    ($($case:ident,)*) => {
        pub(crate) const CASES: &[(&str, $crate::cases::Check)] = &[$((stringify!($case), $case)),*];
    };
}
