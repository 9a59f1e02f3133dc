//! Taking another library's tensor as a buffer.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::handshake::{device_name, plain_device};
use super::tensor::{DlpackTensor, on_drop};
use crate::collective::Number;
use crate::memory::{Buffer, Returned};
use crate::process::{Table, Worker, fork};
use crate::stream::Stream;
use crate::{Error, Result};

/// How long the deleters' thread lets more tensors gather. Waking it for each would take as long as importing one.
const GATHER: Duration = Duration::from_micros(200);

impl<T: Number> Buffer<T> {
    /// Takes another library's tensor, with no copy. It must hold aligned elements of `T` on the stream's device.
    ///
    /// Work queued on `stream` so far counts as its last write. Once the buffer is gone and its work has run, the
    /// tensor's deleter is called on a thread that does nothing else and holds no lock, so it may wait for Python's GIL.
    ///
    /// # Safety
    /// The contents must be initialized, and ready for work on `stream`: a producer sees to that when it is given
    /// [`Stream::to_dlpack`]. As with [`adopt`](Self::adopt), other code may go on using the memory only in ways that
    /// are ordered with this buffer's work.
    pub unsafe fn from_dlpack(tensor: DlpackTensor, stream: &Stream) -> Result<Self, Returned<DlpackTensor>> {
        if let Err(error) = check_fit::<T>(&tensor, stream) {
            return Err(Returned::new(error, tensor));
        }
        let (address, len) = (tensor.address, tensor.shape.iter().product());
        // `adopt` drops its owner when it fails, so the tensor moves in afterwards.
        let owner = Arc::new(Mutex::new(None));
        // SAFETY: the tensor keeps `len` elements at `address` on this device, and the caller vouches for their use.
        match unsafe { Self::adopt(address, len, owner.clone(), stream) } {
            Ok(buffer) => {
                *owner.lock() = Some(on_drop(move || delete_apart(tensor)));
                Ok(buffer)
            }
            Err(error) => Err(Returned::new(error, tensor)),
        }
    }
}

fn check_fit<T: Number>(tensor: &DlpackTensor, stream: &Stream) -> Result<()> {
    if plain_device(tensor.device) != stream.device().to_dlpack()? {
        let (expected, found) = (stream.device().to_string(), device_name(tensor.device));
        return Err(Error::WrongDevice { what: "the DLPack tensor", expected, found });
    }
    if tensor.data_type != T::TYPE {
        return Err(Error::invalid(format!("the DLPack tensor holds {}, not {}", tensor.data_type, T::TYPE)));
    }
    Ok(())
}

/// A deleter may wait for a thread that is itself waiting for a callback, so it does not run among those.
fn delete_apart(tensor: DlpackTensor) {
    static BY_GENERATION: Table<(Worker, AtomicBool)> = Table::new();
    let (deleters, is_gathering) =
        BY_GENERATION.get_or_init(fork::watch(), || (Worker::new("anyaccel-dlpack"), AtomicBool::new(false)));
    let tensor = std::mem::ManuallyDrop::new(tensor);
    if let Err(error) = deleters.run(move || drop(std::mem::ManuallyDrop::into_inner(tensor))) {
        tracing::error!("the memory of a DLPack tensor is leaked: {error}");
    } else if !is_gathering.swap(true, Ordering::Relaxed) {
        // If this fails, later tensors are only deleted sooner.
        let _ = deleters.run(|| {
            std::thread::sleep(GATHER);
            is_gathering.store(false, Ordering::Relaxed);
        });
    }
}
