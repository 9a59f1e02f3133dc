//! Where candle's storage is.

use anyaccel::Number;
use candle_core::backend::BackendDevice;
use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, WithDType, bail};

/// Calls `$function::<T>` for the element type of `$dtype`, or gives `$other` if the two libraries do not share it.
macro_rules! by_dtype {
    ($dtype:expr, $function:ident $arguments:tt, $other:expr) => {
        match $dtype {
            candle_core::DType::U8 => $function::<u8> $arguments,
            candle_core::DType::U32 => $function::<u32> $arguments,
            candle_core::DType::I16 => $function::<i16> $arguments,
            candle_core::DType::I32 => $function::<i32> $arguments,
            candle_core::DType::I64 => $function::<i64> $arguments,
            candle_core::DType::BF16 => $function::<anyaccel::bf16> $arguments,
            candle_core::DType::F16 => $function::<anyaccel::f16> $arguments,
            candle_core::DType::F32 => $function::<f32> $arguments,
            candle_core::DType::F64 => $function::<f64> $arguments,
            _ => $other,
        }
    };
}

pub(crate) use by_dtype;

/// An element that both libraries know.
pub(crate) trait Element: Number + WithDType {}

impl<T: Number + WithDType> Element for T {}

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
        Ok(zeros) => {
            #[cfg(target_os = "linux")]
            prefer_huge_pages(bytemuck::cast_slice(&zeros));
            Ok(T::to_cpu_storage_owned(zeros))
        }
        Err(()) => bail!("a tensor of shape {shape:?} is too large for the host's memory"),
    }
}

/// Faulting in small pages takes several times as long as the copy or the collective that writes them.
#[cfg(target_os = "linux")]
fn prefer_huge_pages(memory: &[u8]) {
    const HUGE_PAGE: usize = 2 << 20;
    let aligned = memory.get(memory.as_ptr().align_offset(HUGE_PAGE)..).unwrap_or_default();
    let bytes = aligned.len() / HUGE_PAGE * HUGE_PAGE;
    if bytes > 0 {
        // SAFETY: the range is within the slice, and the advice changes no contents. If it is refused, small pages serve.
        unsafe { libc::madvise(aligned.as_ptr().cast_mut().cast(), bytes, libc::MADV_HUGEPAGE) };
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
    Ok(match storage {
        Storage::Cpu(storage) => {
            of_each_variant!(storage, CpuStorage, |vector| vector.as_mut_ptr().expose_provenance() as u64)
        }
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => {
            use candle_core::cuda::CudaStorageSlice;
            use candle_core::cuda::cudarc::driver::DevicePtrMut;

            let stream = storage.device.cuda_stream();
            of_each_variant!(&mut storage.slice, CudaStorageSlice, |slice| slice.device_ptr_mut(&stream).0)
        }
        _ => bail!("anyaccel cannot reach the tensors of {:?}", storage.device().location()),
    })
}
