//! Pairs each of our devices with one of candle's.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyaccel::{DeviceManager, Stream};
use candle_core::{Device, Result, Tensor, bail};

use crate::OrCandle;

/// A candle device, and the stream through which anyaccel works with its tensors. On a GPU that is candle's own.
#[derive(Clone)]
pub(crate) struct Pair {
    pub(crate) candle: Device,
    pub(crate) stream: Stream,
}

/// Kept for good: candle refuses to mix the tensors of two handles of one GPU, and an adopted stream must stay valid.
fn pairs() -> MutexGuard<'static, Vec<Pair>> {
    static PAIRS: Mutex<Vec<Pair>> = Mutex::new(Vec::new());
    PAIRS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The candle device meant for this rank, by `ANYACCEL_DEVICE`, the scheduler and the launcher.
pub fn assigned_device() -> Result<Device> {
    device_for(anyaccel::manager().and_then(|manager| manager.assigned_device()).or_candle()?)
}

/// The candle device for one of anyaccel's: the same one at every call.
///
/// It is an error if candle cannot run there. It runs on the CPU, and with the `cuda` feature on CUDA.
pub fn device_for(device: anyaccel::Device) -> Result<Device> {
    Ok(Pair::of_ours(device)?.candle)
}

impl Pair {
    pub(crate) fn of_ours(device: anyaccel::Device) -> Result<Self> {
        let mut pairs = pairs();
        if let Some(known) = pairs.iter().find(|pair| pair.stream.device() == device) {
            return Ok(known.clone());
        }
        let pair = match device.manager().name() {
            "cpu" => {
                Self { candle: Device::Cpu, stream: device.manager().default_stream(device).or_candle()? }
            }
            "cuda" => Self::open_cuda(device)?,
            _ => bail!("candle cannot run on {device}; use a CUDA device, or set ANYACCEL_DEVICE=cpu"),
        };
        pairs.push(pair.clone());
        Ok(pair)
    }

    pub(crate) fn of_candles(device: &Device) -> Result<Self> {
        if device.is_cpu() {
            return Self::of_ours(anyaccel::CpuManager::new().device(0).or_candle()?);
        }
        match pairs().iter().find(|pair| pair.candle.same_device(device)) {
            Some(known) => Ok(known.clone()),
            None => bail!(
                "{:?} was not opened by anyaccel-candle; get the device from `assigned_device` or `device_for`",
                device.location()
            ),
        }
    }

    /// Refuses a tensor of another device.
    pub(crate) fn own(&self, tensor: &Tensor) -> Result<()> {
        if !tensor.device().same_device(&self.candle) {
            bail!(
                "a tensor on {:?} is not on the device that `device_for` gives for {}; move it there",
                tensor.device().location(),
                self.stream.device()
            )
        }
        Ok(())
    }

    #[cfg(feature = "cuda")]
    fn open_cuda(device: anyaccel::Device) -> Result<Self> {
        // anyaccel opens it first, as its errors say more.
        device.raw().or_candle()?;
        // `Device::new_cuda` would use another stream on each thread.
        let candle = Device::new_cuda_with_stream(device.index() as usize)?;
        let raw = anyaccel::RawStream::from_ptr(candle.as_cuda_device()?.cuda_stream().cu_stream());
        // SAFETY: both libraries use the primary context of this ordinal, and `pairs` keeps the stream for good.
        let stream = unsafe { Stream::adopt(device, raw) }.or_candle()?;
        Ok(Self { candle, stream })
    }

    #[cfg(not(feature = "cuda"))]
    fn open_cuda(device: anyaccel::Device) -> Result<Self> {
        bail!(
            "candle needs anyaccel-candle's `cuda` feature to run on {device}; enable it, or set ANYACCEL_DEVICE=cpu"
        )
    }
}
