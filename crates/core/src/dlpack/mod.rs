//! Passing buffers to and from other libraries as DLPack tensors.

mod abi;
mod export;
mod handshake;
mod import;
mod tensor;
#[cfg(test)]
mod tests;

pub use tensor::{DlpackFormat, DlpackTensor};
