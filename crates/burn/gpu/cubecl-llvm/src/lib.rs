//! Stands in for `cubecl-llvm`, whose build downloads LLVM. With the features `cuda-cpp` and `hip-cpp`, cubecl
//! compiles its kernels with the vendor's compiler, and only names these items.

use cubecl_core::ir::amd::{AmdWmma, GfxArch};
use cubecl_core::ir::nvidia::SmArch;
use cubecl_core::prelude::KernelDefinition;
use cubecl_server::compiler::CompilationError;
use cubecl_server::kernel::BufferIOAttr;

pub use {crate as lowered_features, crate as nvptx, crate as ptx_version, crate as shared};

#[derive(Clone, Debug)]
pub enum LlvmTarget {
    Nvptx,
    AmdGpu,
}

#[derive(Clone, Debug)]
pub struct PlironCompiler {
    pub target: LlvmTarget,
}

impl PlironCompiler {
    pub fn compile(
        &mut self,
        _: KernelDefinition,
        _: &PlironOptions,
    ) -> Result<PlironArtifact, CompilationError> {
        absent()
    }

    pub fn lang_tag(&self) -> &'static str {
        absent()
    }
}

#[derive(Default)]
pub struct PlironOptions {
    pub arch: Option<GfxArch>,
    pub sm_arch: Option<SmArch>,
    pub ptx_version: Option<PtxVersion>,
    pub grid_constants: bool,
}

pub enum PlironArtifact {
    NvptxCode(Module),
    AmdGpuCode(Module),
}

#[derive(Debug)]
pub struct Module {
    pub ptx: Vec<std::ffi::c_char>,
    pub code_object: Vec<u8>,
    pub ir: String,
    pub shared_memory_size: usize,
    pub io: Vec<BufferIOAttr>,
}

pub use {Module as AmdGpuModule, Module as NvptxModule};

#[derive(Clone, Copy, Debug)]
pub enum PtxVersion {}

impl PtxVersion {
    pub fn for_driver(_: i32) -> Option<Self> {
        None
    }
}

impl std::fmt::Display for PtxVersion {
    fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match *self {}
    }
}

pub enum GpuTarget {
    Nvptx,
    AmdGpu { wmma: Option<AmdWmma> },
}

pub fn restrict_features<T>(_: &mut T, _: GpuTarget) {
    absent()
}

fn absent() -> ! {
    panic!("this build has no LLVM; turn on cubecl's feature `cuda-cpp` or `hip-cpp`")
}
