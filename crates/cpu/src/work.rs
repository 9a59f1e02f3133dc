//! The operations that a stream runs and a graph stores.

use anyaccel_core::driver::{DefaultFloatMode, DriverResult};
use smallvec::SmallVec;

use crate::copy;
use crate::queue::Queue;
use crate::strided::Tiles;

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
        element: SmallVec<[u8; 16]>,
        count: usize,
    },
    Strided(Box<Tiles>),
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
    /// Whether it takes less time than handing it to another thread does.
    pub(crate) fn is_brief(&self) -> bool {
        match self {
            Self::Copy { bytes, .. } => copy::is_brief(*bytes),
            Self::Fill { element, count, .. } => copy::is_brief(element.len() * count),
            Self::Strided(tiles) => copy::is_brief(tiles.cost()),
            #[cfg(feature = "blas")]
            Self::Product(product) => product.is_brief(),
            _ => false,
        }
    }

    pub(crate) fn is_users_code(&self) -> bool {
        match self {
            #[cfg(feature = "kernels")]
            Self::Kernel(_) | Self::Source(_) => true,
            _ => false,
        }
    }

    /// # Safety
    /// It must run at its place in `queue`, with its memory still allocated.
    pub(crate) unsafe fn run(&self, queue: &Queue) -> DriverResult {
        // The result must not depend on which thread runs this, or on which one started that thread.
        let _mode = DefaultFloatMode::enter();
        // SAFETY: addresses are host addresses, and core orders the work and keeps the ranges allocated and apart.
        unsafe {
            match *self {
                Self::Copy { dst, src, bytes } => {
                    let _copying = queue.health.begin_copy()?;
                    copy::copy(dst, src, bytes, queue.threads);
                }
                Self::Write { dst, ref data } => {
                    copy::copy(dst, data.as_ptr().expose_provenance() as u64, data.len(), 1)
                }
                Self::Fill { dst, ref element, count } => copy::fill(dst, element, count, queue.threads),
                Self::Strided(ref tiles) => tiles.copy(queue.threads),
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
