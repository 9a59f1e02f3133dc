//! This crate's kernels, each compiled at its first use on a device.
//!
//! CI compiles every `.cu` file here for NVIDIA and AMD, once for each of its lines `// compile: ARGUMENTS`, which
//! are those of `anyaccel compile`. A line with an `--arch` is for that architecture alone.

use anyaccel_core::{Device, Grid, Kernel, Program, Result};
use parking_lot::RwLock;

/// An embedded source, which can include the headers under `include/`.
pub(crate) fn program(file: &str, text: &str) -> Program {
    Program::source(text)
        .named(file)
        .header("ops/element.h", include_str!("include/ops/element.h"))
        .header("ops/random.h", crate::Generator::HEADER)
        .header("ops/tiles.h", include_str!("include/ops/tiles.h"))
}

/// The grid for `ops::map` over `len` elements, of which the wider have `size` bytes.
pub(crate) fn tiles(len: usize, size: usize) -> Grid {
    Grid::new([len.div_ceil((16 << 10) / size).clamp(1, 1 << 20)], [256])
}

/// The kernels of one source, as a `static`. `Variant` is whatever picks their names and defines.
pub(crate) struct Kernels<Variant>(RwLock<Vec<(Device, Variant, &'static Kernel)>>);

impl<Variant: PartialEq> Kernels<Variant> {
    pub(crate) const fn new() -> Self {
        Self(RwLock::new(Vec::new()))
    }

    /// The kernel that `load` gave the first time. Like its device, it lives as long as the process.
    pub(crate) fn get(
        &self,
        device: Device,
        variant: Variant,
        load: impl FnOnce() -> Result<Kernel>,
    ) -> Result<&'static Kernel> {
        let find = |loaded: &[(Device, Variant, &'static Kernel)]| {
            loaded.iter().find(|entry| entry.0 == device && entry.1 == variant).map(|entry| entry.2)
        };
        if let Some(kernel) = find(&self.0.read()) {
            return Ok(kernel);
        }
        // With no lock held, as compiling takes long. Threads that race share one compilation in core.
        let kernel = load()?;
        let mut loaded = self.0.write();
        if let Some(kernel) = find(&loaded) {
            return Ok(kernel);
        }
        let kernel = &*Box::leak(Box::new(kernel));
        loaded.push((device, variant, kernel));
        Ok(kernel)
    }
}
