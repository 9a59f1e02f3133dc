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

/// What new storage holds.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Contents {
    Zeros,
    /// On the CPU its vector stays empty, with room for the elements, until [`assume_written`].
    Unwritten,
}

/// New storage for a tensor of these dimensions.
pub(crate) fn new(dims: &[usize], dtype: DType, device: &Device, contents: Contents) -> Result<Storage> {
    // candle multiplies them unchecked, from either end.
    let bytes = dims.iter().try_fold(dtype.size_in_bytes(), |bytes, &len| bytes.checked_mul(len.max(1)));
    if bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
        bail!("a tensor of shape {dims:?} is too large")
    }
    let shape = Shape::from(dims);
    Ok(match (device, contents) {
        (Device::Cpu, _) => {
            Storage::Cpu(by_dtype!(dtype, on_host(&shape, contents), bail!("{NO_SUCH_BUFFERS}"))?)
        }
        (_, Contents::Zeros) => Storage::Cuda(device.as_cuda_device()?.zeros_impl(&shape, dtype)?),
        (_, Contents::Unwritten) => {
            // SAFETY: the host has no reference to a GPU's memory, and any bits are an element.
            Storage::Cuda(unsafe { device.as_cuda_device()?.alloc_uninit(&shape, dtype) }?)
        }
    })
}

/// candle's own way ends the process when there is no room.
fn on_host<T: Element>(shape: &Shape, contents: Contents) -> Result<CpuStorage> {
    let (len, mut vector) = (shape.elem_count(), Vec::<T>::new());
    let has_room = match contents {
        Contents::Zeros => bytemuck::try_zeroed_vec(len).map(|zeros| vector = zeros).is_ok(),
        Contents::Unwritten => vector.try_reserve_exact(len).is_ok(),
    };
    if !has_room {
        bail!("a tensor of shape {shape:?} is too large for the host's memory")
    }
    #[cfg(target_os = "linux")]
    prefer_huge_pages(&mut vector);
    Ok(T::to_cpu_storage_owned(vector))
}

/// # Safety
/// It was made with `len` elements, and all have been written.
pub(crate) unsafe fn assume_written(storage: &mut Storage, len: usize) -> Result<()> {
    if let Storage::Cpu(storage) = storage {
        // SAFETY: passed on to the caller.
        of_each_variant!(storage, CpuStorage, |vector| unsafe { vector.set_len(len) });
    }
    Ok(())
}

/// Faulting in small pages takes several times as long as the copy or the collective that writes them.
#[cfg(target_os = "linux")]
fn prefer_huge_pages<T>(vector: &mut Vec<T>) {
    const HUGE_PAGE: usize = 2 << 20;
    let start = vector.as_mut_ptr().cast::<u8>();
    let skipped = start.align_offset(HUGE_PAGE);
    let bytes = (vector.capacity() * size_of::<T>()).saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
    if bytes > 0 {
        // SAFETY: the range is within the vector, and the advice changes no contents. If it is refused, small pages serve.
        unsafe { libc::madvise(start.add(skipped).cast(), bytes, libc::MADV_HUGEPAGE) };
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
