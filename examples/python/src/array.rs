//! A buffer with a type and a shape, which speaks Python's DLPack protocol in both directions.

use anyaccel::{Buffer, Device, DeviceManager, Priority, Requirements, Stream};
use parking_lot::Mutex;
use pyo3::exceptions::{PyBufferError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyCapsule, PyTuple};

use crate::consumer::Consumer;
use crate::dtype::Dtype;
use crate::error::{raise, refuse};
use crate::{capsule, exit};

/// An array on a device. Another library's `from_dlpack` takes its memory, once.
#[pyclass(frozen, module = "anyaccel_loader")]
pub struct Array {
    /// `None` once it is exported. It is locked only while detached from Python.
    bytes: Mutex<Option<Buffer<u8>>>,
    device: Device,
    dtype: &'static Dtype,
    shape: Vec<usize>,
    /// Where its first element is on the device.
    #[pyo3(get)]
    address: u64,
}

impl Array {
    pub fn new(bytes: Buffer<u8>, dtype: &'static Dtype, shape: Vec<usize>) -> Self {
        Self { device: bytes.device(), address: bytes.raw(), bytes: Mutex::new(Some(bytes)), dtype, shape }
    }
}

fn exported() -> PyErr {
    PyBufferError::new_err("the array has been exported, and its memory is now the consumer's")
}

/// The stream of this module's own work on `device`.
fn our_stream(device: Device) -> anyaccel::Result<Stream> {
    static STREAMS: Mutex<Vec<Stream>> = Mutex::new(Vec::new());
    let mut streams = STREAMS.lock();
    match streams.iter().find(|stream| stream.device() == device) {
        Some(stream) => Ok(stream.clone()),
        None => {
            device.manager().create_stream(device, Priority::NORMAL).inspect(|new| streams.push(new.clone()))
        }
    }
}

#[pymethods]
impl Array {
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    #[getter]
    fn dtype(&self) -> &'static str {
        self.dtype.name
    }

    #[getter]
    fn device(&self) -> String {
        self.device.to_string()
    }

    fn __repr__(&self) -> String {
        format!("<Array of {:?} {} on {}>", self.shape, self.dtype.name, self.device)
    }

    /// Queues a copy on the device, which stands here for any work of yours, such as a kernel.
    fn copy(&self, py: Python<'_>) -> PyResult<Self> {
        py.detach(|| {
            let stream = our_stream(self.device).map_err(raise)?;
            let copy = self.bytes.lock().as_ref().ok_or_else(exported)?.clone_to(&stream).map_err(raise)?;
            Ok(Self::new(copy, self.dtype, self.shape.clone()))
        })
    }

    fn __dlpack_device__(&self) -> PyResult<(i32, i32)> {
        self.device.to_dlpack().map_err(refuse)
    }

    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyCapsule>> {
        let here = self.__dlpack_device__()?;
        if copy == Some(true) || dl_device.is_some_and(|wanted| wanted != here) {
            let message = format!("the array is exported only as it is, on {}; copy the result", self.device);
            return Err(PyBufferError::new_err(message));
        }
        let consumer = Consumer::new(py, self.device, stream)?;
        let tensor = py.detach(|| {
            let mut bytes = self.bytes.lock();
            let exported =
                (self.dtype.export)(bytes.take().ok_or_else(exported)?, &self.shape, &consumer.stream);
            let tensor = exported.map_err(|refusal| {
                *bytes = Some(refusal.1);
                refuse(refusal.0)
            })?;
            if let Err(error) = consumer.wait() {
                // SAFETY: it was exported on this stream, and nobody else has it.
                *bytes = unsafe { (self.dtype.import)(tensor, &consumer.stream) }.ok();
                return Err(refuse(error));
            }
            Ok(consumer.keep_with(tensor))
        })?;
        let knows_versions = max_version.is_some_and(|(major, _)| major >= 1);
        capsule::wrap(py, tensor, if knows_versions { capsule::VERSIONED } else { capsule::LEGACY })
    }
}

/// Shares another library's array, with no copy. That library must not write to it while work on it is queued here.
#[pyfunction]
#[pyo3(signature = (producer, /))]
pub fn from_dlpack(producer: &Bound<'_, PyAny>) -> PyResult<Array> {
    let py = producer.py();
    if !producer.hasattr(intern!(py, "__dlpack__"))? {
        return Err(PyTypeError::new_err(format!("{} has no `__dlpack__`", producer.get_type().name()?)));
    }
    let name = match producer.call_method0(intern!(py, "__dlpack_device__"))?.extract::<(i32, i32)>()? {
        // Ordinary memory, and that which CUDA or ROCm has pinned.
        (1 | 3 | 11, _) => "cpu".into(),
        (2, index) => format!("cuda:{index}"),
        (10, index) => format!("hip:{index}"),
        (other, _) => {
            return Err(PyBufferError::new_err(format!("no backend has DLPack's device type {other}")));
        }
    };
    let stream = py
        .detach(|| our_stream(anyaccel::select_device(Some(&name), Requirements::NONE)?))
        .map_err(refuse)?;

    let options = [(intern!(py, "stream"), stream.to_dlpack().map_err(refuse)?)].into_py_dict(py)?;
    options.set_item(intern!(py, "max_version"), (1, 0))?;
    let capsule = producer.call_method(intern!(py, "__dlpack__"), (), Some(&options)).or_else(|error| {
        if !error.is_instance_of::<PyTypeError>(py) {
            return Err(error);
        }
        // It is older than DLPack 1.
        options.del_item("max_version")?;
        producer.call_method("__dlpack__", (), Some(&options))
    })?;

    let tensor = exit::guard(capsule::take(&capsule)?);
    let (dtype, shape) = (Dtype::of(&tensor)?, tensor.shape().to_vec());
    // SAFETY: the producer has made `stream` wait for the contents, and the caller is told not to race with our work.
    let bytes = unsafe { (dtype.import)(tensor, &stream) }.map_err(refuse)?;
    Ok(Array::new(bytes, dtype, shape))
}
