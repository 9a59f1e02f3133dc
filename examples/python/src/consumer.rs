//! The stream that a consumer names.
//!
//! An exported buffer is freed behind that stream, which must therefore outlive the tensor. DLPack does not promise
//! that, and CuPy destroys a stream with its Python object. So the object is found and kept.

use anyaccel::{Device, DeviceManager, DlpackTensor, Stream};
use pyo3::prelude::*;

use crate::error::refuse;

pub struct Consumer {
    /// The stream to export on.
    pub stream: Stream,
    owner: Option<Py<PyAny>>,
    /// The consumer's stream, if it is known to live only during this call. It is made to wait for the default one.
    borrowed: Option<Stream>,
}

impl Consumer {
    pub fn new(py: Python<'_>, device: Device, number: Option<i64>) -> PyResult<Self> {
        // SAFETY: the consumer vouches for its stream during this call. It is kept longer only with its owner.
        let named = unsafe { Stream::from_dlpack(device, number) }.map_err(refuse)?;
        let default = device.manager().default_stream(device).map_err(refuse)?;
        Ok(match number.filter(|_| named != default).map(|handle| owner_of(py, device, handle)) {
            Some(None) => Self { stream: default, owner: None, borrowed: Some(named) },
            owner => Self { stream: named, owner: owner.flatten(), borrowed: None },
        })
    }

    /// Completes the handshake, after an export on `self.stream`.
    pub fn wait(&self) -> anyaccel::Result<()> {
        self.borrowed.as_ref().map_or(Ok(()), |borrowed| borrowed.wait_stream(&self.stream))
    }

    /// The same tensor, which keeps the stream's owner until it is deleted.
    pub fn keep_with(self, tensor: DlpackTensor) -> DlpackTensor {
        // A tuple drops in order, and PyO3 puts off releasing an object until it may.
        tensor.delete_with(move |tensor| drop((tensor, self.owner)))
    }
}

/// CuPy's or PyTorch's current stream, if it has this handle. Neither library is imported or started for this.
fn owner_of(py: Python<'_>, device: Device, handle: i64) -> Option<Py<PyAny>> {
    let cuda = |library| py.import("sys")?.getattr("modules")?.get_item(library)?.getattr("cuda");
    let matching = |stream: PyResult<Bound<'_, PyAny>>, attribute: &str| {
        let stream = stream.ok()?;
        stream.getattr(attribute).ok()?.eq(handle).ok()?.then(|| stream.unbind())
    };
    let cupy = cuda("cupy").and_then(|cuda| cuda.call_method1("get_current_stream", (device.index(),)));
    matching(cupy, "ptr").or_else(|| {
        let torch = cuda("torch").ok()?;
        let started = torch.call_method0("is_initialized").ok()?.is_truthy().ok()?;
        started.then(|| matching(torch.call_method1("current_stream", (device.index(),)), "cuda_stream"))?
    })
}
