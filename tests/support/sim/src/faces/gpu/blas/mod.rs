//! cuBLASLt and hipBLASLt.
//!
//! A product with many terms is two kernels, which pass their sums through the workspace. An algorithm relies on all the
//! alignment that its heuristic was promised.

mod descriptors;
mod epilogue;
mod product;

use std::sync::atomic::Ordering;

use super::runtime;
use crate::abi::{In, Out, exports};
use crate::engine::{Vendor, Work, engine};
use crate::ledger::{refuse, violation};
use crate::settings::SETTINGS;
use crate::status::{Result, Status, require};
use descriptors::{Handle, Operation, Preference, Value, descriptors};
use product::{Element, Layout, Product};

const MANY_TERMS: usize = 16;
const MOST_CUDA_BATCHES: usize = 65_535;

/// As large as AMD's. NVIDIA's has room for more.
#[repr(C)]
struct Algorithm {
    alignments: [u16; 4],
    workspace: usize,
    rounds_sums: bool,
    /// That of the bias that the heuristic saw.
    bias_alignment: u16,
}

/// Turns the engine's statuses into the library's.
fn enter(vendor: Vendor, body: impl FnOnce() -> Result) -> Result {
    body().map_err(|status| {
        let [cuda, hip] = match status {
            Status::INVALID_VALUE | Status::INVALID_HANDLE => [7, 3],
            Status::NOT_SUPPORTED => [15, 7],
            _ => [13, 5],
        };
        Status(if vendor == Vendor::Cuda { cuda } else { hip })
    })
}

/// Looks up a call's descriptors, checks that they agree, and gives the number of terms too.
fn find(
    vendor: Vendor,
    handle: usize,
    operation: usize,
    layouts: [usize; 4],
) -> Result<(Handle, Operation, [Layout; 4], usize)> {
    let mut known = descriptors();
    let (handle, operation) = (known.handles.get(handle)?.clone(), *known.operations.get(operation)?);
    let [a, b, c, d] = layouts.map(|layout| known.layouts.get(layout).map(|layout| *layout));
    let [a, b, c, d] = [a?, b?, c?, d?];
    if runtime::current(vendor)? != handle.device {
        return Err(refuse(Status::INVALID_VALUE, "the handle is not of the current device"));
    }
    let shape =
        |of: Layout, transposed| if transposed { (of.columns, of.rows) } else { (of.rows, of.columns) };
    let ((m, k), (terms, n)) = (shape(a, operation.transposed[0]), shape(b, operation.transposed[1]));
    let agree = (m, n, k) == (d.rows, d.columns, terms) && c == d && [a.batches, b.batches] == [d.batches; 2];
    require(agree && d.batches > 0, Status::INVALID_VALUE)?;
    let widens = a.element.size() == 2 && d.element == Element::F32;
    let is_known = a.element == b.element
        && (a.element == d.element || widens)
        && (a.element == Element::F64) == (operation.sums == Element::F64)
        && (!operation.tf32 || a.element == Element::F32);
    require(is_known, Status::NOT_SUPPORTED)?;
    operation.epilogue.check(d, operation.transposed)?;
    Ok((handle, operation, [a, b, c, d], k))
}

/// Whether hipBLASLt has these types for the card. For a card that it does not serve, it fails or crashes.
fn amd_has_kernels(input: Element, output: Element) -> Result<bool> {
    let rocm = SETTINGS.rocm;
    match SETTINGS.architecture.as_str() {
        "gfx942" => Ok(true),
        "gfx90a" => Ok(rocm > (6, 3) || (input, output) != (Element::Bf16, Element::F32)),
        "gfx1100" if rocm >= (6, 2) => Ok(input.size() == 2 || (input == Element::F32 && rocm >= (6, 3))),
        _ if rocm >= (6, 3) => Err(Status::INVALID_VALUE),
        _ => {
            violation("hipBLASLt dereferences null on a card that it does not serve");
            std::process::abort()
        }
    }
}

