//! The Rust types of a product's elements.

use half::{bf16, f16};

use crate::driver::DataType;

/// An element of the factors of a [`MatMul`](crate::MatMul) whose output has elements of `Output`.
///
/// `f32`, `f64`, `f16` and `bf16` each give themselves, and the last two also give `f32`.
#[diagnostic::on_unimplemented(
    message = "matrices of `{Self}` cannot be multiplied into one of `{Output}`",
    note = "use f32, f64, f16 or bf16 throughout, or f16 or bf16 with an output of f32"
)]
pub trait MatMulElement<Output = Self>: sealed::Element<Output> {}

pub(super) mod sealed {
    pub trait Element<Output>: bytemuck::Pod {
        /// The input's and the output's.
        const TYPES: (super::DataType, super::DataType);
        const ONE: Output;
    }
}

macro_rules! elements {
    ($($input:ty => $output:ty = $input_type:ident $output_type:ident $one:expr,)*) => {$(
        impl MatMulElement<$output> for $input {}
        impl sealed::Element<$output> for $input {
            const TYPES: (DataType, DataType) = (DataType::$input_type, DataType::$output_type);
            const ONE: $output = $one;
        }
    )*};
}

elements! {
    f32 => f32 = F32 F32 1.0,
    f64 => f64 = F64 F64 1.0,
    f16 => f16 = F16 F16 f16::ONE,
    bf16 => bf16 = Bf16 Bf16 bf16::ONE,
    f16 => f32 = F16 F32 1.0,
    bf16 => f32 = Bf16 F32 1.0,
}
