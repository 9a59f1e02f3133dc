//! Choosing the instructions and the split for a product, and running its parts.

use half::{bf16, f16};

use crate::element::Element;
use crate::kernel::{Instruction, Kernel, Plain, Rows};
use crate::output::{Terms, finish};
use crate::product::{Float, Product};
use crate::scratch::Scratch;
use crate::split::{Part, Split};
use crate::vector::{Single, Vector};
use crate::{blocked, thin};

/// `parallel_for(threads, count, work)` calls `work` once with each index below `count`, and waits for all.
pub type ParallelFor = fn(usize, usize, &(dyn Fn(usize) + Sync));

/// How a product is to be computed.
#[derive(Debug)]
pub struct Plan {
    product: Product,
    pub(crate) split: Split,
    run: unsafe fn(&Self, ParallelFor),
}

/// A set of instructions: it plans a product, unless this processor lacks them or they do not serve the product.
pub(crate) type Planner = fn(&Product, usize) -> Option<Plan>;

/// The fastest come first.
pub(crate) const PLANNERS: &[Planner] = {
    #[cfg(target_arch = "x86_64")]
    use {
        crate::bfloat::{dot_plan, tiles::Amx, tiles_plan, widening_plan},
        crate::vector::x86::{has_avx2, has_avx512},
        std::arch::x86_64::{__m256, __m256d, __m512, __m512d},
    };
    &[
        #[cfg(target_arch = "x86_64")]
        tiles_plan::<Amx>,
        #[cfg(target_arch = "x86_64")]
        dot_plan,
        #[cfg(target_arch = "x86_64")]
        widening_plan,
        #[cfg(target_arch = "x86_64")]
        |product, threads| has_avx512().then(|| plain_plan::<__m512, __m512d>(product, threads)),
        #[cfg(target_arch = "x86_64")]
        |product, threads| has_avx2().then(|| plain_plan::<__m256, __m256d>(product, threads)),
        #[cfg(all(target_arch = "aarch64", target_feature = "neon"))]
        |product, threads| {
            use std::arch::aarch64::{float32x4_t, float64x2_t};
            Some(plain_plan::<float32x4_t, float64x2_t>(product, threads))
        },
        |product, threads| Some(plain_plan::<[f32; 4], [f64; 2]>(product, threads)),
    ]
};

impl Plan {
    /// Plans a product for up to `threads` threads. The order of its sums depends on nothing else but the processor.
    pub fn new(product: &Product, threads: usize) -> Self {
        PLANNERS.iter().find_map(|plan| plan(product, threads)).expect("the last planner serves all")
    }

    /// Whether it takes only a few microseconds, on one thread.
    pub fn is_brief(&self) -> bool {
        self.split.is_brief
    }

    /// # Safety
    /// The product's matrices are allocated, and are as its fields say. No two elements of the output share an
    /// address. Nothing else uses those meanwhile, or writes the inputs. `parallel_for` does as its type says.
    pub unsafe fn run(&self, parallel_for: ParallelFor) {
        // SAFETY: passed on to the caller, and the planner has checked the processor.
        unsafe { (self.run)(self, parallel_for) }
    }
}

/// The product, or its transposition, if either has few rows.
pub(crate) fn as_thin(product: &Product) -> Option<Product> {
    let [m, n, k] = product.sizes;
    // A transposed output is written an element at a time, which only long sums pay for.
    let turned = (n < m && k >= 4 * n).then(|| product.transposed());
    turned.filter(thin::suits).or(Some(*product).filter(thin::suits))
}

fn plain_plan<S: Single, D: Vector<Scalar = f64>>(product: &Product, threads: usize) -> Plan {
    match product.input {
        Float::F16 => register_plan::<Plain<S, f16>, S>(product, threads),
        Float::Bf16 => register_plan::<Plain<S, bf16>, S>(product, threads),
        Float::F32 => register_plan::<Plain<S, f32>, S>(product, threads),
        Float::F64 => register_plan::<Plain<D, f64>, D>(product, threads),
    }
}

/// A plan for a kernel that multiplies in registers, with the instruction `I`.
pub(crate) fn register_plan<K: Kernel, I: Instruction<K::Vector>>(product: &Product, threads: usize) -> Plan {
    let Some(product) = as_thin(product) else { return blocked_plan::<K>(product, threads) };
    let split = Split::new(&product, &thin::costs::<K>(&product), threads);
    // SAFETY: passed on to the caller of `Plan::run`.
    let run = |plan: &Plan, each| unsafe { run::<K::Vector, K::Input>(plan, each, thin::compute::<K, I>) };
    Plan { product, split, run }
}

pub(crate) fn blocked_plan<K: Kernel>(product: &Product, threads: usize) -> Plan {
    let split = Split::new(product, &blocked::costs::<K>(product), threads);
    // SAFETY: passed on to the caller of `Plan::run`.
    let run = |plan: &Plan, each| unsafe { run::<K::Vector, K::Input>(plan, each, blocked::compute::<K>) };
    Plan { product: *product, split, run }
}

type Compute<T> = unsafe fn(&Product, &Part, Option<Rows<T>>);

unsafe fn run<V: Vector<Scalar: Element<V>>, T: Element<V>>(
    Plan { product, split, .. }: &Plan,
    parallel_for: ParallelFor,
    compute: Compute<V::Scalar>,
) {
    let each_part = |split: &Split, work: &(dyn Fn(&Part, usize) + Sync)| {
        parallel_for(split.threads, product.batches * split.len(), &|index| {
            let (part, term) = split.part(index);
            work(&part, term);
        });
    };
    let count = split.counts[2];
    if count == 1 {
        // SAFETY: passed on to the caller, and no two parts share an element of the output.
        return each_part(split, &|part, _| unsafe { compute(product, part, None) });
    }
    // Each range of `k` gives a term of each sum. They are then added in their order, whoever computed them.
    let [rows, columns] = split.padded_output();
    let step = rows * columns;
    let scratch = Scratch::<V::Scalar>::new(product.batches * count * step);
    let address = scratch.start.expose_provenance();
    let terms = |part: &Part, term: usize| {
        let all = Rows { start: std::ptr::with_exposed_provenance_mut(address), step: columns };
        all.at((part.batch * count + term) * rows + part.rows.start, part.columns.start)
    };
    // SAFETY: passed on to the caller. Each part has its own place in the scratch, and then in the output.
    unsafe {
        each_part(split, &|part, term| compute(product, part, Some(terms(part, term))));
        each_part(&split.for_adding(product.batches), &|part, _| {
            finish::<V, T>(product, part, Terms { first: terms(part, 0), count, step });
        });
    }
}
