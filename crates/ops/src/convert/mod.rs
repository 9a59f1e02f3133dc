//! Conversions between element types.

use anyaccel_core::driver::DataType;
use anyaccel_core::{Error, Kernel, Result, Stream, View, ViewMut, f16};
use half::slice::HalfFloatSliceExt;

use crate::Element;
use crate::element::sealed::Value;
use crate::host::{in_pieces, map};
use crate::kernels::{Kernels, program, tiles};

/// Converts each element of `source` into `target`, which has as many. The bits are the same on every backend.
///
/// | To | Result |
/// |---|---|
/// | A float | The nearest, with ties to even, rounded once. Too large a number gives an infinity, and a NaN gives the one with every bit set but the sign |
/// | An integer, from a float | Rounded toward zero, and clamped to the type's range. A NaN gives 0 |
/// | An integer, from an integer | The low bits |
/// | The same type | A copy |
///
/// ```
/// use anyaccel::{Buffer, Requirements, bf16};
///
/// let device = anyaccel::select_device(None, Requirements::KERNELS)?;
/// let wide = Buffer::from_slice(&[1.0f32, 257.0], device)?;
/// let mut narrow = Buffer::<bf16>::new(2, device)?;
/// anyaccel::ops::convert(&wide, &mut narrow, None)?;
/// assert_eq!(narrow.to_vec(None)?, [bf16::ONE, bf16::from_f32(256.0)]);
/// # Ok::<(), anyaccel::Error>(())
/// ```
pub fn convert<'a, 'b, 's, S: Element, T: Element>(
    source: impl Into<View<'a, S>>,
    target: impl Into<ViewMut<'b, T>>,
    stream: impl Into<Option<&'s Stream>>,
) -> Result<()> {
    static KERNELS: Kernels<[DataType; 2]> = Kernels::new();
    let (source, mut target) = (source.into(), target.into());
    let (len, device) = (source.len(), target.device());
    if target.len() != len {
        return Err(Error::invalid(format!("cannot convert {len} elements into {}", target.len())));
    }
    if S::TYPE == T::TYPE && source.device() == device {
        return target.copy_from(source.cast()?, stream);
    }
    let kernel = KERNELS.get(device, [S::TYPE, T::TYPE], || {
        let program = program("convert.cu", include_str!("convert.cu"));
        let threads = device.properties()?.processors;
        let body = move |source: &[S], target: &mut [T], _len: u64| {
            in_pieces(target, threads, |start, piece| on_host(&source[start..start + piece.len()], piece));
        };
        Kernel::new(&program.define("Source", S::C_NAME).define("Target", T::C_NAME), "convert", body, device)
    })?;
    let grid = tiles(len, size_of::<S>().max(size_of::<T>()));
    // SAFETY: the kernel takes these arguments, and stays below `len`, which both buffers have.
    unsafe { kernel.launch(grid, (source, target, len as u64), stream) }
}

/// Converts slices of one length.
pub(crate) fn on_host<S: Element, T: Element>(source: &[S], target: &mut [T]) {
    if S::TYPE != DataType::F16 && T::TYPE != DataType::F16 {
        return map(source, target, |element| T::from_value(element.to_value()));
    }
    // The processor's own instructions for `f16` are reached only through slices of `f32`.
    let mut singles = [0.0; 512];
    for (source, target) in source.chunks(singles.len()).zip(target.chunks_mut(singles.len())) {
        let singles = &mut singles[..source.len()];
        if S::TYPE == DataType::F16 {
            bytemuck::cast_slice::<S, f16>(source).convert_to_f32_slice(singles);
            map(singles, target, |single| T::from_value(Value::Single(single)));
        } else {
            map(source, singles, |element| element.to_value().to_odd());
            bytemuck::cast_slice_mut::<T, f16>(target).convert_from_f32_slice(singles);
        }
    }
}
