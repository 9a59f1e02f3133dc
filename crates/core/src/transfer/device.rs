//! Fills and copies within one device.

use bytemuck::Pod;

use crate::Result;
use crate::device::OpenDevice;
use crate::driver::{CopyKind, StridedDriver};
use crate::memory::{View, ViewMut};
use crate::stream::{Stream, Work};

/// The driver's own, or else our kernels, which the first call compiles and loads.
pub(super) fn strided_driver(open: &'static OpenDevice) -> Option<&'static dyn StridedDriver> {
    let own = open.driver.strided();
    #[cfg(feature = "kernels")]
    let own = own.or_else(|| Some(crate::kernel::CopyKernels::of(open)?));
    own
}

pub(super) fn fill<T: Pod>(dst: ViewMut<'_, T>, value: T, stream: &Stream) -> Result<()> {
    let (address, bytes, element) = (dst.address, dst.bytes(), bytemuck::bytes_of(&value));
    if bytes == 0 {
        return stream.open().check();
    }
    let units = [4, 2, 1]
        .into_iter()
        .filter(|&unit| element.len().is_multiple_of(unit) && address.is_multiple_of(unit as u64));
    let widest = units.clone().next().unwrap_or(1);
    let repeating = units.into_iter().find(|&unit| element.chunks(unit).all(|part| *part == element[..unit]));
    let strided = if repeating.is_none() { strided_driver(stream.open()) } else { None };
    stream.submit(Work::Device("fill"), &[dst.into_overwrite()], |raw| {
        // SAFETY: every range is aligned to its unit and within the buffer, whose history keeps it allocated.
        stream.open().call(|driver| unsafe {
            if let Some(unit) = repeating {
                return driver.fill(raw, address, &element[..unit], bytes / unit);
            }
            if let Some(strided) = strided {
                return strided.fill_elements(raw, address, element, bytes / element.len());
            }
            // Drivers repeat at most four bytes, so write one element in parts and keep doubling it.
            for (index, part) in element.chunks(widest).enumerate() {
                driver.fill(raw, address + (index * widest) as u64, part, 1)?;
            }
            let mut filled = element.len();
            while filled < bytes {
                let more = filled.min(bytes - filled);
                driver.copy(raw, CopyKind::OnDevice, address + filled as u64, address, more)?;
                filled += more;
            }
            Ok(())
        })
    })
}

/// Both ranges are on the stream's device, and have the same length, which is not zero.
pub(super) fn copy<T>(dst: ViewMut<'_, T>, src: View<'_, T>, stream: &Stream) -> Result<()> {
    let address = dst.address;
    stream.submit(Work::Device("copy"), &[dst.into_overwrite(), src.read()], |raw| {
        // SAFETY: the borrows keep the ranges apart, and the histories keep them allocated.
        stream
            .open()
            .call(|driver| unsafe { driver.copy(raw, CopyKind::OnDevice, address, src.address, src.bytes()) })
    })
}