/// Queues a product, in two kernels if it has a workspace of `bytes`.
fn queue(
    vendor: Vendor,
    handle: Handle,
    product: Product,
    [workspace, bytes]: [usize; 2],
    stream: usize,
) -> Result {
    let (stream, mut engine) = (runtime::current_stream(vendor, stream)?, engine());
    let output = product.operands[3].0;
    let matrices = product.operands.into_iter().chain(product.epilogue.matrix(output));
    let extents = matrices.map(|(layout, address)| (address, layout.bytes()));
    let vector = product.epilogue.vector(output);
    let extents = extents.chain(vector.map(|(address, len)| (address, len * output.element.size())));
    let extents = extents.chain((bytes > 0).then_some((workspace, bytes)));
    let blocks =
        extents.map(|(address, len)| engine.known_block(address, len)).collect::<Result<Vec<_>>>()?;
    let is_busy = handle.is_busy.clone();
    let first = Work::new(blocks.clone(), move || {
        // AMD's handle has memory through which a product's blocks wait for each other.
        if is_busy.swap(true, Ordering::SeqCst) && vendor == Vendor::Hip {
            violation("two products run at once with one handle");
        }
        for (index, place) in product.places().enumerate().filter(|_| bytes > 0) {
            // SAFETY: the work keeps its blocks alive, and the workspace has room for every sum.
            unsafe { (workspace as *mut f64).add(index).write(product.sum(place)) };
        }
        Ok(())
    });
    let second = Work::new(blocks, move || {
        for (index, place) in product.places().enumerate() {
            // SAFETY: as for the first kernel.
            unsafe {
                let sum =
                    if bytes > 0 { (workspace as *const f64).add(index).read() } else { product.sum(place) };
                product.store(place, sum);
            }
        }
        handle.is_busy.store(false, Ordering::SeqCst);
        Ok(())
    });
    engine.submit(stream, first).and_then(|()| engine.submit(stream, second))
}

