//! Named stretches of a stream's work.

use std::ffi::CString;
use std::sync::Arc;

use super::capture;
use super::handle::Stream;
use crate::Result;
use crate::trace::Span;

/// A named stretch of a stream's work, which ends when this is dropped. See [`Stream::range`].
///
/// NVTX is `libnvtx3interop.so.1` or `libnvToolsExt.so.1`.
///
/// ```
/// use anyaccel::{Buffer, DeviceManager};
///
/// let manager = anyaccel::manager()?;
/// let stream = manager.current_stream(manager.assigned_device()?)?;
/// let _range = stream.range("forward")?;
/// let hidden = Buffer::<f32>::zeroed(1024, &stream)?;
/// # Ok::<(), anyaccel::Error>(())
/// ```
#[must_use = "the range ends when this guard is dropped"]
pub struct NamedRange {
    stream: Stream,
    span: Option<Span>,
    vendor: Option<u64>,
    listed: Option<Arc<str>>,
}

impl Stream {
    /// Names the work queued from now until the guard is dropped, in the `ANYACCEL_TRACE` timeline and, on CUDA,
    /// for profilers that read NVTX. Buffers allocated on the stream meanwhile are [listed](crate::Device::memory_holders) under it.
    pub fn range(&self, name: &str) -> Result<NamedRange> {
        let open = self.open();
        open.check()?;
        let span = if capture::is_active() { None } else { Span::range(self.sequence(), name)? };
        let listed = open.settings.memory_holders.then(|| Arc::from(name));
        listed.iter().for_each(|name| self.0.ranges.lock().push(Arc::clone(name)));
        let name = CString::new(name.replace('\0', " ")).unwrap_or_default();
        let vendor = self.device().manager().driver().begin_range(&name, open.settings);
        Ok(NamedRange { stream: self.clone(), span, vendor, listed })
    }
}

impl NamedRange {
    /// The ranges that are open on a stream, as `step/forward`.
    pub(crate) fn open_on(stream: &Stream) -> Option<Arc<str>> {
        let names = stream.0.ranges.lock();
        (!names.is_empty()).then(|| names.join("/").into())
    }
}

impl Drop for NamedRange {
    fn drop(&mut self) {
        if let Some(name) = self.listed.take().filter(|_| !self.stream.open().is_forked()) {
            self.stream.0.ranges.lock().retain(|open| !Arc::ptr_eq(open, &name));
        }
        if let Some(span) = self.span.take() {
            span.end();
        }
        if let Some(id) = self.vendor.filter(|_| !self.stream.open().is_forked()) {
            self.stream.device().manager().driver().end_range(id);
        }
    }
}

impl std::fmt::Debug for NamedRange {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("NamedRange").field("stream", &self.stream).finish_non_exhaustive()
    }
}
