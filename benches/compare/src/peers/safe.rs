//! cudarc's safe layer.

use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::{CudaContext, CudaStream, LaunchConfig, PushKernelArg};
use cudarc::nvrtc::{CompileOptions, Ptx, compile_ptx_with_opts};

use super::raw::attribute;
use crate::Result;
use crate::gpu::{KERNELS, LANES};
use crate::measure::each;

/// Compiles for the GPU at hand, as anyaccel does.
pub fn compile(source: &str) -> Result<Ptx> {
    let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    let options = vec![format!("--gpu-architecture=compute_{major}{minor}")];
    Ok(compile_ptx_with_opts(source, CompileOptions { options, ..Default::default() })?)
}

pub fn grid(blocks: usize, threads: usize) -> LaunchConfig {
    LaunchConfig { grid_dim: (blocks as u32, 1, 1), block_dim: (threads as u32, 1, 1), shared_mem_bytes: 0 }
}

/// A function that gives the host's seconds for one of `count` launches of `add`.
pub fn launches(count: usize) -> Result<impl FnMut() -> Result<f64>> {
    let context = CudaContext::new(0)?;
    let stream: Arc<CudaStream> = context.new_stream()?;
    let add = context.load_module(compile(KERNELS)?)?.load_function("add")?;
    let (a, b) = (stream.clone_htod(&[1f32; LANES])?, stream.clone_htod(&[2f32; LANES])?);
    let mut sum = stream.alloc_zeros::<f32>(LANES)?;
    Ok(move || {
        // SAFETY: each buffer has an element for each thread.
        let seconds = each(count, || unsafe {
            stream.launch_builder(&add).arg(&a).arg(&b).arg(&mut sum).launch(grid(1, LANES)).map(drop)
        });
        stream.synchronize()?;
        seconds
    })
}
