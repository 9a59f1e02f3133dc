//! Matrix products through cuBLASLt or hipBLASLt, and through our own kernel where that has gaps.

mod epilogue;
mod handles;
mod kernel;
mod library;
mod limits;
mod plan;

use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::OnceLock;

use anyaccel_core::driver::{
    BlasDriver, BlasHandle, DataType, DeviceDriver, DriverError, DriverResult, Failure, Gemm, RawFunction,
    RawStream,
};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{Gpu, Outcome, Vendor};
pub(crate) use handles::NoNewHandles;
use handles::Raw;
pub use library::{Dialect, Lt};
use plan::{MOST_WORKSPACE, Plan, Shape};

/// Past this many shapes, a handle starts its plans afresh.
const MOST_PLANS: usize = 4096;

/// What a device keeps for products.
#[derive(Default)]
pub(crate) struct Blas {
    library: OnceLock<Result<Lt, String>>,
    /// Handles that were made for the time of a capture.
    spares: Mutex<Vec<Raw>>,
    /// Ours, by the types of the input and the output.
    kernels: Mutex<FxHashMap<[DataType; 2], RawFunction>>,
}

impl<V: Vendor> BlasDriver for Gpu<V> {
    fn create_handle(&'static self) -> DriverResult<Box<dyn BlasHandle>> {
        Ok(Box::new(Handle { gpu: self, state: Mutex::default() }))
    }
}

impl<V: Vendor> Gpu<V> {
    fn library(&self) -> &Result<Lt, String> {
        self.blas.library.get_or_init(|| self.vendor.load_blas())
    }

    /// Calls the library with this device current.
    fn call_blas<T>(&self, lt: &Lt, call: impl FnOnce() -> Outcome<T>) -> DriverResult<T> {
        self.with_current(call)?.map_err(|failed| {
            self.vendor.forget_failure();
            // The library has no status for a fault.
            let fault = self.memory_info().err().filter(|error| error.failure() == Failure::Fatal);
            fault.unwrap_or_else(|| lt.dialect.error(failed))
        })
    }
}

struct Handle<V: Vendor> {
    gpu: &'static Gpu<V>,
    /// A call writes to its plan's descriptors, so it holds the lock.
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    raw: Option<Raw>,
    /// `None` for a shape that the library cannot do.
    plans: FxHashMap<Shape, Option<Plan>>,
}

/// What computes a product.
enum Way<'a> {
    Library(&'a Lt, Raw, &'a mut Plan),
    Kernel(RawFunction),
}

impl<V: Vendor> Handle<V> {
    /// Visits each part that one call can take, with a way to compute it in `room` bytes of workspace.
    fn each_part(
        &self,
        gemm: &Gemm,
        room: u64,
        mut visit: impl FnMut(&Gemm, Way<'_>) -> DriverResult,
    ) -> DriverResult {
        let State { raw, plans } = &mut *self.state.lock();
        if plans.len() >= MOST_PLANS {
            plans.clear();
        }
        limits::check(gemm)?;
        for part in limits::parts(gemm) {
            if let (Ok(lt), Some(raw)) = (self.gpu.library(), *raw) {
                let plan = match plans.entry(Shape::of(&part)) {
                    Entry::Occupied(known) => known.into_mut(),
                    Entry::Vacant(new) => new.insert(self.plan(lt, raw, part)?),
                };
                // It has too little room if the product was prepared while there was no handle.
                if let Some(plan) = plan.as_mut().filter(|plan| plan.workspace as u64 <= room) {
                    visit(&part, Way::Library(lt, raw, plan))?;
                    continue;
                }
            }
            let why = || match (self.gpu.library(), &raw) {
                (Err(cause), _) => format!("matrix products without {}: {cause}", V::BLAS),
                (_, None) => {
                    format!("a stream's first products during a capture, when {} cannot start", V::BLAS)
                }
                _ => format!("{gemm}, for which {} has no algorithm on this GPU", V::BLAS),
            };
            // Core adds a bias apart, and the library may well do the rest.
            if !V::BLAS_HAS_GAPS || gemm.bias.is_some() || gemm.epilogue.is_some() {
                return Err(DriverError::new(Failure::Unsupported, why()));
            }
            visit(&part, Way::Kernel(self.gpu.product_kernel(gemm, why)?))?;
        }
        Ok(())
    }

    #[cold]
    fn plan(&self, lt: &Lt, raw: Raw, mut gemm: Gemm) -> DriverResult<Option<Plan>> {
        let most_stride = lt.dialect.most_stride;
        if [gemm.a, gemm.b, gemm.c].iter().any(|matrix| matrix.stride as u64 > most_stride) {
            let what = format!("matrix products with strides above {most_stride}");
            return Err(DriverError::new(Failure::Unsupported, what));
        }
        if gemm.bias.is_some() && !limits::takes_bias(&gemm) {
            return Ok(None);
        }
        let processors = match gemm.spare_processors {
            0 => None,
            spare => Some(self.gpu.traits().processors.saturating_sub(spare).max(1) as i32),
        };
        let mut modest = (lt.dialect.workspace)(&gemm);
        loop {
            let offered = modest.unwrap_or(MOST_WORKSPACE);
            // SAFETY: the handle is of this library and device.
            let plan = match self
                .gpu
                .call_blas(lt, || unsafe { Plan::new(lt, raw.0, &gemm, offered, processors) })
            {
                // An older library calls an epilogue that it does not know invalid.
                Err(error) if error.failure() == Failure::Call && gemm.epilogue.is_some() => None,
                plan => plan?,
            };
            // Try again with all of the workspace, and then without tf32, which is allowed but not required.
            if plan.is_some() || (modest.take().is_none() && !std::mem::take(&mut gemm.tf32)) {
                return Ok(plan);
            }
        }
    }
}

// SAFETY: the library queues a product on the stream that it is given, and a plan is used only for its own shape.
unsafe impl<V: Vendor> BlasHandle for Handle<V> {
    fn has_epilogues(&self) -> bool {
        self.gpu.library().as_ref().is_ok_and(|lt| lt.has_epilogues)
    }

    fn prepare(&self, gemm: &Gemm) -> DriverResult<usize> {
        let is_worth_fusing =
            || self.gpu.library().as_ref().is_ok_and(|lt| (lt.dialect.is_worth_fusing)(gemm));
        if gemm.epilogue.is_some() && !(epilogue::is_offered(gemm) && is_worth_fusing()) {
            return Err(DriverError::new(Failure::Unsupported, "this epilogue"));
        }
        if let Ok(lt) = self.gpu.library()
            && let raw @ None = &mut self.state.lock().raw
        {
            *raw = self.gpu.take_raw(lt)?;
        }
        let mut bytes = 0;
        self.each_part(gemm, u64::MAX, |_, way| {
            if let Way::Library(.., plan) = way {
                bytes = plan.workspace.max(bytes);
            }
            Ok(())
        })?;
        Ok(bytes)
    }

    unsafe fn multiply(&self, stream: RawStream, gemm: &Gemm, workspace: Range<u64>) -> DriverResult {
        let _turn = self.gpu.turn(stream);
        self.each_part(gemm, workspace.end - workspace.start, |part, way| {
            let _arguments = self.gpu.lock_arguments();
            // SAFETY: the plan or the kernel is this part's, and the caller vouches for the rest.
            unsafe {
                match way {
                    Way::Library(lt, raw, plan) => {
                        self.gpu.call_blas(lt, || plan.run(lt, raw.0, part, workspace.clone(), stream))
                    }
                    Way::Kernel(kernel) => self.gpu.launch_product(kernel, part, stream),
                }
            }
        })
    }
}
