//! Where candle's storage is.

use std::cell::Cell;

use candle_core::backend::BackendDevice;
use candle_core::{CpuStorage, DType, Device, InplaceOp1, Layout, Result, Shape, Storage, Tensor, bail};

use crate::memory::{Element, by_dtype};

const NO_SUCH_BUFFERS: &str = "anyaccel has no buffers of this tensor's type";

/// Gives `$value` for the elements of any type that the two libraries share.
macro_rules! of_each_variant {
    ($storage:expr, $kind:ident, |$elements:ident| $value:expr) => {
        of_each_variant!($storage, $kind, $elements, $value, U8 U32 I16 I32 I64 BF16 F16 F32 F64)
    };
    ($storage:expr, $kind:ident, $elements:ident, $value:expr, $($variant:ident)*) => {
        match $storage {
            $($kind::$variant($elements) => $value,)*
            _ => bail!("{NO_SUCH_BUFFERS}"),
        }
    };
}

/// New storage for a tensor of these dimensions.
pub(crate) fn zeros(dims: &[usize], dtype: DType, device: &Device) -> Result<Storage> {
    // candle multiplies them unchecked, from either end.
    let bytes = dims.iter().try_fold(dtype.size_in_bytes(), |bytes, &len| bytes.checked_mul(len.max(1)));
    if bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
        bail!("a tensor of shape {dims:?} is too large")
    }
    let shape = Shape::from(dims);
    Ok(match device {
        Device::Cpu => Storage::Cpu(by_dtype!(dtype, zeros_on_host(&shape), bail!("{NO_SUCH_BUFFERS}"))?),
        _ => Storage::Cuda(device.as_cuda_device()?.zeros_impl(&shape, dtype)?),
    })
}

/// candle's own way ends the process when there is no room.
fn zeros_on_host<T: Element>(shape: &Shape) -> Result<CpuStorage> {
    match bytemuck::try_zeroed_vec::<T>(shape.elem_count()) {
        Ok(zeros) => Ok(T::to_cpu_storage_owned(zeros)),
        Err(()) => bail!("a tensor of shape {shape:?} is too large for the host's memory"),
    }
}

/// The address of `storage`, and its length in elements. candle counts this as a read, at this point of its stream.
pub(crate) fn read(storage: &Storage) -> Result<(u64, usize)> {
    Ok(match storage {
        Storage::Cpu(storage) => of_each_variant!(storage, CpuStorage, |vector| (
            vector.as_ptr().expose_provenance() as u64,
            vector.len()
        )),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => {
            use candle_core::cuda::CudaStorageSlice;
            use candle_core::cuda::cudarc::driver::DevicePtr;

            let stream = storage.device.cuda_stream();
            of_each_variant!(&storage.slice, CudaStorageSlice, |slice| {
                if slice.stream().cu_stream() != stream.cu_stream() {
                    bail!("a tensor's memory was not allocated on its device's stream; copy it with candle")
                }
                (slice.device_ptr(&stream).0, slice.len())
            })
        }
        _ => bail!("anyaccel cannot reach the tensors of {:?}", storage.device().location()),
    })
}

/// The address of `storage`. candle counts this as a write, at this point of its stream.
pub(crate) fn write(storage: &mut Storage) -> Result<u64> {
    match storage {
        Storage::Cpu(storage) => write_cpu(storage),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => write_cuda(storage),
        _ => bail!("anyaccel cannot reach the tensors of {:?}", storage.device().location()),
    }
}

fn write_cpu(storage: &mut CpuStorage) -> Result<u64> {
    Ok(of_each_variant!(storage, CpuStorage, |vector| vector.as_mut_ptr().expose_provenance()) as u64)
}

#[cfg(feature = "cuda")]
fn write_cuda(storage: &mut candle_core::CudaStorage) -> Result<u64> {
    use candle_core::cuda::CudaStorageSlice;
    use candle_core::cuda::cudarc::driver::DevicePtrMut;

    let stream = storage.device.cuda_stream();
    Ok(of_each_variant!(&mut storage.slice, CudaStorageSlice, |slice| slice.device_ptr_mut(&stream).0))
}

/// As [`write`], for the storage of a tensor.
pub(crate) fn touch(tensor: &Tensor) -> Result<u64> {
    let address = Address(Cell::new(0));
    tensor.inplace_op1(&address)?;
    Ok(address.0.get())
}

struct Address(Cell<u64>);

impl InplaceOp1 for Address {
    fn name(&self) -> &'static str {
        "anyaccel-address"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> Result<()> {
        write_cpu(storage).map(|address| self.0.set(address))
    }

    #[cfg(feature = "cuda")]
    fn cuda_fwd(&self, storage: &mut candle_core::CudaStorage, _: &Layout) -> Result<()> {
        write_cuda(storage).map(|address| self.0.set(address))
    }
}