exports! {
    vendor => enter;

    fn cublasLtCreate | hipblasLtCreate(out: Out<usize>) {
        runtime::healthy(vendor, || {
            if vendor == Vendor::Hip && engine().forbid_during_any_capture(vendor).is_err() {
                violation("its hipMemset fails while a stream captures, so hipBLASLt ends the process");
                std::process::exit(1);
            }
            let handle = Handle { device: runtime::current(vendor)?, is_busy: Default::default() };
            out.set(descriptors().handles.insert(handle))
        })
    }
    fn cublasLtMatmulDescCreate | hipblasLtMatmulDescCreate(out: Out<usize>, compute: i32, scale: i32) {
        out.set(descriptors().operations.insert(Operation::new(vendor, compute, scale)?))
    }
    fn cublasLtMatmulDescSetAttribute | hipblasLtMatmulDescSetAttribute(of: usize, attribute: i32, value: In<u8>, size: usize) {
        descriptors().operations.get(of)?.set(vendor, attribute, &Value(value, size))
    }
    fn cublasLtMatmulDescDestroy | hipblasLtMatmulDescDestroy(operation: usize) {
        descriptors().operations.remove(operation).map(drop)
    }
    fn cublasLtMatrixLayoutCreate | hipblasLtMatrixLayoutCreate(out: Out<usize>, element: i32, rows: usize, columns: usize, leading: usize) {
        require(rows > 0 && columns > 0 && leading >= rows, Status::INVALID_VALUE)?;
        let layout = Layout { element: Element::new(element)?, rows, columns, leading, batches: 1, stride: 0 };
        out.set(descriptors().layouts.insert(layout))
    }
    fn cublasLtMatrixLayoutSetAttribute | hipblasLtMatrixLayoutSetAttribute(of: usize, attribute: i32, value: In<u8>, size: usize) {
        descriptors().layouts.get(of)?.set(vendor, attribute, &Value(value, size))
    }
    fn cublasLtMatrixLayoutDestroy | hipblasLtMatrixLayoutDestroy(layout: usize) {
        descriptors().layouts.remove(layout).map(drop)
    }
    fn cublasLtMatmulPreferenceCreate | hipblasLtMatmulPreferenceCreate(out: Out<usize>) {
        out.set(descriptors().preferences.insert(Preference::new(vendor)))
    }
    fn cublasLtMatmulPreferenceSetAttribute | hipblasLtMatmulPreferenceSetAttribute(of: usize, attribute: i32, value: In<u8>, size: usize) {
        descriptors().preferences.get(of)?.set(vendor, attribute, &Value(value, size))
    }
    fn cublasLtMatmulPreferenceDestroy | hipblasLtMatmulPreferenceDestroy(preference: usize) {
        descriptors().preferences.remove(preference).map(drop)
    }
    fn cublasLtMatmulAlgoGetHeuristic | hipblasLtMatmulAlgoGetHeuristic(
        handle: usize, operation: usize, a: usize, b: usize, c: usize, d: usize, preference: usize,
        _wanted: i32, out: Out<Algorithm>, found: Out<i32>
    ) {
        let (_, operation, [a, .., d], terms) = find(vendor, handle, operation, [a, b, c, d])?;
        if vendor == Vendor::Hip && !amd_has_kernels(a.element, d.element)? {
            return found.set(0);
        }
        require(vendor == Vendor::Hip || !SETTINGS.volta, Status::NOT_SUPPORTED)?;
        let preference = *descriptors().preferences.get(preference)?;
        require(vendor == Vendor::Hip || d.batches <= MOST_CUDA_BATCHES, Status::NOT_SUPPORTED)?;
        let has_kernel = d.element != Element::F64 && operation.bias_type == Some(d.element);
        if vendor == Vendor::Hip && operation.epilogue.vector(d).is_some() && !has_kernel {
            return found.set(0);
        }
        let sums = d.batches * d.rows * d.columns * size_of::<f64>();
        let workspace = if terms >= MANY_TERMS && sums <= preference.workspace { sums } else { 0 };
        let alignments = preference.alignments.map(|bytes| bytes as u16);
        let bias_alignment = if vendor == Vendor::Cuda { 1 << (operation.epilogue.vector | 16).trailing_zeros() } else { 1 };
        out.set(Algorithm { alignments, workspace, rounds_sums: preference.rounds_sums && workspace > 0, bias_alignment })?;
        let after = if vendor == Vendor::Cuda { 64 } else { 24 };
        out.set_field(after, workspace).and(out.set_field(after + 8, 0i32)).and(found.set(1))
    }
    fn cublasLtMatmul | hipblasLtMatmul(
        handle: usize, operation: usize, alpha: usize, a: usize, a_layout: usize, b: usize, b_layout: usize,
        beta: usize, c: usize, c_layout: usize, d: usize, d_layout: usize,
        algorithm: In<Algorithm>, workspace: usize, bytes: usize, stream: usize
    ) {
        runtime::healthy(vendor, || Ok(()))?;
        let (handle, operation, layouts, _) = find(vendor, handle, operation, [a_layout, b_layout, c_layout, d_layout])?;
        let (algorithm, bias) = (algorithm.get()?, operation.epilogue.vector(layouts[3]).map(|vector| vector.0));
        let operands = [(layouts[0], a), (layouts[1], b), (layouts[2], c), (layouts[3], d)];
        let steps = operands.map(|(layout, address)| address | (layout.stride * layout.element.size()));
        let promises = steps.into_iter().zip(algorithm.alignments);
        if promises.chain(bias.map(|bias| (bias, algorithm.bias_alignment))).any(|(step, bytes)| !step.is_multiple_of(bytes.into())) {
            return Err(refuse(Status::NOT_SUPPORTED, "an operand is less aligned than the heuristic was told"));
        }
        if bytes < algorithm.workspace || !workspace.is_multiple_of(256) {
            return Err(refuse(Status::INVALID_VALUE, "the workspace is too small, or not aligned"));
        }
        // SAFETY: the caller passed two numbers of the type of the sums.
        let [alpha, beta] = [alpha, beta].map(|factor| unsafe { operation.sums.read(factor) });
        let sums = if algorithm.rounds_sums { layouts[3].element } else { operation.sums };
        // There cuBLASLt 13 faults for some shapes, or gives wrong sums.
        let area = |layout: &Layout| layout.columns * layout.leading;
        if area(&layouts[3]) >= 1 << 31
            || layouts.iter().any(|layout| layout.leading >= 1 << 28 && area(layout) >= 1 << 31)
            || (bias.is_some() && layouts.iter().any(|layout| area(layout) > 1 << 30))
        {
            violation("an operand for whose offsets the library has too few bits");
        }
        let product = Product { operands, transposed: operation.transposed, alpha, beta, epilogue: operation.epilogue, tf32: operation.tf32, sums };
        queue(vendor, handle, product, [workspace, algorithm.workspace], stream)
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    if SETTINGS.volta { 130_000 } else { 120_804 }
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetCudartVersion() -> usize {
    if SETTINGS.volta { 13_000 } else { 12_080 }
}

/// It only shows that the library is from ROCm 6 or later.
#[unsafe(no_mangle)]
extern "C" fn hipblasLtMatrixTransform() -> i32 {
    7
}
