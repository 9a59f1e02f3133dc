//! The types of elements, and how the host converts one to another. `include/ops/element.h` does that on a device.

use anyaccel_core::{MatMulElement, Number, bf16, f16};

/// An element that these operations take: an integer of 8 to 64 bits, `f16`, `bf16`, `f32` or `f64`.
pub trait Element: Number + Send + Sync + sealed::Element {}

/// An element that a model computes with: `f32`, `f16` or `bf16`.
pub trait Float: Element + MatMulElement + MatMulElement<f32> {}

impl Float for f32 {}
impl Float for f16 {}
impl Float for bf16 {}

pub(crate) mod sealed {
    /// Any element, with no loss.
    #[derive(Clone, Copy)]
    pub enum Value {
        Signed(i64),
        Unsigned(u64),
        Single(f32),
        Double(f64),
    }

    pub trait Element: Copy {
        /// Its name in a kernel's source.
        const C_NAME: &'static str;

        fn to_value(self) -> Value;
        fn from_value(value: Value) -> Self;
    }
}

use sealed::Value;

impl Value {
    /// An `f32` that rounds to 16 bits as this does. Rounding to the nearest twice would not: an inexact one is odd.
    #[inline(always)]
    pub(crate) fn to_odd(self) -> f32 {
        let integer = |magnitude: u64| {
            let lost = (1 << 40u32.saturating_sub(magnitude.leading_zeros())) - 1;
            ((magnitude | ((magnitude & lost) + lost)) & !lost) as f32
        };
        match self {
            Self::Signed(value) => integer(value.unsigned_abs()).copysign(value as f32),
            Self::Unsigned(value) => integer(value),
            Self::Double(value) if f64::from(value as f32) != value && !value.is_nan() => {
                let near = value as f32;
                f32::from_bits((near.to_bits() - u32::from(f64::from(near).abs() > value.abs())) | 1)
            }
            _ => sealed::Element::from_value(self),
        }
    }
}

macro_rules! cast {
    ($value:expr, $type:ty) => {
        match $value {
            Value::Signed(value) => value as $type,
            Value::Unsigned(value) => value as $type,
            Value::Single(value) => value as $type,
            Value::Double(value) => value as $type,
        }
    };
}

macro_rules! elements {
    ($($type:ty = $name:literal, $kind:ident, |$value:ident| $from:expr;)*) => {$(
        impl Element for $type {}

        impl sealed::Element for $type {
            const C_NAME: &'static str = $name;

            #[inline(always)]
            fn to_value(self) -> Value {
                Value::$kind(self.into())
            }

            #[inline(always)]
            fn from_value($value: Value) -> Self {
                $from
            }
        }
    )*};
}

elements! {
    i8 = "int8_t", Signed, |value| cast!(value, i8);
    i16 = "int16_t", Signed, |value| cast!(value, i16);
    i32 = "int32_t", Signed, |value| cast!(value, i32);
    i64 = "int64_t", Signed, |value| cast!(value, i64);
    u8 = "uint8_t", Unsigned, |value| cast!(value, u8);
    u16 = "uint16_t", Unsigned, |value| cast!(value, u16);
    u32 = "uint32_t", Unsigned, |value| cast!(value, u32);
    u64 = "uint64_t", Unsigned, |value| cast!(value, u64);
    f16 = "half", Single, |value| f16::from_f32(value.to_odd());
    bf16 = "nv_bfloat16", Single, |value| {
        // `half` rounds with branches, which keep a loop from being vectorized.
        let (single, bits) = (value.to_odd(), value.to_odd().to_bits());
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
        bf16::from_bits(if single.is_nan() { 0x7fff } else { rounded as u16 })
    };
    f32 = "float", Single, |value| {
        let near = cast!(value, f32);
        if near.is_nan() { f32::from_bits(u32::MAX >> 1) } else { near }
    };
    f64 = "double", Double, |value| {
        let near = cast!(value, f64);
        if near.is_nan() { f64::from_bits(u64::MAX >> 1) } else { near }
    };
}
