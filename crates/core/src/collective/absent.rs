//! What the rest of core needs of this folder in a build without the feature `collectives`.

#[cfg(feature = "half")]
mod element;

use std::sync::Arc;

#[cfg(feature = "half")]
pub use element::Number;

use crate::Result;
use crate::order::Access;
use crate::stream::{Executable, Stream};

/// No graph has collectives, so this has no values.
pub(crate) enum CapturedCalls {}

impl CapturedCalls {
    pub(crate) fn take() -> Option<Self> {
        None
    }

    pub(crate) fn bind(&mut self, _: &Arc<Executable>) -> Result<()> {
        match *self {}
    }

    pub(crate) fn replay(&self, _: &Stream, _: &[Access<'_>], _: &dyn Fn() -> Result<()>) -> Result<()> {
        match *self {}
    }
}
