//! Element types that are chosen at run time. Arrays are kept as bytes, and cast where they meet DLPack.

use anyaccel::driver::DataType;
use anyaccel::{Buffer, DlpackTensor, Error, Number, Result, Stream, bf16, f16};
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;

/// A tensor, or an error with the buffer that the call took.
type Exported = Result<DlpackTensor, Box<(Error, Buffer<u8>)>>;

pub struct Dtype {
    pub name: &'static str,
    pub size: usize,
    data_type: DataType,
    pub export: fn(Buffer<u8>, &[usize], &Stream) -> Exported,
    /// As `Buffer::from_dlpack`.
    pub import: unsafe fn(DlpackTensor, &Stream) -> Result<Buffer<u8>>,
}

static ALL: [Dtype; 12] = [
    Dtype::new::<i8>("int8"),
    Dtype::new::<i16>("int16"),
    Dtype::new::<i32>("int32"),
    Dtype::new::<i64>("int64"),
    Dtype::new::<u8>("uint8"),
    Dtype::new::<u16>("uint16"),
    Dtype::new::<u32>("uint32"),
    Dtype::new::<u64>("uint64"),
    Dtype::new::<f16>("float16"),
    Dtype::new::<bf16>("bfloat16"),
    Dtype::new::<f32>("float32"),
    Dtype::new::<f64>("float64"),
];

impl Dtype {
    const fn new<T: Number>(name: &'static str) -> Self {
        Self { name, size: size_of::<T>(), data_type: T::TYPE, export: export::<T>, import: import::<T> }
    }

    pub fn named(name: &str) -> PyResult<&'static Self> {
        ALL.iter().find(|dtype| dtype.name == name).ok_or_else(|| {
            let names = ALL.each_ref().map(|dtype| dtype.name).join(", ");
            PyValueError::new_err(format!("unknown dtype {name:?}; choose one of {names}"))
        })
    }

    pub fn of(tensor: &DlpackTensor) -> PyResult<&'static Self> {
        let found = ALL.iter().find(|dtype| dtype.data_type == tensor.data_type());
        found.ok_or_else(|| PyBufferError::new_err(format!("no array can hold {}", tensor.data_type())))
    }
}

fn export<T: Number>(bytes: Buffer<u8>, shape: &[usize], stream: &Stream) -> Exported {
    let typed = bytes.cast::<T>().map_err(|refused| (refused.error().clone(), refused.into_inner()))?;
    typed.into_dlpack(shape, stream).map_err(|refused| {
        Box::new((refused.error().clone(), refused.into_inner().cast().expect("any buffer is made of bytes")))
    })
}

unsafe fn import<T: Number>(tensor: DlpackTensor, stream: &Stream) -> Result<Buffer<u8>> {
    // SAFETY: passed on to the caller.
    Ok(unsafe { Buffer::<T>::from_dlpack(tensor, stream) }?.cast()?)
}
