//! Turning a sum into an average with a kernel, for an engine that cannot.

use half::{bf16, f16};

use crate::driver::DataType;
use crate::{Buffer, Device, Grid, Kernel, Program, Result, Stream};

pub(super) struct Divider(Kernel);

impl Divider {
    pub(super) fn new(device: Device) -> Result<Self> {
        Kernel::new(&Program::source(include_str!("average.cu")), "divide", divide, device).map(Self)
    }

    /// Queues dividing `bytes` bytes of elements by `ranks`.
    ///
    /// # Safety
    /// The elements are at `address` on the stream's device, and nothing else uses them until this has run.
    pub(super) unsafe fn launch(
        &self,
        (address, bytes): (u64, usize),
        data_type: DataType,
        ranks: u32,
        stream: &Stream,
    ) -> Result<()> {
        let len = bytes / data_type.size();
        // SAFETY: passed on to the caller. The kernel takes these arguments, and stays below `len`.
        unsafe {
            let mut sums = Buffer::<u8>::adopt(address, bytes, (), stream)?;
            let arguments = (&mut sums, len as u64, data_type as i32, ranks as i32);
            self.0.launch(Grid::linear(len.min(1 << 22)), arguments, stream)
        }
    }
}

fn divide(data: &mut [u8], _len: u64, data_type: i32, ranks: i32) {
    fn each<T: bytemuck::Pod>(data: &mut [u8], divide: impl Fn(T) -> T) {
        bytemuck::cast_slice_mut(data).iter_mut().for_each(|sum| *sum = divide(*sum));
    }
    macro_rules! by {
        ($number:ty, $wide:ty) => {
            each(data, |sum: $number| (sum as $wide / ranks as $wide) as $number)
        };
    }
    match DataType::ALL[data_type as usize] {
        DataType::I8 => by!(i8, i32),
        DataType::U8 => by!(u8, u32),
        DataType::I16 => by!(i16, i32),
        DataType::U16 => by!(u16, u32),
        DataType::I32 => by!(i32, i32),
        DataType::U32 => by!(u32, u32),
        DataType::I64 => by!(i64, i64),
        DataType::U64 => by!(u64, u64),
        DataType::F16 => each(data, |sum: f16| f16::from_f32(sum.to_f32() / ranks as f32)),
        DataType::Bf16 => each(data, |sum: bf16| bf16::from_f32(sum.to_f32() / ranks as f32)),
        DataType::F32 => by!(f32, f32),
        DataType::F64 => by!(f64, f64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rust_body_divides_each_kind_of_number() {
        fn thirds<T: crate::Number>(mut sums: [T; 2]) -> [T; 2] {
            divide(bytemuck::cast_slice_mut(&mut sums), 2, T::TYPE as i32, 3);
            sums
        }
        assert_eq!((thirds([-7i8, 127]), thirds([u64::MAX, 2])), ([-2, 42], [u64::MAX / 3, 0]));
        assert_eq!(thirds([bf16::from_f32(6.0), bf16::INFINITY]), [bf16::from_f32(2.0), bf16::INFINITY]);
        assert_eq!(thirds([1.5f64, -9.0]), [0.5, -3.0]);
    }
}
