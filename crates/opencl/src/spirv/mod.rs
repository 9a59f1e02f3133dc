//! Passes over parsed SPIR-V, and what a module says about its kernels.

mod divergence;
mod editor;
mod finish;
mod image;
mod pocl;
mod prune;
mod rounds;

pub(crate) use finish::finish;
pub(crate) use image::{Abilities, Hidden, Image, KernelInfo};
