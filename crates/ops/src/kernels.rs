//! This crate's kernels, each compiled at its first use on a device.
//!
//! CI compiles every `.cu` file here for NVIDIA and AMD, once for each of its lines `// compile: ARGUMENTS`, which
//! are those of `anyaccel compile`. A line with an `--arch` is for that architecture alone.

use anyaccel_core::{Device, Grid, Kernel, Program, Result, View};
use bytemuck::Pod;
use parking_lot::RwLock;

/// The most that a thread loads at once.
pub(crate) const PACK_BYTES: usize = size_of::<u128>();

/// Whether a range begins with such a load, which must be aligned.
pub(crate) fn starts_a_pack<T: Pod>(range: View<'_, T>) -> bool {
    range.slice(..PACK_BYTES / size_of::<T>()).and_then(View::cast::<u128>).is_ok()
}

/// An embedded source, which can include the headers under `include/`.
pub(crate) fn program(file: &str, text: &str) -> Program {
    Program::source(text)
        .named(file)
        .header("ops/activation.h", include_str!("include/ops/activation.h"))
        .header("ops/element.h", include_str!("include/ops/element.h"))
        .header("ops/random.h", crate::Generator::HEADER)
        .header("ops/tiles.h", include_str!("include/ops/tiles.h"))
}

/// The grid for `ops::map` over `len` elements, of which the wider have `size` bytes.
pub(crate) fn tiles(len: usize, size: usize) -> Grid {
    Grid::new([len.div_ceil((16 << 10) / size).clamp(1, 1 << 20)], [256])
}

/// The kernels of one source, as a `static`. `Variant` is whatever picks their names and defines.
pub(crate) struct Kernels<Variant, Loaded: 'static = Kernel>(RwLock<Vec<(Device, Variant, &'static Loaded)>>);

impl<Variant: PartialEq, Loaded> Kernels<Variant, Loaded> {
    pub(crate) const fn new() -> Self {
        Self(RwLock::new(Vec::new()))
    }

    /// The kernel that `load` gave the first time. Like its device, it lives as long as the process.
    pub(crate) fn get(
        &self,
        device: Device,
        variant: Variant,
        load: impl FnOnce() -> Result<Loaded>,
    ) -> Result<&'static Loaded> {
        let find = |loaded: &[(Device, Variant, &'static Loaded)]| {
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
