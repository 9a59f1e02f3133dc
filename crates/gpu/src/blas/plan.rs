//! The descriptors and the algorithm for one shape of product.
//!
//! The libraries' matrices are column-major, so they see each of ours as its transpose, and compute `cᵀ = bᵀ · aᵀ`.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance_mut};

use anyaccel_core::driver::{DataType, Gemm, Matrix, RawStream};

use super::epilogue::Tail;
use super::library::{Destroy, Lt, Object, Set};
use crate::Outcome;
use crate::calls::run;

/// What NVIDIA advises for its largest GPUs. A product takes only what its algorithm needs.
pub(super) const MOST_WORKSPACE: u64 = 32 << 20;
const MOST_ALIGNMENT: u64 = 256;

// Both libraries number it alike.
const PREFERENCE_WORKSPACE: c_int = 1;

fn type_code(element: DataType) -> c_int {
    match element {
        DataType::F64 => 1,
        DataType::F16 => 2,
        DataType::Bf16 => 14,
        _ => 0,
    }
}

/// All that a plan depends on.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Shape {
    /// In the library's order. Each has its alignment in place of its address.
    operands: [Matrix; 3],
    batches: usize,
    types: [DataType; 2],
    /// With its operands' alignments, which cuBLASLt's heuristic reads from their addresses.
    tail: Option<Tail>,
    tf32: bool,
    spare_processors: usize,
}

impl Shape {
    pub(super) fn of(gemm: &Gemm) -> Self {
        let alignment = |address: u64| 1 << (address | MOST_ALIGNMENT).trailing_zeros();
        let aligned = |mut matrix: Matrix, element: DataType, other: u64| {
            matrix.address = alignment(matrix.address | (matrix.stride * element.size()) as u64 | other);
            matrix
        };
        let tail = Tail::of(gemm);
        // A bias is read as the output is.
        let others = tail.map_or(0, |tail| tail.vector.unwrap_or(0) | tail.matrix.unwrap_or(0));
        let output = aligned(gemm.c, gemm.output, others);
        Self {
            operands: [aligned(gemm.b, gemm.input, 0), aligned(gemm.a, gemm.input, 0), output],
            batches: gemm.batches,
            types: [gemm.input, gemm.output],
            tail: tail.map(|tail| Tail {
                vector: tail.vector.map(alignment),
                matrix: tail.matrix.map(alignment),
                ..tail
            }),
            tf32: gemm.tf32,
            spare_processors: gemm.spare_processors,
        }
    }
}

/// A descriptor. Queued work does not need it.
struct Descriptor {
    raw: Object,
    set: Set,
    destroy: Destroy,
}

// SAFETY: a descriptor is plain host memory.
unsafe impl Send for Descriptor {}

impl Descriptor {
    fn new(set: Set, destroy: Destroy, create: impl FnOnce(&mut Object) -> Outcome) -> Outcome<Self> {
        let mut raw = null_mut();
        create(&mut raw).map(|()| Self { raw, set, destroy })
    }

    fn set<T>(&self, attribute: c_int, value: T) -> Outcome {
        // SAFETY: the descriptor is live, and the library copies no more than the size that it is given.
        unsafe { run!(self.set, self.raw, attribute, (&raw const value).cast(), size_of::<T>()) }
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        // SAFETY: it is live, and destroyed only here.
        let _ = unsafe { run!(self.destroy, self.raw) };
    }
}

pub(super) struct Plan {
    product: Descriptor,
    layouts: [Descriptor; 3],
    /// The heuristic's result, which starts with the algorithm. It is larger than either library's.
    choice: [u64; 16],
    pub(super) workspace: usize,
}

impl Plan {
    /// `None` if the library has no algorithm for it that needs at most the `offered` bytes of workspace. It
    /// plans for that many `processors`, or else for all.
    ///
    /// # Safety
    /// `handle` is of `lt`, and its device is current.
    pub(super) unsafe fn new(
        lt: &Lt,
        handle: Object,
        gemm: &Gemm,
        offered: u64,
        processors: Option<i32>,
    ) -> Outcome<Option<Self>> {
        let (shape, product) = (Shape::of(gemm), describe(lt, gemm)?);
        if let Some((attribute, count)) = lt.dialect.processors.zip(processors) {
            // It is only a hint, and early versions of cuBLASLt 11 lack it.
            let _ = product.set(attribute, count);
        }
        let layouts = [
            layout(lt, &gemm.b, gemm.input, gemm.batches)?,
            layout(lt, &gemm.a, gemm.input, gemm.batches)?,
            layout(lt, &gemm.c, gemm.output, gemm.batches)?,
        ];
        let (preference, [a, b, c]) =
            (preference(lt, &shape, offered)?, layouts.each_ref().map(|layout| layout.raw));
        let (mut choice, mut found) = ([0u64; 16], 0);
        let result = choice.as_mut_ptr().cast();
        // SAFETY: the descriptors are live, and there is room for the one result that is asked for.
        match unsafe {
            run!(lt.heuristic, handle, product.raw, a, b, c, c, preference.raw, 1, result, &mut found)
        } {
            Err(failed) if lt.dialect.is_refusal(failed) => return Ok(None),
            outcome => outcome?,
        }
        let [workspace, status] = [0, 1].map(|after| choice[lt.dialect.algorithm_words + after]);
        let is_usable = found > 0 && status as u32 == 0;
        Ok(is_usable.then(|| Self { product, layouts, choice, workspace: workspace as usize }))
    }

