//! Matrix products, on `anyaccel-gemm` and the threads that kernels and copies also use.

use std::ops::Range;

use anyaccel_core::Settings;
use anyaccel_core::driver::{self, BlasDriver, BlasHandle, DataType, DriverResult, Gemm, RawStream};
use anyaccel_gemm::{Float, Matrix, Plan};

use crate::queue::Queue;
use crate::work::Work;

#[derive(Clone, Copy)]
pub(crate) struct Blas {
    threads: usize,
}

impl Blas {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self { threads: crate::device::threads(settings) }
    }
}

impl BlasDriver for Blas {
    fn create_handle(&'static self) -> DriverResult<Box<dyn BlasHandle>> {
        Ok(Box::new(*self))
    }
}

// SAFETY: a product is a job of its stream, and writes only the elements of its output.
unsafe impl BlasHandle for Blas {
    /// Each thread has its own scratch memory.
    fn prepare(&self, _: &Gemm) -> DriverResult<usize> {
        Ok(0)
    }

    unsafe fn multiply(&self, stream: RawStream, gemm: &Gemm, _: Range<u64>) -> DriverResult {
        let bias = |address| Matrix { address: address as usize, row_step: 0, column_step: 1, batch_step: 0 };
        let product = anyaccel_gemm::Product {
            sizes: gemm.sizes(),
            batches: gemm.batches,
            a: matrix(&gemm.a),
            b: matrix(&gemm.b),
            c: matrix(&gemm.c),
            bias: gemm.bias.map(bias),
            input: float(gemm.input),
            output: float(gemm.output),
            alpha: gemm.alpha,
            beta: gemm.beta,
        };
        let product = Box::new(Product(Plan::new(&product, self.threads)));
        // SAFETY: the caller vouches for the stream and the memory.
        unsafe { Queue::from_raw(stream).submit(Work::Product(product)) }
    }
}

fn matrix(matrix: &driver::Matrix) -> Matrix {
    let leading = matrix.leading_dimension;
    let (row_step, column_step) = if matrix.transposed { (1, leading) } else { (leading, 1) };
    Matrix { address: matrix.address as usize, row_step, column_step, batch_step: matrix.stride }
}

fn float(element: DataType) -> Float {
    match element {
        DataType::F16 => Float::F16,
        DataType::Bf16 => Float::Bf16,
        DataType::F64 => Float::F64,
        _ => Float::F32,
    }
}

pub(crate) struct Product(Plan);

impl Product {
    pub(crate) fn is_brief(&self) -> bool {
        self.0.is_brief()
    }

    /// # Safety
    /// It must run at its place in its stream, with its memory still allocated.
    pub(crate) unsafe fn run(&self) {
        // SAFETY: passed on to the caller, and core has checked the matrices.
        unsafe { self.0.run(|threads, count, work| driver::parallel_for(threads, count, work)) }
    }
}
