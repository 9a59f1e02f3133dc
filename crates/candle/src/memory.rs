//! Memory that candle allocates and anyaccel writes.

use std::marker::PhantomData;

use anyaccel::{Buffer, Number};
use candle_core::{Result, Shape, Tensor, WithDType};

use crate::OrCandle;
use crate::device::Pair;
use crate::storage::touch;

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

/// A new tensor that nobody else has seen. candle's tensors share storage freely, so only such a one is safe to write.
pub(crate) struct Fresh<'a, T> {
    tensor: Tensor,
    pair: &'a Pair,
    elements: PhantomData<T>,
}

impl<'a, T: Element> Fresh<'a, T> {
    pub(crate) fn zeros(shape: impl Into<Shape>, pair: &'a Pair) -> Result<Self> {
        Ok(Self { tensor: Tensor::zeros(shape, T::DTYPE, &pair.candle)?, pair, elements: PhantomData })
    }

    /// Copies `part` to `offset` in a tensor of one dimension.
    pub(crate) fn set(&mut self, offset: usize, part: &Tensor) -> Result<()> {
        self.tensor.slice_set(&part.detach().contiguous()?.flatten_all()?, 0, offset)
    }

    /// Lets `queue` queue work on its memory, after candle's work so far.
    pub(crate) fn write(
        self,
        queue: impl FnOnce(&mut Buffer<T>) -> anyaccel::Result<()>,
    ) -> Result<Written<T>> {
        let Self { tensor, pair, .. } = self;
        let (address, len) = (touch(&tensor)?, tensor.elem_count());
        // SAFETY: `zeros` made `len` elements of `T` here, which the clone keeps allocated. candle has finished with
        // them (CPU) or queued its work on this stream (CUDA), and gets them back only through `Written::finish`.
        let mut buffer = unsafe { Buffer::adopt(address, len, tensor.clone(), &pair.stream) }.or_candle()?;
        queue(&mut buffer).or_candle()?;
        Ok(Written { tensor, buffer, pair: pair.clone() })
    }
}

/// A tensor with anyaccel's work queued on it.
pub(crate) struct Written<T> {
    tensor: Tensor,
    buffer: Buffer<T>,
    pair: Pair,
}

impl<T: Element> Written<T> {
    /// Gives the tensor to candle, whose work is ordered after ours.
    pub(crate) fn finish(self) -> Result<Tensor> {
        if self.pair.candle.is_cpu() {
            anyaccel::Wait::wait(&self.buffer.ready_event().or_candle()?).or_candle()?;
        } else {
            // A use on candle's stream makes that stream wait. Touching then tells candle's other streams.
            self.pair.stream.lend((&self.buffer,), |_, _| ()).or_candle()?;
            touch(&self.tensor)?;
        }
        Ok(self.tensor)
    }
}
