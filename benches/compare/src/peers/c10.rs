//! PyTorch's c10, through the library that `scripts/compare` builds from `c10.cpp`.

use libloading::Library;

use crate::Result;

const VARIABLE: &str = "COMPARE_C10_LIBRARY";

/// One step of a memory trace: drop the buffer in `slot`, allocate another on `stream`, and fill it on `user`.
#[repr(C)]
pub struct Step {
    pub slot: usize,
    pub bytes: usize,
    pub stream: usize,
    pub user: usize,
}

pub struct C10(&'static Library);

impl C10 {
    pub fn load() -> Result<Self> {
        let path = std::env::var_os(VARIABLE).ok_or(format!("{VARIABLE} is not set; run scripts/compare"))?;
        // SAFETY: the variable names a build of `c10.cpp`. It is never unloaded.
        let library =
            unsafe { Library::new(&path) }.map_err(|cause| format!("cannot load {path:?}: {cause:?}"))?;
        Ok(Self(Box::leak(Box::new(library))))
    }

    /// The seconds for one of `count` rounds of the loop `name`, on the stream of `thread`.
    pub fn time(&self, name: &str, thread: usize, count: usize) -> Result<f64> {
        // SAFETY: every loop has this signature.
        checked(unsafe { self.0.get::<extern "C" fn(usize, usize) -> f64>(name) }?(thread, count))
    }

    /// The bytes that the allocator holds after the trace. Its cache is then emptied.
    pub fn held_after(&self, trace: &[Step], slots: usize) -> Result<f64> {
        type Run = unsafe extern "C" fn(*const Step, usize, usize) -> f64;
        // SAFETY: this is its signature, and the pointer and length are a slice's.
        checked(unsafe { self.0.get::<Run>("held_after")?(trace.as_ptr(), trace.len(), slots) })
    }
}

fn checked(figure: f64) -> Result<f64> {
    if figure < 0.0 { Err("c10 failed".into()) } else { Ok(figure) }
}
