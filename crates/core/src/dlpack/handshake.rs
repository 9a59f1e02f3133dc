//! Devices and streams as the Python array API's `__dlpack_device__` and `__dlpack__` number them.

use super::abi::{CPU, CUDA, CUDA_PINNED, ROCM, ROCM_PINNED};
use crate::device::Device;
use crate::driver::RawStream;
use crate::stream::Stream;
use crate::stream::pool::Pools;
use crate::{Error, Result};

const BACKENDS: [(&str, i32); 3] = [("cpu", CPU), ("cuda", CUDA), ("hip", ROCM)];
/// The consumer asks for no ordering.
const UNORDERED: i64 = -1;

/// Pinned memory is the CPU's, whose id means nothing.
pub(super) fn plain_device(device: (i32, i32)) -> (i32, i32) {
    if matches!(device.0, CPU | CUDA_PINNED | ROCM_PINNED) { (CPU, 0) } else { device }
}

pub(super) fn device_name(device: (i32, i32)) -> String {
    let (device_type, id) = plain_device(device);
    match BACKENDS.iter().find(|(_, known)| *known == device_type) {
        Some((name, _)) => format!("{name}:{id}"),
        None => format!("device {id} of DLPack's type {device_type}"),
    }
}

impl Device {
    /// DLPack's device type and id: what `__dlpack_device__` returns. Every CPU device is `(1, 0)`.
    ///
    /// It fails on a backend other than CUDA, ROCm and the CPU.
    pub fn to_dlpack(self) -> Result<(i32, i32)> {
        let backend = BACKENDS.iter().find(|(name, _)| *name == self.manager().label());
        let &(_, device_type) = backend.ok_or_else(|| self.unsupported("DLPack"))?;
        Ok(plain_device((device_type, self.index() as i32)))
    }
}

impl Stream {
    /// The `stream` to pass to a producer's `__dlpack__`, which then makes this stream wait for the array.
    pub fn to_dlpack(&self) -> Result<Option<i64>> {
        Ok(match (self.device().to_dlpack()?.0, self.raw().0) {
            (CPU, _) => None,
            (CUDA, 0 | 1) => Some(1),
            (_, raw) => Some(raw as i64),
        })
    }

    /// The stream that a consumer means by the `stream` that it passed to `__dlpack__`.
    ///
    /// `None`, -1, CUDA's 1 and ROCm's 0 give the default stream. So does CUDA's 2, the per-thread stream, which the driver
    /// keeps in order with the default one. On a GPU, a larger number is [adopted](Self::adopt). All else is an error.
    ///
    /// # Safety
    /// On a GPU, a number above 2 must be a stream of `device`, and stay valid until the last clone of the result is
    /// dropped. A tensor that is exported on it holds one.
    pub unsafe fn from_dlpack(device: Device, stream: Option<i64>) -> Result<Self> {
        let allowed = match (device.to_dlpack()?.0, stream.unwrap_or(UNORDERED)) {
            (_, UNORDERED) | (CUDA, 1 | 2) | (ROCM, 0) => return Ok(Pools::of(device)?.default_stream()),
            // SAFETY: passed on to the caller.
            (CUDA | ROCM, raw @ 3..) => return unsafe { Self::adopt(device, RawStream(raw as usize)) },
            (CUDA, _) => "None, -1, 1, 2 or a stream's handle",
            (ROCM, _) => "None, -1, 0 or a stream's handle",
            _ => "None",
        };
        let stream = stream.unwrap_or(UNORDERED);
        Err(Error::invalid(format!("DLPack's stream for {device} must be {allowed}, not {stream}")))
    }
}
