//! Moving data: to and from the host, within a device, and between devices.

mod batch;
mod bytes;
mod device;
mod host;
mod lanes;
mod methods;
mod owned;
mod peer;
mod prefetch;
mod staging;
mod strided;

pub use batch::Batch;
pub use owned::Transfer;
pub use prefetch::{AsyncPrefetcher, Prefetcher};
pub use strided::Layout;
