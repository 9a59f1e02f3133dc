//! The operations that every model needs, on any device. Programs get them as `anyaccel::ops`, with the feature `ops`.
//!
//! Each call is safe, is ordered like a launch, and can be captured in a graph. Extents that do not fit are an error
//! that changes nothing. It is all written on the public interface of `anyaccel-core`.

mod attention;
mod convert;
mod element;
mod host;
mod kernels;
mod linear;
mod random;
pub mod safetensors;

pub use attention::{Attention, Qkv, Strides};
pub use convert::convert;
pub use element::{Element, Float};
pub use linear::{Activation, Linear, LinearStack};
pub use random::{Draw, Generator};
