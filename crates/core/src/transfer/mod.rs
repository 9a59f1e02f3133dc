//! Moving data: to and from the host, within a device, and between devices.

mod batch;
mod bytes;
mod device;
mod exit;
mod helpers;
mod host;
mod landing;
mod line;
mod methods;
mod owned;
mod peer;
mod prefetch;
mod slots;
mod staging;
mod stores;
mod strided;

pub use batch::Batch;
pub(crate) use exit::release_at_exit;
pub use owned::Transfer;
pub use prefetch::{AsyncPrefetcher, Prefetcher};
pub(crate) use slots::Staging;
pub use strided::Layout;
