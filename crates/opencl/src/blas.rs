//! Matrix products, by a kernel of our own. oneDNN takes OpenCL only on Intel's GPUs, where we cannot test it.

use std::collections::HashMap;
use std::ops::Range;

use anyaccel_core::driver::{
    BlasDriver, BlasHandle, DataType, DriverError, DriverResult, Failure, Gemm, KernelDriver, RawStream,
    Source,
};
use parking_lot::Mutex;

use crate::kernel::{Function, Grid, Kernels};
use crate::queue::Queue;

/// The most matrices of a batch in one launch.
const BATCH: usize = 65_535;

/// The sizes in `product.cu`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Tiling {
    wide: usize,
    high: usize,
    rows: usize,
    columns: usize,
    depth: usize,
}

const SQUARE: Tiling = Tiling { wide: 16, high: 16, rows: 4, columns: 4, depth: 16 };
/// For a few rows, as in decoding.
const THIN: Tiling = Tiling { wide: 16, high: 4, rows: 1, columns: 2, depth: 32 };

/// What one compilation serves.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Variant {
    types: [DataType; 2],
    transposed: [bool; 2],
    tiling: Tiling,
}

impl Variant {
    fn of(gemm: &Gemm) -> Self {
        let tiling = if gemm.c.rows <= 2 * THIN.high { THIN } else { SQUARE };
        Self { types: [gemm.input, gemm.output], transposed: [gemm.a.transposed, gemm.b.transposed], tiling }
    }

    fn source(self) -> Source {
        let [input, output] = self.types.map(|element| match element {
            DataType::F64 => "double",
            DataType::F16 => "half",
            DataType::Bf16 => "nv_bfloat16",
            _ => "float",
        });
        let sum = if input == "double" { input } else { "float" };
        let (Tiling { wide, high, rows, columns, depth }, [a, b]) = (self.tiling, self.transposed);
        let mut source = Source::default();
        source.text = format!(
            "#define Input {input}\n#define Output {output}\n#define Sum {sum}\n\
             #define WIDE {wide}\n#define HIGH {high}\n#define ROWS {rows}\n#define COLUMNS {columns}\n#define DEPTH {depth}\n\
             #define A_BY_TERMS !{a}\n#define B_BY_TERMS {b}\n#line 1 \"product.cu\"\n{}",
            include_str!("product.cu")
        );
        source
    }
}

pub(crate) struct Products {
    kernels: &'static Kernels,
    functions: Mutex<HashMap<Variant, &'static Function>>,
}

impl Products {
    pub(crate) fn new(kernels: &'static Kernels) -> Self {
        Self { kernels, functions: Mutex::default() }
    }

    fn function(&self, variant: Variant) -> DriverResult<&'static Function> {
        if let Some(function) = self.functions.lock().get(&variant) {
            return Ok(function);
        }
        let kernels = self.kernels;
        if variant.types[0] == DataType::F64 && !kernels.abilities.f64 {
            return Err(DriverError::new(Failure::Unsupported, "products of f64 on this device"));
        }
        let compiled =
            anyaccel_core::compile_cached(kernels.compiler()?, &variant.source(), &kernels.settings)?;
        // SAFETY: the image is this device's compiler's.
        let function = kernels.find(&unsafe { kernels.load(&compiled.image) }?, "product")?;
        Ok(self.functions.lock().entry(variant).or_insert_with(|| Box::leak(Box::new(function))))
    }
}

impl BlasDriver for Products {
    fn create_handle(&'static self) -> DriverResult<Box<dyn BlasHandle>> {
        Ok(Box::new(self))
    }
}

// SAFETY: the kernel reads and writes only its operands' elements.
unsafe impl BlasHandle for &'static Products {
    fn prepare(&self, gemm: &Gemm) -> DriverResult<usize> {
        self.function(Variant::of(gemm)).map(|_| 0)
    }

    unsafe fn multiply(&self, stream: RawStream, gemm: &Gemm, _workspace: Range<u64>) -> DriverResult {
        let (variant, [m, n, k]) = (Variant::of(gemm), gemm.sizes());
        let (function, Tiling { wide, high, rows, columns, .. }) = (self.function(variant)?, variant.tiling);
        let tiles = u32::try_from(m.div_ceil(high * rows) * n.div_ceil(wide * columns));
        let tiles = tiles.map_err(|_| DriverError::new(Failure::Unsupported, gemm.to_string()))?;
        let (wide_factors, narrow_factors) = ([gemm.alpha, gemm.beta], [gemm.alpha as f32, gemm.beta as f32]);
        let factors = match gemm.input {
            DataType::F64 => wide_factors.each_ref().map(bytemuck::bytes_of),
            _ => narrow_factors.each_ref().map(bytemuck::bytes_of),
        };
        let mut rest = *gemm;
        while rest.batches > 0 {
            let matrices =
                [rest.a, rest.b, rest.c].map(|x| [x.address, x.leading_dimension as u64, x.stride as u64]);
            let others = [gemm.bias.unwrap_or(0), m as u64, n as u64, k as u64];
            let words = matrices.iter().flatten().chain(&others).map(bytemuck::bytes_of);
            let blocks = [tiles, rest.batches.min(BATCH) as u32, 1];
            let grid = Grid { blocks, threads: [wide as u32, high as u32, 1], shared_bytes: 0 };
            // SAFETY: these are the kernel's parameters, and the caller vouches for the rest.
            unsafe { function.launch(Queue::from_raw(stream), grid, words.chain(factors)) }?;
            rest.skip(BATCH);
        }
        Ok(())
    }
}
