//! Matrix products, on the `gemm` crate.

mod compute;

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyaccel_core::Settings;
use anyaccel_core::driver::{BlasDriver, BlasHandle, DriverError, DriverResult, Failure, Gemm, RawStream};
use rayon_core::{ThreadPool, ThreadPoolBuilder};

use crate::queue::Queue;
use crate::work::Work;

/// With fewer multiplications than this, waking other threads costs more than it saves.
const SMALL: usize = 1 << 20;

/// One device's threads for products.
pub(crate) struct Blas {
    threads: usize,
    /// Not rayon's global one: all of its threads may be users' that wait for this product.
    pool: OnceLock<ThreadPool>,
}

impl Blas {
    pub(crate) fn new(settings: &Settings) -> Self {
        let threads = crate::kernel::threads(settings);
        Self { threads, pool: OnceLock::new() }
    }

    fn pool(&self) -> DriverResult<&ThreadPool> {
        if let Some(pool) = self.pool.get() {
            return Ok(pool);
        }
        let pool = ThreadPoolBuilder::new()
            .num_threads(self.threads)
            .thread_name(|_| "anyaccel-blas".into())
            .build();
        let pool =
            pool.map_err(|cause| DriverError::new(Failure::Call, format!("starting threads: {cause}")))?;
        Ok(self.pool.get_or_init(|| pool))
    }

    fn plan(&'static self, gemm: &Gemm, workspace: u64) -> DriverResult<Product> {
        let each = gemm.sizes().into_iter().fold(1, usize::saturating_mul);
        let is_shared = self.threads > 1 && each.saturating_mul(gemm.batches) >= SMALL;
        // Whole matrices need no coordination, but a few large ones would leave threads idle.
        let by_matrix = each < 16 * SMALL
            || gemm.batches >= 4 * self.threads
            || gemm.batches.is_multiple_of(self.threads);
        let lanes = if is_shared && by_matrix { self.threads.min(gemm.batches) } else { 1 };
        Ok(Product { gemm: *gemm, workspace, pool: is_shared.then(|| self.pool()).transpose()?, lanes })
    }
}

impl BlasDriver for Blas {
    fn create_handle(&'static self) -> DriverResult<Box<dyn BlasHandle>> {
        Ok(Box::new(Handle(self)))
    }
}

struct Handle(&'static Blas);

// SAFETY: a product is a job of its stream, and each lane has its own part of the workspace.
unsafe impl BlasHandle for Handle {
    fn prepare(&self, gemm: &Gemm) -> DriverResult<usize> {
        Ok(self.0.plan(gemm, 0)?.lanes.saturating_mul(compute::scratch_bytes(gemm)))
    }

    unsafe fn multiply(&self, stream: RawStream, gemm: &Gemm, workspace: Range<u64>) -> DriverResult {
        let product = Box::new(self.0.plan(gemm, workspace.start)?);
        // SAFETY: the caller vouches for the stream and the memory.
        unsafe { Queue::from_raw(stream).submit(Work::Product(product)) }
    }
}

/// A product, and how it is shared among threads.
pub(crate) struct Product {
    gemm: Gemm,
    workspace: u64,
    /// `None` if the stream's own thread does it all.
    pool: Option<&'static ThreadPool>,
    /// How many matrices of the batch are computed at a time. If one, the pool's threads share it.
    lanes: usize,
}

impl Product {
    /// # Safety
    /// It must run at its place in its stream, with its memory still allocated.
    pub(crate) unsafe fn run(&self) {
        let (gemm, next) = (&self.gemm, AtomicUsize::new(0));
        let lane = |lane: usize, parallelism| {
            let scratch = self.workspace + (lane * compute::scratch_bytes(gemm)) as u64;
            let take = || next.fetch_add(1, Ordering::Relaxed);
            for index in std::iter::repeat_with(take).take_while(|&index| index < gemm.batches) {
                // SAFETY: each matrix is taken once, none overlaps another, and this lane has its scratch alone.
                unsafe { compute::multiply(gemm, index, scratch, parallelism) }
            }
        };
        match self.pool {
            None => lane(0, gemm::Parallelism::None),
            Some(pool) if self.lanes == 1 => pool.install(|| lane(0, gemm::Parallelism::Rayon(0))),
            Some(pool) => pool.scope(|scope| {
                let lane = &lane;
                (0..self.lanes).for_each(|index| scope.spawn(move |_| lane(index, gemm::Parallelism::None)));
            }),
        }
    }
}
