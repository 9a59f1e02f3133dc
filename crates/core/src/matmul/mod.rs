//! Matrix products.

mod description;
mod element;
mod epilogue;
mod handles;
mod operand;
mod submit;

pub use description::MatMul;
pub use element::MatMulElement;
