//! PyTorch's c10, through the library that `scripts/compare` builds from `c10.cpp`.

use libloading::Library;

use crate::Result;
use crate::rows::Cost;
use crate::traces::{SLOTS, Step};

const VARIABLE: &str = "COMPARE_C10_LIBRARY";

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

    /// Runs the trace, and then empties the allocator's cache.
    pub fn cost(&self, trace: &[Step]) -> Result<Cost> {
        type Run = unsafe extern "C" fn(*const Step, usize, usize, *mut f64) -> f64;
        let mut peak_held = 0.0;
        // SAFETY: this is its signature, the first pointer and the length are a slice's, and the last is to a local.
        let seconds =
            unsafe { self.0.get::<Run>("run_trace")?(trace.as_ptr(), trace.len(), SLOTS, &mut peak_held) };
        Ok(Cost { peak_held, seconds: checked(seconds)? })
    }
}

fn checked(figure: f64) -> Result<f64> {
    if figure < 0.0 { Err("c10 failed".into()) } else { Ok(figure) }
}
