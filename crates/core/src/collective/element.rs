//! The Rust types of a collective's elements.

use std::any::TypeId;

use half::{bf16, f16};

use crate::driver::DataType;

/// An element of a reduction: an integer of 8 to 64 bits, `f16`, `bf16`, `f32` or `f64`.
pub trait Number: bytemuck::Pod + sealed::Sealed {
    /// Its name in [`CollectiveSupport::types`](crate::driver::CollectiveSupport::types).
    const TYPE: DataType;
}

mod sealed {
    /// Engines rely on `TYPE` having the type's size.
    pub trait Sealed {}
}

macro_rules! numbers {
    ($($number:ty = $name:ident),*) => {
        $(
            impl sealed::Sealed for $number {}
            impl Number for $number {
                const TYPE: DataType = DataType::$name;
            }
        )*

        /// The type and the count as which `len` elements travel. What is no number travels as bytes.
        pub(super) fn describe<T: bytemuck::Pod>(len: usize) -> (DataType, usize) {
            $(if TypeId::of::<T>() == TypeId::of::<$number>() {
                return (DataType::$name, len);
            })*
            (DataType::U8, len * size_of::<T>())
        }
    };
}

numbers!(
    i8 = I8,
    u8 = U8,
    i16 = I16,
    u16 = U16,
    i32 = I32,
    u32 = U32,
    i64 = I64,
    u64 = U64,
    f16 = F16,
    bf16 = Bf16,
    f32 = F32,
    f64 = F64
);
