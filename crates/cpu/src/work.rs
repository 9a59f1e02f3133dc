//! The operations that a stream runs and a graph stores.

use std::ptr::with_exposed_provenance_mut as pointer;

use anyaccel_core::driver::DriverResult;

use crate::queue::Health;

pub(crate) enum Work {
    Copy {
        dst: u64,
        src: u64,
        bytes: usize,
    },
    Write {
        dst: u64,
        data: Vec<u8>,
    },
    Fill {
        dst: u64,
        pattern: Vec<u8>,
        count: usize,
    },
    #[cfg(feature = "kernels")]
    Kernel(anyaccel_core::driver::HostBody),
    #[cfg(feature = "blas")]
    Product(Box<crate::blas::Product>),
    #[cfg(feature = "kernels")]
    Source(Box<crate::kernel::Bound>),
    #[cfg(feature = "collectives")]
    Collective(Box<dyn Fn() -> DriverResult + Send + Sync>),
}

impl Work {
    /// # Safety
    /// It must run at its place in its stream, with its memory still allocated.
    pub(crate) unsafe fn run(&self, health: &Health) -> DriverResult {
        // SAFETY: addresses are host addresses, and core orders the work and keeps the ranges allocated and apart.
        unsafe {
            match *self {
                Self::Copy { dst, src, bytes } => {
                    let _copying = health.begin_copy()?;
                    pointer::<u8>(dst as usize).copy_from_nonoverlapping(pointer(src as usize), bytes);
                }
                Self::Write { dst, ref data } => {
                    pointer::<u8>(dst as usize).copy_from_nonoverlapping(data.as_ptr(), data.len())
                }
                Self::Fill { dst, ref pattern, count } => {
                    let bytes =
                        std::slice::from_raw_parts_mut(pointer::<u8>(dst as usize), pattern.len() * count);
                    bytes[..pattern.len()].copy_from_slice(pattern);
                    let mut filled = pattern.len();
                    while filled < bytes.len() {
                        let more = filled.min(bytes.len() - filled).min(64 << 10);
                        bytes.copy_within(..more, filled);
                        filled += more;
                    }
                }
                #[cfg(feature = "collectives")]
                Self::Collective(ref exchange) => exchange()?,
                #[cfg(feature = "kernels")]
                Self::Kernel(ref body) => body.run()?,
                #[cfg(feature = "blas")]
                Self::Product(ref product) => product.run(),
                #[cfg(feature = "kernels")]
                Self::Source(ref launch) => launch.run()?,
            }
        }
        Ok(())
    }
}
