//! cuBLASLt and hipBLASLt, which have one interface under two sets of names and numbers.

use std::ffi::{c_int, c_void};

use anyaccel_core::driver::{DriverError, Failure, Gemm, Library};

use crate::{Failed, Named, Status};

/// A handle or a descriptor.
pub(super) type Object = *mut c_void;
pub(super) type Destroy = Named<unsafe extern "C" fn(Object) -> Status>;
pub(super) type Set = Named<unsafe extern "C" fn(Object, c_int, *const c_void, usize) -> Status>;
type Input = *const c_void;

/// What differs between the two libraries.
pub struct Dialect {
    /// What its symbols start with.
    pub prefix: &'static str,
    /// The attributes of a product that say whether its first and second factor are transposed.
    pub transposes: [c_int; 2],
    /// Their values for no and yes.
    pub operations: [c_int; 2],
    /// The attribute of a product that says what follows it.
    pub epilogue: c_int,
    /// The attribute of a product for the address of its bias.
    pub bias: c_int,
    /// The attribute of a product for the type of its bias, if that is not the output's by default.
    pub bias_type: Option<c_int>,
    /// The attributes of a product for the address and the leading dimension of what GELU is applied to.
    pub auxiliary: [c_int; 2],
    /// The attribute of a product for the number of processors that it should plan for.
    pub processors: Option<c_int>,
    /// The attributes of a layout for the count and the stride of its batch.
    pub batch: [c_int; 2],
    /// The largest stride, in elements.
    pub most_stride: u64,
    /// The types of sums: `f32`, `f32` of inputs that are rounded to tf32, and `f64`.
    pub compute: [c_int; 3],
    /// The attributes of a preference for the alignment of the four operands.
    pub alignments: Option<[c_int; 4]>,
    /// The attribute of a preference for how partial sums are joined, and its value for doing so in their own type.
    pub exact_reduction: Option<(c_int, u32)>,
    /// The bytes of workspace to offer first, if not all.
    pub workspace: fn(&Gemm) -> Option<u64>,
    /// Whether a product's epilogue beats a second pass.
    pub is_worth_fusing: fn(&Gemm) -> bool,
    /// The 64-bit words of an algorithm. A heuristic's result has those, the bytes of workspace, and a status.
    pub algorithm_words: usize,
    /// The names of its statuses.
    pub statuses: &'static [(Status, &'static str)],
    /// Those by which it says that it has no way to do a product.
    pub refusals: &'static [&'static str],
}

impl Dialect {
    fn status(&self, failed: Failed) -> &'static str {
        self.statuses.iter().find(|known| known.0 == failed.status).map_or("unknown status", |known| known.1)
    }

    /// Whether the library has no way to do what it was asked.
    pub(super) fn is_refusal(&self, failed: Failed) -> bool {
        self.refusals.contains(&self.status(failed))
    }

    pub(super) fn error(&self, failed: Failed) -> DriverError {
        let (Failed { call, status }, name) = (failed, self.status(failed));
        DriverError::new(Failure::Call, format!("{}{call} failed: {name} ({status})", self.prefix))
    }
}

macro_rules! functions {
    ($(fn $field:ident = $symbol:ident($($input:ty),*);)*) => {
        /// A loaded library of matrix products.
        #[allow(clippy::type_complexity)]
        pub struct Lt {
            pub(super) dialect: &'static Dialect,
            /// Whether its epilogues beat a second pass on this GPU. They are taken to, until this is cleared.
            pub has_epilogues: bool,
            $(pub(super) $field: Named<unsafe extern "C" fn($($input),*) -> Status>,)*
        }

        impl Lt {
            /// Looks up every function.
            ///
            /// # Safety
            /// The library is the one that `dialect` describes.
            pub unsafe fn load(library: &Library, dialect: &'static Dialect) -> Result<Self, String> {
                // SAFETY: both libraries declare them so.
                unsafe { Ok(Self { dialect, has_epilogues: true, $($field: Named::find(library, dialect.prefix, stringify!($symbol))?,)* }) }
            }
        }
    };
}

functions! {
    fn create = Create(*mut Object);
    fn create_product = MatmulDescCreate(*mut Object, c_int, c_int);
    fn set_product = MatmulDescSetAttribute(Object, c_int, Input, usize);
    fn destroy_product = MatmulDescDestroy(Object);
    fn create_layout = MatrixLayoutCreate(*mut Object, c_int, u64, u64, i64);
    fn set_layout = MatrixLayoutSetAttribute(Object, c_int, Input, usize);
    fn destroy_layout = MatrixLayoutDestroy(Object);
    fn create_preference = MatmulPreferenceCreate(*mut Object);
    fn set_preference = MatmulPreferenceSetAttribute(Object, c_int, Input, usize);
    fn destroy_preference = MatmulPreferenceDestroy(Object);
    fn heuristic = MatmulAlgoGetHeuristic(Object, Object, Object, Object, Object, Object, Object, c_int, *mut c_void, *mut c_int);
    fn multiply = Matmul(
        Object, Object, Input, Input, Object, Input, Object, Input, Input, Object, *mut c_void, Object,
        Input, *mut c_void, usize, *mut c_void
    );
}