    /// # Safety
    /// As for [`new`](Self::new) and [`BlasHandle::multiply`](anyaccel_core::driver::BlasHandle::multiply). The
    /// product has this plan's shape.
    pub(super) unsafe fn run(
        &mut self,
        lt: &Lt,
        handle: Object,
        gemm: &Gemm,
        workspace: Range<u64>,
        stream: RawStream,
    ) -> Outcome {
        Tail::of(gemm).map_or(Ok(()), |tail| point(lt, &self.product, tail))?;
        let (wide, narrow) = ([gemm.alpha, gemm.beta], [gemm.alpha as f32, gemm.beta as f32]);
        let [alpha, beta] = [0, 1].map(|index| match gemm.input {
            DataType::F64 => (&raw const wide[index]).cast::<c_void>(),
            _ => (&raw const narrow[index]).cast(),
        });
        let [first, second, output, scratch] =
            [gemm.b.address, gemm.a.address, gemm.c.address, workspace.start]
                .map(|address| with_exposed_provenance_mut::<c_void>(address as usize));
        let [a, b, c] = self.layouts.each_ref().map(|layout| layout.raw);
        let (algorithm, bytes) = (self.choice.as_ptr().cast(), (workspace.end - workspace.start) as usize);
        // SAFETY: passed on to the caller. The factors are read before the call returns.
        unsafe {
            run!(
                lt.multiply,
                handle,
                self.product.raw,
                alpha,
                first,
                a,
                second,
                b,
                beta,
                output,
                c,
                output,
                c,
                algorithm,
                scratch,
                bytes,
                stream.as_ptr()
            )
        }
    }
}

fn describe(lt: &Lt, gemm: &Gemm) -> Outcome<Descriptor> {
    let dialect = lt.dialect;
    let (compute, scale) = match gemm.input {
        DataType::F64 => (dialect.compute[2], DataType::F64),
        _ => (dialect.compute[usize::from(gemm.tf32)], DataType::F32),
    };
    // SAFETY: the pointer is to a local.
    let create = |raw: &mut Object| unsafe { run!(lt.create_product, raw, compute, type_code(scale)) };
    let product = Descriptor::new(lt.set_product, lt.destroy_product, create)?;
    for (attribute, factor) in dialect.transposes.into_iter().zip([gemm.b, gemm.a]) {
        product.set(attribute, dialect.operations[usize::from(factor.transposed)])?;
    }
    if let Some(tail) = Tail::of(gemm) {
        product.set(dialect.epilogue, tail.code)?;
        point(lt, &product, tail)?;
        if let (Some(attribute), Some(_)) = (dialect.bias_type, tail.vector) {
            product.set(attribute, type_code(gemm.output))?;
        }
        if tail.matrix.is_some() {
            product.set(dialect.auxiliary[1], gemm.c.leading_dimension as i64)?;
        }
    }
    Ok(product)
}

/// Gives a product's descriptor the addresses of its epilogue's operands.
fn point(lt: &Lt, product: &Descriptor, tail: Tail) -> Outcome {
    tail.vector.map_or(Ok(()), |address| product.set(lt.dialect.bias, address))?;
    tail.matrix.map_or(Ok(()), |address| product.set(lt.dialect.auxiliary[0], address))
}

fn layout(lt: &Lt, matrix: &Matrix, element: DataType, batches: usize) -> Outcome<Descriptor> {
    let (rows, columns, leading) =
        (matrix.columns as u64, matrix.rows as u64, matrix.leading_dimension as i64);
    // SAFETY: the pointer is to a local.
    let create =
        |raw: &mut Object| unsafe { run!(lt.create_layout, raw, type_code(element), rows, columns, leading) };
    let layout = Descriptor::new(lt.set_layout, lt.destroy_layout, create)?;
    if batches > 1 {
        layout.set(lt.dialect.batch[0], batches as i32)?;
        layout.set(lt.dialect.batch[1], matrix.stride as i64)?;
    }
    Ok(layout)
}

fn preference(lt: &Lt, shape: &Shape, workspace: u64) -> Outcome<Descriptor> {
    // SAFETY: the pointer is to a local.
    let create = |raw: &mut Object| unsafe { run!(lt.create_preference, raw) };
    let preference = Descriptor::new(lt.set_preference, lt.destroy_preference, create)?;
    preference.set(PREFERENCE_WORKSPACE, workspace)?;
    let [a, b, c] = shape.operands.map(|matrix| matrix.address as u32);
    for (attribute, bytes) in lt.dialect.alignments.into_iter().flatten().zip([a, b, c, c]) {
        preference.set(attribute, bytes)?;
    }
    // The other ways round partial sums to the output's type.
    if let Some((attribute, value)) = lt.dialect.exact_reduction.filter(|_| shape.types[1].size() == 2) {
        preference.set(attribute, value)?;
    }
    Ok(preference)
}
