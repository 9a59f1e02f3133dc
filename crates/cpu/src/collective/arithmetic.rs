//! Reductions over raw bytes. Types of fewer than 32 bits are combined as wider ones, and rounded once.

use anyaccel_core::driver::{DataType, Reduction};
use anyaccel_core::{bf16, f16};

/// The bytes of what `change` makes of each element.
macro_rules! convert {
    ($bytes:expr, $from:ty, $change:expr) => {{
        let elements = $bytes.chunks_exact(size_of::<$from>()).map(bytemuck::pod_read_unaligned::<$from>);
        bytemuck::cast_slice(&elements.map($change).collect::<Vec<_>>()).to_vec()
    }};
}

/// The elements in the type in which they are combined, and that type.
pub(super) fn widen(data_type: DataType, bytes: &[u8]) -> (DataType, Vec<u8>) {
    match data_type {
        DataType::I8 => (DataType::I32, convert!(bytes, i8, i32::from)),
        DataType::U8 => (DataType::U32, convert!(bytes, u8, u32::from)),
        DataType::I16 => (DataType::I32, convert!(bytes, i16, i32::from)),
        DataType::U16 => (DataType::U32, convert!(bytes, u16, u32::from)),
        DataType::F16 => (DataType::F32, convert!(bytes, f16, f32::from)),
        DataType::Bf16 => (DataType::F32, convert!(bytes, bf16, f32::from)),
        wide => (wide, bytes.to_vec()),
    }
}

/// Turns the combined elements of `ranks` ranks back into `data_type`, dividing them for an average.
pub(super) fn finish(data_type: DataType, reduction: Reduction, ranks: u32, wide: Vec<u8>) -> Vec<u8> {
    let divisor = if reduction == Reduction::Average { ranks } else { 1 };
    match data_type {
        DataType::I8 => convert!(wide, i32, |x| (x / divisor as i32) as i8),
        DataType::U8 => convert!(wide, u32, |x| (x / divisor) as u8),
        DataType::I16 => convert!(wide, i32, |x| (x / divisor as i32) as i16),
        DataType::U16 => convert!(wide, u32, |x| (x / divisor) as u16),
        DataType::F16 => convert!(wide, f32, |x| f16::from_f32(x / divisor as f32)),
        DataType::Bf16 => convert!(wide, f32, |x| bf16::from_f32(x / divisor as f32)),
        _ if divisor == 1 => wide,
        DataType::I32 => convert!(wide, i32, |x| x / divisor as i32),
        DataType::U32 => convert!(wide, u32, |x| x / divisor),
        DataType::I64 => convert!(wide, i64, |x| x / i64::from(divisor)),
        DataType::U64 => convert!(wide, u64, |x| x / u64::from(divisor)),
        DataType::F32 => convert!(wide, f32, |x| x / divisor as f32),
        _ => convert!(wide, f64, |x| x / f64::from(divisor)),
    }
}

/// Combines the ranks' parts in order, so that every rank gets the same bits.
pub(super) fn reduce(data_type: DataType, reduction: Reduction, parts: &[&[u8]]) -> Vec<u8> {
    let (wide, mut total) = widen(data_type, parts[0]);
    for part in &parts[1..] {
        let part = widen(data_type, part).1;
        macro_rules! combine {
            ($number:ty, $add:expr, $multiply:expr) => {
                match reduction {
                    Reduction::Product => fold::<$number>(&mut total, &part, $multiply),
                    Reduction::Min => fold(&mut total, &part, <$number>::min),
                    Reduction::Max => fold(&mut total, &part, <$number>::max),
                    _ => fold::<$number>(&mut total, &part, $add),
                }
            };
        }
        match wide {
            DataType::I32 => combine!(i32, i32::wrapping_add, i32::wrapping_mul),
            DataType::U32 => combine!(u32, u32::wrapping_add, u32::wrapping_mul),
            DataType::I64 => combine!(i64, i64::wrapping_add, i64::wrapping_mul),
            DataType::U64 => combine!(u64, u64::wrapping_add, u64::wrapping_mul),
            DataType::F32 => combine!(f32, |a, b| a + b, |a, b| a * b),
            _ => combine!(f64, |a, b| a + b, |a, b| a * b),
        }
    }
    finish(data_type, reduction, parts.len() as u32, total)
}

fn fold<T: bytemuck::Pod>(total: &mut [u8], part: &[u8], combine: impl Fn(T, T) -> T) {
    for (total, part) in total.chunks_exact_mut(size_of::<T>()).zip(part.chunks_exact(size_of::<T>())) {
        let combined = combine(bytemuck::pod_read_unaligned(total), bytemuck::pod_read_unaligned(part));
        total.copy_from_slice(bytemuck::bytes_of(&combined));
    }
}
