//! Device code, and the modules that it is loaded as.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::device::OpenDevice;
use crate::driver::{Code, KernelDriver, RawModule};
use crate::process::{Lazy, Table};
use crate::{Error, Result};

/// GPU code with one or more `extern "C" __global__` kernels.
///
/// Each device compiles or loads a program once, when its first kernel is made, and keeps it for the life of the process.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Program(Text);

#[derive(Clone, PartialEq, Eq, Hash)]
enum Text {
    Source(Arc<str>),
    /// With a zero byte appended, which PTX needs.
    Binary(Arc<[u8]>),
}

impl Program {
    /// Source in the C++ subset that NVRTC and hipRTC share, to be compiled for the device at hand.
    pub fn source(text: &str) -> Self {
        Self(Text::Source(text.into()))
    }

    /// Ready PTX, a cubin or an AMD code object, which needs no compiler library.
    ///
    /// # Safety
    /// Drivers trust the sizes within an image: a cubin or code object must be whole. ROCm runs a code
    /// object's constructors when it loads it.
    pub unsafe fn binary(image: &[u8]) -> Self {
        Self(Text::Binary(image.iter().copied().chain([0]).collect()))
    }

    pub(super) fn load(&self, open: &OpenDevice, kernels: &dyn KernelDriver) -> Result<RawModule> {
        type Modules = HashMap<Program, Arc<Lazy<RawModule>>>;
        static MODULES: Table<Mutex<Modules>> = Table::new();
        let code = match &self.0 {
            Text::Source(text) if text.contains('\0') => {
                return Err(Error::invalid("kernel source contains a zero byte"));
            }
            Text::Source(text) => Code::Source(text),
            Text::Binary(image) => Code::Binary(image),
        };
        let module = MODULES.at(open.device.id()).lock().entry(self.clone()).or_default().clone();
        // SAFETY: source is checked by its compiler, and the maker of a binary vouched for it.
        module.get_or_try(|| open.call(|_| unsafe { kernels.load_module(code) })).copied()
    }
}

impl std::fmt::Debug for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.0 {
            Text::Source(text) => write!(f, "Program({} bytes of source)", text.len()),
            Text::Binary(image) => write!(f, "Program({} bytes of binary)", image.len() - 1),
        }
    }
}
